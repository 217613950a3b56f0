//! A few facts about each page of the address space, which hooks can record as well as read.
//!
//! Each fact is a bitmap in a radix tree, like a page table with huge entries: above the leaves, a
//! word means "none of these pages", "all of them", or points to a node. Nodes come from a pool that
//! is set aside in advance, and go back only all at once.
//!
//! Async-signal-safe, but for `PageMap::provide`.

use std::ops::Range;
use std::sync::OnceLock;

use crate::Region;
use crate::sync::{AcqRel, Acquire, AtomicU64, AtomicUsize, Relaxed, Release, size};

const PAGE_SHIFT: usize = 12;
/// Both the pages in a leaf's word and the words in a node.
const FANOUT_BITS: usize = 6;
const FANOUT: usize = 1 << FANOUT_BITS;
/// The levels of nodes below a root. Six of them cover 54-bit addresses.
const DEPTH: usize = size(6, 0);
const PAGES: usize = pages_at(DEPTH);

const NONE: u64 = 0;
const ALL: u64 = u64::MAX;

/// How many pages a word at `level` stands for.
const fn pages_at(level: usize) -> usize {
    1 << (FANOUT_BITS * (level + 1))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fact {
    /// It was mapped through libc, so it will probably be unmapped that way too.
    Hooked,
    /// userfaultfd may be watching it.
    Watched,
    /// Its mapping has been written to, so the kernel can join its pieces again after a split.
    Joinable,
    /// A watch that has ended may have left its mapping in pieces for good.
    Parted,
    /// It is shared anonymous memory that has [no other mapping](super::sharing).
    Unshared,
}

impl Fact {
    /// What does no harm to record for too many pages, once the pool is empty.
    fn safe_value(self) -> u64 {
        if matches!(self, Self::Watched | Self::Parted) { ALL } else { NONE }
    }
}

#[derive(Default)]
pub(super) struct PageMap {
    roots: [AtomicU64; 5],
    /// A word that points to a node has the index of that node's end, which is never `NONE` or `ALL`.
    pool: OnceLock<&'static [AtomicU64]>,
    used: AtomicUsize,
}

impl PageMap {
    /// Gives the map its pool, unless it has one, and returns that.
    pub(super) fn provide(&self, pool: impl FnOnce() -> &'static [AtomicU64]) -> &[AtomicU64] {
        self.pool.get_or_init(pool)
    }

    /// Forgets everything, and takes the nodes back. A change that is under way would corrupt the map.
    pub(super) fn clear(&self) {
        self.roots.iter().for_each(|root| root.store(NONE, Release));
        self.used.store(0, Release);
    }

    pub(super) fn insert(&self, fact: Fact, region: Region) {
        let pages = pages_of(region);
        let (word, level) = self.descend(fact, &pages);
        self.assign(fact, word, level, pages, ALL);
    }

    /// Tells whether any page had the fact.
    pub(super) fn remove(&self, fact: Fact, region: Region) -> bool {
        let pages = pages_of(region);
        let (word, level) = self.descend(fact, &pages);
        self.assign(fact, word, level, pages, NONE)
    }

    pub(super) fn any(&self, fact: Fact, region: Region) -> bool {
        self.first(fact, pages_of(region), ALL).is_some()
    }

    pub(super) fn all(&self, fact: Fact, region: Region) -> bool {
        region.end() <= PAGES << PAGE_SHIFT && self.first(fact, pages_of(region), NONE).is_none()
    }

    /// The longest stretches of `region` that have the fact, lowest first.
    pub(super) fn runs(&self, fact: Fact, region: Region) -> impl Iterator<Item = Region> {
        let mut rest = pages_of(region);
        std::iter::from_fn(move || {
            let start = self.first(fact, rest.clone(), ALL)?;
            rest.start = self.first(fact, start + 1..rest.end, NONE).unwrap_or(rest.end);
            Some(Region::between(start << PAGE_SHIFT, rest.start << PAGE_SHIFT))
        })
    }

    fn first(&self, fact: Fact, pages: Range<usize>, value: u64) -> Option<usize> {
        let (word, level) = self.descend(fact, &pages);
        self.find(word, level, pages, value)
    }

    /// The lowest word that stands for all of `pages`, and its level. Most ranges are small, and this
    /// loop is far cheaper than recursion.
    #[inline(always)]
    fn descend(&self, fact: Fact, pages: &Range<usize>) -> (&AtomicU64, usize) {
        let differing_bits = pages.start ^ pages.end.wrapping_sub(1);
        let pool = self.pool.get().copied().unwrap_or_default();
        let mut word = &self.roots[fact as usize];
        for level in (1..DEPTH + 1).rev() {
            let shift = FANOUT_BITS * level;
            match node_in(pool, word.load(Acquire)) {
                Some(node) if differing_bits >> shift == 0 => {
                    word = &node[(pages.start >> shift) % FANOUT]
                }
                _ => return (word, level),
            }
        }
        (word, 0)
    }

    /// The first of `pages`, which all lie under `word`, that has `value`.
    fn find(
        &self,
        word: &AtomicU64,
        level: usize,
        pages: Range<usize>,
        value: u64,
    ) -> Option<usize> {
        if pages.is_empty() {
            return None;
        }
        let now = word.load(Acquire);
        if level == 0 {
            let matching = !(now ^ value) & mask_of(&pages);
            let first_page = pages.start - pages.start % FANOUT;
            return (matching != 0).then(|| first_page + matching.trailing_zeros() as usize);
        }
        match self.node(now) {
            Some(node) => children(node, level, pages)
                .find_map(|(child, pages)| self.find(child, level - 1, pages, value)),
            None => (now == value).then_some(pages.start),
        }
    }

    /// Gives `pages`, which all lie under `word`, the `value`. Tells whether any lacked it.
    fn assign(
        &self,
        fact: Fact,
        word: &AtomicU64,
        level: usize,
        pages: Range<usize>,
        value: u64,
    ) -> bool {
        if pages.is_empty() {
            return false;
        }
        let mut now = word.load(Acquire);
        if level == 0 {
            let mask = mask_of(&pages);
            let changes = (now ^ value) & mask != 0;
            if changes {
                let _ = if value == ALL {
                    word.fetch_or(mask, AcqRel)
                } else {
                    word.fetch_and(!mask, AcqRel)
                };
            }
            return changes;
        }
        loop {
            if let Some(node) = self.node(now) {
                return children(node, level, pages).fold(false, |changed, (child, pages)| {
                    self.assign(fact, child, level - 1, pages, value) | changed
                });
            }
            if now == value {
                return false;
            }
            let whole = pages.len() == pages_at(level);
            let next = if whole { value } else { self.new_node(now).unwrap_or(fact.safe_value()) };
            // A node that loses this race is wasted. Release publishes its words.
            match word.compare_exchange(now, next, AcqRel, Acquire) {
                Ok(_) if next == NONE || next == ALL => return true,
                Ok(_) => now = next,
                Err(seen) => now = seen,
            }
        }
    }

    fn node(&self, word: u64) -> Option<&[AtomicU64; FANOUT]> {
        node_in(self.pool.get()?, word)
    }

    /// A word that points to a node of which every word is `fill`.
    fn new_node(&self, fill: u64) -> Option<u64> {
        let end = (self.used.fetch_add(FANOUT, Relaxed) + FANOUT) as u64;
        self.node(end)?.iter().for_each(|word| word.store(fill, Relaxed));
        Some(end)
    }
}

fn node_in(pool: &[AtomicU64], word: u64) -> Option<&[AtomicU64; FANOUT]> {
    pool.get(..word as usize)?.last_chunk()
}

fn pages_of(region: Region) -> Range<usize> {
    let end = if region.is_empty() { 0 } else { region.end().div_ceil(1 << PAGE_SHIFT) };
    region.addr() >> PAGE_SHIFT..end.min(PAGES)
}

/// The bits of `pages`, which lie in one word of a leaf.
fn mask_of(pages: &Range<usize>) -> u64 {
    (ALL >> (FANOUT - pages.len())) << (pages.start % FANOUT)
}

/// The words of a node that `pages` reach, each with its share of them. `level` is that of its parent.
fn children(
    node: &[AtomicU64; FANOUT],
    level: usize,
    pages: Range<usize>,
) -> impl Iterator<Item = (&AtomicU64, Range<usize>)> {
    let shift = FANOUT_BITS * level;
    (pages.start >> shift..((pages.end - 1) >> shift) + 1).map(move |child| {
        let share = pages.start.max(child << shift)..pages.end.min((child + 1) << shift);
        (&node[child % FANOUT], share)
    })
}

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::sync::zeroed_words;

    fn with_nodes(nodes: usize) -> PageMap {
        let map = PageMap::default();
        map.provide(|| Box::leak(zeroed_words(nodes * FANOUT).unwrap()));
        map
    }

    /// Close to the borders of words at every level.
    fn region() -> impl Strategy<Value = Region> {
        let page = || {
            (0..6usize, 0..3usize, 0..3usize)
                .prop_map(|(level, count, offset)| (1 << 20) + count * pages_at(level) + offset - 1)
        };
        (page(), page())
            .prop_map(|(a, b)| Region::between(a.min(b) << PAGE_SHIFT, a.max(b) << PAGE_SHIFT))
    }

    /// Applies the steps, and gives what each stretch between two of their borders should have.
    fn apply(map: &PageMap, fact: Fact, steps: &[(Region, bool)]) -> Vec<(Region, bool)> {
        for &(region, insert) in steps {
            if insert { map.insert(fact, region) } else { _ = map.remove(fact, region) }
        }
        let mut borders: Vec<_> = steps.iter().flat_map(|(at, _)| [at.addr(), at.end()]).collect();
        borders.sort();
        borders.dedup();
        let last_word_on =
            |stretch| steps.iter().rfind(|(at, _)| at.covers(stretch)).is_some_and(|step| step.1);
        let stretches = borders.windows(2).map(|pair| Region::between(pair[0], pair[1]));
        stretches.map(|stretch| (stretch, last_word_on(stretch))).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_a_list(steps in prop::collection::vec((region(), any::<bool>()), 1..12)) {
            let map = with_nodes(200);
            let mut runs: Vec<Region> = Vec::new();
            for (stretch, set) in apply(&map, Fact::Hooked, &steps) {
                prop_assert_eq!([map.all(Fact::Hooked, stretch), map.any(Fact::Hooked, stretch)], [set; 2]);
                match runs.last_mut() {
                    Some(run) if set && run.end() == stretch.addr() => *run = run.hull(stretch),
                    _ => runs.extend(set.then_some(stretch)),
                }
            }
            prop_assert_eq!(map.runs(Fact::Hooked, Region::EVERYTHING).collect::<Vec<_>>(), runs);
            prop_assert!(!map.any(Fact::Watched, Region::EVERYTHING));
        }

        #[test]
        fn an_empty_pool_errs_on_the_safe_side(
            steps in prop::collection::vec((region(), any::<bool>()), 1..12),
            nodes in 0..12usize,
        ) {
            let map = with_nodes(nodes);
            for (stretch, set) in apply(&map, Fact::Hooked, &steps) {
                prop_assert!(set || !map.any(Fact::Hooked, stretch));
            }
            for (stretch, set) in apply(&map, Fact::Watched, &steps) {
                prop_assert!(!set || map.all(Fact::Watched, stretch));
            }
        }
    }

    #[test]
    fn threads_that_split_the_same_words_lose_no_page() {
        const ROUNDS: usize = 2000;
        let (map, start) = (with_nodes(12 * ROUNDS), std::sync::Barrier::new(2));
        let page =
            |round: usize, thread: usize| Region::new((round << 40) + (thread << PAGE_SHIFT), 1);
        std::thread::scope(|scope| {
            for thread in 0..2 {
                let (map, start) = (&map, &start);
                scope.spawn(move || {
                    start.wait();
                    (0..ROUNDS).for_each(|round| map.insert(Fact::Hooked, page(round, thread)));
                });
            }
        });
        let expected = (0..ROUNDS).map(|round| Region::new(round << 40, 2 << PAGE_SHIFT));
        assert!(map.runs(Fact::Hooked, Region::EVERYTHING).eq(expected));
    }
}
