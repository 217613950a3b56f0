//! The few loads with which a hit makes sure that its monitor has nothing to say.
//!
//! Async-signal-safe, all of it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::status::{ALIVE, Status};

/// The first bytes of a hooked function, and what they were once our patch was in. Another library
/// that takes the function over changes them.
#[derive(Clone, Copy)]
pub struct PatchCanary {
    code: &'static AtomicU64,
    expected: u64,
}

impl PatchCanary {
    /// One that never changes.
    pub(super) fn none() -> Self {
        static CONSTANT: AtomicU64 = AtomicU64::new(0);
        Self::over(&CONSTANT)
    }

    pub(super) fn over(code: &'static AtomicU64) -> Self {
        Self { code, expected: code.load(Relaxed) }
    }

    /// Zero while the code is unchanged.
    #[inline(always)]
    pub(super) fn difference(&self) -> u64 {
        self.code.load(Relaxed) ^ self.expected
    }
}

/// Plain data, so that every rung runs the same branch-free check.
#[derive(Clone, Copy)]
pub(crate) struct FastPathCheck {
    status: &'static Status,
    /// The bits of the status that matter, and what they must be.
    mask: u64,
    expected: u64,
    canaries: [PatchCanary; 2],
}

impl FastPathCheck {
    /// It fails only in a forked child.
    pub(super) fn of_process(status: &'static Status) -> Self {
        Self { status, mask: ALIVE, expected: ALIVE, canaries: [PatchCanary::none(); 2] }
    }

    /// Also needs the status to have all of `set` and none of `clear`, and the canaries unchanged.
    pub(super) fn requiring(self, set: u64, clear: u64, canaries: [PatchCanary; 2]) -> Self {
        Self { mask: self.mask | set | clear, expected: self.expected | set, canaries, ..self }
    }

    /// For a rung on which every hit must ask the kernel.
    pub(super) fn never_passing(self) -> Self {
        Self { mask: 0, ..self }
    }

    #[inline(always)]
    pub(crate) fn passes(&self) -> bool {
        let [first, second] = &self.canaries;
        let status = (self.status.load() & self.mask) ^ self.expected;
        status | first.difference() | second.difference() == 0
    }

    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        !self.status.has(ALIVE)
    }
}
