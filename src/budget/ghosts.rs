//! What became of the entries that have gone, so that a miss can tell an eviction from a first use.
//!
//! These are *ghost* entries, as in ARC, kept in a set-associative table of bounded size. A ghost's size
//! picks a grid whose cells are at least as long, so it touches at most two cells, and is filed under each.
//! A search looks at one cell of each grid that has ghosts and is coarse enough.

use crate::Region;
use crate::reason::Fate;

const WAYS: usize = 8;
const FEWEST_SETS: usize = 16;
/// 768 KiB. [`MissReason::FirstUse`](crate::MissReason::FirstUse) tells users the number of ghosts.
const MOST_SETS: usize = 4096;
const UNIT_SHIFT: u32 = 12;

/// A range, in units of 4 KiB.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Ghost {
    first: u64,
    /// Zero for an empty place.
    len: u32,
    cache: u16,
    fate: Fate,
    /// How many were remembered before it. It wraps around.
    number: u32,
}

const NONE: Ghost = Ghost { first: 0, len: 0, cache: 0, fate: Fate::Replaced, number: 0 };

impl Ghost {
    fn new(cache: u16, region: Region, fate: Fate) -> Self {
        let first = (region.addr() >> UNIT_SHIFT) as u64;
        let len = region.end().div_ceil(1 << UNIT_SHIFT) as u64 - first;
        Self { first, len: len.clamp(1, u32::MAX.into()) as u32, cache, fate, number: 0 }
    }

    /// The cells of grid `n` have 4 to the power of `n` units.
    fn grid(self) -> u32 {
        u64::from(self.len).next_power_of_two().ilog2().div_ceil(2)
    }

    fn last(self) -> u64 {
        self.first + u64::from(self.len) - 1
    }

    fn covers(self, other: Self) -> bool {
        self.len >= other.len
            && self.cache == other.cache
            && self.first <= other.first
            && other.last() <= self.last()
    }
}

#[derive(Default)]
pub(crate) struct Ghosts {
    /// Each has its newest first.
    sets: Vec<[Ghost; WAYS]>,
    /// A bit for each grid that has had a ghost.
    grids: u32,
    remembered: u32,
}

impl Ghosts {
    /// If there is no memory, it forgets another ghost or this one.
    pub(crate) fn remember(&mut self, cache: u16, region: Region, fate: Fate) {
        let ghost = Ghost { number: self.remembered, ..Ghost::new(cache, region, fate) };
        self.remembered = self.remembered.wrapping_add(1);
        if self.sets.len() < MOST_SETS && self.would_displace(ghost) {
            self.grow();
        }
        if !self.sets.is_empty() {
            self.file(ghost);
        }
    }

    /// What became of the latest entry that covered `region`.
    pub(crate) fn recall(&self, cache: u16, region: Region) -> Option<Fate> {
        let wanted = Ghost::new(cache, region, Fate::Replaced);
        let grids = self.grids >> wanted.grid() << wanted.grid();
        let found = crate::tree::set_bits(grids.into()).filter_map(|grid| {
            let set = &self.sets[self.place(cache, grid as u32, wanted.first)];
            set.iter().find(|ghost| ghost.covers(wanted))
        });
        found.min_by_key(|ghost| self.remembered.wrapping_sub(ghost.number)).map(|ghost| ghost.fate)
    }

    fn place(&self, cache: u16, grid: u32, unit: u64) -> usize {
        let cell = unit >> (2 * grid) ^ u64::from(grid) << 58 ^ u64::from(cache) << 42;
        (cell.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - self.sets.len().ilog2())) as usize
    }

    fn places(&self, ghost: Ghost) -> [usize; 2] {
        [ghost.first, ghost.last()].map(|unit| self.place(ghost.cache, ghost.grid(), unit))
    }

    fn would_displace(&self, ghost: Ghost) -> bool {
        let is_full = |set: &[Ghost; WAYS]| set.iter().all(|it| it.len > 0 && !ghost.covers(*it));
        self.sets.is_empty() || self.places(ghost).iter().any(|place| is_full(&self.sets[*place]))
    }

    fn file(&mut self, ghost: Ghost) {
        self.grids |= 1 << ghost.grid();
        let [first, last] = self.places(ghost);
        for place in [Some(first), (last != first).then_some(last)].into_iter().flatten() {
            let set = &mut self.sets[place];
            // It takes the place of the first that is empty or that it makes obsolete, or else of the oldest.
            let mut newer = ghost;
            for way in set {
                newer = std::mem::replace(way, newer);
                if newer.len == 0 || ghost.covers(newer) {
                    break;
                }
            }
        }
    }

    #[cold]
    fn grow(&mut self) {
        let (mut sets, len) = (Vec::new(), (self.sets.len() * 4).max(FEWEST_SETS));
        if sets.try_reserve_exact(len).is_ok() {
            sets.resize(len, [NONE; WAYS]);
            let mut old = std::mem::replace(&mut self.sets, sets).into_flattened();
            // Oldest first.
            old.sort_unstable_by_key(|ghost| ghost.number.wrapping_sub(self.remembered));
            old.iter().filter(|ghost| ghost.len > 0).for_each(|ghost| self.file(*ghost));
        }
    }
}

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use super::*;
    use crate::reason::Eviction;

    const EVICTED: Fate = Fate::Evicted(Eviction::Bytes);

    fn units(first: usize, len: usize) -> Region {
        Region::new(first << UNIT_SHIFT, len << UNIT_SHIFT)
    }

    #[test]
    fn a_ghost_is_found_from_any_part_of_it_and_from_nowhere_else() {
        for (first, len) in [(7, 1), (7, 2), (1021, 4), (1021, 5), (1 << 30, 300), (5, 1 << 20)] {
            let mut ghosts = Ghosts::default();
            ghosts.remember(1, units(first, len), EVICTED);
            let last = first + len - 1;
            for inside in [units(first, len), units(first, 1), units(last, 1)] {
                assert_eq!([1, 2].map(|cache| ghosts.recall(cache, inside)), [Some(EVICTED), None]);
            }
            for outside in [units(first - 1, 2), units(last, 2), units(last + 1, 1)] {
                assert_eq!(ghosts.recall(1, outside), None);
            }
            ghosts.remember(1, units(first, len), Fate::Replaced);
            assert_eq!(ghosts.recall(1, units(last, 1)), Some(Fate::Replaced));
        }
    }

    #[test]
    fn it_keeps_the_recent_ones_in_bounded_memory() {
        for stride in [1, 2, 17, 256, 512] {
            let (mut ghosts, count) = (Ghosts::default(), 200_000);
            (0..count).for_each(|n| ghosts.remember(0, units(n * stride, 1), EVICTED));
            let is_known = |n: &usize| ghosts.recall(0, units(n * stride, 1)).is_some();
            let recent = (count - 10_000..count).filter(is_known).count();
            assert!(recent > 9_900, "{recent} with a stride of {stride}");
            assert_eq!(size_of_val(&*ghosts.sets), 768 << 10);
        }
    }
}
