//! Giving registrations back on request: collection, eviction and closing.

use super::Engine;
use crate::budget::{BudgetGuard, BudgetState};
use crate::entry::thread_id;
use crate::error::Cause;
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
        self.invalidate_freed_allocations();
        self.with_budget_then_drain(|budget| budget.collect_thoroughly(&self.store))
    }

    pub(crate) fn evict_one(&self) -> bool {
        self.budget.lock().is_some_and(|mut budget| budget.evict_oldest())
    }

    pub(crate) fn flush(&self) -> usize {
        self.with_budget_then_drain(|budget| self.condemn_unused(budget))
    }

    /// Lists all that is dead or idle for deregistration, and tells how many that are.
    pub(crate) fn condemn_unused(&self, budget: &mut BudgetGuard<'_>) -> usize {
        budget.collect(&self.store)
            + budget
                .sweep(&self.store, Region::EVERYTHING, |registry, entry| registry.try_evict(entry))
    }

    /// Deregisters everything, unless something is in use. Tells whether this call closed the cache.
    pub(crate) fn close(&self) -> Result<bool, Error> {
        if thread_id::in_callback() {
            return Err(Cause::Reentrant.into());
        }
        let mut budget = self.budget.lock().ok_or(Cause::Forked)?;
        if !budget.state().is_open(&self.store) {
            budget.drain();
            return Ok(false);
        }
        self.condemn_all_unless_busy(budget.state())?;
        budget.leave(&self.store);
        Ok(true)
    }

    fn condemn_all_unless_busy(&self, state: &mut BudgetState) -> Result<(), Error> {
        let busy = |count| if count == 0 { Ok(()) } else { Err(Cause::Busy(count)) };
        // Looking first spares the idle entries of a cache that turns out to be busy.
        busy(state.count_entries(&self.store, |registry, entry| registry.is_in_use(entry)))?;
        let evictions = self.store.counters.evictions.get();
        state.count_entries(&self.store, |registry, entry| registry.try_evict(entry));
        self.store.counters.evictions.set(evictions);
        // Hits go on meanwhile, so only this count is exact.
        busy(state.count_entries(&self.store, |registry, entry| {
            !entry.state.load().is_condemned() || registry.is_in_use(entry)
        }))?;
        Ok(())
    }

    /// Closes whatever is held: those entries go at their last release. Tells whether it was open.
    pub(crate) fn abandon(&self) -> bool {
        let Some(mut budget) = self.budget.lock() else { return false };
        let was_open = budget.state().is_open(&self.store);
        if was_open {
            budget.state().count_entries(&self.store, |registry, entry| registry.retire(entry));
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
