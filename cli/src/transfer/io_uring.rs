//! Moves bytes with `READ_FIXED`, or with `READ` where there is no key.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use io_uring::{IoUring, opcode, squeue, types};
use nix::sys::resource::{Resource, getrlimit};
use pincache::Access;
use pincache::backend::io_uring::FixedBuffers;

use super::source::{Chunk, page_size};
use super::transport::{Key, Transport};

/// Every `munmap` is reported to each ring's cache, so very many rings would measure that.
const MAX_RINGS: u64 = 64;
/// What newer kernels charge to the memlock limit for the queues of the smallest ring.
const PAGES_PER_RING: u64 = 2;
/// The ring's own, and its buffer table's duplicate.
const DESCRIPTORS_PER_RING: u64 = 2;
/// Rings get at most this fraction of each limit.
const SHARE_OF_LIMITS: u64 = 8;
const SLOTS_PER_THREAD: usize = 256;

/// One ring. The lock is contended only where there are fewer rings than threads.
pub struct FixedReads(Mutex<IoUring>);

impl Transport for FixedReads {
    type Registrar = FixedBuffers;

    const NAME: &'static str = "io_uring";
    const ACCESS: Access = Access::LOCAL_WRITE;
    const USES_KEYS: bool = true;
    const READS_THE_FILE: bool = true;

    fn rings(threads: usize, memlock_limit: Option<u64>) -> Result<Option<usize>> {
        let (descriptors, _) =
            getrlimit(Resource::RLIMIT_NOFILE).context("cannot read the limit on open files")?;
        let pages = memlock_limit.unwrap_or(u64::MAX) / page_size() as u64;
        let fitting =
            (pages / PAGES_PER_RING).min(descriptors / DESCRIPTORS_PER_RING) / SHARE_OF_LIMITS;
        Ok(Some(threads.min(fitting.clamp(1, MAX_RINGS) as usize)))
    }

    fn open(threads: usize) -> Result<(Self, FixedBuffers)> {
        let ring = IoUring::new(1).context("cannot set up an io_uring")?;
        let slots = (threads * SLOTS_PER_THREAD).min(FixedBuffers::MAX_SLOTS.into());
        let table = FixedBuffers::new(ring.as_fd(), slots as u16)?;
        Ok((Self(Mutex::new(ring)), table))
    }

    fn fetch(
        &self,
        chunk: &Chunk<'_>,
        buffer: &mut [u8],
        key: Option<&Key<Self>>,
    ) -> io::Result<()> {
        let file = types::Fd(chunk.file.as_raw_fd());
        let mut ring = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        chunk.read_into(buffer, |rest, offset| {
            let (start, len) = (rest.as_mut_ptr(), rest.len() as u32);
            let read = match key {
                Some(key) => {
                    opcode::ReadFixed::new(file, start, len, key.index()).offset(offset).build()
                }
                None => opcode::Read::new(file, start, len).offset(offset).build(),
            };
            // SAFETY: the file and the buffer are borrowed until this returns.
            unsafe { complete(&mut ring, &read) }
        })
    }
}

/// Submits `operation` and waits for its result.
///
/// # Safety
/// What `operation` refers to must be valid until this returns.
unsafe fn complete(ring: &mut IoUring, operation: &squeue::Entry) -> io::Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { ring.submission().push(operation) }.map_err(io::Error::other)?;
    loop {
        match ring.submit_and_wait(1) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        if let Some(result) = ring.completion().next().map(|completion| completion.result()) {
            return usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        }
    }
}
