//! The hooked calls that are replacing pages just now.
//!
//! A hook ends the watch on its pages before the call, so that the call does not wait for the reader.
//! A miss that watched them again in between would undo that, so it looks here and lets the call pass
//! first. Nothing but that wait depends on this table.
//!
//! Async-signal-safe, all of it.

use super::recent::PackedRange;
use crate::Region;
use crate::sync::{AtomicU64, Relaxed, Release, SeqCst, fence, size};

const SLOTS: usize = size(32, 1);

/// Each slot is zero or a [`PackedRange`].
#[derive(Default)]
pub(super) struct CallsInFlight([AtomicU64; SLOTS]);

/// A call's place in the table, if there was room.
pub(super) struct Flight<'a>(Option<&'a AtomicU64>);

impl CallsInFlight {
    pub(super) fn enter(&self, pages: Region) -> Flight<'_> {
        let claim =
            |slot: &AtomicU64, word| slot.compare_exchange(0, word, Relaxed, Relaxed).is_ok();
        let word = PackedRange::new(pages).map(PackedRange::bits);
        let slot = word.and_then(|word| self.0.iter().find(|slot| claim(slot, word)));
        // Pairs with `overlaps`: the miss sees this call, or the hook sees the miss's mark on the pages.
        fence(SeqCst);
        Flight(slot)
    }

    pub(super) fn overlaps(&self, region: Region) -> bool {
        fence(SeqCst);
        self.0
            .iter()
            .any(|slot| PackedRange::from_bits(slot.load(Relaxed)).region().overlaps(region))
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        if let Some(slot) = self.0 {
            slot.store(0, Release);
        }
    }
}
