//! A key, and the count of the accesses under way through it.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::layout::Layout;
use crate::entry::tracker::AccessCount;
use crate::store::weak::{RemoteAccess, WeakEntry};
use crate::{Access, Region};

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
    entry: Option<WeakEntry>,
    uses: AccessCount,
    /// Only a removal and the last use that it waits for take the lock.
    removal: (Mutex<()>, Condvar),
}

/// One counted use of a record.
pub(super) struct ActiveUse {
    _remote_access: Option<RemoteAccess>,
    pub(super) record: Arc<Record>,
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
        drop(self.0.removal.1.wait_while(self.0.lock(), |()| self.0.is_in_use()));
    }

    /// Waits for at most `timeout`, and tells whether the removal is done. A zero timeout polls.
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let record = &self.0;
        let waited =
            record.removal.1.wait_timeout_while(record.lock(), timeout, |()| record.is_in_use());
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

impl Record {
    /// Its `value` is yet to be chosen.
    pub(super) fn new(layout: Layout, access: Access, entry: Option<WeakEntry>) -> Self {
        let (uses, removal) = Default::default();
        Self { value: 0, layout, access, entry, uses, removal }
    }

    /// Whether it refuses every request from now on.
    pub(super) fn has_ended(&self) -> bool {
        self.uses.is_closed() || self.entry.as_ref().is_some_and(WeakEntry::has_ended)
    }

    /// Starts an access to the bytes at the offsets `span`, unless the key has ended or their pages
    /// have gone.
    pub(super) fn start_use(self: Arc<Self>, span: Range<usize>) -> Option<ActiveUse> {
        let mut active =
            self.uses.try_begin().then(|| ActiveUse { _remote_access: None, record: self })?;
        if let Some(entry) = &active.record.entry {
            // A cache's key has one buffer.
            let bytes = active.record.layout.segments(span).next().unwrap_or(Region::new(0, 0));
            active._remote_access = Some(entry.upgrade(bytes)?);
        }
        Some(active)
    }

    pub(super) fn refuse_new_uses(&self) {
        let _ = self.uses.close();
    }

    fn is_in_use(&self) -> bool {
        self.uses.under_way() > 0
    }

    fn lock(&self) -> MutexGuard<'_, ()> {
        self.removal.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for ActiveUse {
    /// The remote access ends after this, so `deregister` never finds the record in use.
    fn drop(&mut self) {
        // SAFETY: `start_use` began the use, and it ends in one of these two calls.
        if !unsafe { self.record.uses.try_end() } {
            let _lock = self.record.lock();
            // SAFETY: as above.
            if unsafe { self.record.uses.end_locked() } {
                self.record.removal.1.notify_all();
            }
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
        f.debug_struct("Removal").field("grants", &self.0.uses.under_way()).finish()
    }
}
