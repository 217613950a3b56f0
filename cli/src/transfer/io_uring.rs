//! Moves bytes with `READ_FIXED`.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use io_uring::{IoUring, opcode, squeue, types};
use pincache::backend::io_uring::FixedBuffers;
use pincache::{Access, Registration};

use super::source::Chunk;
use super::transport::Transport;

/// A buffer table belongs to one ring, so threads that share a cache take turns on its ring.
/// They register, release, free and verify outside the lock.
pub struct FixedReads(Mutex<IoUring>);

impl Transport for FixedReads {
    type Registrar = FixedBuffers;

    const NAME: &'static str = "io_uring";
    const ACCESS: Access = Access::LOCAL_WRITE;
    const USES_KEYS: bool = true;

    fn open(_threads: usize) -> Result<(Self, FixedBuffers)> {
        let ring = IoUring::new(1).context("cannot set up an io_uring")?;
        let table = FixedBuffers::new(ring.as_fd(), FixedBuffers::MAX_SLOTS)?;
        Ok((Self(Mutex::new(ring)), table))
    }

    fn fetch(
        &self,
        _thread: usize,
        chunk: &Chunk<'_>,
        buffer: &mut [u8],
        registration: &Registration<'_, FixedBuffers>,
    ) -> io::Result<()> {
        let file = types::Fd(chunk.file.as_raw_fd());
        let mut ring = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut done = 0;
        while done < buffer.len() {
            let rest = &mut buffer[done..];
            let read = opcode::ReadFixed::new(
                file,
                rest.as_mut_ptr(),
                rest.len() as u32,
                registration.handle().index(),
            )
            .offset(chunk.offset + done as u64)
            .build();
            // SAFETY: the file and the buffer are borrowed until this returns.
            match unsafe { complete(&mut ring, &read) }? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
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
