//! The door through which the loom models reach the library's insides. It exists only in their build.

pub use crate::monitor::exclusion::PatchExclusion;
pub use crate::monitor::kernel::{Event, Kernel, Kind, Mapping, Refusal};
pub use crate::monitor::modelled::{lose_hooks, observer};
pub use crate::monitor::observer::{Fresh, Observer, Placement};
pub use crate::monitor::patches::{Patches, Proof};
pub use crate::trace::ring::Ring;

use crate::doorbell::Doorbell;
use crate::monitor::modelled::client;
use crate::store::weak::WeakEntry;
use crate::{Builder, Cache, Region, Registrar, Request, Rung};

/// A cache on `rung` of the process that `observer` watches.
pub fn build<K: Kernel, R: Registrar>(
    builder: Builder,
    registrar: R,
    observer: &'static Observer<K>,
    rung: Rung,
) -> Cache<R> {
    let watch = client(observer, rung);
    builder.build_watched(registrar, |_, _| Ok(watch)).expect("the settings are valid")
}

/// Does what a thread's destructors do as it exits.
pub fn exit_thread() {
    crate::entry::thread_id::give_back();
}

/// Does what `exit` does before its handlers.
pub fn begin_exit() {
    crate::os::exit::begin();
}

/// Does what `fork` does for one cache, with endless patience.
pub fn flush_before_fork<R>(cache: &Cache<R>) {
    let flushes = cache.flushes().expect("the cache has a reaper");
    flushes.ask();
    crate::sync::wait_until(|| flushes.is_served());
}

/// The doorbell of a reaper that lingers for ever.
#[derive(Default)]
pub struct Bell(Doorbell);

impl Bell {
    /// Reports that this many bytes have died.
    pub fn ring(&self, bytes: usize) {
        self.0.ring_for_dead(bytes);
    }

    /// Does what the reaper does between two collections.
    pub fn await_work(&self) {
        self.0.wait(None);
        assert!(self.0.answer(std::time::Duration::MAX));
    }
}

/// The part of a key table's key that reaches the cache.
pub struct SoftwareKey(WeakEntry);

impl SoftwareKey {
    /// The key for a registration that is being made.
    pub fn new(request: &Request<'_>) -> Self {
        Self(WeakEntry::new(request).expect("there is memory"))
    }

    /// Begins a remote access, unless it is refused. Dropping the result ends it.
    pub fn access(&self, region: Region) -> Option<impl Send + use<>> {
        self.0.upgrade(region)
    }
}
