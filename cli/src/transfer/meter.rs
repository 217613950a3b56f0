//! Adds up what several caches have pinned. Their own peaks fall at different times, so cannot be added.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pincache::{Constraints, RegisterError, Registrar, Request};

#[derive(Default)]
pub struct Meter {
    pinned: AtomicU64,
    peak: AtomicU64,
}

impl Meter {
    /// The most bytes that were pinned at one time since the last call.
    pub fn take_peak(&self) -> u64 {
        self.peak.swap(self.pinned.load(Relaxed), Relaxed)
    }
}

/// A registrar that reports to a meter.
pub struct Metered<R> {
    pub registrar: Arc<R>,
    pub meter: Arc<Meter>,
}

pub struct MeteredKey<K> {
    pub key: K,
    len: u64,
}

impl<R: Registrar> Registrar for Metered<R> {
    type Handle = MeteredKey<R::Handle>;

    fn register(&self, request: &Request<'_>) -> Result<Self::Handle, RegisterError> {
        let (key, len) = (self.registrar.register(request)?, request.region().len() as u64);
        self.meter.peak.fetch_max(self.meter.pinned.fetch_add(len, Relaxed) + len, Relaxed);
        Ok(MeteredKey { key, len })
    }

    fn deregister(&self, MeteredKey { key, len }: Self::Handle) -> io::Result<()> {
        self.meter.pinned.fetch_sub(len, Relaxed);
        self.registrar.deregister(key)
    }

    fn constraints(&self) -> Constraints {
        self.registrar.constraints()
    }
}
