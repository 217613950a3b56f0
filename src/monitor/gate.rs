//! The few loads with which a hit makes sure that its monitor has nothing to say.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::status::{ALIVE, Status};

/// The first bytes of a hooked function, and what they were once our patch was in.
#[derive(Clone, Copy)]
pub struct Sentinel {
    code: &'static AtomicU64,
    expected: u64,
}

impl Sentinel {
    /// One that never trips.
    pub(crate) fn none() -> Self {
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
pub(crate) struct Gate {
    status: &'static Status,
    mask: u64,
    open: u64,
    sentinels: [Sentinel; 2],
}

impl Gate {
    /// Open but in a forked child.
    pub(crate) fn of_process(status: &'static Status) -> Self {
        Self { status, mask: ALIVE, open: ALIVE, sentinels: [Sentinel::none(); 2] }
    }

    /// Also needs the status to have all of `set` and none of `clear`, and the sentinels intact.
    pub(super) fn requiring(self, set: u64, clear: u64, sentinels: [Sentinel; 2]) -> Self {
        Self { mask: self.mask | set | clear, open: self.open | set, sentinels, ..self }
    }

    pub(super) fn shut(self) -> Self {
        Self { mask: 0, ..self }
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        let [first, second] = &self.sentinels;
        ((self.status.load() & self.mask) ^ self.open) | first.difference() | second.difference()
            == 0
    }

    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        !self.status.has(ALIVE)
    }
}
