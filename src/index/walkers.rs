//! Counts the walks in progress, so that the writer recycles nothing under one.
//!
//! An epoch guard would do the same, but may allocate and run destructors, which a hook must not.
//! There are two counts, and new walks join the current one. The other therefore drains even while
//! walks never cease. Whatever was unlinked before each count was seen at zero is out of reach.

use crate::sync::{AcqRel, AtomicU64, Counter};

const COUNT_BITS: u64 = 32;

pub(super) struct Walkers {
    counts: AtomicU64,
    /// Which count new walks join. It only steers them: a walk in either is safe.
    current: Counter,
}

/// A walk in progress.
pub(crate) struct Walk<'a> {
    counts: &'a AtomicU64,
    unit: u64,
}

/// Which walks are known to have ended.
pub(super) enum Ended {
    All,
    /// All that began before the previous verdict other than `Unknown`.
    Older,
    Unknown,
}

impl Walkers {
    pub(super) fn new() -> Self {
        Self { counts: AtomicU64::new(0), current: Counter::default() }
    }

    pub(super) fn enter(&self) -> Walk<'_> {
        let unit = 1 << (COUNT_BITS * self.current.get());
        // Pairs with `observe`: the writer sees this walk, or it sees all that the writer has done.
        self.counts.fetch_add(unit, AcqRel);
        Walk { counts: &self.counts, unit }
    }

    /// A read-modify-write, not a load, so that later walks synchronise with it.
    fn observe(&self) -> u64 {
        self.counts.fetch_add(0, AcqRel)
    }

    pub(super) fn are_absent(&self) -> bool {
        self.observe() == 0
    }

    /// For the writer alone.
    pub(super) fn advance(&self) -> Ended {
        let counts = self.observe();
        let draining = 1 - self.current.get();
        if counts == 0 {
            Ended::All
        } else if (counts >> (COUNT_BITS * draining)) as u32 == 0 {
            self.current.set(draining);
            Ended::Older
        } else {
            Ended::Unknown
        }
    }
}

impl Drop for Walk<'_> {
    fn drop(&mut self) {
        // Release shows the writer this walk's marks and pushes. Acquire orders it with other walks:
        // of two, either the second sees the first's marks, or the first sees what led to the second.
        self.counts.fetch_sub(self.unit, AcqRel);
    }
}
