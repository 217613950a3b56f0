//! A budget's limits, and what they measure.

use std::ops::{AddAssign, SubAssign};

use crate::entry::Entry;
use crate::reason::Eviction;
use crate::{Limits, Region, os};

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

    /// What an entry counts for. That stays the same from its [admission](Bounds::admit) on.
    #[inline]
    pub(crate) fn of(entry: Entry<'_>, page_size: usize) -> Self {
        let cost = Self::for_range(entry.registered(), entry.state.load().is_device(), page_size);
        if entry.is_oversize() {
            Self { cacheable_bytes: 0, device_bytes: 0, ..cost }
        } else {
            cost
        }
    }

    #[inline]
    pub(crate) fn for_range(region: Region, is_device: bool, page_size: usize) -> Self {
        if is_device {
            return Self { device_bytes: region.len(), regions: 1, ..Self::default() };
        }
        // A request's pages do not wrap.
        let in_page = page_size - 1;
        let bytes = (region.len() + (region.addr() & in_page) + in_page) & !in_page;
        Self { bytes, cacheable_bytes: bytes, device_bytes: 0, regions: 1 }
    }

    /// The part of `limit` that keeps this from fitting beside `used`, if any does. An excess of what it does
    /// not need is no obstacle.
    #[inline]
    pub(crate) fn lacks(self, used: Self, limit: Self) -> Option<Eviction> {
        let lacks = |part: fn(Self) -> usize| part(self) > part(limit).saturating_sub(part(used));
        match () {
            () if lacks(|it| it.bytes) || lacks(|it| it.cacheable_bytes) => Some(Eviction::Bytes),
            () if lacks(|it| it.device_bytes) => Some(Eviction::DeviceBytes),
            () => lacks(|it| it.regions).then_some(Eviction::Regions),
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
    pub(super) fn combine(&mut self, other: Self, with: impl Fn(usize, usize) -> usize) {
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

/// [`Limits`] in the form in which a budget applies them. `soft` is never above `hard`.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub(crate) soft: Amount,
    pub(crate) hard: Amount,
    /// The largest registration that is cached.
    pub(crate) entry_bytes: usize,
    pub(crate) idle_regions: usize,
    pub(crate) page_size: usize,
}

impl Bounds {
    pub(super) fn new(limits: &Limits) -> Self {
        let (bytes, regions) = (limits.hard_max_bytes, limits.hard_max_regions);
        Self {
            soft: Amount {
                bytes,
                cacheable_bytes: limits.max_bytes.min(bytes),
                device_bytes: limits.max_device_bytes,
                regions: limits.max_regions.min(regions),
            },
            hard: Amount { bytes, regions, ..Amount::UNLIMITED },
            entry_bytes: limits.max_entry_bytes,
            idle_regions: limits.max_idle_regions,
            page_size: os::page_size(),
        }
    }

    /// The cost of a pending entry. Whether it is oversize is settled here, since the limit may change
    /// before the cost is taken back.
    #[inline]
    pub(crate) fn admit(&self, entry: Entry<'_>) -> Amount {
        if entry.registered().len() > self.entry_bytes {
            entry.set_oversize();
        }
        self.cost(entry)
    }

    #[inline]
    pub(super) fn cost(&self, entry: Entry<'_>) -> Amount {
        Amount::of(entry, self.page_size)
    }
}
