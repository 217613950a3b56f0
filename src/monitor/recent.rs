//! The last few private mappings that the hooks saw being made.
//!
//! A hook cannot add to a tree, since it cannot allocate. This table lets a miss in a fresh mapping
//! go without system calls all the same. Each record is one word, and any may be overwritten at any
//! time: forgetting is always safe.
//!
//! Async-signal-safe, all of it.

use crate::Region;
use crate::sync::{AcqRel, Acquire, AtomicU64, Counter, Release, size};

const RECORDS: usize = size(16, 1);

const PAGE_SHIFT: u32 = 12;
const LEN_BITS: u32 = 26;
const WATCHED: u64 = 1 << 63;
/// [`Recent::is_first_request`] has been asked about it.
const REQUESTED: u64 = 1 << 62;
const MOST_REQUESTED: usize = 2;

/// Whole pages in one word, with the two top bits to spare. Zero is the empty range.
#[derive(Clone, Copy)]
pub(super) struct PackedRange(u64);

impl PackedRange {
    /// `None` if the range does not fit.
    pub(super) fn new(pages: Region) -> Option<Self> {
        let bits = (pages.addr() >> PAGE_SHIFT << LEN_BITS) | (pages.len() >> PAGE_SHIFT);
        Some(Self::from_bits(bits as u64)).filter(|packed| packed.region() == pages)
    }

    pub(super) fn from_bits(bits: u64) -> Self {
        Self(bits & !(WATCHED | REQUESTED))
    }

    pub(super) fn bits(self) -> u64 {
        self.0
    }

    pub(super) fn region(self) -> Region {
        let bits = self.0 as usize;
        Region::new(bits >> LEN_BITS << PAGE_SHIFT, (bits % (1 << LEN_BITS)) << PAGE_SHIFT)
    }
}

#[derive(Default)]
pub(super) struct Recent {
    records: [AtomicU64; RECORDS],
    next_victim: Counter,
    /// A record with `REQUESTED` has been displaced.
    lost_track: Counter,
}

impl Recent {
    /// The mapping that covers `pages`, and whether it is watched.
    pub(super) fn lookup(&self, pages: Region) -> Option<(Region, bool)> {
        let mut records = self.records.iter().map(|word| word.load(Acquire));
        let found = records.find(|word| PackedRange::from_bits(*word).region().covers(pages))?;
        Some((PackedRange::from_bits(found).region(), found & WATCHED != 0))
    }

    /// The mapping that covers `pages`, and whether this is the first such call for it while the mappings of the
    /// earlier calls have all but gone. `None` unless it is here, and at most `longest`.
    pub(super) fn is_first_request(&self, pages: Region, longest: usize) -> Option<(Region, bool)> {
        let mark = |word| {
            let mapping = PackedRange::from_bits(word).region();
            (mapping.covers(pages) && mapping.len() <= longest).then_some(word | REQUESTED)
        };
        let before =
            self.records.iter().find_map(|word| word.fetch_update(AcqRel, Acquire, mark).ok())?;
        let mapping = PackedRange::from_bits(before).region();
        let requested = self.records.iter().filter(|word| word.load(Acquire) & REQUESTED != 0);
        if before & REQUESTED == 0
            && self.lost_track.get() == 0
            && requested.count() <= MOST_REQUESTED
        {
            return Some((mapping, true));
        }
        self.lost_track.set(0);
        self.records.iter().for_each(|word| _ = word.fetch_and(!REQUESTED, AcqRel));
        Some((mapping, false))
    }

    /// It takes an empty place if there is one, so that churn displaces no other record.
    pub(super) fn add(&self, pages: Region, watched: bool) {
        let Some(range) = PackedRange::new(pages) else { return };
        let place = self.records.iter().find(|word| word.load(Acquire) == 0).unwrap_or_else(|| {
            self.next_victim.bump();
            let victim = &self.records[self.next_victim.get() as usize % RECORDS];
            if victim.load(Acquire) & REQUESTED != 0 {
                self.lost_track.set(1);
            }
            victim
        });
        place.store(range.bits() | (u64::from(watched) * WATCHED), Release);
    }

    pub(super) fn invalidate(&self, region: Region) {
        let overlaps = |word| PackedRange::from_bits(word).region().overlaps(region);
        for word in &self.records {
            let _ = word.fetch_update(AcqRel, Acquire, |old| overlaps(old).then_some(0));
        }
    }
}
