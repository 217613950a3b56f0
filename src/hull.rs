//! A conservative set of addresses that any context can add to. Async-signal-safe.

use crate::Region;
use crate::sync::{AtomicUsize, Relaxed};

/// The smallest range that covers all that was ever added. It orders nothing else.
pub(crate) struct Hull {
    lowest: AtomicUsize,
    highest: AtomicUsize,
}

impl Default for Hull {
    fn default() -> Self {
        Self { lowest: AtomicUsize::new(usize::MAX), highest: AtomicUsize::new(0) }
    }
}

impl Hull {
    pub(crate) fn add(&self, region: Region) {
        // Looking first keeps the cache line shared.
        if !self.get().covers(region) {
            self.lowest.fetch_min(region.addr(), Relaxed);
            self.highest.fetch_max(region.end(), Relaxed);
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Region {
        Region::between(self.lowest.load(Relaxed), self.highest.load(Relaxed))
    }
}
