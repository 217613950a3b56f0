//! A hold on an entry: how a hit takes one, and the release path.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Arbiter, Outcome, Store, When};
use crate::Region;
use crate::entry::hazard::{HazardRecord, HazardSlot};
use crate::entry::state::Snapshot;
use crate::entry::{Candidate, Entry, EntryPtr, Reference};
use crate::os::cancel::NoCancel;
use crate::trace::Kind;

/// Tells a raw hold that points to its entry from one that points to its slot.
const REFERENCE_TAG: usize = 1;

/// Keeps an entry registered, and its store alive, until it is dropped.
pub(crate) struct Hold {
    entry: EntryPtr,
    /// `None` for a reference.
    slot: Option<NonNull<HazardSlot>>,
}

// SAFETY: any thread may empty a slot (entry rule 7), and `&Hold` only reads the entry.
unsafe impl Send for Hold {}
// SAFETY: as above.
unsafe impl Sync for Hold {}

impl From<Reference> for Hold {
    #[inline(always)]
    fn from(reference: Reference) -> Self {
        Self { entry: reference.into_ptr(), slot: None }
    }
}

impl Hold {
    /// Holds `entry` as it was `seen`: in a slot of `record` if one is free, or else by reference.
    /// A refusal leaves no trace. Generations wrap around, so check the descriptor again.
    ///
    /// # Safety
    /// `record` is this thread's in the entry's store, and `seen` is a reading of the entry that takes
    /// hazards.
    #[inline(always)]
    pub(crate) unsafe fn acquire(
        record: &HazardRecord,
        entry: Candidate<'_>,
        seen: Snapshot,
    ) -> Option<Self> {
        let Some(slot) = record.free_slot(entry.ptr()) else {
            return Reference::acquire(entry, seen).map(Self::from);
        };
        // SAFETY: the caller's promise.
        unsafe {
            Self::in_slot(slot, entry, seen, || entry.state.confirm_hazard(seen, record.group))
        }
    }

