//! What `transfer` needs from a backend.

use std::io;

use anyhow::Result;
use pincache::{Access, Registrar};

use super::source::Chunk;

pub type Key<T> = <<T as Transport>::Registrar as Registrar>::Handle;

/// A way of moving bytes into registered memory. Threads may share one.
pub trait Transport: Sized + Sync {
    type Registrar: Registrar;

    const NAME: &'static str;
    /// The rights that a buffer is registered with.
    const ACCESS: Access;
    /// Whether bytes reach the buffer through its key, so that a stale key shows as wrong bytes.
    const USES_KEYS: bool;
    /// Whether the bytes come straight from the file. Only then do `O_DIRECT` and plain I/O apply.
    const READS_THE_FILE: bool;

    /// How many of these to spread `threads` threads over, or `None` if one serves any number.
    fn rings(_threads: usize, _memlock_limit: Option<u64>) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Sets up for `threads` threads, and returns the registrar for their buffers as well.
    fn open(threads: usize) -> Result<(Self, Self::Registrar)>;

    /// Moves `chunk` to the start of `buffer`, which has the length `chunk.room` and is covered by
    /// `key`. Only a transport that [reads the file](Self::READS_THE_FILE) can do without a key.
    fn fetch(
        &self,
        chunk: &Chunk<'_>,
        buffer: &mut [u8],
        key: Option<&Key<Self>>,
    ) -> io::Result<()>;
}
