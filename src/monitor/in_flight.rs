//! The hooked calls that are replacing pages just now.
//!
//! A hook ends the watch on its pages before the call, so that the call does not wait for the reader.
//! A miss that watched them again in between would undo that, so it looks here and lets the call pass
//! first. Nothing but that wait depends on this table, so it may overflow. A [retreat](super::retreat)
//! has a place of its own, since soundness depends on that being seen.
//!
//! Async-signal-safe, all of it.

use super::recent::PackedRange;
use crate::Region;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release, SeqCst, fence, size};

const SLOTS: usize = size(32, 1);

/// For a retreat whose range is too long to pack.
const EVERYWHERE: u64 = u64::MAX;

/// Each word is zero or a [`PackedRange`].
#[derive(Default)]
pub(super) struct CallsInFlight {
    slots: [AtomicU64; SLOTS],
    retreat: AtomicU64,
}

/// A call's place in the table, if there was room.
pub(super) struct Flight<'a>(Option<&'a AtomicU64>);

impl CallsInFlight {
    pub(super) fn enter(&self, pages: Region) -> Flight<'_> {
        let claim =
            |slot: &AtomicU64, word| slot.compare_exchange(0, word, Relaxed, Relaxed).is_ok();
        let word = PackedRange::new(pages).map(PackedRange::bits);
        let slot = word.and_then(|word| self.slots.iter().find(|slot| claim(slot, word)));
        // Pairs with the fence in `overlaps`: the miss sees this call, or the hook sees the miss's mark on the pages.
        fence(SeqCst);
        Flight(slot)
    }

    /// `None` while another is under way.
    pub(super) fn enter_retreat(&self, extent: Region) -> Option<Flight<'_>> {
        let word = PackedRange::new(extent).map_or(EVERYWHERE, PackedRange::bits);
        self.retreat.compare_exchange(0, word, Acquire, Relaxed).ok()?;
        // Pairs with `is_retreating`: a watcher sees this retreat, or the retreat sees its record.
        fence(SeqCst);
        Some(Flight(Some(&self.retreat)))
    }

    pub(super) fn is_retreating(&self, region: Region) -> bool {
        fence(SeqCst);
        let word = self.retreat.load(Acquire);
        word == EVERYWHERE || PackedRange::from_bits(word).region().overlaps(region)
    }

    /// A call or a retreat.
    pub(super) fn overlaps(&self, region: Region) -> bool {
        let range = |slot: &AtomicU64| PackedRange::from_bits(slot.load(Relaxed)).region();
        self.is_retreating(region) || self.slots.iter().any(|slot| range(slot).overlaps(region))
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        if let Some(slot) = self.0 {
            slot.store(0, Release);
        }
    }
}
