//! The invalidation path. It only marks entries, and leaves them on the GC stack for an ordinary call
//! or the reaper to deregister.
//!
//! Async-signal-safe, all of it, if the filter of `invalidate_where` is.

use super::Store;
use crate::Region;
use crate::entry::Entry;
use crate::monitor::{Change, Listener};
use crate::trace::Kind;

impl Listener for Store {
    fn pages_replaced(&self, region: Region, change: Change) {
        // Even if no entry is there, since a replay with other limits may have one.
        if let Some(trace) = self.trace.filter(|_| !matches!(change, Change::Finished { .. })) {
            trace.note(Kind::Invalidate, 0, region, 0);
        }
        self.invalidate_where(region, change, |_| true);
    }

    fn has_entries(&self, region: Region) -> bool {
        let mut found = false;
        self.tree.read().view().for_each_overlapping(region, |entry| {
            let state = entry.state.load();
            // A software key goes on reaching the other pages of an invalid entry.
            found |= !state.is_invalid() || entry.tracker(state).is_some_and(|it| !it.has_ended());
        });
        found
    }

    fn ask_for_maintenance(&self) {
        self.doorbell.ring_urgently();
    }
}

impl Store {
    pub(crate) fn invalidate_where(
        &self,
        region: Region,
        change: Change,
        mut affected: impl FnMut(Entry<'_>) -> bool,
    ) {
        let mut dead_bytes = 0usize;
        let guard = self.tree.read();
        guard.view().for_each_overlapping(region, |entry| {
            if !affected(entry) {
                return;
            }
            let mut before = entry.state.load();
            let was_valid = !before.is_invalid();
            let mut mark = || {
                before = entry.state.invalidate(before, change);
                !before.is_invalid()
            };
            if was_valid {
                // SAFETY: one thread sets `INVALID`, and it stays set (entry rule 5).
                unsafe { guard.discard(entry, mark) };
            } else {
                mark();
            }

            if let Some(tracker) = entry.tracker(before) {
                tracker.note(region, change);
            }
            // A caller's own hook, such as Open MPI's, can report an unmap ahead of ours.
            let is_unmap = matches!(change, Change::Imminent { .. } | Change::Certain);
            if before.is_cached() && is_unmap && !before.is_device() {
                // A software key is used without hits.
                let was_used = before.was_hit() || entry.tracker(before).is_some();
                self.unused_deaths.set(if was_used { 0 } else { self.unused_deaths.get() + 1 });
            }
            if !before.is_invalid() && !entry.access().is_witness() {
                self.counters.invalidations.bump_shared();
                dead_bytes = dead_bytes.saturating_add(entry.region().len());
            }
            let newly_gone = change.is_loss() && !before.is_gone() && !before.is_pending();
            if newly_gone && self.seems_in_use(entry) {
                self.counters.held_unmaps.bump_shared();
            }
        });
        drop(guard);
        if dead_bytes > 0 {
            self.doorbell.ring_for_dead(dead_bytes);
        }
    }
}
