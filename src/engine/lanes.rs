//! Slot holds: how a hit holds an entry without writing to anything shared.
//!
//! Each thread has a *lane* in each cache. A hit writes the entry into a slot of its lane, and a
//! release empties the slot, on any thread. Whoever needs to know if an entry is held *converts* its
//! slot holds: it adds one to the shared count and marks the slot. The release swaps the slot, so it
//! either sees the mark and drops that count, or comes first and makes the marking fail.
//!
//! An entry has one set of slots in each lane, and its state word says which groups of threads have
//! used it. So a scan reads one cache line for each thread that may hold it, and no others.

use std::array;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::lru::Clock;
use super::seat::{self, SEATS};
use crate::index::state::Groups;
use crate::index::{Entry, EntryRef};
use crate::sync::{AcqRel, Acquire, AtomicPtr, AtomicUsize, Counter, Relaxed, SeqCst, size};

const SETS: usize = size(64, 1);
const WAYS: usize = size(4, 1);
const CONVERTED: usize = 1;

/// Null, or an entry with or without the `CONVERTED` bit. Only the lane's thread fills it.
pub(super) struct Slot(AtomicPtr<()>);

impl Slot {
    /// `SeqCst`: see [`State::confirm_slot_hold`](crate::index::state::State::confirm_slot_hold).
    #[inline(always)]
    pub(super) fn fill(&self, entry: EntryRef) {
        self.0.swap(entry.as_ptr(), SeqCst);
    }

    /// Tells whether the hold had been converted, so that the caller now has a shared one.
    ///
    /// Release shows a scan that the holder is done with the handle. Acquire pairs with the mark.
    #[inline(always)]
    #[must_use]
    pub(super) fn empty(&self) -> bool {
        self.0.swap(ptr::null_mut(), AcqRel).addr() & CONVERTED != 0
    }

    #[inline(always)]
    pub(super) fn entry(&self) -> *mut () {
        self.0.load(Relaxed).map_addr(|addr| addr & !CONVERTED)
    }

    fn holds(&self, entry: EntryRef) -> bool {
        self.0.load(SeqCst) == entry.as_ptr()
    }
}

/// What is counted on the lock-free paths.
#[derive(Clone, Copy)]
pub(super) enum Event {
    Hit,
    Found,
    NotFound,
}

type Events = [Counter; 3];

/// Aligned so that a slot can find its lane.
#[repr(C, align(4096))]
pub(super) struct Lane {
    sets: [[Slot; WAYS]; SETS],
    pub(super) group: Groups,
    events: Events,
    /// The cache's, which a release would otherwise have to look up in a cold part of the entry.
    pub(super) clock: Arc<Clock>,
}

const _: () = assert!(size_of::<Lane>() == align_of::<Lane>());

impl Lane {
    /// A pointer to `slot`, which is one of this lane's, for [`Self::around`].
    #[inline(always)]
    pub(super) fn point_at(&self, slot: &Slot) -> NonNull<Slot> {
        NonNull::from(self).cast().with_addr(NonNull::from(slot).addr())
    }

    /// # Safety
    /// `slot` came from [`Self::point_at`], and its lane is alive for `'a`.
    #[inline(always)]
    pub(super) unsafe fn around<'a>(slot: NonNull<Slot>) -> &'a Self {
        // SAFETY: the caller's promise, and the lane's alignment.
        unsafe { slot.byte_sub(slot.addr().get() % align_of::<Self>()).cast().as_ref() }
    }

    #[inline(always)]
    fn set_of(&self, entry: EntryRef) -> &[Slot; WAYS] {
        &self.sets[entry.as_ptr().addr() / size_of::<Entry>() % SETS]
    }

    #[inline(always)]
    pub(super) fn free_slot(&self, entry: EntryRef) -> Option<&Slot> {
        self.set_of(entry).iter().find(|slot| slot.0.load(Relaxed).is_null())
    }

    #[inline(always)]
    pub(super) fn count(&self, event: Event) {
        self.events[event as usize].bump();
    }
}

