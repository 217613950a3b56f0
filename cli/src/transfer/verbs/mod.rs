//! Moves bytes with RDMA writes between two queue pairs on one port.

mod device;
mod ffi;
#[cfg(test)]
mod layout;
mod link;

use std::io;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use pincache::backend::verbs::Verbs;
use pincache::{Access, Registration};

pub use self::device::{Domain, Port, ports};
use self::link::Link;
use super::source::Chunk;
use super::transport::Transport;

/// Threads take turns on one link. They register, release, free and verify outside the lock.
pub struct RdmaWrites(Mutex<Link>);

impl Transport for RdmaWrites {
    type Registrar = Verbs;

    const NAME: &'static str = "verbs";
    const ACCESS: Access = Access::REMOTE_WRITE;
    const USES_KEYS: bool = true;

    fn open(_threads: usize) -> Result<(Self, Verbs)> {
        let domain = Domain::shared(None)?;
        // SAFETY: the shared domain is never freed.
        let registrar = unsafe { Verbs::new(domain.pd) }?;
        Ok((Self(Mutex::new(Link::connect(domain)?)), registrar))
    }

    fn fetch(
        &self,
        _thread: usize,
        chunk: &Chunk<'_>,
        buffer: &mut [u8],
        registration: &Registration<'_, Verbs>,
    ) -> io::Result<()> {
        let mut link = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        link.write(chunk.bytes, buffer, registration.handle().rkey())
    }
}
