//! Work on any number of entries. It [pauses](BudgetGuard::pause_if_due) now and then, so that it never
//! keeps another thread from the lock for long.

use super::guard::BudgetGuard;
use super::registry::Registry;
use crate::Region;
use crate::entry::Entry;
use crate::reason::Eviction;
use crate::store::Store;

impl BudgetGuard<'_> {
    /// Retires what is on the store's GC stack, and tells how many entries that listed.
    #[inline]
    pub(crate) fn collect(&mut self, store: &Store) -> usize {
        let mut listed = 0;
        // The first round may be a backlog that another call has left.
        for _round in 0..2 {
            if !self.state().find_garbage(store) {
                break;
            }
            while let Some(is_listed) = self.state().collect_one(store) {
                listed += usize::from(is_listed);
                self.pause_if_due();
            }
        }
        listed
    }

    /// As [`Self::collect`], but misses no entry that this thread has seen invalid.
    ///
    /// Another thread may have been preempted between marking an entry and pushing it. Waiting for
    /// that thread could take for ever, so in this rare case the whole tree is searched.
    pub(crate) fn collect_thoroughly(&mut self, store: &Store) -> usize {
        let is_complete = self.state().garbage_is_complete(store);
        self.collect(store)
            + if is_complete { 0 } else { self.collect_in(store, Region::EVERYTHING) }
    }

    /// Deregisters only the dead entries that overlap `region`, and leaves the others to the reaper.
    #[inline(always)]
    pub(crate) fn collect_overlapping(&mut self, store: &Store, region: Region) {
        if self.state().find_garbage(store) {
            self.collect_in(store, region);
            self.deregister_pending();
            // Churn at one address then needs no reaper at all.
            while self.state().skip_condemned_garbage(store) {
                self.pause_if_due();
            }
        }
    }

    fn collect_in(&mut self, store: &Store, region: Region) -> usize {
        self.sweep(store, region, |registry, entry| {
            entry.state.load().is_invalid() && registry.retire(entry)
        })
    }

    /// Gives `step` each entry that is in `region` all along, and counts those for which it gives true.
    /// It may also get some that have been removed.
    pub(crate) fn sweep(
        &mut self,
        store: &Store,
        region: Region,
        mut step: impl FnMut(&mut Registry, Entry<'_>) -> bool,
    ) -> usize {
        let mut count = 0;
        store.tree.read().view().for_each_overlapping(region, |entry| {
            count += usize::from(step(&mut self.state().registry, entry));
            self.pause_if_due();
        });
        count
    }

    /// Deregisters some of what is on its way out of `store`, or waits for the thread that does. False means
    /// that this thread can do neither.
    pub(crate) fn await_deregistration(&mut self, store: &Store) -> bool {
        if !self.state().registry.has_condemned() && self.collect(store) > 0 {
            self.deregister_pending();
            return true;
        }
        let can = self.state().registry.has_condemned() || self.others_are_deregistering();
        if can {
            self.wait();
        }
        can
    }

    /// Deregisters what is pending, and gives back the memory of the store's removed entries.
    pub(crate) fn recycle(&mut self, store: &Store) {
        self.deregister_pending();
        while self.state().recycle(store) {
            self.pause();
        }
    }

    /// Retires a dead entry, or else looks at the oldest idle one whose going serves `cause`.
    /// False means that there is neither.
    pub(super) fn step_towards_room(&mut self, cause: Eviction) -> bool {
        let state = self.state();
        let stepped = state.collect_any() || state.registry.try_evict_oldest(cause).is_some();
        if stepped {
            self.pause_if_due();
        }
        stepped
    }

    /// Evicts the least recently used idle entry. False means that every entry is in use.
    pub(crate) fn evict_oldest(&mut self) -> bool {
        while let Some(evicted) = self.state().registry.try_evict_oldest(Eviction::Request) {
            self.pause_if_due();
            if evicted {
                return true;
            }
        }
        false
    }

    pub(crate) fn evict_unused_since(&mut self, tick: u64) {
        while let Some(was_slow) = self.state().registry.evict_if_unused_since(tick) {
            if was_slow { self.pause() } else { self.pause_if_due() }
        }
    }
}
