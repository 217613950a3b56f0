//! An item of the tree, and the three ways to point at one.
//!
//! An item's memory is *type-stable*: it is recycled for other ranges, but is freed only with its
//! tree. So a pointer can promise one of three things.
//!
//! | Type | The memory is there | It is still the same item |
//! |---|---|---|
//! | [`ItemPtr`] | unknown | unknown |
//! | [`Candidate`] | yes | unknown |
//! | [`ItemRef`] | yes | yes |
//!
//! Async-signal-safe, but for what the writer calls: `Payload::clear`, `Batch::init` and `Unit`.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use super::slabs::{Label, Unit};
use super::spare::Linked;
use crate::Region;
use crate::sync::{Acquire, AtomicPtr, AtomicUsize, Counter, Relaxed, SharedCell, prefetch, size};

/// What a tree keeps with each range. Lookups find it in the range's own cache line.
///
/// The parts are made once and then reused, so whatever changes in them must be atomic or a cell.
///
/// # Safety
/// All zeros is a value of each part. A search without protection may meet it, with an empty range.
pub(crate) unsafe trait Payload: Default + Send + Sync + 'static {
    /// A part that is often read after a lookup.
    type Warm: Default + Send + Sync;
    /// A part that lookups do without.
    type Cold: Default + Send + Sync;

    /// Lets go of whatever a removed item still owns.
    ///
    /// # Safety
    /// No [`ItemRef`] to the item is left.
    unsafe fn clear(_cold: &Self::Cold) {}

    /// What the kernel does to a discarded page.
    #[cfg(pincache_loom)]
    fn zero(&self) {}
}

/// The address of every item is a multiple of this.
pub(crate) const ITEM_ALIGN: usize = 32;

#[derive(Default)]
#[repr(C, align(32))]
struct Item<P> {
    start: AtomicUsize,
    end: AtomicUsize,
    payload: P,
}

/// The exposed address of the next item on the GC stack, and that stack's flags.
#[derive(Clone, Copy, Default)]
pub(super) struct GcLink(pub(super) usize);

pub(super) struct Links<P: Payload> {
    /// Written by the writer, and read by anyone.
    pub(super) next_in_chain: AtomicPtr<()>,
    /// It belongs to the writer, which also lists removed items by it.
    pub(super) previous_in_chain: SharedCell<Option<ItemPtr<P>>>,
    /// Written by the thread that pushes the item on the GC stack, and then the writer's.
    pub(super) gc: SharedCell<GcLink>,
    cold: P::Cold,
}

/// Items are made in batches, part by part. Among many regions a hit mostly waits for memory, and
/// this way only the hot third of each item passes through the processor's caches.
#[repr(C, align(4096))]
pub(super) struct Batch<P: Payload> {
    items: [Item<P>; BATCH_LEN],
    /// These three are its [`Label`].
    owner: Counter,
    slab: Counter,
    wipes: Counter,
    warm: [P::Warm; BATCH_LEN],
    links: [Links<P>; BATCH_LEN],
}

/// One short of a page of items, which leaves room for the label.
const BATCH_LEN: usize = size(127, 1);

impl<P: Payload> Batch<P> {
    /// Makes a batch of vacant items in place, since it is too large for a small stack.
    ///
    /// # Safety
    /// `batch` is writable.
    pub(super) unsafe fn init(batch: *mut Self) {
        // An item finds its batch by rounding its address down.
        const { assert!(size_of::<[Item<P>; BATCH_LEN]>() <= align_of::<Self>()) };
        const { assert!(align_of::<Item<P>>() == ITEM_ALIGN) };
        // SAFETY: the caller's promise.
        unsafe {
            (&raw mut (*batch).owner).write(Counter::default());
            (&raw mut (*batch).slab).write(Counter::default());
            (&raw mut (*batch).wipes).write(Counter::default());
            for index in 0..BATCH_LEN {
                (&raw mut (*batch).items[index]).write(Item::default());
                (&raw mut (*batch).warm[index]).write(P::Warm::default());
                (&raw mut (*batch).links[index]).write(Links {
                    next_in_chain: AtomicPtr::new(ptr::null_mut()),
                    previous_in_chain: SharedCell::new(None),
                    gc: SharedCell::default(),
                    cold: P::Cold::default(),
                });
            }
        }
    }
}

impl<P: Payload> Linked for ItemPtr<P> {
    unsafe fn link<'t>(self) -> &'t SharedCell<Option<Self>> {
        // SAFETY: the caller's promise.
        &unsafe { self.candidate() }.links().previous_in_chain
    }
}

impl<P: Payload> Unit for ItemPtr<P> {
    type Value = Batch<P>;

    unsafe fn label(
        batch: NonNull<Batch<P>>,
        label: Label,
    ) -> impl DoubleEndedIterator<Item = Self> {
        // SAFETY: the caller's promise.
        let Batch { owner, slab, wipes, .. } = unsafe { batch.as_ref() };
        owner.set(label.owner as u64);
        slab.set(label.slab as u64);
        wipes.set(label.wipes as u64);
        // SAFETY: the items come first in a batch.
        (0..BATCH_LEN).map(move |index| ItemPtr(unsafe { batch.cast::<Item<P>>().add(index) }))
    }

    #[inline]
    unsafe fn slab(self) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.candidate() }.batch_and_index().0.slab.get() as usize
    }

    #[cfg(pincache_loom)]
    unsafe fn zero(self) {
        // SAFETY: the caller's promise.
        unsafe {
            let item = self.candidate();
            item.set_region(Region::new(0, 0));
            item.links().next_in_chain.store(ptr::null_mut(), Relaxed);
            P::zero(&item);
        }
    }
}

