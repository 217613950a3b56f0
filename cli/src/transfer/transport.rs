//! What `transfer` needs from a backend.

use std::io;

use anyhow::Result;
use pincache::{Access, Registrar, Registration};

use super::source::Chunk;

/// A way of moving bytes into registered memory.
pub trait Transport: Sized + Sync {
    type Registrar: Registrar;

    const NAME: &'static str;
    /// The rights that a buffer is registered with.
    const ACCESS: Access;
    /// Whether bytes reach the buffer through its key, so that a stale key shows as wrong bytes.
    const USES_KEYS: bool;

    /// Sets up for `threads` threads, and returns the registrar for their cache as well.
    fn open(threads: usize) -> Result<(Self, Self::Registrar)>;

    /// Moves `chunk` into `buffer`, which has the same length and lies within `registration`.
    /// `thread` is the caller's number, below the count given to `open`.
    fn fetch(
        &self,
        thread: usize,
        chunk: &Chunk<'_>,
        buffer: &mut [u8],
        registration: &Registration<'_, Self::Registrar>,
    ) -> io::Result<()>;
}
