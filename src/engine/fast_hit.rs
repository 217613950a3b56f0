//! The hit that a program makes nearly every time: the monitor has nothing to say, the thread has hit this
//! entry before, and the tree's first guess is right.
//!
//! It is straight-line code, and gives up at the first doubt. [`super::hit`] then starts afresh. Its number
//! of instructions is checked, since among many regions that decides whether the processor can overlap the
//! cache misses of consecutive requests.

use super::Engine;
use crate::entry::hazard::{HazardRecord, Lookup};
use crate::store::hold::Hold;
use crate::sync::cold_path;
use crate::{Access, Mode, Options, Region};

impl Engine {
    #[inline(always)]
    pub(crate) fn fast_request(&self, region: Region, options: Options) -> Option<Hold> {
        let is_ordinary =
            options.mode == Mode::Cached && !options.is_exact && !options.has_forbidden_rights();
        if is_ordinary { self.fast_hit(region, options.access, Lookup::Hit) } else { None }
    }

    #[inline(always)]
    pub(super) fn fast_hit(&self, region: Region, access: Access, lookup: Lookup) -> Option<Hold> {
        if !self.check.passes() {
            return None;
        }
        let entry = self.store.tree.best_guess(region)?;
        let era = self.store.tree.era();
        // The state comes first, so that a later generation's range is never taken for this one's.
        let seen = entry.state.load();
        if !seen.takes_hazards() || !entry.serves(region, access) {
            return None;
        }
        // SAFETY: it is this thread's.
        let record = self.store.hazards.own().filter(|it| unsafe { it.allows_fast_hit(seen) })?;
        let slot = record.free_slot(entry.ptr())?;
        // SAFETY: the slot is this thread's in this store, and `seen` takes hazards.
        let hold = unsafe { Hold::in_slot(slot, entry, seen, || entry.state.is_unchanged(seen)) }?;
        // SAFETY: the hold keeps it alive. Finding it again leaves a register free until here.
        let record = unsafe { HazardRecord::around(slot) };
        // Generations wrap around, but not within an era.
        if self.store.tree.era() != era {
            cold_path();
            // Not `serves`, whose intermediate values the compiler would keep in registers for this.
            let its = entry.access();
            if !(entry.region().covers(region)
                && its.contains(access)
                && its.same_attributes(access))
            {
                // A release here would be a call, for which every hit would have to save registers.
                // SAFETY: the record is this thread's, and has allowed a fast hit.
                unsafe { record.leave_stray(hold.into_raw()) };
                return None;
            }
        }
        record.count(lookup);
        Some(hold)
    }

    /// This thread's record. Whoever got nothing from a fast hit calls this, to release what that has left.
    #[inline(always)]
    pub(super) fn record_after_fast_hit(&self) -> Option<&HazardRecord> {
        let record = self.store.hazards.own()?;
        // SAFETY: it is this thread's.
        if let Some(stray) = unsafe { record.take_stray() } {
            // SAFETY: it came from `into_raw`.
            unsafe { Hold::from_raw(stray) }.release_later();
        }
        Some(record)
    }

    /// Starts fetching what hits on `regions` will read, so that they wait for memory together and not in turn.
    pub(super) fn prefetch<'a>(regions: impl Iterator<Item = (&'a Self, Region)> + Clone) {
        for (engine, region) in regions.clone() {
            engine.store.tree.prefetch_guess(region);
        }
        for (engine, region) in regions {
            engine.store.tree.best_guess(region).inspect(|it| it.prefetch());
        }
    }
}
