//! One word that says which monitors work in this process, and whether the reader is busy.
//!
//! Async-signal-safe, but for the wait.

use crate::sync::{AcqRel, Acquire, AtomicU64, Release, wait_until};

/// Clear in a forked child, where the whole word reads as zero.
pub(super) const ALIVE: u64 = 1 << 0;
pub(super) const HOOKS: u64 = 1 << 1;
pub(super) const USERFAULTFD: u64 = 1 << 2;
/// The hooks work but for `brk`, so they see the heap neither shrink nor grow.
pub(super) const BRK_UNSEEN: u64 = 1 << 3;
/// The program's runtime discards inline even what it has mapped through libc.
pub(super) const DISCARDS_UNSEEN: u64 = 1 << 4;
/// After an `mprotect`, the kernel may answer a write to a pinned page with a copy.
pub(super) const MPROTECT_COPIES: u64 = 1 << 5;
/// It may do so after a `fork`.
pub(super) const FORK_COPIES: u64 = 1 << 6;
/// libc's code may have changed since the hooks were last proven.
pub(super) const UNPROVEN: u64 = 1 << 14;
/// A thread is proving them. It alone changes `HOOKS` and `BRK_UNSEEN`.
pub(super) const PROVING: u64 = 1 << 15;
/// The number of forks under way, on a kernel with `FORK_COPIES`.
pub(super) const FORKS: u64 = 0xFFFF * ONE_FORK;
const ONE_FORK: u64 = 1 << 16;
/// The reader's flag: the lowest bit of a count that goes up before each read and after its handling.
pub(super) const READING: u64 = 1 << 32;

#[repr(transparent)]
pub(crate) struct Status(AtomicU64);

impl Status {
    pub(crate) fn alive() -> Self {
        Self(AtomicU64::new(ALIVE))
    }

    /// Acquire pairs with each release below: the invalidations made before it are then visible.
    #[inline(always)]
    pub(super) fn load(&self) -> u64 {
        self.0.load(Acquire)
    }

    pub(super) fn has(&self, flag: u64) -> bool {
        self.load() & flag != 0
    }

    pub(crate) fn set(&self, flags: u64) {
        self.0.fetch_or(flags, AcqRel);
    }

    /// Sets `flags`, unless one of `obstacles` is set. Tells whether it did.
    pub(super) fn set_unless(&self, flags: u64, obstacles: u64) -> bool {
        let set = |status| (status & obstacles == 0).then_some(status | flags);
        self.0.fetch_update(AcqRel, Acquire, set).is_ok()
    }

    pub(super) fn clear(&self, flags: u64) {
        self.0.fetch_and(!flags, AcqRel);
    }

    pub(super) fn count_fork(&self) {
        self.0.fetch_add(ONE_FORK, AcqRel);
    }

    /// It saturates, for a fork that began before the kernel was probed.
    pub(super) fn uncount_fork(&self) {
        let less = |status| (status & FORKS != 0).then(|| status - ONE_FORK);
        let _ = self.0.fetch_update(AcqRel, Acquire, less);
    }

    /// The kernel lets `munmap` return as soon as its event is *read*, so the flag goes up before that.
    pub(super) fn while_reading<T>(&self, read_and_handle: impl FnOnce() -> T) -> T {
        self.0.fetch_add(READING, AcqRel);
        let result = read_and_handle();
        self.0.fetch_add(READING, Release);
        result
    }

    /// Waits for the read in progress, and not for later ones.
    pub(super) fn wait_for_reader(&self) {
        let count = || self.load() / READING;
        let seen = count();
        if seen % 2 == 1 {
            wait_until(|| count() != seen);
        }
    }
}
