//! Gives each living thread a small id, which picks its hazard record in every cache.
//!
//! The same thread-local word says whether the thread is inside a callback, so that one comparison
//! sends both threads without an id and reentrant requests off the fast path.

use std::cell::Cell;

use crate::sync::{Acquire, AtomicBool, Relaxed, Release, size};

pub(super) const MAX_THREADS: usize = size(2048, 4);

const NOT_CLAIMED: usize = usize::MAX;
/// All ids were taken, or the thread is exiting.
const UNAVAILABLE: usize = usize::MAX - 1;
const IN_CALLBACK: usize = usize::MAX - 2;

cfg_if::cfg_if! {
    if #[cfg(not(pincache_loom))] {
        thread_local!(static ID: Cell<usize> = const { Cell::new(NOT_CLAIMED) });
        thread_local!(static AT_EXIT: AtExit = const { AtExit });

        /// A flag for each id. It needs no lock, so a fork at any moment leaves it usable.
        static TAKEN: [AtomicBool; MAX_THREADS] = [const { AtomicBool::new(false) }; MAX_THREADS];

        struct AtExit;

        impl Drop for AtExit {
            fn drop(&mut self) {
                give_back();
            }
        }

        /// False once the thread's destructors have run.
        fn give_back_at_exit() -> bool {
            AT_EXIT.try_with(|_| ()).is_ok()
        }
    } else {
        loom::thread_local!(static ID: Cell<usize> = Cell::new(NOT_CLAIMED));
        loom::lazy_static! {
            static ref TAKEN: [AtomicBool; MAX_THREADS] = Default::default();
        }

        /// Loom drops its statics before a thread's locals, so the models call `give_back` themselves.
        fn give_back_at_exit() -> bool {
            true
        }
    }
}

/// This thread's id, or a number that is no id.
#[inline(always)]
pub(super) fn current() -> usize {
    ID.with(Cell::get)
}

/// As [`current`], but takes the lowest free id if the thread has never asked for one.
pub(super) fn claim() -> usize {
    if current() == NOT_CLAIMED {
        // Acquire pairs with `give_back`, and takes over the last owner's records.
        let take = |id: &AtomicBool| !id.load(Relaxed) && !id.swap(true, Acquire);
        let id = give_back_at_exit().then(|| TAKEN.iter().position(take)).flatten();
        ID.with(|word| word.set(id.unwrap_or(UNAVAILABLE)));
    }
    current()
}

/// Frees an exiting thread's id. Slots that are still in use stay so: the next owner finds them full.
pub(crate) fn give_back() {
    if let Some(id) = TAKEN.get(ID.with(|word| word.replace(UNAVAILABLE))) {
        id.store(false, Release);
    }
}

pub(crate) fn in_callback() -> bool {
    current() == IN_CALLBACK
}

/// Runs `callback`, which must not unwind, with requests from this thread refused.
pub(crate) fn as_callback<T>(callback: impl FnOnce() -> T) -> T {
    ID.with(|word| {
        let id = word.replace(IN_CALLBACK);
        let result = callback();
        word.set(id);
        result
    })
}
