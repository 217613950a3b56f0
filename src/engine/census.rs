//! Statistics and the listing of entries.

use super::Engine;
use super::lanes::Event;
use crate::{EntryInfo, EntryStatus, Region, Stats};

impl Engine {
    pub(crate) fn stats(&self) -> Stats {
        let counters = &self.counters;
        let mut stats = Stats {
            hits: self.lanes.total(Event::Hit),
            misses: counters.misses.get(),
            found: self.lanes.total(Event::Found),
            not_found: self.lanes.total(Event::NotFound),
            evictions: counters.evictions.get(),
            invalidations: counters.invalidations.get(),
            held_unmaps: counters.held_unmaps.get(),
            merges: counters.merges.get(),
            retries: counters.retries.get(),
            failures: counters.failures.get(),
            failed_deregistrations: counters.failed_deregistrations.get(),
            peak_bytes: counters.peak_bytes.get(),
            ..Stats::default()
        };
        self.for_each_registration(|entry| stats.add_entry(entry));
        stats
    }

    /// Walks without the lock, so that watching a large cache does not stall its misses.
    pub(crate) fn for_each_registration(&self, mut visit: impl FnMut(EntryInfo)) {
        if self.is_forked() {
            return;
        }
        let _walk = self.tree.walk();
        self.tree.for_each_overlapping(Region::EVERYTHING, |entry| {
            let state = entry.state.load();
            let held = self.lanes.is_held(entry);
            let status = match () {
                () if state.is_pending() => return,
                () if state.is_transient() && held => EntryStatus::Uncached,
                () if state.is_invalid() => EntryStatus::Dead,
                () if held => EntryStatus::Held,
                () => EntryStatus::Idle,
            };
            visit(EntryInfo {
                region: entry.region(),
                access: entry.access(),
                memory: entry.memory(),
                status,
            });
        });
    }

    /// Lets the monitor deliver what it has in hand, so that a report reflects completed unmaps.
    pub(crate) fn catch_up(&self) {
        if !self.is_forked() {
            let _ = self.watch.catch_up();
        }
    }
}
