//! Serving a registrar that refuses to have an address in two registrations.
//!
//! A miss publishes its entry and looks for others in one hold of the lock. So of two that overlap, the
//! later finds the earlier and gives up, and neither waits for the other.

use super::Engine;
use crate::Region;
use crate::budget::{BudgetGuard, BudgetState, Registry};
use crate::entry::Entry;
use crate::reason::Eviction;

impl Engine {
    /// Has every registration that overlaps the pending `new` deregistered. The error is one that stays.
    #[cold]
    pub(super) fn clear_overlaps(
        &self,
        budget: &mut BudgetGuard<'_>,
        new: Entry<'_>,
    ) -> Result<(), Region> {
        loop {
            // Looking first spares the idle ones if the request is to fail.
            let (mut in_use, mut leaving) = (None, None);
            self.for_each_obstacle(budget.state(), new, |registry, old| {
                let is_in_use = registry.is_in_use(old);
                *(if is_in_use { &mut in_use } else { &mut leaving }) = Some(old.registered());
                // Off the LRU its release takes the lock, and wakes whoever waits for room.
                _ = is_in_use && registry.try_evict(old, Eviction::Overlap);
            });
            let Some(leaving) = in_use.map_or(Ok(leaving), Err)? else { return Ok(()) };
            self.for_each_obstacle(budget.state(), new, |registry, old| {
                _ = registry.try_evict(old, Eviction::Overlap)
                    || old.state.load().is_invalid() && registry.retire(old);
            });
            if !budget.await_deregistration(&self.store) {
                return Err(leaving);
            }
        }
    }

    fn for_each_obstacle(
        &self,
        state: &mut BudgetState,
        new: Entry<'_>,
        mut visit: impl FnMut(&mut Registry, Entry<'_>),
    ) {
        // Far enough to find each entry whose padding is in the way.
        let blocks = new.registered().whole_pages(self.policy.alignment);
        state.for_each_overlapping(&self.store, blocks.unwrap_or(new.region()), |registry, old| {
            let seen = old.state.load();
            let has_no_key = old.access().is_witness() || seen.is_pending() && seen.is_condemned();
            if old != new && !has_no_key && old.registered().overlaps(new.registered()) {
                visit(registry, old);
            }
        });
    }
}
