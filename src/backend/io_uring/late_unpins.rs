//! Before Linux 6.4, a cleared slot stays charged to the memlock limit for another second.
//!
//! Eviction would then seem to free nothing, and a request would fail although room is on its way.
//! So on those kernels a registration that gets ENOMEM waits for what was just given back.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::os;

/// The kernel's second, and some slack for its work queue.
const DELAY: Duration = Duration::from_millis(1500);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The cache retries after each eviction. Waiting only when this fraction of the request is on its
/// way keeps a large request from waiting once for every small entry.
const WORTH_WAITING_FOR: usize = 8;

#[derive(Debug)]
pub(super) struct LateUnpins {
    /// Held while pinning, so that newcomers cannot take the room that a thread is waiting for.
    turn: Mutex<()>,
    /// Bytes given back lately, and when the kernel will have released them all.
    pending: Mutex<(usize, Instant)>,
}

impl LateUnpins {
    /// `None` on a kernel that unpins at once.
    pub(super) fn for_this_kernel() -> Option<Self> {
        (os::kernel_version()? < (6, 4))
            .then(|| Self { turn: Mutex::new(()), pending: Mutex::new((0, Instant::now())) })
    }

    pub(super) fn note_unpin(&self, len: usize) {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        let (bytes, due) = *pending;
        let now = Instant::now();
        *pending = (if now < due { bytes.saturating_add(len) } else { len }, now + DELAY);
    }

    /// Calls `pin` until it stops giving ENOMEM, or nothing more is about to be released.
    pub(super) fn pin_patiently(
        &self,
        len: usize,
        pin: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let (bytes, due) = *self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let may_wait = bytes >= len / WORTH_WAITING_FOR && Instant::now() < due;
            match pin() {
                Err(error) if may_wait && error.raw_os_error() == Some(libc::ENOMEM) => {
                    thread::sleep(POLL_INTERVAL)
                }
                result => return result,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// How often a pin of 800 bytes is tried, when it fails twice with `errno` and then works.
    fn tries(pending_bytes: usize, due_in: Duration, errno: i32) -> u32 {
        let late_unpins = LateUnpins {
            turn: Mutex::new(()),
            pending: Mutex::new((pending_bytes, Instant::now() + due_in)),
        };
        let tries = Cell::new(0);
        let result = late_unpins.pin_patiently(800, || {
            tries.set(tries.get() + 1);
            if tries.get() > 2 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
        });
        assert_eq!(result.is_ok(), tries.get() == 3);
        tries.get()
    }

    #[test]
    fn waits_only_for_enough_room_that_is_still_on_its_way() {
        let later = Duration::from_secs(3600);
        assert_eq!(tries(100, later, libc::ENOMEM), 3);
        assert_eq!(tries(99, later, libc::ENOMEM), 1);
        assert_eq!(tries(100, Duration::ZERO, libc::ENOMEM), 1);
        assert_eq!(tries(100, later, libc::EFAULT), 1);
    }
}
