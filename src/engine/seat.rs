//! Gives each living thread a small number, its *seat*, which picks its lane in every cache.
//!
//! The same word says whether the thread is inside a callback, so that one comparison sends both
//! seatless and reentrant requests off the fast path.

use std::cell::Cell;

pub(super) const SEATS: usize = crate::sync::size(2048, 4);

const NOT_ASKED: usize = usize::MAX;
const NONE_TO_HAVE: usize = usize::MAX - 1;
const IN_CALLBACK: usize = usize::MAX - 2;

#[cfg(not(pincache_loom))]
thread_local!(static SEAT: Cell<usize> = const { Cell::new(NOT_ASKED) });
#[cfg(pincache_loom)]
loom::thread_local!(static SEAT: Cell<usize> = Cell::new(NOT_ASKED));

/// This thread's seat, or a number that is no seat.
#[inline(always)]
pub(super) fn current() -> usize {
    SEAT.with(Cell::get)
}

/// As [`current`], but takes a seat if the thread has never asked for one.
pub(super) fn take() -> usize {
    if current() == NOT_ASKED {
        let seat = pool::claim().unwrap_or(NONE_TO_HAVE);
        SEAT.with(|word| word.set(seat));
    }
    current()
}

pub(crate) fn in_callback() -> bool {
    current() == IN_CALLBACK
}

/// Runs `callback`, which must not unwind, with requests from this thread refused.
pub(super) fn as_callback<T>(callback: impl FnOnce() -> T) -> T {
    SEAT.with(|word| {
        let seat = word.replace(IN_CALLBACK);
        let result = callback();
        word.set(seat);
        result
    })
}

/// Lock-free, so that a fork at any moment leaves it usable.
#[cfg(not(pincache_loom))]
mod pool {
    use super::{Cell, NONE_TO_HAVE, SEAT, SEATS};
    use crate::sync::{Acquire, AtomicBool, Relaxed, Release};

    static TAKEN: [AtomicBool; SEATS] = [const { AtomicBool::new(false) }; SEATS];

    struct Lease(Cell<Option<usize>>);

    thread_local!(static LEASE: Lease = const { Lease(Cell::new(None)) });

    /// A thread whose destructors have run gets none, since it could not give it back.
    pub(super) fn claim() -> Option<usize> {
        let claim_first_free = |lease: &Lease| {
            // Acquire pairs with the last owner's release, and takes over its lanes.
            lease.0.set(
                TAKEN.iter().position(|seat| !seat.load(Relaxed) && !seat.swap(true, Acquire)),
            );
            lease.0.get()
        };
        LEASE.try_with(claim_first_free).ok()?
    }

    impl Drop for Lease {
        /// Slots that are still in use stay so: the next owner finds them occupied.
        fn drop(&mut self) {
            SEAT.set(NONE_TO_HAVE);
            if let Some(seat) = self.0.get() {
                TAKEN[seat].store(false, Release);
            }
        }
    }
}

/// Loom has no statics, so each run numbers its threads afresh.
#[cfg(pincache_loom)]
mod pool {
    loom::lazy_static! {
        static ref CLAIMED: crate::sync::Counter = Default::default();
    }

    pub(super) fn claim() -> Option<usize> {
        CLAIMED.bump();
        Some(CLAIMED.get() as usize - 1)
    }
}
