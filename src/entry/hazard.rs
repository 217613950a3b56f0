//! Hazard pointers: how a hit holds an entry without writing to anything shared.
//!
//! Each thread has a record of slots in each cache. A hit writes the entry into a slot and then checks
//! that the entry is still valid. A release empties the slot. Three things differ from Michael's scheme:
//!
//! - A scan does not come back later for an entry that it finds in use. It *promotes* the slot: it
//!   adds a reference to the entry, and marks the slot. The release swaps the slot, so it either sees
//!   the mark and drops that reference, or comes first and makes the marking fail.
//! - A scan reads few slots. An entry has a short run of slots in each record, and its state word says
//!   which groups of threads have used it.
//! - A slot also has the entry's generation. A scan passes over a slot that was meant for an earlier
//!   one, so a hit that is about to be refused is never taken for a holder.
//!
//! Async-signal-safe, but for making and dropping records and finding a thread's own.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::clock::Clock;
use super::payload::{Candidate, Entry, EntryPtr};
use super::state::{GENERATION_BITS, Groups, Snapshot};
use super::thread_id::{self, FIRST_ID, MAX_THREADS};
use crate::sync::{
    AcqRel, Acquire, AtomicPtr, Counter, Relaxed, Release, SeqCst, SharedCell, cold_path, fill,
    seq_cst, size, try_box,
};
use crate::tree::ITEM_ALIGN;

/// So many that an entry's first slot is seldom another's. Looking further costs a mispredicted branch.
const SLOTS: usize = size(1024, 1);
const WAYS: usize = size(4, 1);
const PROMOTED: usize = 1;

/// What a slot has while it holds `entry` as it was `seen`.
#[inline(always)]
fn tagged(entry: EntryPtr, seen: Snapshot) -> *mut () {
    entry.as_raw().as_ptr().wrapping_byte_add(seen.generation() as usize)
}

/// Null, or an entry with its generation and perhaps the `PROMOTED` mark.
pub(crate) struct HazardSlot(seq_cst::AtomicPtr<()>);

impl HazardSlot {
    #[inline(always)]
    fn is_free(&self) -> bool {
        self.0.load(Relaxed).is_null()
    }

    /// `SeqCst`: see [`State::confirm_hazard`](super::state::State::confirm_hazard).
    ///
    /// # Safety
    /// The slot is free and is this thread's, and `seen` takes hazards.
    #[inline(always)]
    pub(crate) unsafe fn fill(&self, entry: Candidate<'_>, seen: Snapshot) {
        self.0.swap(tagged(entry.ptr(), seen), SeqCst);
    }

    /// Undoes [`Self::fill`], unless a scan has promoted the slot. Acquire pairs with the mark.
    ///
    /// # Safety
    /// The caller has just filled it.
    #[inline(always)]
    #[must_use]
    pub(crate) unsafe fn try_withdraw(&self) -> bool {
        cold_path();
        let plain = self.0.load(Relaxed).map_addr(|addr| addr & !PROMOTED);
        self.0.compare_exchange(plain, ptr::null_mut(), AcqRel, Acquire).is_ok()
    }

    /// Tells whether the slot had been promoted, so that the caller now has a reference.
    ///
    /// Release shows a scan that the holder is done with the handle. Acquire pairs with the mark.
    ///
    /// # Safety
    /// The caller has the hold that is in the slot, and gives it up.
    #[inline(always)]
    #[must_use]
    pub(crate) unsafe fn empty(&self) -> bool {
        self.0.swap(ptr::null_mut(), AcqRel).addr() & PROMOTED != 0
    }

    #[inline(always)]
    pub(crate) fn entry(&self) -> *mut () {
        let tags = PROMOTED | GENERATION_BITS as usize;
        self.0.load(Relaxed).map_addr(|addr| addr & !tags)
    }
}

/// What is counted on the lock-free paths, by each thread for itself.
#[derive(Clone, Copy)]
pub(crate) enum Lookup {
    Hit,
    Found,
    NotFound,
}