pub(super) struct Lanes {
    by_seat: [AtomicPtr<Lane>; SEATS],
    /// One more than the highest seat that has a lane.
    seats_in_use: AtomicUsize,
    /// For threads without a lane.
    shared_events: CachePadded<Events>,
    pub(super) clock: Arc<Clock>,
}

impl Lanes {
    pub(super) fn new(clock: Arc<Clock>) -> Self {
        Self {
            by_seat: array::from_fn(|_| AtomicPtr::new(ptr::null_mut())),
            seats_in_use: AtomicUsize::new(0),
            shared_events: CachePadded::default(),
            clock,
        }
    }

    /// `SeqCst` here and in `create`, so that a scan that must see a slot also sees its lane.
    #[inline(always)]
    fn at(&self, seat: usize) -> Option<&Lane> {
        // SAFETY: a lane is freed only with `self`.
        unsafe { self.by_seat.get(seat)?.load(SeqCst).as_ref() }
    }

    /// This thread's lane, if it has one already and is not inside a callback.
    #[inline(always)]
    pub(super) fn mine(&self) -> Option<&Lane> {
        self.at(seat::current())
    }

    pub(super) fn mine_or_new(&self) -> Option<&Lane> {
        self.mine().or_else(|| self.create(seat::take()))
    }

    #[cold]
    fn create(&self, seat: usize) -> Option<&Lane> {
        let place = self.by_seat.get(seat)?;
        // The seat's last owner may have left a lane.
        if place.load(Acquire).is_null() {
            let lane = Box::new(Lane {
                sets: array::from_fn(|_| array::from_fn(|_| Slot(AtomicPtr::new(ptr::null_mut())))),
                group: Groups::of_seat(seat),
                events: Events::default(),
                clock: self.clock.clone(),
            });
            place.store(Box::into_raw(lane), SeqCst);
            self.seats_in_use.fetch_max(seat + 1, SeqCst);
        }
        self.at(seat)
    }

    fn slots_holding(&self, entry: EntryRef, groups: Groups) -> impl Iterator<Item = &Slot> {
        groups
            .iter()
            .flat_map(|group| (group..self.seats_in_use.load(SeqCst)).step_by(Groups::COUNT))
            .filter_map(|seat| self.at(seat))
            .flat_map(move |lane| lane.set_of(entry))
            .filter(move |slot| slot.holds(entry))
    }

    /// Turns the slot holds of `groups` into shared holds. Call it under the ledger's lock.
    pub(super) fn convert(&self, entry: EntryRef, groups: Groups) {
        let marked = entry.as_ptr().map_addr(|addr| addr | CONVERTED);
        self.slots_holding(entry, groups).for_each(|slot| {
            entry.state.adopt_hold();
            if slot.0.compare_exchange(entry.as_ptr(), marked, AcqRel, Acquire).is_err() {
                entry.state.disown_hold();
            }
        });
    }

    /// Whether the entry was held just now. It writes nothing, and decides nothing.
    pub(super) fn is_held(&self, entry: EntryRef) -> bool {
        let state = entry.state.load();
        state.shared_holds() > 0 || self.slots_holding(entry, state.groups()).next().is_some()
    }

    pub(super) fn count(&self, event: Event) {
        match self.mine() {
            Some(lane) => lane.count(event),
            None => self.shared_events[event as usize].bump_shared(),
        }
    }

    pub(super) fn total(&self, event: Event) -> u64 {
        let lanes = (0..self.seats_in_use.load(SeqCst)).filter_map(|seat| self.at(seat));
        let all = lanes.map(|lane| &lane.events).chain([&*self.shared_events]);
        all.map(|events| events[event as usize].get()).sum()
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        for lane in
            self.by_seat.iter().map(|lane| lane.load(Acquire)).filter(|lane| !lane.is_null())
        {
            // SAFETY: `create` made it from a box, and no hold outlives the engine.
            drop(unsafe { Box::from_raw(lane) });
        }
    }
}
