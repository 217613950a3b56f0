//! The invalidation path. It runs inside `free()` and signal handlers, so it never allocates, locks,
//! waits or calls the registrar: it marks entries, and leaves them on the GC stack.

use super::Engine;
use crate::Region;
use crate::index::EntryRef;
use crate::index::state::Change;
use crate::monitor::Listener;

impl Listener for Engine {
    fn pages_replaced(&self, region: Region, change: Change) {
        self.invalidate_where(region, change, |_| true);
    }
}

impl Engine {
    pub(crate) fn invalidate(&self, region: Region) {
        self.watch.distrust(region);
        self.pages_replaced(region, Change::Certain);
    }

    pub(super) fn invalidate_where(
        &self,
        region: Region,
        change: Change,
        affected: impl Fn(EntryRef) -> bool,
    ) {
        let mut pushed = false;
        let walk = self.tree.walk();
        self.tree.for_each_overlapping(region, |entry| {
            if !affected(entry) {
                return;
            }
            let before = entry.state.invalidate(change);
            let newly_gone = change == Change::Certain && !before.is_gone();
            if newly_gone && !before.is_pending() && self.lanes.is_held(entry) {
                self.counters.held_unmaps.bump_shared();
            }
            if !before.is_invalid() {
                self.counters.invalidations.bump_shared();
                self.gc.push(entry);
                pushed = true;
            }
        });
        drop(walk);
        if pushed {
            self.wake_reaper();
        }
    }
}
