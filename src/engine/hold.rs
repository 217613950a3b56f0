//! A hold on an entry, and the release path.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::Engine;
use super::lanes::{Lane, Slot};
use crate::index::EntryRef;

const SHARED_TAG: usize = 1;

/// Keeps an entry registered, and its engine alive, until it is dropped.
pub(crate) struct Hold {
    entry: EntryRef,
    /// `None` for a hold in the shared count.
    slot: Option<NonNull<Slot>>,
}

// SAFETY: any thread may empty a slot, and `&Hold` only reads the entry.
unsafe impl Send for Hold {}
// SAFETY: as above.
unsafe impl Sync for Hold {}

impl Hold {
    /// Takes over a hold that is already in the shared count.
    #[inline(always)]
    pub(super) fn shared(entry: EntryRef) -> Self {
        Self { entry, slot: None }
    }

    /// Holds whatever entry is at `entry` now, if it takes slot holds: in a slot if the lane has one
    /// free, else in the shared count. The caller must check its key again.
    #[inline(always)]
    pub(super) fn in_lane(lane: &Lane, entry: EntryRef) -> Option<Self> {
        let Some(slot) = lane.free_slot(entry) else {
            return entry.state.try_overflow_hold().then(|| Self::shared(entry));
        };
        slot.fill(entry);
        // Even a refused slot is released properly, since a scan may have converted it.
        let hold = Self { entry, slot: Some(lane.point_at(slot)) };
        entry.state.confirm_slot_hold(lane.group).then_some(hold)
    }

    /// Holds whatever entry is at `entry` now, if it is usable. The caller must check its key again.
    pub(super) fn in_count(entry: EntryRef) -> Option<Self> {
        entry.state.try_hold(false).then(|| Self::shared(entry))
    }

    #[inline(always)]
    pub(crate) fn entry(&self) -> &EntryRef {
        &self.entry
    }

    #[inline(always)]
    pub(crate) fn into_raw(self) -> NonNull<()> {
        let hold = ManuallyDrop::new(self);
        match hold.slot {
            Some(slot) => slot.cast(),
            None => hold.entry.as_non_null().map_addr(|addr| addr | SHARED_TAG),
        }
    }

    /// # Safety
    /// `raw` came from [`Self::into_raw`], and only one hold that is made from it is dropped.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(raw: NonNull<()>) -> Self {
        let slot = (raw.addr().get() & SHARED_TAG == 0).then_some(raw.cast::<Slot>());
        let entry = match slot {
            // SAFETY: the hold keeps its slot alive.
            Some(slot) => unsafe { slot.as_ref() }.entry(),
            None => raw.as_ptr().map_addr(|addr| addr & !SHARED_TAG),
        };
        // SAFETY: either way this is the held entry, which is not null.
        let entry = unsafe { EntryRef::from_ptr(entry).unwrap_unchecked() };
        Self { entry, slot }
    }
}

impl Drop for Hold {
    /// Once the hold is gone the cache may be too, so letting go is the last step of each branch.
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            // SAFETY: the hold keeps its lane alive, until the slot is empty.
            unsafe {
                Lane::around(slot).clock.stamp(&self.entry);
                if !slot.as_ref().empty() {
                    return;
                }
            }
        }
        release_shared(self.entry);
    }
}

#[inline(never)]
fn release_shared(entry: EntryRef) {
    let engine = Engine::of(&entry);
    engine.lanes.clock.stamp(&entry);
    if entry.state.try_release() {
        return;
    }
    if !engine.is_forked() {
        // This release may be what frees the engine, so the books need a reference of their own.
        let books = engine.books.clone();
        books.lock().release(entry);
    }
}
