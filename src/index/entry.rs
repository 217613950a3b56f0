//! An entry of the VMA tree, and who may touch which of its fields.
//!
//! 1. **Memory.** An entry's memory belongs to its [`Tree`](super::Tree), and is recycled but not
//!    freed while the tree lives. So an [`EntryRef`] stays safe to read, though it may come to mean
//!    another entry. It keeps its meaning under a hold, under the writer's lock, or in a walk.
//! 2. **The key** (range, access, allocation) is written before the entry is published. A reader
//!    with none of the three protections checks it again once it has a hold.
//! 3. **The handle** is written by the creator while the entry is pending, read by holders, and
//!    taken by the one thread that condemned the entry.
//! 4. **The chain links** are written under the writer's lock. Anyone may read the forward one.
//! 5. **The GC link** is written by the one thread that invalidated the entry, before it pushes, and
//!    read by the one that takes the stack.
//! 6. **The LRU links** belong to the holder of the ledger's lock.

use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic as plain;

use super::state::{Life, State};
use crate::sync::{Acquire, AtomicPtr, AtomicUsize, Relaxed, RuledCell};
use crate::{Access, Memory, Region};

/// A registrar's handle, or a pointer to it if it is larger.
pub(crate) type HandleWord = MaybeUninit<*mut ()>;

/// What tells a device allocation from all others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) device: u16,
    pub(crate) id: u64,
}

/// What an entry stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) region: Region,
    pub(crate) access: Access,
    /// `None` for host memory.
    pub(crate) identity: Option<Identity>,
}

impl Key {
    /// Whether a registration with this key makes one with `other` unnecessary.
    pub(crate) fn serves(self, other: Self) -> bool {
        self.region.covers(other.region)
            && self.access.serves(other.access)
            && self.identity == other.identity
    }
}

/// The fields that a hit and its release touch come first, to share a cache line.
#[repr(C, align(32))]
pub(crate) struct Entry {
    pub(crate) state: State,
    start: AtomicUsize,
    end: AtomicUsize,
    access: plain::AtomicU16,
    device: plain::AtomicU16,
    /// The low half of the LRU clock's reading at the last release.
    pub(crate) used: plain::AtomicU32,
    pub(crate) handle: RuledCell<HandleWord>,

    /// Whatever the tree's user gave to the writer. It never changes.
    pub(crate) owner: *const (),
    pub(super) next_in_chain: AtomicPtr<()>,
    pub(super) previous_in_chain: RuledCell<Option<EntryRef>>,
    pub(super) next_in_gc: RuledCell<Option<EntryRef>>,
    pub(crate) older: RuledCell<Option<EntryRef>>,
    pub(crate) newer: RuledCell<Option<EntryRef>>,

    allocation_id: plain::AtomicU64,
}

#[cfg(not(pincache_loom))]
const _: () = assert!(
    size_of::<Entry>() == 96,
    "a region's memory is one of the measured targets"
);

// SAFETY: rules 1 to 6 order all access, and handles are `Send + Sync`.
unsafe impl Send for Entry {}
// SAFETY: as above.
unsafe impl Sync for Entry {}

impl Entry {
    pub(super) fn vacant(owner: *const ()) -> Self {
        Self {
            state: State::vacant(),
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
            access: plain::AtomicU16::new(0),
            device: plain::AtomicU16::new(0),
            handle: RuledCell::new(MaybeUninit::uninit()),
            used: plain::AtomicU32::new(0),
            owner,
            next_in_chain: AtomicPtr::new(ptr::null_mut()),
            previous_in_chain: RuledCell::new(None),
            next_in_gc: RuledCell::new(None),
            older: RuledCell::new(None),
            newer: RuledCell::new(None),

            allocation_id: plain::AtomicU64::new(0),
        }
    }

    /// Relaxed throughout: the state word, written last, publishes the key (rule 2).
    pub(super) fn begin(&self, key: Key, life: Life) {
        self.start.store(key.region.addr(), Relaxed);
        self.end.store(key.region.end(), Relaxed);
        self.access.store(key.access.stored(), Relaxed);
        if let Some(Identity { device, id }) = key.identity {
            self.device.store(device, Relaxed);
            self.allocation_id.store(id, Relaxed);
        }
        self.state.begin(life, key.identity.is_some());
    }

    #[inline(always)]
    pub(crate) fn region(&self) -> Region {
        Region::between(self.start.load(Relaxed), self.end.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn access(&self) -> Access {
        Access::from_stored(self.access.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn covers(&self, start: usize, end: usize) -> bool {
        self.start.load(Relaxed) <= start && end <= self.end.load(Relaxed)
    }

    pub(crate) fn identity(&self) -> Option<Identity> {
        let on_device = self.state.load().is_device();
        on_device.then(|| Identity {
            device: self.device.load(Relaxed),
            id: self.allocation_id.load(Relaxed),
        })
    }

    pub(crate) fn memory(&self) -> Memory {
        self.identity().map_or(Memory::Host, |identity| {
            Memory::Device(identity.device.into())
        })
    }

    pub(crate) fn key(&self) -> Key {
        Key {
            region: self.region(),
            access: self.access(),
            identity: self.identity(),
        }
    }
}

/// A pointer to an entry. Use it only while its tree lives (rule 1).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct EntryRef(NonNull<Entry>);

// SAFETY: it is a shared reference to a `Sync` type.
unsafe impl Send for EntryRef {}
// SAFETY: as above.
unsafe impl Sync for EntryRef {}

impl EntryRef {
    pub(super) fn new(entry: NonNull<Entry>) -> Self {
        Self(entry)
    }

    /// Follows a link that is null or came from [`Self::as_ptr`]. Acquire pairs with the release that
    /// published the entry.
    #[inline(always)]
    pub(super) fn follow(link: &AtomicPtr<()>) -> Option<Self> {
        // SAFETY: chain links, leaf slots and the GC head hold nothing else.
        unsafe { Self::from_ptr(link.load(Acquire)) }
    }

    /// # Safety
    /// `entry` is null or came from [`Self::as_ptr`].
    #[inline(always)]
    pub(crate) unsafe fn from_ptr(entry: *mut ()) -> Option<Self> {
        NonNull::new(entry.cast()).map(Self)
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut () {
        self.0.as_ptr().cast()
    }
}

impl Deref for EntryRef {
    type Target = Entry;

    #[inline(always)]
    fn deref(&self) -> &Entry {
        // SAFETY: rule 1.
        unsafe { self.0.as_ref() }
    }
}
