//! The tree's shape, and the searches that need no protection.
//!
//! Items are sorted into *size classes*: class `c` takes lengths up to `4 KiB << c`. Each class has
//! a radix tree of fixed depth over slots of that length, and an item is chained in the one slot
//! where it starts. An item that covers an address therefore starts in that address's slot or the
//! one before, whatever its size and however many items there are.
//!
//! Nothing is ever moved or rebalanced. The writer links and unlinks single pointers, and what it
//! unlinks keeps its own links for a grace period, so a protected walk misses no item that stays.
//!
//! The radix covers 48-bit addresses. Higher bits alias, which only lengthens chains, since every
//! reader compares the real range.
//!
//! Async-signal-safe, but for making and dropping a tree.

use std::hint::{assert_unchecked, select_unpredictable};
use std::num::NonZero;
use std::ptr::NonNull;
use std::{array, iter, ptr};

use crossbeam_utils::CachePadded;

use super::arena::Arena;
use super::gc::GcStack;
use super::item::{Batch, Candidate, Payload};
use super::readers::Readers;
use super::slabs::{Label, Unit};
use super::spare::Linked;
use crate::Region;
use crate::sync::{
    Acquire, AtomicPtr, AtomicU64, Counter, Relaxed, SharedCell, fill, prefetch, size,
};

const SMALLEST_SHIFT: usize = 12;
const CLASSES: usize = size(52, 4);
const NODE_BITS: usize = size(9, 1);
const FANOUT: usize = 1 << NODE_BITS;
pub(super) const DEPTH: usize = size(4, 2);
const SLOT_MASK: usize = (1 << (NODE_BITS * DEPTH)) - 1;

/// The longest range that an item can have.
pub(crate) const MAX_LEN: usize = 1 << (SMALLEST_SHIFT + CLASSES - 1);

/// At level 0 the links lead to chains of items, above it to nodes. Recycling keeps the level.
pub(super) struct Node {
    links: [AtomicPtr<()>; FANOUT],
    /// How many links are set. It belongs to the writer.
    pub(super) occupied: SharedCell<usize>,
    /// The writer lists unlinked nodes by it.
    pub(super) next_spare: SharedCell<Option<NodePtr>>,
    slab: Counter,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct NodePtr(pub(super) NonNull<Node>);

// SAFETY: nodes are `Sync`, and belong to the tree that the writer keeps alive.
unsafe impl Send for NodePtr {}

impl Linked for NodePtr {
    unsafe fn link<'t>(self) -> &'t SharedCell<Option<Self>> {
        // SAFETY: the caller's promise.
        &unsafe { self.0.as_ref() }.next_spare
    }
}

impl Unit for NodePtr {
    type Value = Node;

    unsafe fn label(node: NonNull<Node>, label: Label) -> impl DoubleEndedIterator<Item = Self> {
        // SAFETY: the caller's promise.
        unsafe { node.as_ref() }.slab.set(label.slab as u64);
        iter::once(Self(node))
    }

    unsafe fn slab(self) -> usize {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_ref() }.slab.get() as usize
    }
}

impl Node {
    /// Makes an empty node in place, since it is too large for a small stack.
    ///
    /// # Safety
    /// `node` is writable.
    pub(super) unsafe fn init(node: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe {
            fill(&raw mut (*node).links, || AtomicPtr::new(ptr::null_mut()));
            (&raw mut (*node).occupied).write(SharedCell::new(0));
            (&raw mut (*node).next_spare).write(SharedCell::new(None));
            (&raw mut (*node).slab).write(Counter::default());
        }
    }

    #[inline(always)]
    pub(super) fn link(&self, level: usize, slot: usize) -> &AtomicPtr<()> {
        &self.links[(slot >> (level * NODE_BITS)) % FANOUT]
    }

    /// Acquire pairs with the writer's release.
    ///
    /// # Safety
    /// `link` is a root, or a link above level 0.
    #[inline(always)]
    pub(super) unsafe fn follow(link: &AtomicPtr<()>) -> Option<&Self> {
        // SAFETY: such a link is null or points to a node, which lives as long as the tree.
        unsafe { link.load(Acquire).cast::<Self>().as_ref() }
    }
}

