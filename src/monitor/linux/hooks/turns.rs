//! Keeps a proof away from a function while another library rewrites it.
//!
//! Async-signal-safe, all of it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::os::raw;

const NAP_NANOSECONDS: i64 = 100_000;
/// The wait must end, since a test call may need a lock that the patcher holds. A call that has got
/// that far has left the bytes that the patcher writes.
const MOST_NAPS: usize = 1000;

/// Each side raises its own flag and then reads the other's, so at least one of them gives way.
#[derive(Default)]
pub(super) struct Turns {
    patcher: AtomicBool,
    prover: AtomicBool,
}

impl Turns {
    /// Another library has made the function writable. Holds it up until a test under way has ended.
    pub(super) fn admit_patcher(&self) {
        self.patcher.store(true, SeqCst);
        for _ in (0..MOST_NAPS).take_while(|_| self.prover.load(SeqCst)) {
            let mut nap = libc::timespec { tv_sec: 0, tv_nsec: NAP_NANOSECONDS };
            // SAFETY: the kernel only reads the `timespec`.
            let _ = unsafe { raw::call(libc::SYS_nanosleep, [raw::address_of(&mut nap)]) };
        }
    }

    pub(super) fn dismiss_patcher(&self) {
        self.patcher.store(false, SeqCst);
    }

    pub(super) fn has_patcher(&self) -> bool {
        self.patcher.load(SeqCst)
    }

    /// Runs `test`, unless another library has the function writable. Provers must take turns.
    pub(super) fn unless_patching<T>(&self, test: impl FnOnce() -> T) -> Option<T> {
        self.prover.store(true, SeqCst);
        let result = (!self.has_patcher()).then(test);
        self.prover.store(false, SeqCst);
        result
    }
}
