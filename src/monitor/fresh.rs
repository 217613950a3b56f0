//! Which new mappings a hook watches at once, before anything is cached in them.
//!
//! That spares a miss there its query of the kernel, and lets the mapping merge with watched neighbours,
//! which it never could once it had been touched. But most mappings are never registered, and must cost
//! nothing. So each miss in a new mapping buys only a few such watches.
//!
//! Async-signal-safe, all of it.

use super::forecast::Forecast;
use super::kernel::{Kernel, Room};
use super::observer::{Fresh, Observer, Placement};
use super::page_map::Fact;
use super::status::USERFAULTFD;
use super::watching::{BLOCK, SMALL_MAPPING, byte_after, byte_before};
use crate::Region;

impl<K: Kernel> Observer<K> {
    /// Records a private mapping that a hook has just made, and watches it if that is likely to pay.
    pub(super) fn add_fresh(&self, fresh: Fresh) {
        let Fresh { pages, readable, .. } = fresh;
        let wanted = self.status.has(USERFAULTFD) && self.is_worth_watching(fresh);
        // The record comes first. A retreat that undoes the watch then either takes the record along, or
        // is seen to be under way.
        if readable {
            self.vmas.recent.add(pages, wanted);
        }
        if wanted && (!self.watch(pages) || self.calls.is_retreating(pages)) {
            self.vmas.recent.invalidate(pages);
        }
    }

    /// A new mapping that the kernel has populated merges with no neighbour, even if it is watched. So the
    /// watches that have no allowance are counted against `vm.max_map_count`.
    fn is_worth_watching(&self, Fresh { pages, readable, placement, .. }: Fresh) -> bool {
        let is_watched = |side: Region| self.pages.any(Fact::Watched, side);
        let touches = || is_watched(byte_before(pages)) || is_watched(byte_after(pages));
        // Its owner may `mremap` it together with its neighbour, so they must merge at any cost.
        if placement == Placement::Chosen && touches() {
            return self.note_border() != Some(Room::Overdrawn);
        } else if pages.len() > SMALL_MAPPING {
            return false;
        }
        let Forecast { neighbours, len, .. } = &self.forecast;
        if readable && placement == Placement::Anywhere && len.get() == pages.len() as u64 {
            len.set(0);
            if self.note_border() == Some(Room::Ample) {
                return true;
            }
        }
        let below = Region::between(pages.addr().saturating_sub(BLOCK), pages.addr());
        let near = [below, Region::new(pages.end(), BLOCK)].map(is_watched);
        if near == [true; 2] {
            // It refills a hole. There is no end to those, so they have no allowance.
            return self.note_border() != Some(Room::Overdrawn)
                && !(readable && self.forecast.guess_throwaway(pages));
        }
        let allowance = neighbours.get();
        let extends = near != [false; 2] && allowance > 0 && readable && touches();
        if extends {
            neighbours.set(allowance - 1);
        }
        extends
    }
}