/// One thread's slots in one cache. Aligned so that a slot can find its record.
#[repr(C, align(16384))]
pub(crate) struct HazardRecord {
    slots: [HazardSlot; SLOTS + WAYS - 1],
    pub(crate) group: Groups,
    /// The same, or none while there is a stray, so that no fast hit succeeds until that is released.
    fast_group: SharedCell<Groups>,
    /// A raw hold that a fast hit took by mistake, and left for the general one to release.
    stray: SharedCell<Option<NonNull<()>>>,
    lookups: [Counter; 3],
    /// The budget's, which a release would otherwise have to look up far from the entry.
    pub(crate) clock: Arc<Clock>,
}

const _: () = assert!(size_of::<HazardRecord>() == align_of::<HazardRecord>());

impl HazardRecord {
    /// # Safety
    /// `slot` came from [`Self::free_slot`], and its record is alive for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn around<'a>(slot: NonNull<HazardSlot>) -> &'a Self {
        // SAFETY: the caller's promise, and the record's alignment. `create` has exposed it.
        unsafe { &*ptr::with_exposed_provenance(slot.addr().get() & !(align_of::<Self>() - 1)) }
    }

    #[inline(always)]
    fn slots_for(&self, entry: EntryPtr) -> &[HazardSlot] {
        &self.slots[entry.as_raw().addr().get() / ITEM_ALIGN % SLOTS..][..WAYS]
    }

    /// An empty slot in which a scan for `entry` will look.
    #[inline(always)]
    pub(crate) fn free_slot(&self, entry: EntryPtr) -> Option<NonNull<HazardSlot>> {
        let slots = self.slots_for(entry);
        let slot = if slots[0].is_free() {
            &slots[0]
        } else {
            cold_path();
            slots[1..].iter().find(|slot| slot.is_free())?
        };
        Some(slot.into())
    }

    /// Whether a scan of the entry that was `seen` will look here, and there is no stray.
    ///
    /// # Safety
    /// The record is this thread's.
    #[inline(always)]
    pub(crate) unsafe fn allows_fast_hit(&self, seen: Snapshot) -> bool {
        // SAFETY: only the record's thread uses the cell.
        seen.has_group(unsafe { self.fast_group.get() })
    }

    /// # Safety
    /// The record is this thread's, and has no stray.
    #[inline(always)]
    pub(crate) unsafe fn leave_stray(&self, hold: NonNull<()>) {
        // SAFETY: only the record's thread uses the cells.
        unsafe {
            self.stray.set(Some(hold));
            self.fast_group.set(Groups::NONE);
        }
    }

    /// # Safety
    /// The record is this thread's.
    #[inline(always)]
    pub(crate) unsafe fn take_stray(&self) -> Option<NonNull<()>> {
        // SAFETY: only the record's thread uses the cells.
        unsafe {
            let stray = self.stray.get()?;
            cold_path();
            self.stray.set(None);
            self.fast_group.set(self.group);
            Some(stray)
        }
    }

    #[inline(always)]
    pub(crate) fn count(&self, lookup: Lookup) {
        self.lookups[lookup as usize].bump();
    }
}

/// The records of one cache.
pub(crate) struct HazardRecords {
    /// By [`thread_id::current`]. The places of threads with no id stay null.
    by_thread: [AtomicPtr<HazardRecord>; FIRST_ID + MAX_THREADS],
    /// One more than the highest id that has a record.
    len: seq_cst::AtomicU64,
    pub(crate) clock: Arc<Clock>,
}

impl HazardRecords {
    /// Makes them in place, since they are too large for a small stack.
    ///
    /// # Safety
    /// `place` is writable.
    pub(crate) unsafe fn init(place: *mut Self, clock: Arc<Clock>) {
        // SAFETY: the caller's promise.
        unsafe {
            fill(&raw mut (*place).by_thread, || AtomicPtr::new(ptr::null_mut()));
            (&raw mut (*place).len).write(seq_cst::AtomicU64::new(0));
            (&raw mut (*place).clock).write(clock);
        }
    }

    /// This thread's record, if it has one already and is not inside a callback.
    #[inline(always)]
    pub(crate) fn own(&self) -> Option<&HazardRecord> {
        // SAFETY: there is a place for each value. A record is freed only with `self`, and only the id's
        // owner writes the pointer.
        unsafe { self.by_thread.get_unchecked(thread_id::current()).load(Relaxed).as_ref() }
    }

