//! The VMA tree, as its lock-free readers see it.
//!
//! Entries are sorted into *size classes*: class `c` takes lengths up to `4 KiB << c`. Each class has
//! a radix tree of fixed depth over slots of that length, and an entry is chained in the one slot
//! where it starts. An entry that covers an address therefore starts in that address's slot or the
//! one before, whatever its size and however many entries there are.
//!
//! Nothing is ever moved or rebalanced. The writer links and unlinks single pointers, and what it
//! unlinks keeps its own links until no walk can be on it, so a walk misses no entry that stays.
//!
//! The radix covers 48-bit addresses. Higher bits alias, which only lengthens chains, since every
//! reader compares the real range.

use std::{array, iter, ptr};

use crossbeam_utils::CachePadded;

use super::arena::Arena;
use super::entry::Batch;
use super::walkers::{Walk, Walkers};
use super::{Entry, EntryRef};
use crate::Region;
use crate::sync::{Acquire, AtomicPtr, AtomicU64, Relaxed, RuledCell, size};

const SMALLEST_SHIFT: usize = 12;
const CLASSES: usize = size(52, 4);
const NODE_BITS: usize = size(9, 1);
const FANOUT: usize = 1 << NODE_BITS;
pub(super) const DEPTH: usize = size(4, 2);
const SLOT_MASK: usize = (1 << (NODE_BITS * DEPTH)) - 1;

/// The longest range that an entry can have.
pub(crate) const MAX_LEN: usize = 1 << (SMALLEST_SHIFT + CLASSES - 1);

/// At level 0 the links lead to chains of entries, above it to nodes. Recycling keeps the level.
pub(super) struct Node {
    links: [AtomicPtr<()>; FANOUT],
    /// How many links are set. It belongs to the writer.
    pub(super) occupied: RuledCell<usize>,
}

impl Node {
    pub(super) fn new() -> Self {
        Self { links: null_links(), occupied: RuledCell::new(0) }
    }

    #[inline(always)]
    pub(super) fn link(&self, level: usize, slot: usize) -> &AtomicPtr<()> {
        &self.links[(slot >> (level * NODE_BITS)) % FANOUT]
    }

    /// For a leaf.
    #[inline(always)]
    fn visit_chains(&self, first: usize, last: usize, visit: &mut impl FnMut(EntryRef)) {
        for head in &self.links[first..=last] {
            let mut next = EntryRef::follow(head);
            while let Some(entry) = next {
                visit(entry);
                next = entry.next_in_chain();
            }
        }
    }

    /// Follows a root, or a link above level 0. Acquire pairs with the writer's release.
    #[inline(always)]
    pub(super) fn follow(link: &AtomicPtr<()>) -> Option<&Self> {
        // SAFETY: such a link is null or points to a node, which lives as long as the tree.
        unsafe { link.load(Acquire).cast::<Self>().as_ref() }
    }
}

#[derive(Default)]
pub(super) struct Arenas {
    pub(super) batches: Arena<Batch>,
    pub(super) nodes: Arena<Node>,
}

pub(crate) struct Tree {
    /// A bit for each class that has entries.
    pub(super) classes: AtomicU64,
    pub(super) roots: [AtomicPtr<()>; CLASSES],
    pub(super) walkers: CachePadded<Walkers>,
    /// Only the writer locks it. It is here so that the memory lasts as long as any reader.
    pub(super) memory: CachePadded<std::sync::Mutex<Arenas>>,
}

impl Tree {
    pub(crate) fn new() -> Self {
        Self {
            classes: AtomicU64::new(0),
            roots: null_links(),
            walkers: CachePadded::new(Walkers::new()),
            memory: CachePadded::default(),
        }
    }

