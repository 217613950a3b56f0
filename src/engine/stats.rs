//! Statistics and the listing of entries.

use super::Engine;
use crate::entry::hazard::Lookup;
use crate::os::cancel::NoCancel;
use crate::sync::Counter;
use crate::{EntryInfo, EntryStatus, Region, Stats};

impl Engine {
    /// Counts in this thread's record or, if it has none, in the counter that all such threads share.
    pub(super) fn count(&self, lookup: Lookup) {
        match self.store.hazards.own() {
            Some(record) => record.count(lookup),
            None => self.shared_counter(lookup).bump_shared(),
        }
    }

    fn shared_counter(&self, lookup: Lookup) -> &Counter {
        let counters = &self.store.counters;
        match lookup {
            Lookup::Hit => &counters.hits,
            Lookup::Found => &counters.found,
            Lookup::NotFound => &counters.not_found,
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        stats.set_counters(self.store.read_counters());
        self.for_each_registration(|entry| stats.add_entry(entry));
        stats
    }

    /// Walks without the lock, so that watching a large cache does not stall its misses.
    pub(crate) fn for_each_registration(&self, mut visit: impl FnMut(EntryInfo)) {
        if self.is_forked() {
            return;
        }
        self.store.tree.read().view().for_each_overlapping(Region::EVERYTHING, |entry| {
            let state = entry.state.load();
            let held = self.store.seems_in_use(entry);
            let status = match () {
                () if state.is_pending() => return,
                () if state.is_transient() && held => EntryStatus::Uncached,
                () if state.is_invalid() => EntryStatus::Dead,
                () if held => EntryStatus::Held,
                () => EntryStatus::Idle,
            };
            visit(EntryInfo {
                region: entry.registered(),
                access: entry.access(),
                memory: entry.memory(),
                status,
            });
        });
    }

    /// Lets the monitor deliver what it has in hand, so that a report reflects completed unmaps.
    pub(crate) fn catch_up(&self) {
        if !self.is_forked() {
            let _no_cancel = NoCancel::new();
            let _ = self.watch.catch_up(Region::new(0, 0));
        }
    }
}
