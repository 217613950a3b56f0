//! Real pins, and a way to see which bytes lie behind one.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use io_uring::{IoUring, opcode, types};
use pincache::Region;
use pincache::backend::io_uring::{FixedBuffer, FixedBuffers};

/// Fits a socket's buffer, so that a send never blocks.
const CHUNK: usize = 32 << 10;

pub struct Ring {
    pub buffers: FixedBuffers,
    ring: Mutex<IoUring>,
    sender: UnixStream,
    receiver: UnixStream,
}

impl Ring {
    pub fn new(slots: u16) -> io::Result<Self> {
        let ring = IoUring::new(2)?;
        // SAFETY: `ring` is open during the call.
        let buffers =
            FixedBuffers::new(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }, slots)?;
        let (sender, receiver) = UnixStream::pair()?;
        Ok(Self { buffers, ring: Mutex::new(ring), sender, receiver })
    }

    /// Whether the pinned pages behind `region` hold `stamp` in every word.
    pub fn sends(&self, buffer: &FixedBuffer, region: Region, stamp: u64) -> bool {
        let mut ring = self.ring.lock().unwrap();
        let mut received = [0; CHUNK];
        (region.addr()..region.end()).step_by(CHUNK).all(|addr| {
            let len = CHUNK.min(region.end() - addr);
            let socket = types::Fd(self.sender.as_raw_fd());
            let send = opcode::WriteFixed::new(socket, addr as _, len as u32, buffer.index());
            // SAFETY: the kernel reads the pinned pages, and is done before this function returns.
            unsafe { ring.submission().push(&send.build()) }.unwrap();
            let sent = loop {
                match ring.submit_and_wait(1) {
                    Err(error) if error.kind() != io::ErrorKind::Interrupted => panic!("{error}"),
                    _ => {}
                }
                if let Some(completion) = ring.completion().next() {
                    break completion.result();
                }
            };
            assert_eq!(sent, len as i32, "WRITE_FIXED of {region}");
            (&self.receiver).read_exact(&mut received[..len]).unwrap();
            // The first word is right, and each of the others equals the one before it.
            received[..8] == stamp.to_ne_bytes() && received[8..len] == received[..len - 8]
        })
    }
}