pub(super) struct Arenas<P: Payload> {
    pub(super) batches: Arena<Batch<P>>,
    /// By level.
    pub(super) nodes: [Arena<Node>; DEPTH],
    pub(super) have_writer: bool,
}

pub(crate) struct Tree<P: Payload> {
    /// A bit for each class that has items.
    pub(super) classes: AtomicU64,
    pub(super) roots: [AtomicPtr<()>; CLASSES],
    pub(super) readers: CachePadded<Readers>,
    pub(super) gc: CachePadded<GcStack<P>>,
    /// Only the writer locks it. It is here so that the memory lasts as long as any reader.
    pub(super) memory: CachePadded<std::sync::Mutex<Arenas<P>>>,
}

impl<P: Payload> Tree<P> {
    pub(crate) fn new() -> Self {
        let arenas =
            Arenas { batches: Arena::default(), nodes: Default::default(), have_writer: false };
        Self {
            classes: AtomicU64::new(0),
            roots: array::from_fn(|_| AtomicPtr::new(ptr::null_mut())),
            readers: CachePadded::new(Readers::new()),
            gc: CachePadded::new(GcStack::new()),
            memory: CachePadded::new(arenas.into()),
        }
    }

    /// Where the item for the pages of `start..end` would be, which is nearly always right when a
    /// buffer is used again. Having no loop, it takes far fewer instructions than [`Self::search`].
    #[inline(always)]
    pub(crate) fn best_guess(&self, start: usize, end: usize) -> Option<Candidate<'_, P>> {
        let (leaf, slot, is_larger) = self.likely_leaf(start, end)?;
        // SAFETY: links of one of this tree's leaves.
        let head = |slot| unsafe { Candidate::follow(leaf.link(0, slot)) };
        if !is_larger {
            return head(slot);
        }
        // A part of a larger item is in its first slot or its second, at random. So a branch would be
        // mispredicted half of the time.
        let (here, before) = (head(slot), head(slot.wrapping_sub(1)));
        let either = select_unpredictable(here.is_some(), here, before)?;
        select_unpredictable(either.region().addr() <= start, Some(either), before)
    }

    /// Starts fetching the link that [`Self::best_guess`] will read.
    #[inline]
    pub(crate) fn prefetch_guess(&self, region: Region) {
        if let Some((leaf, slot, _)) = self.likely_leaf(region.addr(), region.end()) {
            prefetch(leaf.link(0, slot));
        }
    }

    /// The leaf and the slot of `start` in the first class that is in use and large enough, and whether that
    /// is larger than need be.
    #[inline(always)]
    fn likely_leaf(&self, start: usize, end: usize) -> Option<(&Node, usize, bool)> {
        let least = class_of(end.wrapping_sub(start >> SMALLEST_SHIFT << SMALLEST_SHIFT));
        let more = NonZero::new(self.classes.load(Acquire) >> least)?.trailing_zeros() as usize;
        let slot = start.wrapping_shr(shift_of(least + more) as u32);
        // SAFETY: only the bits of real classes are ever set.
        unsafe { assert_unchecked(least + more < CLASSES) };
        Some((self.leaf(least + more, slot)?, slot, more > 0))
    }

    /// The first answer that `accept` gives for an item that covers `region`, which is not empty.
    ///
    /// It writes nothing. But recycling can make it overlook an item, which a
    /// [`View`](super::View) never does.
    #[inline(always)]
    pub(crate) fn search<'t, T>(
        &'t self,
        region: Region,
        accept: impl Fn(Candidate<'t, P>) -> Option<T>,
    ) -> Option<T> {
        let (start, end) = (region.addr(), region.end());
        let large_enough = u64::MAX << class_of(end - start);
        for class in set_bits(self.classes.load(Acquire) & large_enough) {
            let shift = shift_of(class);
            let first_slot = end.saturating_sub(1 << shift) >> shift;
            let mut slot = start >> shift;
            loop {
                let mut next = self.head(class, slot);
                while let Some(item) = next {
                    if item.covers(start, end)
                        && let Some(answer) = accept(item)
                    {
                        return Some(answer);
                    }
                    next = item.next_in_chain();
                }
                if slot == first_slot {
                    break;
                }
                slot -= 1;
            }
        }
        None
    }

    #[inline(always)]
    fn leaf(&self, class: usize, slot: usize) -> Option<&Node> {
        // SAFETY: a root, and then links above level 0.
        unsafe {
            let mut node = Node::follow(self.roots.get(class)?)?;
            for level in (1..DEPTH).rev() {
                node = Node::follow(node.link(level, slot))?;
            }
            Some(node)
        }
    }

    #[inline(always)]
    fn head(&self, class: usize, slot: usize) -> Option<Candidate<'_, P>> {
        // SAFETY: a link of one of this tree's leaves.
        unsafe { Candidate::follow(self.leaf(class, slot)?.link(0, slot)) }
    }

    /// Visits the items in each slot where one that overlaps `region` could start.
    #[inline]
    pub(super) fn scan<'t>(&'t self, region: Region, visit: &mut impl FnMut(Candidate<'t, P>)) {
        if region.addr() == region.end() {
            return;
        }
        for class in set_bits(self.classes.load(Acquire)) {
            let shift = shift_of(class);
            let first = region.addr().saturating_sub((1 << shift) - 1) >> shift;
            let last = (region.end() - 1) >> shift;
            // Most ranges are small, and lie in one leaf.
            if first >> NODE_BITS != last >> NODE_BITS {
                self.scan_leaves(class, first, last, visit);
            } else if let Some(leaf) = self.leaf(class, first) {
                // SAFETY: one of this tree's leaves.
                unsafe { scan_chains(&leaf.links[first % FANOUT..=last % FANOUT], visit) };
            }
        }
    }

    fn scan_leaves<'t>(
        &'t self,
        class: usize,
        first: usize,
        last: usize,
        visit: &mut impl FnMut(Candidate<'t, P>),
    ) {
        let root = &self.roots[class];
        // SAFETY: a root leads to a node of the top level.
        let mut scan = |first, last| unsafe { scan_slots(root, DEPTH - 1, first, last, visit) };
        let (low, high) = (first & SLOT_MASK, last & SLOT_MASK);
        if last - first >= SLOT_MASK {
            scan(0, SLOT_MASK);
        } else if low <= high {
            scan(low, high);
        } else {
            scan(low, SLOT_MASK);
            scan(0, high);
        }
    }
}

