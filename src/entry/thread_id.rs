//! Gives each living thread a small id, which picks its hazard record in every cache.
//!
//! The same thread-local word says whether the thread is inside a callback, so that one empty place in
//! the table of records sends both threads without an id and reentrant requests off the fast path.

use std::cell::Cell;
use std::num::NonZeroUsize;

use crate::os::thread_word;
use crate::sync::{Acquire, AtomicBool, Relaxed, Release, size};

pub(super) const MAX_THREADS: usize = size(2048, 4);

const NOT_CLAIMED: usize = 0;
/// All ids were taken, or the thread is exiting.
const UNAVAILABLE: usize = 1;
const IN_CALLBACK: usize = 2;
/// The word of the thread with id 0.
pub(super) const FIRST_ID: usize = 3;

/// How many of a thread's callbacks can be told apart. Beyond that, every budget counts as in one.
const KNOWN_CALLBACKS: usize = 4;

/// Tells one living budget from the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct BudgetId(pub(super) NonZeroUsize);

/// It has no destructor, since registering one takes the loader's lock.
struct Local {
    /// The callbacks that have begun and not returned. If they yield to other coroutines of the
    /// thread, they can return in any order.
    callbacks: Cell<usize>,
    /// What the thread's word was before the first of them.
    word_outside: Cell<usize>,
    /// Whose callbacks they are.
    budgets: [Cell<Option<BudgetId>>; KNOWN_CALLBACKS],
}

impl Local {
    const fn new() -> Self {
        Self {
            callbacks: Cell::new(0),
            word_outside: Cell::new(0),
            budgets: [const { Cell::new(None) }; KNOWN_CALLBACKS],
        }
    }
}

cfg_if::cfg_if! {
    if #[cfg(not(pincache_loom))] {
        thread_local!(static LOCAL: Local = const { Local::new() });

        /// A flag for each id. It needs no lock, so a fork at any moment leaves it usable.
        static TAKEN: [AtomicBool; MAX_THREADS] = [const { AtomicBool::new(false) }; MAX_THREADS];

        /// False if the system has no key or no memory to spare.
        fn give_back_at_exit() -> bool {
            use crate::os::thread_exit::ThreadExit;

            extern "C" fn on_exit(_: *mut std::ffi::c_void) {
                give_back();
            }
            static EXIT: ThreadExit = ThreadExit::new(on_exit);
            EXIT.arm()
        }
    } else {
        loom::thread_local!(static LOCAL: Local = Local::new());
        loom::lazy_static! {
            static ref TAKEN: [AtomicBool; MAX_THREADS] = Default::default();
        }

        /// Loom drops its statics before a thread's locals, so the models call `give_back` themselves.
        fn give_back_at_exit() -> bool {
            true
        }
    }
}

/// `FIRST_ID` plus this thread's id, which is below `MAX_THREADS`. Or less, if it has none just now.
#[inline(always)]
pub(super) fn current() -> usize {
    thread_word::get()
}

/// This thread's id. It takes the lowest free one if the thread has never asked.
pub(super) fn claim() -> Option<usize> {
    if current() == NOT_CLAIMED && give_back_at_exit() {
        // Acquire pairs with `give_back`, and takes over the last owner's records.
        let take = |id: &AtomicBool| !id.load(Relaxed) && !id.swap(true, Acquire);
        let id = TAKEN.iter().position(take);
        thread_word::set(id.map_or(UNAVAILABLE, |id| FIRST_ID + id));
    }
    current().checked_sub(FIRST_ID)
}

/// Frees an exiting thread's id. Slots that are still in use stay so: the next owner finds them full.
pub(crate) fn give_back() {
    let id = current().checked_sub(FIRST_ID);
    thread_word::set(UNAVAILABLE);
    if let Some(id) = id {
        TAKEN[id].store(false, Release);
    }
}

/// Whether a callback of this thread has yet to return. The caller may be that callback, or another
/// coroutine that it has yielded to. Either way the callback cannot go on while the caller waits.
pub(crate) fn in_callback() -> bool {
    current() == IN_CALLBACK
}

/// As [`in_callback`], for the callbacks of one budget. A request there could call that very registrar,
/// to register or to evict.
pub(crate) fn in_callback_of(budget: BudgetId) -> bool {
    in_callback()
        && LOCAL.with(|Local { callbacks, budgets, .. }| {
            let known = || budgets.iter().filter_map(Cell::get);
            known().count() < callbacks.get() || known().any(|it| it == budget)
        })
}

/// Runs `callback`, which must not unwind, with this thread's requests to `budget` refused.
pub(crate) fn as_callback<T>(budget: BudgetId, callback: impl FnOnce() -> T) -> T {
    LOCAL.with(|Local { callbacks, word_outside, budgets }| {
        if callbacks.replace(callbacks.get() + 1) == 0 {
            word_outside.set(current());
            thread_word::set(IN_CALLBACK);
        }
        let place = budgets.iter().find(|place| place.get().is_none());
        place.inspect(|place| place.set(Some(budget)));
        let result = callback();
        place.inspect(|place| place.set(None));
        if callbacks.replace(callbacks.get() - 1) == 1 {
            thread_word::set(word_outside.get());
        }
        result
    })
}
