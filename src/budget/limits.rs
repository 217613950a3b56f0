//! A budget's limits, and what they measure.

use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

use crate::entry::Entry;

/// Bytes are those of host memory, since only they are locked.
#[derive(Clone, Copy, Default)]
pub(crate) struct Amount {
    pub(crate) bytes: usize,
    pub(crate) regions: usize,
}

impl Amount {
    pub(crate) fn of(entry: Entry<'_>) -> Self {
        let on_device = entry.state.load().is_device();
        Self { bytes: if on_device { 0 } else { entry.region().len() }, regions: 1 }
    }

    pub(super) fn fits(self, used: Self, limit: Self) -> bool {
        // An excess of host bytes is no reason to refuse device memory.
        self.bytes <= limit.bytes.saturating_sub(used.bytes)
            && self.regions <= limit.regions.saturating_sub(used.regions)
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.regions += other.regions;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        self.bytes -= other.bytes;
        self.regions -= other.regions;
    }
}

/// The settings that belong to a budget. `soft` is never above `hard`.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) soft: Amount,
    pub(crate) hard: Amount,
    pub(crate) idle_regions: usize,
    pub(crate) idle_timeout: Option<Duration>,
}
