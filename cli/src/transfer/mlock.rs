//! Moves bytes with an ordinary read into locked memory.

use std::io;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use pincache::Access;
use pincache::backend::mlock::Mlock;

use super::source::Chunk;
use super::transport::{Key, Transport};

pub struct LockedReads;

impl Transport for LockedReads {
    type Registrar = Mlock;

    const NAME: &'static str = "mlock";
    const ACCESS: Access = Access::LOCAL_WRITE;
    const USES_KEYS: bool = false;
    const READS_THE_FILE: bool = true;

    fn open(_threads: usize) -> Result<(Self, Mlock)> {
        Ok((Self, Mlock::new()))
    }

    fn fetch(&self, chunk: &Chunk<'_>, buffer: &mut [u8], _: Option<&Key<Self>>) -> io::Result<()> {
        chunk.read_into(buffer, |rest, offset| chunk.file.read_at(rest, offset))
    }
}
