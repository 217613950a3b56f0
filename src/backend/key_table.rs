//! Remote keys in software, for transports with no RDMA hardware, such as TCP or shared memory.
//!
//! The owner of some memory gets a [`Key`] for it, through a cache or from [`KeyTable::insert`], and
//! sends the key's value to a peer. When the peer's request arrives, [`KeyTable::grant`] checks it as
//! a network card would, and returns the local memory.
//!
//! ```
//! use pincache::backend::key_table::{Addressing, KeyTable, Operation, Refusal};
//! use pincache::{Access, Region};
//!
//! let table = KeyTable::new(Addressing::Offset);
//! let greeting = *b"hello, world";
//! // SAFETY: `greeting` outlives the key and does not change.
//! let key = unsafe { table.insert(&[Region::of(&greeting)], Access::REMOTE_READ, None) }?;
//!
//! let mut reply = [0; 5];
//! // SAFETY: as above.
//! unsafe { table.grant(key.value(), 7, 5, Operation::Read)?.read(&mut reply) }?;
//! assert_eq!(&reply, b"world");
//!
//! let refusal = table.grant(key.value(), 7, u64::MAX, Operation::Read).unwrap_err();
//! assert_eq!(refusal, Refusal::OutOfBounds);
//! table.remove(key)?.wait();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod grant;
mod key;
mod layout;
mod map;

use std::sync::Arc;
use std::{fmt, io};

pub use self::grant::{Grant, Operation, Refusal};
use self::key::Record;
pub use self::key::{Key, Removal};
pub use self::layout::Addressing;
use self::layout::Layout;
use self::map::Map;
use crate::store::weak::WeakEntry;
use crate::{Access, Constraints, Memory, Region, RegisterError, Registrar, Request};

/// A table of keys. Clones share it, so one can go to a cache and another to a progress thread.
///
/// As a [`Registrar`] it issues a random key for each registration. Like a hardware key, that covers
/// whole pages and stays valid after release. An access to a page is refused from the moment that the
/// cache knows that page to be gone. The other pages work for as long as the registration is held.
#[derive(Clone)]
pub struct KeyTable {
    addressing: Addressing,
    records: Arc<Map<Record>>,
}

impl KeyTable {
    /// An empty table, whose peers name bytes as `addressing` says.
    pub fn new(addressing: Addressing) -> Self {
        Self { addressing, records: Arc::new(Map::new()) }
    }

    /// Gives one key to exactly the bytes of `buffers`, which peers see joined end to end.
    ///
    /// The key's value is `requested`, or random if that is `None`. No cache is involved and nothing
    /// watches the memory: the key works until it is passed to [`remove`](Self::remove).
    ///
    /// # Errors
    /// [`AlreadyExists`](io::ErrorKind::AlreadyExists) if `requested` is in use, and
    /// [`InvalidInput`](io::ErrorKind::InvalidInput) if there is no buffer, or one is empty or wraps.
    ///
    /// # Safety
    /// Until the key's [`Removal`] is done, peers may use the buffers at any time as `access` allows.
    pub unsafe fn insert(
        &self,
        buffers: &[Region],
        access: Access,
        requested: Option<u64>,
    ) -> io::Result<Key> {
        self.add(buffers, access, requested, None)
    }

    /// Refuses `key` from now on. Accesses that were granted before may still be under way, and the
    /// result tells when they have ended.
    ///
    /// # Errors
    /// [`NotFound`](io::ErrorKind::NotFound) if the key came from another table.
    pub fn remove(&self, key: Key) -> io::Result<Removal> {
        if !self.records.remove(key.value(), &key.0) {
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                "the key belongs to another table",
            ));
        }
        // A lookup that began earlier may still find the record.
        key.0.refuse_new_uses();
        Ok(Removal(key.0))
    }

    /// Checks a peer's request for `operation` on `len` bytes at `address`. Any values are safe to pass.
    ///
    /// # Errors
    /// If the key is unknown or retired, does not allow the operation, or does not cover the range.
    pub fn grant(
        &self,
        key: u64,
        address: u64,
        len: u64,
        operation: Operation,
    ) -> Result<Grant, Refusal> {
        let record = self.records.get(key, &map::pin()).map(|record| record.clone());
        Grant::check(record.ok_or(Refusal::UnknownKey)?, address, len, operation)
    }

    fn add(
        &self,
        buffers: &[Region],
        access: Access,
        requested: Option<u64>,
        entry: Option<WeakEntry>,
    ) -> io::Result<Key> {
        let layout = Layout::new(buffers, self.addressing)?;
        let mut record = Record::new(layout, access, entry);
        loop {
            let value = requested.map_or_else(getrandom::u64, Ok)?;
            record.value = value;
            match self.records.insert(value, record) {
                Ok(record) => return Ok(Key(record)),
                Err(refused) if requested.is_none() => record = refused,
                Err(_) => {
                    return Err(io::Error::new(
                        io::ErrorKind::AlreadyExists,
                        format!("key {value:#x} is already in use"),
                    ));
                }
            }
        }
    }
}

impl Registrar for KeyTable {
    type Handle = Key;

    fn register(&self, request: &Request<'_>) -> Result<Key, RegisterError> {
        if request.memory() != Memory::Host {
            let error = io::Error::new(
                io::ErrorKind::Unsupported,
                "a software key cannot reach device memory",
            );
            return Err(RegisterError::Failed(error));
        }
        let no_memory = || RegisterError::Failed(io::ErrorKind::OutOfMemory.into());
        let entry = WeakEntry::new(request).ok_or_else(no_memory)?;
        self.add(&[request.region()], request.access(), None, Some(entry))
            .map_err(RegisterError::Failed)
    }

    /// Never waits: the cache calls this only once no [`Grant`] of the key is left.
    fn deregister(&self, key: Key) -> io::Result<()> {
        self.remove(key).map(drop)
    }

    fn constraints(&self) -> Constraints {
        Constraints::new().prefault(false)
    }
}

/// Leaves the keys out, since they are secrets.
impl fmt::Debug for KeyTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyTable").field("addressing", &self.addressing).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_that_a_removal_overtakes_starts_no_use() {
        static BYTES: [u8; 8] = [0; 8];
        let table = KeyTable::new(Addressing::Offset);
        // SAFETY: the bytes are static and never change.
        let key = unsafe { table.insert(&[Region::of(&BYTES)], Access::REMOTE_READ, Some(7)) };
        let guard = map::pin();
        let record = table.records.get(7, &guard).unwrap();
        assert!(record.clone().start_use(0..8).is_some());
        table.remove(key.unwrap()).unwrap().wait();
        assert!(record.clone().start_use(0..8).is_none());
    }
}
