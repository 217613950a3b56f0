//! The hit that a program makes nearly every time: the monitor has nothing to say, the thread has hit this
//! entry before, and the tree's first guess is right.
//!
//! It is straight-line code, and gives up at the first doubt. [`super::hit`] then starts afresh. Its number
//! of instructions is checked, since among many regions that decides whether the processor can overlap the
//! cache misses of consecutive requests.

use super::Engine;
use crate::entry::Candidate;
use crate::entry::hazard::Lookup;
use crate::store::hold::Hold;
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
        let record = self.store.hazards.own()?;
        let (start, end) = (region.addr(), region.addr().wrapping_add(region.len()));
        if end <= start || !self.check.passes() {
            return None;
        }
        let entry = self.store.tree.best_guess(start, end)?;
        let serves =
            |entry: Candidate<'_>| entry.covers(start, end) && entry.access().serves(access);
        // The state comes first, so that a later generation's range is never taken for this one's.
        let seen = entry.state.load();
        if !seen.expects_hazards(record.group) || !serves(entry) {
            return None;
        }
        let slot = record.free_slot(entry.ptr())?;
        // SAFETY: the slot is this thread's in this store, and `seen` takes hazards.
        let hold = unsafe { Hold::in_slot(slot, entry, seen, || entry.state.is_unchanged(seen)) }?;
        // Generations wrap around.
        if !serves(entry) {
            return None;
        }
        record.count(lookup);
        Some(hold)
    }

    /// Starts fetching what hits on `regions` will read, so that they wait for memory together and not in turn.
    pub(super) fn prefetch<'a>(regions: impl Iterator<Item = (&'a Self, Region)> + Clone) {
        for (engine, region) in regions.clone() {
            engine.store.tree.prefetch_guess(region);
        }
        for (engine, region) in regions {
            engine.store.tree.best_guess(region.addr(), region.end()).inspect(|it| it.prefetch());
        }
    }
}
