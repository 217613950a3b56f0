//! A key, and the count of the accesses under way through it.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::layout::Layout;
use crate::Access;
use crate::engine::{Hold, Liveness};

/// The owner's side of a key. Peers get its [`value`](Self::value).
#[must_use = "a key works until it is removed"]
pub struct Key(pub(super) Arc<Record>);

/// A key that is refused already, but whose earlier grants may still be in use.
#[must_use = "the memory may be in use until the removal is done"]
pub struct Removal(pub(super) Arc<Record>);

pub(super) struct Record {
    pub(super) value: u64,
    pub(super) layout: Layout,
    pub(super) access: Access,
    /// The cache entry behind the key, if a cache asked for it.
    liveness: Option<Liveness>,
    uses: Mutex<Uses>,
    unused: Condvar,
}

/// Under one lock, so that a removal either refuses a use or sees it.
#[derive(Default)]
struct Uses {
    count: usize,
    removed: bool,
}

/// One counted use of a record.
pub(super) struct Usage {
    pub(super) record: Arc<Record>,
    _hold: Option<Hold>,
}

impl Key {
    /// The number that a peer must present.
    pub fn value(&self) -> u64 {
        self.0.value
    }

    /// The address that a peer must use for the byte at the `local` address, if the key covers it.
    ///
    /// A cache's key can start before the buffer that was asked for, so with
    /// [`Addressing::Offset`](super::Addressing::Offset) the buffer need not be at offset 0.
    pub fn remote_address(&self, local: usize) -> Option<u64> {
        self.0.layout.remote_address(local)
    }
}

impl Removal {
    /// Waits until every [`Grant`](super::Grant) of the key is dropped. The caller must hold none.
    pub fn wait(&self) {
        drop(self.0.unused.wait_while(self.0.uses(), |uses| uses.count > 0));
    }

    /// Waits for at most `timeout`, and tells whether the removal is done. A zero timeout polls.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let waited =
            self.0.unused.wait_timeout_while(self.0.uses(), timeout, |uses| uses.count > 0);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

impl Record {
    /// Its `value` is yet to be chosen.
    pub(super) fn new(layout: Layout, access: Access, liveness: Option<Liveness>) -> Self {
        Self { value: 0, layout, access, liveness, uses: Mutex::default(), unused: Condvar::new() }
    }

    /// `None` if the key has been removed, or the cache's entry has lost its pages.
    pub(super) fn start_use(self: &Arc<Self>) -> Option<Usage> {
        let mut uses = self.uses();
        if uses.removed {
            return None;
        }
        // The lock keeps `deregister` from returning, after which `liveness` could stand for another
        // entry. No hold may be dropped under it, since that can call `deregister`.
        let hold = match &self.liveness {
            Some(entry) => Some(entry.hold()?),
            None => None,
        };
        uses.count += 1;
        Some(Usage { record: self.clone(), _hold: hold })
    }

    pub(super) fn refuse_new_uses(&self) {
        self.uses().removed = true;
    }

    fn uses(&self) -> MutexGuard<'_, Uses> {
        self.uses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        let mut uses = self.record.uses();
        uses.count -= 1;
        if uses.count == 0 {
            self.record.unused.notify_all();
        }
    }
}

/// Leaves the value out, since it is a secret.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("access", &self.0.access).finish_non_exhaustive()
    }
}

impl fmt::Debug for Removal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Removal").field("grants", &self.0.uses().count).finish()
    }
}
