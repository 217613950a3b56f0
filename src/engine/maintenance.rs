//! Giving registrations back on request: collection, eviction and closing.

use super::Engine;
use crate::budget::{BudgetGuard, Registry};
use crate::entry::Entry;
use crate::error::Cause;
use crate::os::cancel::NoCancel;
use crate::reason::Eviction;
use crate::trace::Kind;
use crate::{Error, Region};

impl Engine {
    /// Runs `step` under the budget's lock, deregisters what it condemns, and waits for what other
    /// threads are deregistering. In a forked child it does nothing.
    fn with_budget_then_drain(&self, step: impl FnOnce(&mut BudgetGuard<'_>) -> usize) -> usize {
        self.budget.lock().map_or(0, |mut budget| {
            let count = step(&mut budget);
            budget.drain();
            budget.recycle(&self.store);
            budget.unlocked(|| self.watch.maintain());
            count
        })
    }

    pub(crate) fn collect(&self) -> usize {
        if !self.is_forked() {
            let _no_cancel = NoCancel::new();
            self.store.announce_changes();
        }
        self.invalidate_freed_allocations();
        self.with_budget_then_drain(|budget| budget.collect_thoroughly(&self.store))
    }

    pub(crate) fn evict_one(&self) -> bool {
        self.store.trace.inspect(|trace| trace.mark(Kind::EvictOne, 0));
        self.budget.lock().is_some_and(|mut budget| budget.evict_oldest())
    }

    pub(crate) fn flush(&self) -> usize {
        self.with_budget_then_drain(|budget| self.condemn_unused(budget))
    }

    /// Lists all that is dead or idle for deregistration, and tells how many that are.
    pub(crate) fn condemn_unused(&self, budget: &mut BudgetGuard<'_>) -> usize {
        self.store.trace.inspect(|trace| trace.mark(Kind::Flush, 0));
        budget.collect(&self.store)
            + budget.sweep(&self.store, Region::EVERYTHING, |registry, entry| {
                registry.try_evict(entry, Eviction::Request)
            })
    }

    /// Deregisters everything, unless something is in use. Tells whether this call closed the cache.
    /// A callback must not call it, since it waits for other threads' callbacks.
    pub(crate) fn close(&self) -> Result<bool, Error> {
        let mut budget = self.budget.lock().ok_or(Cause::Forked)?;
        let emptied = self.condemn_all_unless_busy(&mut budget);
        // Another thread may have closed it during a pause.
        if !budget.state().is_open(&self.store) {
            budget.drain();
            return Ok(false);
        }
        emptied?;
        budget.leave(&self.store);
        Ok(true)
    }

    /// It keeps the lock from its last look on.
    fn condemn_all_unless_busy(&self, budget: &mut BudgetGuard<'_>) -> Result<(), Error> {
        let busy = |count| if count == 0 { Ok(()) } else { Err(Cause::Busy(count)) };
        let (store, evictions) = (&*self.store, &self.store.counters.evictions);
        // Looking first spares the idle entries of a cache that turns out to be busy.
        busy(budget.sweep(store, Region::EVERYTHING, |registry, entry| registry.is_in_use(entry)))?;
        let give_up = |registry: &mut Registry, entry: Entry<'_>| {
            let before = evictions.get();
            registry.try_evict(entry, Eviction::Request);
            evictions.set(before);
            !entry.state.load().is_condemned() || registry.is_in_use(entry)
        };
        budget.sweep(store, Region::EVERYTHING, give_up);
        // Requests go on meanwhile, so only a count without a pause is exact.
        let mut left = 0;
        budget.state().for_each_overlapping(store, Region::EVERYTHING, |registry, entry| {
            left += usize::from(give_up(registry, entry));
        });
        Ok(busy(left)?)
    }

    /// Closes whatever is held: those entries go at their last release. Tells whether it was open.
    pub(crate) fn abandon(&self) -> bool {
        let Some(mut budget) = self.budget.lock() else { return false };
        let was_open = budget.state().is_open(&self.store);
        if was_open {
            budget.state().close(&self.store);
            budget.sweep(&self.store, Region::EVERYTHING, |registry, entry| registry.retire(entry));
            budget.leave(&self.store);
        }
        was_open
    }

    pub(crate) fn check_deregistrations(&self) -> Result<(), Error> {
        let count = self.store.counters.failed_deregistrations.get();
        match self.store.first_failed_deregistration.get() {
            Some(first) => Err(Cause::Deregistration(count, first.clone()).into()),
            None => Ok(()),
        }
    }
}