/// The address of an item, for keeping in a list. It promises nothing.
#[repr(transparent)]
pub(crate) struct ItemPtr<P>(NonNull<Item<P>>);

// SAFETY: it gives only shared access, and only through `unsafe` methods.
unsafe impl<P: Sync> Send for ItemPtr<P> {}
// SAFETY: as above.
unsafe impl<P: Sync> Sync for ItemPtr<P> {}

impl<P> ItemPtr<P> {
    #[inline(always)]
    pub(crate) fn from_raw(item: *mut ()) -> Option<Self> {
        NonNull::new(item.cast()).map(Self)
    }

    #[inline(always)]
    pub(crate) fn as_raw(self) -> NonNull<()> {
        self.0.cast()
    }

    /// # Safety
    /// It points to an item of a tree that lives for `'t`.
    #[inline(always)]
    pub(crate) unsafe fn candidate<'t>(self) -> Candidate<'t, P> {
        Candidate(self, PhantomData)
    }

    /// # Safety
    /// It points to an item that is not recycled, and whose tree lives, for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn as_ref<'a>(self) -> ItemRef<'a, P> {
        ItemRef(Candidate(self, PhantomData))
    }
}

/// An item that may be recycled for another range at any moment. Whatever is read through it must be
/// checked again once the item is protected.
pub(crate) struct Candidate<'t, P>(ItemPtr<P>, PhantomData<&'t P>);

impl<'t, P: Payload> Candidate<'t, P> {
    /// Acquire pairs with the release that linked the item.
    ///
    /// # Safety
    /// `link` is null or points to an item of a tree that lives for `'t`.
    #[inline(always)]
    pub(super) unsafe fn follow(link: &AtomicPtr<()>) -> Option<Self> {
        // SAFETY: the caller's promise.
        ItemPtr::from_raw(link.load(Acquire)).map(|item| unsafe { item.candidate() })
    }

    #[inline(always)]
    pub(crate) fn ptr(self) -> ItemPtr<P> {
        self.0
    }

    #[inline(always)]
    fn item(self) -> &'t Item<P> {
        // SAFETY: the tree lives for `'t`, and keeps the memory.
        unsafe { self.0.0.as_ref() }
    }

    #[inline(always)]
    fn batch_and_index(self) -> (&'t Batch<P>, usize) {
        let offset = self.0.0.addr().get() % align_of::<Batch<P>>();
        // SAFETY: the pointer was derived from that of the batch, which starts there.
        let batch = unsafe { self.0.0.byte_sub(offset).cast::<Batch<P>>().as_ref() };
        (batch, offset / size_of::<Item<P>>())
    }

    #[inline(always)]
    pub(crate) fn region(self) -> Region {
        Region::between(self.item().start.load(Relaxed), self.item().end.load(Relaxed))
    }

    /// # Safety
    /// The caller is the writer, and the item is not linked.
    pub(super) unsafe fn set_region(self, region: Region) {
        self.item().start.store(region.addr(), Relaxed);
        self.item().end.store(region.end(), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn covers(self, start: usize, end: usize) -> bool {
        self.item().start.load(Relaxed) <= start && end <= self.item().end.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn warm(self) -> &'t P::Warm {
        let (batch, index) = self.batch_and_index();
        // SAFETY: an item's index is within its batch.
        unsafe { batch.warm.get_unchecked(index) }
    }

    /// Starts fetching the item and its warm part.
    #[inline]
    pub(crate) fn prefetch(self) {
        prefetch(self.item());
        prefetch(self.warm());
    }

    #[inline(always)]
    pub(crate) fn cold(self) -> &'t P::Cold {
        &self.links().cold
    }

    #[inline(always)]
    pub(super) fn links(self) -> &'t Links<P> {
        let (batch, index) = self.batch_and_index();
        // SAFETY: an item's index is within its batch.
        unsafe { batch.links.get_unchecked(index) }
    }

    /// The owner that the tree's [`Writer`](super::Writer) was made with.
    #[inline(always)]
    pub(crate) fn owner(self) -> *const () {
        ptr::with_exposed_provenance(self.batch_and_index().0.owner.get() as usize)
    }

    /// How often the item's memory has been wiped.
    pub(crate) fn wipes(self) -> u64 {
        self.batch_and_index().0.wipes.get()
    }

    #[inline(always)]
    pub(super) fn next_in_chain(self) -> Option<Self> {
        // SAFETY: a chain stays within its tree.
        unsafe { Self::follow(&self.links().next_in_chain) }
    }
}

impl<P: Payload> Deref for Candidate<'_, P> {
    type Target = P;

    #[inline(always)]
    fn deref(&self) -> &P {
        &self.item().payload
    }
}

/// An item that is not recycled for `'a`, since it borrows from what protects it: a read guard, the
/// writer, or something of the payload's own such as a reference count.
pub(crate) struct ItemRef<'a, P>(Candidate<'a, P>);

impl<'a, P> Deref for ItemRef<'a, P> {
    type Target = Candidate<'a, P>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// `derive` would ask the same of `P`.
macro_rules! copy_and_compare {
    ($($pointer:ty),*) => {$(
        impl<P> Clone for $pointer {
            #[inline(always)]
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<P> Copy for $pointer {}

        impl<P> PartialEq for $pointer {
            #[inline(always)]
            fn eq(&self, other: &Self) -> bool {
                self.0 == other.0
            }
        }
    )*};
}

copy_and_compare!(ItemPtr<P>, Candidate<'_, P>, ItemRef<'_, P>);
