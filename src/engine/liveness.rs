//! Lets a registrar that serves accesses in software hold the entry behind one of its keys.

use std::sync::{Arc, Weak};

use super::{Engine, Hold};
use crate::index::EntryRef;

/// Stands for one registration until the registrar's `deregister` returns. After that it may come to
/// mean another entry, though never freed memory.
pub(crate) struct Liveness {
    engine: Weak<Engine>,
    entry: EntryRef,
}

impl Liveness {
    pub(crate) fn new(engine: &Arc<Engine>, entry: EntryRef) -> Self {
        Self { engine: Arc::downgrade(engine), entry }
    }

    /// A hold, which keeps `deregister` from being called. `None` from the moment that the pages are
    /// replaced or the registration is revoked, collected or not, and once the entry is condemned.
    /// Merging alone does not refuse it, since other holders may still be using the key.
    ///
    /// It takes no lock. Dropping the hold can call the registrar.
    pub(crate) fn hold(&self) -> Option<Hold> {
        let engine = self.engine.upgrade().filter(|engine| !engine.is_forked())?;
        // Even when this cannot vouch for calls in flight, it has waited for completed ones.
        engine.catch_up();
        self.entry.state.try_hold_intact().then(|| Hold::shared(self.entry))
    }
}
