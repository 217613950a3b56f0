//! The fields of an entry. The [rules](super) say who may touch each.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, atomic as unmodelled};

use super::descriptor::{Descriptor, Identity};
use super::state::{GENERATION_BITS, Lifetime, Snapshot, State};
use super::tracker::Tracker;
use crate::sync::{AcqRel, Acquire, AtomicU32, AtomicU64, Relaxed, SharedCell};
use crate::tree::{self, ItemPtr, ItemRef, Payload};
use crate::{Access, Memory, Region};

pub(crate) type Entry<'a> = ItemRef<'a, Registered>;
pub(crate) type Candidate<'a> = tree::Candidate<'a, Registered>;
pub(crate) type EntryPtr = ItemPtr<Registered>;

/// In an entry's terms: its device's ordinal, and the logarithm of the alignment to which its range is padded.
const DEVICE: u32 = 0xFFFF << 4;
const PADDING: u32 = 63 << 21;
/// It was too large to be cached when it was charged. Only the holder of the budget's lock sets this.
const OVERSIZE: u32 = 1 << 27;
const _: () = assert!((DEVICE | PADDING | OVERSIZE) & !Access::SPARE_BITS == 0);

/// A registrar's handle, or a pointer to it if it is larger.
#[derive(Clone, Copy)]
pub(crate) struct HandleWord(pub(crate) MaybeUninit<*mut ()>);

// SAFETY: every registrar's handles are `Send + Sync`.
unsafe impl Send for HandleWord {}

impl Default for HandleWord {
    fn default() -> Self {
        Self(MaybeUninit::uninit())
    }
}

/// The part that a hit and its release touch. With the range it takes half a cache line.
#[derive(Default)]
pub(crate) struct Registered {
    pub(crate) state: State,
    /// The access, and in its spare bits the device and the padding.
    terms: AtomicU32,
    /// The low half of the [`Clock`](super::clock::Clock)'s reading at the last release.
    pub(super) used: unmodelled::AtomicU32,
}

#[derive(Default)]
pub(crate) struct Cold {
    pub(crate) older: SharedCell<Option<EntryPtr>>,
    pub(crate) newer: SharedCell<Option<EntryPtr>>,
    allocation_id: AtomicU64,
    /// Null, or from `Arc::into_raw`. The `TRACKED` flag publishes it.
    tracker: unmodelled::AtomicPtr<Tracker>,
}

// SAFETY: the parts have integers and optional pointers, and a state word of zero takes no hold.
unsafe impl Payload for Registered {
    type Warm = SharedCell<HandleWord>;
    type Cold = Cold;

    unsafe fn clear(cold: &Cold) {
        let tracker = cold.tracker.load(Relaxed);
        if !tracker.is_null() {
            cold.tracker.store(ptr::null_mut(), Relaxed);
            // SAFETY: it came from `track`, and only an `Entry` can borrow it (rule 6).
            drop(unsafe { Arc::from_raw(tracker) });
        }
    }

    #[cfg(pincache_loom)]
    fn zero(&self) {
        self.state.zero();
    }
}

impl Drop for Cold {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the entry any more.
        unsafe { Registered::clear(self) };
    }
}