impl<P: Payload> AsRef<Self> for Tree<P> {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// Visits the chains in slots `first..=last`, counted from the start of the node behind `link`.
///
/// # Safety
/// `link` is null or leads to a node at `level` of a tree of `P`.
unsafe fn scan_slots<'t, P: Payload>(
    link: &'t AtomicPtr<()>,
    level: usize,
    first: usize,
    last: usize,
    visit: &mut impl FnMut(Candidate<'t, P>),
) {
    // SAFETY: the caller's promise.
    let Some(node) = (unsafe { Node::follow(link) }) else {
        return;
    };
    if level == 0 {
        // SAFETY: the node is a leaf.
        return unsafe { scan_chains(&node.links[first..=last], visit) };
    }
    let shift = level * NODE_BITS;
    for index in first >> shift..(last >> shift) + 1 {
        let (below, base) = (&node.links[index], index << shift);
        if !below.load(Relaxed).is_null() {
            let (first, last) = (first.saturating_sub(base), (last - base).min((1 << shift) - 1));
            // SAFETY: a node's links lead one level down.
            unsafe { scan_slots(below, level - 1, first, last, visit) };
        }
    }
}

/// # Safety
/// `heads` are links of a leaf of a tree of `P`.
#[inline(always)]
unsafe fn scan_chains<'t, P: Payload>(
    heads: &'t [AtomicPtr<()>],
    visit: &mut impl FnMut(Candidate<'t, P>),
) {
    for head in heads {
        // SAFETY: the caller's promise.
        let mut next = unsafe { Candidate::follow(head) };
        while let Some(item) = next {
            visit(item);
            next = item.next_in_chain();
        }
    }
}

#[inline(always)]
pub(super) fn class_of(len: usize) -> usize {
    (((len - 1) >> (SMALLEST_SHIFT - 1)) | 1).ilog2() as usize
}

#[inline(always)]
pub(super) fn shift_of(class: usize) -> usize {
    SMALLEST_SHIFT + class
}

/// The positions of the bits that are set, lowest first.
#[inline(always)]
pub(crate) fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}
