//! The few loads with which a hit makes sure that its monitor has nothing to say.
//!
//! Async-signal-safe, all of it.

use std::sync::atomic::{AtomicU64, Ordering::*};

use super::status::{ALIVE, FORKS, Status, UNPROVEN};

/// The first bytes of two hooked functions, and their sum when the hooks were last proven. Another
/// library that takes either function over changes them.
#[derive(Clone, Copy)]
pub struct PatchCanary {
    code: [&'static AtomicU64; 2],
    proven_sum: &'static AtomicU64,
}

impl PatchCanary {
    /// One that never changes.
    pub(super) fn none() -> Self {
        static ZERO: AtomicU64 = AtomicU64::new(0);
        Self::over([&ZERO; 2], &ZERO)
    }

    pub(super) fn over(code: [&'static AtomicU64; 2], proven_sum: &'static AtomicU64) -> Self {
        Self { code, proven_sum }
    }

    /// Zero while the code is as proven. Acquire pairs with the store of a new sum, so that the entries
    /// from before that proof are seen to be gone.
    #[inline(always)]
    fn difference(&self) -> u64 {
        let [first, second] = self.code;
        first.load(Relaxed).wrapping_add(second.load(Relaxed)) ^ self.proven_sum.load(Acquire)
    }
}

/// Plain data, so that every rung runs the same branch-free check.
#[derive(Clone, Copy)]
pub(crate) struct FastPathCheck {
    status: &'static Status,
    /// The bits of the status that matter, and what they must be.
    mask: u64,
    expected: u64,
    canary: PatchCanary,
}

impl FastPathCheck {
    /// It fails only in a forked child.
    pub(super) fn of_process(status: &'static Status) -> Self {
        Self { status, mask: ALIVE, expected: ALIVE, canary: PatchCanary::none() }
    }

    /// Also needs the status to have all of `set` and none of `clear`, and libc to be as proven.
    pub(super) fn requiring(self, set: u64, clear: u64, canary: PatchCanary) -> Self {
        let mask = self.mask | set | clear | UNPROVEN | FORKS;
        Self { mask, expected: self.expected | set, canary, ..self }
    }

    /// For a rung on which every hit must ask the kernel, and for a cache that records each.
    pub(crate) fn never_passing(self) -> Self {
        Self { mask: 0, ..self }
    }

    #[inline(always)]
    pub(crate) fn passes(&self) -> bool {
        self.canary.difference() | ((self.status.load() & self.mask) ^ self.expected) == 0
    }

    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        !self.status.has(ALIVE)
    }
}
