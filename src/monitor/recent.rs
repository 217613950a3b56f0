//! The last few private mappings that the hooks saw being made.
//!
//! A hook cannot add to a tree, since it cannot allocate. This table lets a miss in a fresh mapping
//! go without system calls all the same. Each record is one word, and any may be overwritten at any
//! time: forgetting is always safe.
//!
//! Async-signal-safe, all of it.

use std::array;

use crate::Region;
use crate::sync::{AcqRel, Acquire, AtomicU64, Counter, Release, size};

const RECORDS: usize = size(16, 1);

const PAGE_SHIFT: u32 = 12;
const LEN_BITS: u32 = 26;
const FLAG_BITS: u32 = 2;
/// The range is still that mapping. Without this bit the record is only a hint.
const CURRENT: u64 = 1;
const WATCHED: u64 = 2;

#[derive(Clone, Copy)]
pub(super) struct RecentMapping(u64);

impl RecentMapping {
    /// `None` if the range does not fit the word.
    pub(super) fn new(pages: Region, current: bool, watched: bool) -> Option<Self> {
        let range = ((pages.addr() >> PAGE_SHIFT << LEN_BITS) | (pages.len() >> PAGE_SHIFT)) as u64;
        let record = Self(
            (range << FLAG_BITS) | (u64::from(current) * CURRENT) | (u64::from(watched) * WATCHED),
        );
        (record.region() == pages).then_some(record)
    }

    pub(super) fn region(self) -> Region {
        let range = (self.0 >> FLAG_BITS) as usize;
        Region::new(range >> LEN_BITS << PAGE_SHIFT, (range % (1 << LEN_BITS)) << PAGE_SHIFT)
    }

    pub(super) fn is_current(self) -> bool {
        self.0 & CURRENT != 0
    }

    pub(super) fn is_watched(self) -> bool {
        self.0 & WATCHED != 0
    }
}

pub(super) struct Recent {
    records: [AtomicU64; RECORDS],
    next_victim: Counter,
}

impl Recent {
    pub(super) fn new() -> Self {
        Self { records: array::from_fn(|_| AtomicU64::new(0)), next_victim: Counter::default() }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = RecentMapping> {
        self.records.iter().map(|word| RecentMapping(word.load(Acquire)))
    }

    /// Replaces a record of the same addresses if there is one, so that churn displaces no others.
    pub(super) fn add(&self, record: RecentMapping) {
        let place = self
            .iter()
            .position(|old| old.region().overlaps(record.region()))
            .unwrap_or_else(|| {
                self.next_victim.bump();
                self.next_victim.get() as usize % RECORDS
            });
        self.records[place].store(record.0, Release);
    }

    pub(super) fn invalidate(&self, region: Region) {
        for word in &self.records {
            let _ = word.fetch_update(AcqRel, Acquire, |old| {
                (RecentMapping(old).is_current() && RecentMapping(old).region().overlaps(region))
                    .then_some(old & !CURRENT)
            });
        }
    }
}
