//! Giving registrations back on request: collection, eviction, revocation and closing.

use std::sync::Arc;

use super::books::Locked;
use super::{Engine, Hold, seat};
use crate::error::Cause;
use crate::index::EntryRef;
use crate::index::state::Change;
use crate::monitor::Gate;
use crate::revocation::Outcome;
use crate::sync::Relaxed;
use crate::{Error, Region};

impl Engine {
    /// The lock, unless this is a forked child.
    pub(super) fn ledger(&self) -> Option<Locked<'_>> {
        (!self.is_forked()).then(|| self.books.lock())
    }

    pub(crate) fn collect(&self) -> usize {
        let Some(mut ledger) = self.ledger() else {
            return 0;
        };
        let collected = ledger.collect(self);
        ledger.settle();
        collected
    }

    pub(crate) fn evict_one(&self) -> bool {
        self.ledger().is_some_and(|mut ledger| ledger.evict_oldest())
    }

    pub(crate) fn flush(&self) -> usize {
        let Some(mut ledger) = self.ledger() else {
            return 0;
        };
        let flushed = ledger.collect(self) + self.evict_all(&mut ledger);
        ledger.settle();
        flushed
    }

    fn evict_all(&self, ledger: &mut Locked<'_>) -> usize {
        let mut evicted = 0;
        self.tree.for_each_overlapping(Region::EVERYTHING, |entry| {
            evicted += usize::from(entry.state.load().in_lru() && ledger.try_evict(entry));
        });
        evicted
    }

    pub(crate) fn has_garbage(&self) -> bool {
        !self.gc.is_empty()
    }

    pub(crate) fn has_idle_entries(&self) -> bool {
        self.books.lock().lru.len() > 0
    }

    /// Ends the LRU clock's current tick, and returns it.
    pub(crate) fn end_tick(&self) -> u64 {
        self.books.lock().lru.tick()
    }

    pub(crate) fn evict_unused_since(&self, tick: u64) {
        let mut ledger = self.books.lock();
        while let Some(oldest) = ledger.lru.oldest()
            && ledger.lru.last_use(&oldest) <= tick
        {
            ledger.try_evict(oldest);
        }
    }

    /// Retires the held entry. `outcome` is announced once it has been deregistered, which is never
    /// if the returned gate says that this is a forked child.
    pub(crate) fn revoke(hold: Hold, outcome: Arc<Outcome>) -> Gate {
        let entry = *hold.entry();
        let engine = Self::of(&entry);
        if let Some(mut ledger) = engine.ledger() {
            // Certain, so that a software key refuses new accesses, which could put this off for ever.
            if !entry.state.invalidate(Change::Certain).is_invalid() {
                engine.counters.invalidations.bump_shared();
            }
            ledger.revocations.entry(entry).or_default().push(outcome);
            ledger.retire(entry);
        }
        engine.gate
    }

    /// Deregisters everything, unless something is held. Tells whether this call closed the cache.
    pub(crate) fn close(&self) -> Result<bool, Error> {
        if seat::in_callback() {
            return Err(Cause::Reentrant.into());
        }
        let mut ledger = self.ledger().ok_or(Cause::Forked)?;
        let was_open = !self.closed.load(Relaxed);
        if was_open {
            // The first count spares the idle entries. Only the second is exact: after `evict_all`
            // an entry that was hit meanwhile is still valid, or has a shared hold.
            self.refuse_if_any(|entry| self.lanes.is_held(entry))?;
            let evictions = self.counters.evictions.get();
            self.evict_all(&mut ledger);
            self.counters.evictions.set(evictions);
            self.refuse_if_any(|entry| !entry.state.load().is_condemned())?;
            self.closed.store(true, Relaxed);
            ledger.close_account_if_done(self);
        }
        ledger.settle();
        Ok(was_open)
    }

    fn refuse_if_any(&self, in_use: impl Fn(EntryRef) -> bool) -> Result<(), Error> {
        let mut count = 0;
        self.tree
            .for_each_overlapping(Region::EVERYTHING, |entry| count += usize::from(in_use(entry)));
        if count == 0 { Ok(()) } else { Err(Cause::Busy(count).into()) }
    }

    /// Closes whatever is held: those entries go at their last release. Tells whether it was open.
    pub(crate) fn abandon(&self) -> bool {
        let Some(mut ledger) = self.ledger().filter(|_| !self.closed.load(Relaxed)) else {
            return false;
        };
        self.tree.for_each_overlapping(Region::EVERYTHING, |entry| _ = ledger.retire(entry));
        self.closed.store(true, Relaxed);
        ledger.close_account_if_done(self);
        ledger.settle();
        true
    }

    pub(crate) fn check_deregistrations(&self) -> Result<(), Error> {
        match self.first_failed_deregistration.get() {
            Some(first) => Err(Cause::Deregistration(
                self.counters.failed_deregistrations.get(),
                first.clone(),
            )
            .into()),
            None => Ok(()),
        }
    }
}
