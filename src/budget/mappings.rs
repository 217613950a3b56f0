//! Keeps idle entries from using up `vm.max_map_count`, after which the program's own `mmap` would fail.
//!
//! A registrar that calls `mlock` or `madvise` splits a mapping in up to three. Most split nothing, and
//! none says which kind it is. So misses count the process's mappings now and then. Above half the
//! limit they evict a few entries, and go on if that has made a difference.

use super::guard::BudgetGuard;
use crate::os::mappings;

/// So few entries are never the cause. They are left alone, so that a crowded process still gets hits.
const HARMLESS_ENTRIES: usize = 256;
/// Counting is slow when there are many mappings, so it is never done more often than this.
const FEWEST_MISSES_BETWEEN_COUNTS: usize = 128;
const FIRST_EVICTIONS: usize = 64;

impl BudgetGuard<'_> {
    /// Each miss calls this.
    #[inline]
    pub(crate) fn spare_mappings(&mut self) {
        let state = self.state();
        if state.registry.pinned.regions > HARMLESS_ENTRIES {
            state.misses_until_count -= 1;
            if state.misses_until_count == 0 {
                state.misses_until_count = FEWEST_MISSES_BETWEEN_COUNTS;
                let room = self.evict_for_mappings();
                // Until then misses can take at most half of the room.
                self.state().misses_until_count = (room / 4).max(FEWEST_MISSES_BETWEEN_COUNTS);
            }
        }
    }

    /// Tells how many more mappings the process may have afterwards.
    #[cold]
    fn evict_for_mappings(&mut self) -> usize {
        let (limit, count) = self.unlocked(|| (mappings::limit(), mappings::count()));
        let Some(mut count) = count else { return limit };
        let mut quota = FIRST_EVICTIONS;
        while count > limit / 2 {
            self.state().collect_all_members();
            let registry = &mut self.state().registry;
            let most = quota.min(registry.pinned.regions.saturating_sub(HARMLESS_ENTRIES));
            let evicted = (0..most).take_while(|_| registry.evict_oldest()).count();
            if evicted == 0 {
                break;
            }
            let before = count;
            count = self.unlocked(mappings::count).unwrap_or(count);
            // Near the limit it goes on anyway, since younger entries may split where these did not.
            if before.saturating_sub(count) < evicted.div_ceil(4) && count < limit - limit / 8 {
                break;
            }
            quota = (count.saturating_sub(limit / 2) / 2).max(quota * 2);
        }
        limit.saturating_sub(count)
    }
}
