//! The invalidation path. It runs inside `free()` and signal handlers, so it never allocates, locks,
//! waits or calls the registrar: it marks entries, and leaves them on the GC stack.

use super::Engine;
use crate::Region;
use crate::index::Entry;
use crate::index::state::Change;
use crate::monitor::Listener;

impl Listener for Engine {
    fn pages_replaced(&self, region: Region, change: Change) {
        self.invalidate_where(region, change, |_| true);
    }
}

impl Engine {
    pub(super) fn invalidate_where(
        &self,
        region: Region,
        change: Change,
        affected: impl Fn(&Entry) -> bool,
    ) {
        let mut pushed = false;
        let walk = self.tree.walk();
        self.tree.for_each_overlapping(region, |entry| {
            if !affected(&entry) {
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

/// Tells a registrar, until it deregisters, whether a registration's pages are still there.
#[cfg(feature = "key-table")]
pub(crate) struct Liveness {
    engine: std::sync::Weak<Engine>,
    entry: crate::index::EntryRef,
}

#[cfg(feature = "key-table")]
#[allow(dead_code)]
impl Liveness {
    pub(crate) fn new(engine: &std::sync::Arc<Engine>, entry: crate::index::EntryRef) -> Self {
        Self {
            engine: std::sync::Arc::downgrade(engine),
            entry,
        }
    }

    /// False from the moment that the pages are replaced or invalidated, collected or not. Eviction,
    /// merging and revocation leave it true, since holders may still be using the key.
    pub(crate) fn is_intact(&self) -> bool {
        self.engine.upgrade().is_some_and(|engine| {
            if engine.is_forked() {
                return false;
            }
            // Even when this cannot vouch for calls in flight, it has waited for completed ones.
            let _ = engine.watch.catch_up();
            !self.entry.state.load().is_gone()
        })
    }
}
