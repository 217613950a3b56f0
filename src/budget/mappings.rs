//! Keeps idle entries from using up `vm.max_map_count`, after which the program's own `mmap` would fail.
//!
//! A registrar that calls `mlock` or `madvise` splits a mapping in up to three. Most split nothing, and
//! none says which kind it is. So misses count the process's mappings now and then. Above half the
//! limit they evict a few entries, and go on if that has made a difference.

use std::mem;

use super::guard::BudgetGuard;
use crate::os::mappings;
use crate::reason::Eviction;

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
            let schedule = &mut state.mapping_counts;
            schedule.misses += 1;
            if schedule.misses >= schedule.interval {
                self.count_mappings();
            }
        }
    }

    #[cold]
    fn count_mappings(&mut self) {
        let schedule = &mut self.state().mapping_counts;
        let (misses, last_count) = (mem::take(&mut schedule.misses), schedule.last_count);
        // Other threads go on missing while the lock is dropped, and must not each start a count.
        schedule.interval = schedule.interval.max(FEWEST_MISSES_BETWEEN_COUNTS);
        let (limit, count) = self.unlocked(|| (mappings::limit(), mappings::count()));
        let Some(count) = count else {
            self.state().mapping_counts.interval = FEWEST_MISSES_BETWEEN_COUNTS;
            return;
        };
        let added_none = count.saturating_sub(last_count) < misses / 16;
        // The program and other budgets take room too, so misses that may split get only a little of it.
        let longest = (limit / 32).max(FEWEST_MISSES_BETWEEN_COUNTS).max(if added_none {
            misses * 2
        } else {
            0
        });

        let count = self.evict_for_mappings(limit, count);
        let schedule = &mut self.state().mapping_counts;
        schedule.last_count = count;
        // Until then misses can take at most half of the room.
        schedule.interval =
            (limit.saturating_sub(count) / 4).clamp(FEWEST_MISSES_BETWEEN_COUNTS, longest);
    }

    /// Tells how many mappings the process has afterwards.
    fn evict_for_mappings(&mut self, limit: usize, mut count: usize) -> usize {
        let mut quota = FIRST_EVICTIONS;
        while count > limit / 2 {
            let registry = &self.state().registry;
            let most = quota.min(registry.pinned.regions.saturating_sub(HARMLESS_ENTRIES));
            let evicted =
                (0..most).take_while(|_| self.step_towards_room(Eviction::Mappings)).count();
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
        count
    }
}
