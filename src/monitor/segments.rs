//! The System V segments in which something has been cached.
//!
//! `shmdt` is given an address and no length, and other calls may have cut the segment into pieces. Only
//! `/proc` tells what it will detach, and a hook must not read that. So each miss records its piece.

use std::sync::Arc;

use crate::Region;
use crate::sync::{AcqRel, Acquire, AtomicBool, Mutex, Release, lock};
use crate::tree::{Payload, Tree, Writer};

/// Its range runs from where the segment was attached to the end of a piece.
#[derive(Default)]
struct Piece {
    detached: AtomicBool,
}

// SAFETY: it is one flag.
unsafe impl Payload for Piece {
    type Warm = ();
    type Cold = ();
}

pub(super) struct Segments {
    tree: Arc<Tree<Piece>>,
    writer: Mutex<Writer<Piece>>,
}

impl Segments {
    pub(super) fn new() -> Self {
        let tree = Arc::new(Tree::new());
        Self { writer: Mutex::new(Writer::new(tree.clone())), tree }
    }

    /// False if there is no memory.
    pub(super) fn insert(&self, extent: Region) -> bool {
        let mut writer = lock(&self.writer);
        // SAFETY: items leave only as garbage.
        unsafe { writer.remove_garbage() };
        let is_known = writer.view().find_covering(extent, |piece| {
            let is_attached = !piece.detached.load(Acquire);
            (is_attached && piece.region().addr() == extent.addr()).then_some(())
        });
        is_known.is_some()
            || writer.insert(extent, |piece| piece.detached.store(false, Release)).is_some()
    }

    /// Forgets the segment at `addr`, and tells how far its pieces reach. Async-signal-safe.
    pub(super) fn detach(&self, addr: usize) -> Option<Region> {
        self.forget(Region::new(addr, 1), |piece| piece.addr() == addr)
    }

    fn forget(&self, region: Region, is_meant: impl Fn(Region) -> bool) -> Option<Region> {
        let (guard, mut extent) = (self.tree.read(), None);
        guard.view().for_each_overlapping(region, |piece| {
            let (region, mut is_first) = (piece.region(), false);
            if is_meant(region) {
                let mark = || {
                    is_first = !piece.detached.swap(true, AcqRel);
                    is_first
                };
                // SAFETY: one call sets the flag, and it stays set.
                unsafe { guard.discard(piece, mark) };
            }
            if is_first {
                extent = Some(extent.map_or(region, |extent| region.hull(extent)));
            }
        });
        extent
    }

    /// Forgets everything, and gives the memory back.
    pub(super) fn clear(&self) {
        let mut writer = lock(&self.writer);
        self.forget(Region::EVERYTHING, |_| true);
        // SAFETY: items leave only as garbage, and this tree is searched only under read guards.
        unsafe {
            writer.remove_garbage();
            writer.free_memory();
        }
    }
}
