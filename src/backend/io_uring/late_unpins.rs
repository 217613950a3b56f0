//! Before Linux 6.4, a cleared slot stays charged to the memlock limit for another second.
//!
//! Eviction would then seem to free nothing, and a request would fail although room is on its way.
//! So on those kernels a registration that gets ENOMEM waits for what was just given back.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use crate::sync::Typed;

/// The kernel's second, and some slack for its work queue.
const DELAY_IN_TICKS: u32 = 16;
/// Coarse enough for 32 bits to last 13 years.
const TICK: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The cache retries after each eviction. Waiting only when this fraction of the request is on its
/// way keeps a large request from waiting once for every small entry.
const WORTH_WAITING_FOR: usize = 8;

/// Bytes given back lately, and when the kernel will have released them all.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Pending {
    /// Saturated, which is still more than any request waits for.
    bytes: u32,
    /// In ticks since the table was made.
    due: u32,
}

// SAFETY: it is `repr(C)`, and its fields fill it.
unsafe impl bytemuck::NoUninit for Pending {}

pub(super) struct LateUnpins {
    /// Held while pinning, so that newcomers cannot take the room that a thread is waiting for.
    turn: Mutex<()>,
    pending: Typed<Pending>,
    made: Instant,
}

impl fmt::Debug for LateUnpins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LateUnpins").finish_non_exhaustive()
    }
}

impl LateUnpins {
    pub(super) fn new() -> Self {
        Self { turn: Mutex::new(()), pending: Typed::default(), made: Instant::now() }
    }

    fn now(&self) -> u32 {
        self.made.elapsed().div_duration_f64(TICK) as u32
    }

    pub(super) fn note_unpin(&self, len: u32) {
        let now = self.now();
        self.pending.update(|Pending { bytes, due }| Pending {
            bytes: if now < due { bytes.saturating_add(len) } else { len },
            due: now.saturating_add(DELAY_IN_TICKS),
        });
    }

    /// Calls `pin` until it stops giving ENOMEM, or nothing more is about to be released.
    pub(super) fn pin_patiently(
        &self,
        len: usize,
        pin: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let Pending { bytes, due } = self.pending.get();
        loop {
            let may_wait = bytes as usize >= len / WORTH_WAITING_FOR && self.now() < due;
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
    fn tries(bytes: u32, due: u32, errno: i32) -> u32 {
        let late_unpins = LateUnpins::new();
        late_unpins.pending.update(|_| Pending { bytes, due });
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
        let later = u32::MAX;
        assert_eq!(tries(100, later, libc::ENOMEM), 3);
        assert_eq!(tries(99, later, libc::ENOMEM), 1);
        assert_eq!(tries(100, 0, libc::ENOMEM), 1);
        assert_eq!(tries(100, later, libc::EFAULT), 1);
    }
}