    /// `None` if there is no id or no memory for one. The thread then counts references.
    pub(crate) fn own_or_new(&self) -> Option<&HazardRecord> {
        self.own().or_else(|| self.create())
    }

    #[cold]
    fn create(&self) -> Option<&HazardRecord> {
        let id = thread_id::claim()?;
        let place = &self.by_thread[FIRST_ID + id];
        // The id's last owner may have left a record.
        if place.load(Relaxed).is_null() {
            let slot = || HazardSlot(seq_cst::AtomicPtr::new(ptr::null_mut()));
            // SAFETY: it writes each field.
            let record = unsafe {
                try_box(|new: *mut HazardRecord| {
                    fill(&raw mut (*new).slots, slot);
                    (&raw mut (*new).group).write(Groups::of_thread(id));
                    (&raw mut (*new).fast_group).write(SharedCell::new(Groups::of_thread(id)));
                    (&raw mut (*new).stray).write(SharedCell::new(None));
                    (&raw mut (*new).lookups).write(Default::default());
                    (&raw mut (*new).clock).write(self.clock.clone());
                })
            }?;
            let record = Box::into_raw(record);
            record.expose_provenance();
            place.store(record, Release);
            // `SeqCst` here and in `in_groups`, so that a scan that must see a slot sees its record.
            self.len.fetch_max(id as u64 + 1, SeqCst);
        }
        self.own()
    }

    fn in_groups(&self, groups: Groups) -> impl Iterator<Item = &HazardRecord> {
        groups
            .iter()
            .flat_map(|group| (group..self.len.load(SeqCst) as usize).step_by(Groups::COUNT))
            // SAFETY: a record is freed only with `self`.
            .filter_map(|id| unsafe { self.by_thread[FIRST_ID + id].load(Acquire).as_ref() })
    }

    /// The slots of `groups` that have `entry` as it was `seen`, promoted or not.
    fn slots_holding(
        &self,
        entry: Entry<'_>,
        seen: Snapshot,
        groups: Groups,
    ) -> impl Iterator<Item = &HazardSlot> {
        let (entry, value) = (entry.ptr(), tagged(entry.ptr(), seen).addr());
        self.in_groups(groups)
            .flat_map(move |record| record.slots_for(entry))
            .filter(move |slot| slot.0.load(SeqCst).addr() & !PROMOTED == value)
    }

    /// Turns the slots of the groups in `seen` that hold `entry` into references.
    ///
    /// # Safety
    /// The caller has the budget's lock, and `seen` is a reading of `entry` from under it. The entry
    /// is in the LRU, or the caller goes on to retire it.
    pub(crate) unsafe fn promote(&self, entry: Entry<'_>, seen: Snapshot) {
        let plain = tagged(entry.ptr(), seen);
        let marked = plain.map_addr(|addr| addr | PROMOTED);
        self.slots_holding(entry, seen, seen.groups()).for_each(|slot| {
            // SAFETY: the caller's promise, and a condemned entry has no groups. The count goes up
            // first, because the holder may drop it as soon as it sees the mark.
            unsafe {
                entry.state.add_reference();
                if slot.0.compare_exchange(plain, marked, AcqRel, Acquire).is_err() {
                    entry.state.remove_reference();
                }
            }
        });
    }

    /// Whether the entry had a reference in `seen`, or a slot of `groups` has it now. That may be a
    /// hit that is about to be refused, so nothing may be refused on this alone.
    pub(crate) fn is_held(&self, entry: Entry<'_>, seen: Snapshot, groups: Groups) -> bool {
        seen.references() > 0
            || self.slots_holding(entry, seen, groups).next().is_some()
            // A holder may have been cloned, and have left its slot, since `seen`.
            || entry.state.load().references() > 0
    }

    pub(crate) fn total(&self, lookup: Lookup) -> u64 {
        self.in_groups(Groups::ALL).map(|record| record.lookups[lookup as usize].get()).sum()
    }
}

impl Drop for HazardRecords {
    fn drop(&mut self) {
        for record in self.by_thread.iter().map(|record| record.load(Acquire)) {
            if !record.is_null() {
                // SAFETY: `create` made it from a box, and no hold outlives its store.
                drop(unsafe { Box::from_raw(record) });
            }
        }
    }
}
