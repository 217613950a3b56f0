//! Wakes the reaper from inside `free()`: a binary semaphore on a futex.
//!
//! `Thread::unpark` would do the same, but is not promised to be async-signal-safe, and needs the
//! thread to exist already. A ring that comes before the reaper has started just waits in the word.

use std::time::Duration;

use crate::os::futex::Futex;
use crate::sync::{AcqRel, Acquire, Relaxed, Release};

const RUNG: u32 = 1 << 0;
/// The reaper is in `wait`, so a ring needs a system call.
const SLEEPING: u32 = 1 << 1;
const STOPPED: u32 = 1 << 2;

/// Any thread may ring it, and one thread waits.
#[derive(Default)]
pub(crate) struct Doorbell(Futex);

impl Doorbell {
    /// Async-signal-safe.
    pub(crate) fn ring(&self) {
        // Release pairs with `answer`, and shows the reaper its work.
        if self.0.word.fetch_or(RUNG, Release) == SLEEPING {
            self.0.wake();
        }
    }

    pub(crate) fn stop(&self) {
        self.0.word.fetch_or(STOPPED, Release);
        self.0.wake();
    }

    /// Sleeps until the bell has been rung or stopped, or at most for `timeout`.
    pub(crate) fn wait(&self, timeout: Option<Duration>) {
        if self.0.word.fetch_or(SLEEPING, Relaxed) == 0 {
            self.0.wait(SLEEPING, timeout);
        }
        self.0.word.fetch_and(!SLEEPING, Relaxed);
    }

    /// Lets more rings gather for `delay`, and clears them. False means that the bell was stopped.
    #[must_use]
    pub(crate) fn answer(&self, delay: Duration) -> bool {
        self.0.wait(self.0.word.load(Acquire) & !STOPPED, Some(delay));
        self.0.word.fetch_and(!RUNG, AcqRel) & STOPPED == 0
    }
}
