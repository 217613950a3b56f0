//! Moves bytes with an ordinary read into locked memory.

use std::io;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use pincache::backend::mlock::Mlock;
use pincache::{Access, Registration};

use super::source::Chunk;
use super::transport::Transport;

pub struct LockedReads;

impl Transport for LockedReads {
    type Registrar = Mlock;

    const NAME: &'static str = "mlock";
    const ACCESS: Access = Access::LOCAL_WRITE;
    const USES_KEYS: bool = false;

    fn open(_threads: usize) -> Result<(Self, Mlock)> {
        Ok((Self, Mlock::new()))
    }

    fn fetch(
        &self,
        _thread: usize,
        chunk: &Chunk<'_>,
        buffer: &mut [u8],
        _: &Registration<'_, Mlock>,
    ) -> io::Result<()> {
        chunk.file.read_exact_at(buffer, chunk.offset)
    }
}
