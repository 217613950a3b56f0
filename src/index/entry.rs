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

use std::array;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic as plain;

use super::state::{Life, State};
use crate::sync::{Acquire, AtomicPtr, AtomicUsize, Relaxed, RuledCell, size};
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

/// The part of an entry that a hit and its release touch. The rest is reached through [`EntryRef`].
#[repr(C, align(32))]
pub(crate) struct Entry {
    pub(crate) state: State,
    start: AtomicUsize,
    end: AtomicUsize,
    access: plain::AtomicU16,
    device: plain::AtomicU16,
    /// The low half of the LRU clock's reading at the last release.
    pub(crate) used: plain::AtomicU32,
}

/// The part of an entry that a hit can do without.
pub(crate) struct Links {
    /// Whatever the tree's user gave to the writer. It never changes.
    pub(crate) owner: *const (),
    pub(super) next_in_chain: AtomicPtr<()>,
    pub(super) previous_in_chain: RuledCell<Option<EntryRef>>,
    pub(super) next_in_gc: RuledCell<Option<EntryRef>>,
    pub(crate) older: RuledCell<Option<EntryRef>>,
    pub(crate) newer: RuledCell<Option<EntryRef>>,
    allocation_id: plain::AtomicU64,
}

/// Entries are made in batches, part by part. Among many regions a hit mostly waits for memory, and
/// this way it draws only a third of them through the processor's caches.
#[repr(C, align(4096))]
pub(super) struct Batch {
    entries: [Entry; BATCH_LEN],
    handles: [RuledCell<HandleWord>; BATCH_LEN],
    links: [Links; BATCH_LEN],
}

const BATCH_LEN: usize = size(128, 1);
// An entry finds its batch by rounding its address down.
const _: () = assert!(size_of::<[Entry; BATCH_LEN]>() <= align_of::<Batch>());

impl Batch {
    pub(super) fn vacant(owner: *const ()) -> Self {
        let entry = |_| Entry {
            state: State::vacant(),
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
            access: Default::default(),
            device: Default::default(),
            used: Default::default(),
        };
        let links = |_| Links {
            owner,
            next_in_chain: AtomicPtr::new(ptr::null_mut()),
            previous_in_chain: RuledCell::new(None),
            next_in_gc: RuledCell::new(None),
            older: RuledCell::new(None),
            newer: RuledCell::new(None),
            allocation_id: Default::default(),
        };
        Self {
            entries: array::from_fn(entry),
            handles: array::from_fn(|_| RuledCell::new(MaybeUninit::uninit())),
            links: array::from_fn(links),
        }
    }

    /// # Safety
    /// `batch` points to a batch, which lives as long as its tree.
    pub(super) unsafe fn entries(
        batch: NonNull<Self>,
    ) -> impl DoubleEndedIterator<Item = EntryRef> {
        // SAFETY: the entries come first in a batch.
        (0..BATCH_LEN).map(move |index| EntryRef(unsafe { batch.cast::<Entry>().add(index) }))
    }
}

impl Entry {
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

    pub(crate) fn memory(&self) -> Memory {
        if self.state.load().is_device() {
            Memory::Device(self.device.load(Relaxed).into())
        } else {
            Memory::Host
        }
    }
}

/// A pointer to an entry. Use it only while its tree lives (rule 1).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct EntryRef(NonNull<Entry>);

// SAFETY: rules 1 to 6 order all access through it, and handles are `Send + Sync`.
unsafe impl Send for EntryRef {}
// SAFETY: as above.
unsafe impl Sync for EntryRef {}

impl EntryRef {
    #[inline(always)]
    fn place(&self) -> (&Batch, usize) {
        let offset = self.0.addr().get() % align_of::<Batch>();
        // SAFETY: the pointer was derived from that of the batch, which starts there (and rule 1).
        let batch = unsafe { self.0.byte_sub(offset).cast::<Batch>().as_ref() };
        (batch, offset / size_of::<Entry>())
    }

    #[inline(always)]
    pub(crate) fn handle(&self) -> &RuledCell<HandleWord> {
        let (batch, index) = self.place();
        &batch.handles[index]
    }

    #[inline(always)]
    pub(crate) fn links(&self) -> &Links {
        let (batch, index) = self.place();
        &batch.links[index]
    }

    /// Relaxed throughout: the state word, written last, publishes the key (rule 2).
    pub(super) fn begin(self, key: Key, life: Life) {
        self.start.store(key.region.addr(), Relaxed);
        self.end.store(key.region.end(), Relaxed);
        self.access.store(key.access.stored(), Relaxed);
        if let Some(Identity { device, id }) = key.identity {
            self.device.store(device, Relaxed);
            self.links().allocation_id.store(id, Relaxed);
        }
        self.state.begin(life, key.identity.is_some());
    }

    pub(crate) fn identity(self) -> Option<Identity> {
        self.state.load().is_device().then(|| Identity {
            device: self.device.load(Relaxed),
            id: self.links().allocation_id.load(Relaxed),
        })
    }

    pub(crate) fn key(self) -> Key {
        Key { region: self.region(), access: self.access(), identity: self.identity() }
    }

    #[inline(always)]
    pub(super) fn next_in_chain(self) -> Option<Self> {
        Self::follow(&self.links().next_in_chain)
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

    #[inline(always)]
    pub(crate) fn as_non_null(self) -> NonNull<()> {
        self.0.cast()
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
