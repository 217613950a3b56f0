//! Moves bytes with RDMA writes between two queue pairs on one port.

#[cfg(test)]
mod claims;
mod device;
mod ffi;
#[cfg(test)]
mod layout;
mod link;

use std::io;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use pincache::Access;
use pincache::backend::verbs::Verbs;

pub use self::device::{Domain, Port, ports};
use self::link::Link;
use super::source::Chunk;
use super::transport::{Key, Transport};

/// Threads take turns on one link. They register, release, free and verify outside the lock.
pub struct RdmaWrites(Mutex<Link>);

impl Transport for RdmaWrites {
    type Registrar = Verbs;

    const NAME: &'static str = "verbs";
    const ACCESS: Access = Access::REMOTE_WRITE;
    const USES_KEYS: bool = true;
    const READS_THE_FILE: bool = false;

    fn open(_threads: usize) -> Result<(Self, Verbs)> {
        let domain = Domain::shared(None)?;
        // SAFETY: the shared domain is never freed.
        let registrar = unsafe { Verbs::new(domain.pd) }?;
        Ok((Self(Mutex::new(Link::connect(domain)?)), registrar))
    }

    fn fetch(
        &self,
        chunk: &Chunk<'_>,
        buffer: &mut [u8],
        key: Option<&Key<Self>>,
    ) -> io::Result<()> {
        let key = key.ok_or_else(|| io::Error::other("an RDMA write needs a key"))?;
        let mut link = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        link.write(chunk.bytes, &mut buffer[..chunk.bytes.len()], key.rkey())
    }
}
