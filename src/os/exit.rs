//! Keeps the library's threads out of user code once `exit` has begun, since exit handlers shut
//! drivers down.
//!
//! Handlers run newest first, so none can be sure to come first. But glibc runs the exiting thread's
//! thread-local destructors before all of them, and the main thread's at no other time. So the main
//! thread gets one when the library is loaded. For an `exit` on another thread there is only a handler,
//! which is [renewed](renew_handler) to stay ahead of the driver's.

use std::mem;
use std::sync::atomic::{AtomicU32, Ordering::*};
use std::time::{Duration, Instant};

use super::OwnPage;
use super::cancel::uncancelled;
use crate::sync::{self, wait_until};

const EXITING: u32 = 1;
const ONE_CALL: u32 = 2;
const RENEWING: u32 = 1;
const ONE_FORK: u32 = 2;
/// A call may be waiting for a lock that the exiting thread holds, so `exit` waits no longer than this.
/// Nor does `fork`, which may be in a signal handler that interrupted the renewal it waits for.
const PATIENCE: Duration = Duration::from_secs(1);
/// A handler cannot be taken back, so each costs a few bytes for good.
const MAX_HANDLERS: u32 = 64;

struct State {
    /// `EXITING`, and the number of calls under way. In one word, so that one of the two sees the other.
    calls: AtomicU32,
    handlers: AtomicU32,
    /// `RENEWING`, and the number of forks under way. They exclude each other, since a child that
    /// inherited the lock that `atexit` takes would hang in `exit`.
    gate: AtomicU32,
}

static STATE: OwnPage<State> = OwnPage(State {
    calls: AtomicU32::new(0),
    handlers: AtomicU32::new(0),
    gate: AtomicU32::new(0),
});

fn calls() -> &'static sync::AtomicU32 {
    cfg_if::cfg_if! {
        if #[cfg(pincache_loom)] {
            loom::lazy_static!(static ref CALLS: sync::AtomicU32 = Default::default(););
            &CALLS
        } else {
            &STATE.0.calls
        }
    }
}

/// Runs `call`, and has `exit` wait for it, unless `exit` has begun.
pub(crate) fn unless_exiting<T>(call: impl FnOnce() -> T) -> Option<T> {
    struct UnderWay;

    impl Drop for UnderWay {
        fn drop(&mut self) {
            // Release pairs with `begin`. It saturates for a call that forked, and has returned in the child.
            let _ = calls().fetch_update(Release, Relaxed, |calls| calls.checked_sub(ONE_CALL));
        }
    }

    let is_allowed = calls().fetch_add(ONE_CALL, Relaxed) & EXITING == 0;
    let _under_way = UnderWay;
    is_allowed.then(call)
}

/// For a value whose destructor is user code. Once `exit` has begun it is leaked.
pub(crate) fn drop_unless_exiting<T>(value: T) {
    call_unless_exiting(value, drop);
}

/// As [`drop_unless_exiting`], with another way to use the value up.
pub(crate) fn call_unless_exiting<T>(value: T, call: impl FnOnce(T)) {
    let mut value = Some(value);
    unless_exiting(|| value.take().map(call));
    mem::forget(value);
}

pub(crate) fn has_begun() -> bool {
    calls().load(Relaxed) & EXITING != 0
}

pub(crate) fn begin() {
    if calls().fetch_or(EXITING, Acquire) & EXITING == 0 {
        wait_patiently(|| calls().load(Acquire) == EXITING);
    }
}

extern "C" fn on_exit() {
    begin();
}

fn wait_patiently(done: impl Fn() -> bool) {
    let began = Instant::now();
    uncancelled(|| wait_until(|| done() || (!cfg!(pincache_loom) && began.elapsed() > PATIENCE)));
}

/// Puts a handler ahead of all that have been registered so far, unless a fork or another renewal is
/// under way.
pub(crate) fn renew_handler() {
    let State { handlers, gate, .. } = &STATE.0;
    if cfg!(pincache_loom) || gate.compare_exchange(0, RENEWING, Acquire, Relaxed).is_err() {
        return;
    }
    let one_more = |count| (count < MAX_HANDLERS).then_some(count + 1);
    if let Ok(earlier) = handlers.fetch_update(Relaxed, Relaxed, one_more) {
        // SAFETY: libc forgets the handlers if the library is unloaded, and the child's is async-signal-safe.
        unsafe {
            if earlier == 0 {
                libc::pthread_atfork(
                    Some(before_fork),
                    Some(after_fork),
                    Some(start_afresh_in_child),
                );
            }
            libc::atexit(on_exit);
        }
    }
    gate.fetch_and(!RENEWING, Release);
}

extern "C" fn before_fork() {
    let gate = &STATE.0.gate;
    if gate.fetch_add(ONE_FORK, Acquire) & RENEWING != 0 {
        wait_patiently(|| gate.load(Acquire) & RENEWING == 0);
    }
}

extern "C" fn after_fork() {
    // It saturates for a fork that began before the handlers were there.
    let _ = STATE.0.gate.fetch_update(Release, Relaxed, |gate| gate.checked_sub(ONE_FORK));
}

/// The calls under way were the parent's, and so may be the lock that `atexit` takes.
/// Async-signal-safe.
extern "C" fn start_afresh_in_child() {
    STATE.0.calls.fetch_and(EXITING, Relaxed);
    STATE.0.handlers.store(MAX_HANDLERS, Relaxed);
    STATE.0.gate.store(0, Relaxed);
}

#[cfg(all(target_env = "gnu", not(pincache_loom)))]
#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_THE_MAIN_THREAD: extern "C" fn() = {
    struct BeginsExit;

    impl Drop for BeginsExit {
        fn drop(&mut self) {
            begin();
        }
    }

    extern "C" fn on_load() {
        thread_local!(static DESTRUCTOR: BeginsExit = const { BeginsExit });
        if nix::unistd::gettid() == nix::unistd::getpid() {
            let _ = DESTRUCTOR.try_with(|_| ());
        }
    }
    on_load
};
