//! A budget's limits, and what they measure.

use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

use super::lru::Pool;
use crate::entry::Entry;

#[derive(Clone, Copy, Default)]
pub(crate) struct Amount {
    /// Of host memory, since only that is locked.
    pub(crate) bytes: usize,
    /// As `bytes`, without the entries that are too large to be cached. Those push no others out.
    pub(crate) cacheable_bytes: usize,
    /// The same of device memory.
    pub(crate) device_bytes: usize,
    pub(crate) regions: usize,
}

impl Amount {
    pub(crate) const UNLIMITED: Self = Self {
        bytes: usize::MAX,
        cacheable_bytes: usize::MAX,
        device_bytes: usize::MAX,
        regions: usize::MAX,
    };

    /// Where entries must go for this to fit beside `used`, unless it does. An excess of what it does not
    /// need is no obstacle.
    #[inline]
    pub(super) fn lacks(self, used: Self, limit: Self) -> Option<Pool> {
        let lacks = |part: fn(Self) -> usize| part(self) > part(limit).saturating_sub(part(used));
        match () {
            () if lacks(|it| it.bytes) || lacks(|it| it.cacheable_bytes) => Some(Pool::Host),
            () if lacks(|it| it.device_bytes) => Some(Pool::Device),
            () => lacks(|it| it.regions).then_some(Pool::Any),
        }
    }

    #[inline]
    pub(crate) fn fits(self, used: Self, limit: Self) -> bool {
        self.lacks(used, limit).is_none()
    }

    /// For the cost of one entry.
    pub(crate) fn is_oversize(self) -> bool {
        self.cacheable_bytes == 0 && self.device_bytes == 0
    }

    #[inline(always)]
    fn combine(&mut self, other: Self, with: impl Fn(usize, usize) -> usize) {
        self.bytes = with(self.bytes, other.bytes);
        self.cacheable_bytes = with(self.cacheable_bytes, other.cacheable_bytes);
        self.device_bytes = with(self.device_bytes, other.device_bytes);
        self.regions = with(self.regions, other.regions);
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.combine(other, |own, other| own + other);
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        self.combine(other, |own, other| own - other);
    }
}

/// The settings that belong to a budget. `soft` is never above `hard`.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) soft: Amount,
    pub(crate) hard: Amount,
    /// The largest registration that is cached.
    pub(crate) entry_bytes: usize,
    pub(crate) idle_regions: usize,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) page_size: usize,
}

impl Limits {
    #[inline]
    pub(crate) fn cost(&self, entry: Entry<'_>) -> Amount {
        let (region, mut cost) = (entry.registered(), Amount { regions: 1, ..Amount::default() });
        let if_cacheable = |bytes| if region.len() > self.entry_bytes { 0 } else { bytes };
        if entry.state.load().is_device() {
            cost.device_bytes = if_cacheable(region.len());
        } else {
            // A request's pages do not wrap.
            let in_page = self.page_size - 1;
            cost.bytes = (region.len() + (region.addr() & in_page) + in_page) & !in_page;
            cost.cacheable_bytes = if_cacheable(cost.bytes);
        }
        cost
    }
}
