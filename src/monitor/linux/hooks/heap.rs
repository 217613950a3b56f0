//! Where the `brk` heap is, for when its hook does not work.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::function::open;
use crate::Region;
use crate::os::raw;

/// Where `start_brk` is in `/proc/self/stat`, among the fields that follow the command's name.
const START_BRK: usize = 44;

/// Zero if it is not known, which errs on the safe side.
static START: AtomicUsize = AtomicUsize::new(0);

pub(super) fn locate() {
    let read = || {
        let mut text = vec![0_u8; 2048];
        // SAFETY: any byte is a `u8`.
        let len = unsafe { open(c"/proc/self/stat", libc::O_RDONLY).ok()?.read(&mut text) }.ok()?;
        let fields = text[..len].rsplit(|byte| *byte == b')').next()?;
        str::from_utf8(fields).ok()?.split_whitespace().nth(START_BRK)?.parse().ok()
    };
    START.store(read().unwrap_or(0), Relaxed);
}

/// Async-signal-safe.
pub(super) fn extent() -> Region {
    // SAFETY: a break of zero only asks for the current one.
    let end = unsafe { raw::call(libc::SYS_brk, [0]) };
    Region::between(START.load(Relaxed), end.unwrap_or(usize::MAX))
}