    /// Keeps everything that is in the tree now from being recycled. It never waits.
    pub(crate) fn walk(&self) -> Walk<'_> {
        self.walkers.enter()
    }

    /// If true, each walk has either ended or will see all that has been published.
    pub(crate) fn has_no_walkers(&self) -> bool {
        self.walkers.are_absent()
    }

    /// Where the entry of the pages of `start..end` would be, which is nearly always right when a buffer
    /// is used again. Having no loop, it takes far fewer instructions than [`Self::find_covering`].
    #[inline(always)]
    pub(crate) fn best_guess(&self, start: usize, end: usize) -> Option<EntryRef> {
        let more_pages = ((end - 1) >> SMALLEST_SHIFT) - (start >> SMALLEST_SHIFT);
        let large_enough = u64::MAX << ((more_pages << 1) | 1).ilog2();
        let class = (self.classes.load(Acquire) & large_enough).trailing_zeros() as usize;
        self.head(class, start.wrapping_shr(shift_of(class) as u32))
    }

    /// An entry that covers `start..end`, which is not empty, and that `accept` likes.
    ///
    /// It writes nothing. Outside a walk or the writer's lock, recycling can make it overlook an
    /// entry, or return one that has become another.
    #[inline(always)]
    pub(crate) fn find_covering(
        &self,
        start: usize,
        end: usize,
        accept: impl Fn(&Entry) -> bool,
    ) -> Option<EntryRef> {
        let large_enough = u64::MAX << class_of(end - start);
        for class in set_bits(self.classes.load(Acquire) & large_enough) {
            let shift = shift_of(class);
            let first_slot = end.saturating_sub(1 << shift) >> shift;
            let mut slot = start >> shift;
            loop {
                let mut next = self.head(class, slot);
                while let Some(entry) = next {
                    if entry.covers(start, end) && accept(&entry) {
                        return Some(entry);
                    }
                    next = entry.next_in_chain();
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
        let mut node = Node::follow(self.roots.get(class)?)?;
        for level in (1..DEPTH).rev() {
            node = Node::follow(node.link(level, slot))?;
        }
        Some(node)
    }

    #[inline(always)]
    fn head(&self, class: usize, slot: usize) -> Option<EntryRef> {
        EntryRef::follow(self.leaf(class, slot)?.link(0, slot))
    }

    /// Visits each entry that overlaps `region`. Call it in a walk or under the writer's lock.
    #[inline]
    pub(crate) fn for_each_overlapping(&self, region: Region, mut visit: impl FnMut(EntryRef)) {
        if region.addr() == region.end() {
            return;
        }
        let mut visit_if_overlapping = |entry: EntryRef| {
            if entry.region().overlaps(region) {
                visit(entry);
            }
        };
        for class in set_bits(self.classes.load(Acquire)) {
            let shift = shift_of(class);
            let first = region.addr().saturating_sub((1 << shift) - 1) >> shift;
            let last = (region.end() - 1) >> shift;
            // Most ranges are small, and lie in one leaf.
            if first >> NODE_BITS == last >> NODE_BITS {
                if let Some(leaf) = self.leaf(class, first) {
                    leaf.visit_chains(first % FANOUT, last % FANOUT, &mut visit_if_overlapping);
                }
            } else {
                self.visit_leaves(class, first, last, &mut visit_if_overlapping);
            }
        }
    }

    fn visit_leaves(
        &self,
        class: usize,
        first: usize,
        last: usize,
        visit: &mut impl FnMut(EntryRef),
    ) {
        let mut scan = |first, last| visit_slots(&self.roots[class], DEPTH - 1, first, last, visit);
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

/// Visits the chains in slots `first..=last`, counted from the start of the node behind `link`.
fn visit_slots(
    link: &AtomicPtr<()>,
    level: usize,
    first: usize,
    last: usize,
    visit: &mut impl FnMut(EntryRef),
) {
    let Some(node) = Node::follow(link) else {
        return;
    };
    if level == 0 {
        return node.visit_chains(first, last, visit);
    }
    let shift = level * NODE_BITS;
    for index in first >> shift..(last >> shift) + 1 {
        if !node.links[index].load(Relaxed).is_null() {
            let base = index << shift;
            let last_below = (last - base).min((1 << shift) - 1);
            visit_slots(
                &node.links[index],
                level - 1,
                first.saturating_sub(base),
                last_below,
                visit,
            );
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

#[inline(always)]
pub(super) fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

fn null_links<const N: usize>() -> [AtomicPtr<()>; N] {
    array::from_fn(|_| AtomicPtr::new(ptr::null_mut()))
}
