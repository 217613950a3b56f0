//! Read-copy-update with two counts of readers, as in Linux's SRCU: it tells the writer when a
//! *grace period* has passed, so that no reader can still be on what it removed before.
//!
//! New readers join the current count. The other one therefore drains even if readers never cease,
//! and the writer then swaps their roles. Unlike SRCU's, this writer never waits: it looks again later.
//!
//! An epoch guard would do the same, but may allocate and run destructors, which a hook must not.
//! Async-signal-safe, all of it.

use crate::sync::{AcqRel, AtomicU64, Counter};

const COUNT_BITS: u64 = 32;

pub(super) struct Readers {
    counts: AtomicU64,
    /// Which count new readers join. It is only a hint: a reader is safe in either.
    current: Counter,
}

/// One reader, counted until this is dropped.
pub(super) struct Reader<'a> {
    counts: &'a AtomicU64,
    unit: u64,
}

/// The result of [`Readers::advance`].
pub(super) enum GracePeriod {
    /// There is no reader, so all that has been removed is out of reach.
    Complete,
    /// The counts have swapped roles. What was removed before the previous swap is out of reach.
    Advanced,
    /// An old reader is still at work.
    Pending,
}

/// Which of the two counts have been seen empty since some moment. Once both have, all readers of that
/// moment have left.
#[derive(Default)]
pub(crate) struct Drained([bool; 2]);

impl Readers {
    pub(super) fn new() -> Self {
        Self { counts: AtomicU64::new(0), current: Counter::default() }
    }

    pub(super) fn enter(&self) -> Reader<'_> {
        let unit = 1 << (COUNT_BITS * self.current.get());
        // Pairs with `observe`: the writer sees this reader, or the reader sees all that it has done.
        self.counts.fetch_add(unit, AcqRel);
        Reader { counts: &self.counts, unit }
    }

    /// A read-modify-write, not a load, so that later readers synchronise with it.
    fn observe(&self) -> u64 {
        self.counts.fetch_add(0, AcqRel)
    }

    pub(super) fn are_absent(&self) -> bool {
        self.observe() == 0
    }

    pub(super) fn have_drained(&self, Drained(drained): &mut Drained) -> bool {
        let counts = self.observe();
        drained[0] |= counts as u32 == 0;
        drained[1] |= counts >> COUNT_BITS == 0;
        *drained == [true; 2]
    }

    /// For the writer.
    pub(super) fn advance(&self) -> GracePeriod {
        let counts = self.observe();
        let draining = 1 - self.current.get();
        if counts == 0 {
            GracePeriod::Complete
        } else if (counts >> (COUNT_BITS * draining)) as u32 == 0 {
            self.current.set(draining);
            GracePeriod::Advanced
        } else {
            GracePeriod::Pending
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        // Release shows the writer this reader's marks and pushes. Acquire orders two readers that
        // overlap: the one that leaves last sees all that the other did.
        self.counts.fetch_sub(self.unit, AcqRel);
    }
}
