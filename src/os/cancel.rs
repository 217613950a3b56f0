//! Keeps `pthread_cancel` from acting inside the library or its callbacks. It unwinds the stack, which
//! would abort the process here. The request stays pending until the program's next cancellation point.

use std::cell::Cell;
use std::ffi::c_int;
use std::marker::PhantomData;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

thread_local! {
    /// How many guards the thread has, and its state before the first. They are counted, and do not
    /// each restore what they found, because coroutines can drop them in any order.
    static GUARDS: Cell<(u32, c_int)> = const { Cell::new((0, 0)) };
}

/// While one lives, its thread is not cancelled.
pub struct NoCancel(PhantomData<*const ()>);

impl NoCancel {
    /// Puts cancellation off until the last of this thread's guards is dropped.
    #[expect(clippy::new_without_default, reason = "it changes the thread's state")]
    pub fn new() -> Self {
        GUARDS.with(|guards| {
            let (count, before) = guards.get();
            let before = if count == 0 { swap_state(PTHREAD_CANCEL_DISABLE) } else { before };
            guards.set((count + 1, before));
        });
        Self(PhantomData)
    }
}

impl Drop for NoCancel {
    fn drop(&mut self) {
        GUARDS.with(|guards| {
            let (count, before) = guards.get();
            guards.set((count.saturating_sub(1), before));
            if count == 1 {
                swap_state(before);
            }
        });
    }
}

/// Runs `work`, which does not yield to coroutines, without cancellation. Fork handlers need this, since they
/// must not touch a thread-local: under `dlopen` a thread's first use of one calls `malloc`.
pub(crate) fn uncancelled(work: impl FnOnce()) {
    let before = swap_state(PTHREAD_CANCEL_DISABLE);
    work();
    swap_state(before);
}

fn swap_state(state: c_int) -> c_int {
    let mut previous = 0;
    // SAFETY: it writes only `previous`, and is no cancellation point.
    unsafe { pthread_setcancelstate(state, &mut previous) };
    previous
}