/// Async-signal-safe.
impl Candidate<'_> {
    #[inline(always)]
    pub(crate) fn access(self) -> Access {
        Access::from_stored(self.terms.load(Relaxed) & !Access::SPARE_BITS)
    }

    /// Whether its range and its access would do for a request.
    #[inline(always)]
    pub(crate) fn serves(self, region: Region, access: Access) -> bool {
        // `serves` ignores the spare bits.
        self.covers(region) && Access::from_stored(self.terms.load(Relaxed)).serves(access)
    }

    /// Whether its key reaches just these bytes, with just these rights.
    pub(crate) fn is_exactly(self, region: Region, access: Access) -> bool {
        self.region() == region && self.registered() == region && self.access() == access
    }

    /// What the registrar is given. The entry serves, and hears of changes to, only its own `region`.
    #[inline]
    pub(crate) fn registered(self) -> Region {
        match (self.terms.load(Relaxed) & PADDING) >> PADDING.trailing_zeros() {
            0 => self.region(),
            shift => self.region().whole_pages(1 << shift).unwrap_or(self.region()),
        }
    }

    pub(crate) fn identity(self, state: Snapshot) -> Option<Identity> {
        state.is_device().then(|| Identity {
            device: (self.terms.load(Relaxed) >> DEVICE.trailing_zeros()) as u16,
            id: self.cold().allocation_id.load(Relaxed),
        })
    }

    /// `state` is a reading of this entry's word, which the caller usually has already.
    pub(crate) fn descriptor(self, state: Snapshot) -> Descriptor {
        Descriptor { region: self.region(), access: self.access(), identity: self.identity(state) }
    }
}

impl<'a> Entry<'a> {
    /// Starts a new generation, which is pending and has one reference.
    ///
    /// # Safety
    /// The tree's writer is inserting the entry.
    pub(super) unsafe fn begin(self, descriptor: Descriptor, alignment: usize, lifetime: Lifetime) {
        // Relaxed throughout: the state word, written last, publishes the descriptor (rule 2).
        let mut terms =
            descriptor.access.bits() | alignment.trailing_zeros() << PADDING.trailing_zeros();
        if let Some(Identity { device, id }) = descriptor.identity {
            terms |= u32::from(device) << DEVICE.trailing_zeros();
            self.cold().allocation_id.store(id, Relaxed);
        }
        self.terms.store(terms, Relaxed);
        let fits_slot = self.ptr().as_raw().addr().get() as u64 & GENERATION_BITS == 0
            && self.region().addr() != 0;
        // SAFETY: the caller's promise.
        unsafe {
            self.state.begin(lifetime, descriptor.identity.is_some(), fits_slot, self.wipes())
        };
    }

    /// No other entry that is in a tree has the same.
    pub(crate) fn id(self) -> usize {
        self.ptr().as_raw().addr().get()
    }

    #[inline]
    pub(crate) fn is_oversize(self) -> bool {
        self.terms.load(Relaxed) & OVERSIZE != 0
    }

    /// For an entry that is pending, and has not been charged.
    pub(crate) fn set_oversize(self) {
        self.terms.fetch_or(OVERSIZE, Relaxed);
    }

    pub(crate) fn memory(self) -> Memory {
        match self.identity(self.state.load()) {
            Some(identity) => Memory::Device(identity.device.into()),
            None => Memory::Host,
        }
    }

    /// The tracker, if `state` shows that there is one. Async-signal-safe.
    pub(crate) fn tracker(self, state: Snapshot) -> Option<&'a Tracker> {
        // SAFETY: it is null or a counted `Arc`, which is dropped only with the entry (rule 6).
        state.is_tracked().then(|| unsafe { self.cold().tracker.load(Acquire).as_ref() })?
    }

    /// Gives the entry `new` as its tracker, unless it has one, and returns the one that it has.
    ///
    /// # Safety
    /// The entry is pending, so that its condemnation is still to come and will close the tracker.
    #[cfg_attr(not(feature = "key-table"), expect(dead_code))]
    pub(crate) unsafe fn track(self, new: Tracker) -> Arc<Tracker> {
        let new = Arc::into_raw(Arc::new(new)).cast_mut();
        let installed = self.cold().tracker.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire);
        // SAFETY: both pointers come from `Arc::into_raw`, and the entry keeps its own count.
        let tracker = unsafe {
            let kept = installed.map_or_else(|first| first, |_| new);
            if kept != new {
                drop(Arc::from_raw(new));
            }
            Arc::increment_strong_count(kept);
            Arc::from_raw(kept)
        };
        // A report that came before the tracker could not say which pages went.
        if self.state.set_tracked().is_gone() {
            tracker.revoke();
        }
        tracker
    }
}
