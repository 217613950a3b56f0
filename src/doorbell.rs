//! Wakes the reaper from inside `free()`: a binary semaphore on a futex.
//!
//! `Thread::unpark` would do the same, but is not promised to be async-signal-safe, and needs the
//! thread to exist already. A ring that comes before the reaper has started just waits in the word.

use std::time::Duration;

use crate::os::futex::Futex;
use crate::sync::{AcqRel, Acquire, Counter, Relaxed, Release};

const RUNG: u32 = 1 << 0;
/// The reaper is in `wait`, so a ring needs a system call.
const SLEEPING: u32 = 1 << 1;
const STOPPED: u32 = 1 << 2;
/// The reaper must not let more rings gather.
const URGENT: u32 = 1 << 3;

/// This much dead memory is worth a system call, which costs far less than unmapping it does.
const URGENT_BYTES: u64 = 4 << 20;

/// Any thread may ring it, and one thread waits.
#[derive(Default)]
pub(crate) struct Doorbell {
    futex: Futex,
    /// The size of what has died since the last collection. Only a hint, which may lose counts.
    dead_bytes: Counter,
}

impl Doorbell {
    /// Async-signal-safe.
    pub(crate) fn ring(&self) {
        // Release pairs with `answer`, and shows the reaper its work.
        if self.futex.word.fetch_or(RUNG, Release) == SLEEPING {
            self.futex.wake();
        }
    }

    /// Also ends the delay of [`Self::answer`]. Async-signal-safe.
    pub(crate) fn ring_urgently(&self) {
        // Release: as in `ring`.
        if self.futex.word.fetch_or(URGENT | RUNG, Release) & URGENT == 0 {
            self.futex.wake();
        }
    }

    /// Rings for registrations that have just died, and urgently if much is dead. Async-signal-safe.
    pub(crate) fn ring_for_dead(&self, bytes: usize) {
        let dead = self.dead_bytes.get().saturating_add(bytes as u64);
        self.dead_bytes.set(dead);
        if dead < URGENT_BYTES { self.ring() } else { self.ring_urgently() }
    }

    /// The dead are being collected.
    pub(crate) fn forget_dead_bytes(&self) {
        self.dead_bytes.set(0);
    }

    pub(crate) fn stop(&self) {
        self.futex.word.fetch_or(STOPPED, Release);
        self.futex.wake();
    }

    /// Sleeps until the bell has been rung or stopped, or at most for `timeout`.
    pub(crate) fn wait(&self, timeout: Option<Duration>) {
        if self.futex.word.fetch_or(SLEEPING, Relaxed) == 0 {
            self.futex.wait(SLEEPING, timeout);
        }
        self.futex.word.fetch_and(!SLEEPING, Relaxed);
    }

    /// Lets more rings gather for `delay`, and clears them. False means that the bell was stopped.
    #[must_use]
    pub(crate) fn answer(&self, delay: Duration) -> bool {
        self.futex.wait(self.futex.word.load(Acquire) & !(STOPPED | URGENT), Some(delay));
        self.futex.word.fetch_and(!(RUNG | URGENT), AcqRel) & STOPPED == 0
    }
}

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use super::*;

    #[test]
    fn small_deaths_become_urgent_only_if_nobody_collects_them() {
        let bell = Doorbell::default();
        let is_urgent = || bell.futex.word.load(Relaxed) & URGENT != 0;
        for _ in 0..1000 {
            bell.forget_dead_bytes();
            bell.ring_for_dead(64 << 10);
        }
        assert!(!is_urgent());
        (0..64).for_each(|_| bell.ring_for_dead(64 << 10));
        assert!(is_urgent() && bell.answer(Duration::MAX) && !is_urgent());
    }
}