    /// # Safety
    /// As [`Self::acquire`], `slot` is that record's free one for the entry, and `confirm` is true only if
    /// [`confirm_hazard`](crate::entry::state::State::confirm_hazard) would be.
    #[inline(always)]
    pub(crate) unsafe fn in_slot(
        slot: NonNull<HazardSlot>,
        entry: Candidate<'_>,
        seen: Snapshot,
        confirm: impl FnOnce() -> bool,
    ) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            slot.as_ref().fill(entry, seen);
            // If a scan has taken this for a hold, others have acted on that, so it is one. The entry
            // was valid when it was seen, which was after the request began.
            let is_held = confirm() || !slot.as_ref().try_withdraw();
            is_held.then(|| Self { entry: entry.ptr(), slot: Some(slot) })
        }
    }

    #[inline(always)]
    pub(crate) fn entry(&self) -> Entry<'_> {
        // SAFETY: a held entry is not condemned, and so stays in its tree.
        unsafe { self.entry.as_ref() }
    }

    pub(crate) fn try_clone(&self) -> Option<Self> {
        self.share().inspect(|_| note(Kind::Share, self.entry()))
    }

    /// The same hold as a counted reference, if there can be one more.
    pub(crate) fn by_reference(self) -> Self {
        let Some((slot, reference)) = self.slot.and_then(|slot| Some((slot, self.share()?))) else {
            return self;
        };
        let old = ManuallyDrop::new(self);
        // Not `let_go`, which could leave a release in the trace.
        // SAFETY: the old hold is given up here. It owns a reference if its slot was promoted, and the new one
        // makes that a spare.
        let _ =
            unsafe { slot.as_ref().empty().then(|| Reference::from_ptr(old.entry).try_release()) };
        reference
    }

    fn share(&self) -> Option<Self> {
        // SAFETY: this is a hold.
        unsafe { Reference::share(self.entry()) }.map(Self::from)
    }

    pub(crate) fn has_lost_pages(&self) -> bool {
        let (entry, watch) = (self.entry(), &Store::of(self.entry()).watch);
        if !watch.fast_path_check().is_forked() {
            let _no_cancel = NoCancel::new();
            // Its answer is about unmaps that have yet to return.
            let _ = watch.catch_up(Region::new(0, 0));
        }
        entry.state.load().is_gone()
    }

    /// Retires the entry, and lets go. The result is its budget, which announces `outcome`.
    pub(crate) fn revoke(self, outcome: Arc<Outcome>) -> Arc<dyn Arbiter> {
        let budget = Store::of(self.entry()).budget.clone();
        note(Kind::Revoke, self.entry());
        budget.revoke(self.entry(), outcome);
        budget
    }

    /// Lets go of a hold that was taken by mistake. That calls no registrar, since a hit promises not to.
    #[inline(always)]
    pub(crate) fn keep_if(self, is_right: bool) -> Option<Self> {
        if is_right {
            return Some(self);
        }
        self.release_later();
        None
    }

    #[inline(always)]
    pub(crate) fn release_later(self) {
        // SAFETY: the hold is not dropped.
        unsafe { ManuallyDrop::new(self).let_go(When::Later) };
    }

    /// Once the hold is gone the store may be too, so letting go is the last step of each branch.
    ///
    /// # Safety
    /// The hold is not used again.
    #[inline(always)]
    unsafe fn let_go(&self, deregister: When) {
        // SAFETY: the hold keeps its record alive until the slot is empty. It owns a reference if it
        // has no slot, or a promoted one.
        unsafe {
            if let Some(slot) = self.slot {
                HazardRecord::around(slot).clock.stamp(&self.entry());
                if !slot.as_ref().empty() {
                    return;
                }
            }
            release(Reference::from_ptr(self.entry), deregister);
        }
    }

    #[inline(always)]
    pub(crate) fn into_raw(self) -> NonNull<()> {
        let hold = ManuallyDrop::new(self);
        match hold.slot {
            Some(slot) => slot.cast(),
            None => hold.entry.as_raw().map_addr(|addr| addr | REFERENCE_TAG),
        }
    }

    /// # Safety
    /// `raw` came from [`Self::into_raw`], and only one hold that is made from it is dropped.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(raw: NonNull<()>) -> Self {
        let slot = (raw.addr().get() & REFERENCE_TAG == 0).then_some(raw.cast::<HazardSlot>());
        let entry = match slot {
            // SAFETY: the hold keeps its slot alive.
            Some(slot) => unsafe { slot.as_ref() }.entry(),
            None => raw.as_ptr().map_addr(|addr| addr & !REFERENCE_TAG),
        };
        // SAFETY: either way this is the held entry, which is not null.
        Self { entry: unsafe { EntryPtr::from_raw(entry).unwrap_unchecked() }, slot }
    }
}

impl Drop for Hold {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { self.let_go(When::Now) };
    }
}

/// `extern "C"` tells callers that it does not unwind, so that they need no frame of their own.
#[cold]
#[inline(never)]
#[cfg(not(pincache_loom))]
#[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
extern "C" fn release(reference: Reference, deregister: When) {
    // Only a fault of the library's own can get here, and that is no reason to abort.
    let step = std::panic::AssertUnwindSafe(|| release_reference(reference, deregister));
    let _ = std::panic::catch_unwind(step).map_err(std::mem::forget);
}

// A model fails by unwinding.
#[cfg(pincache_loom)]
use release_reference as release;

#[inline(always)]
fn release_reference(reference: Reference, deregister: When) {
    note(Kind::Release, reference.entry());
    Store::of(reference.entry()).hazards.clock.stamp(&reference.entry());
    if let Err(last) = reference.try_release() {
        Store::of(last.entry()).budget.clone().release(last, deregister);
    }
}

#[inline(always)]
fn note(kind: Kind, entry: Entry<'_>) {
    Store::of(entry).trace.inspect(|trace| trace.mark(kind, entry.id()));
}
