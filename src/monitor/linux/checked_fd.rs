//! A descriptor that the program may close at any time, and whose number it may then reuse.
//!
//! Async-signal-safe, all of it.

use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};

use linux_raw_sys::general::stat;

use crate::os::raw::{self, Fd};

/// Below this, a program takes a descriptor for its standard input or output.
const LOWEST_NUMBER: usize = 3;

#[derive(Default)]
pub(super) struct CheckedFd {
    /// Zero while there is none.
    number: AtomicUsize,
    device: AtomicU64,
    inode: AtomicU64,
}

impl CheckedFd {
    /// The error is an `errno`.
    pub(super) fn adopt(&self, mut fd: Fd) -> Result<(), i32> {
        if fd.0 < LOWEST_NUMBER {
            let args = [fd.0, libc::F_DUPFD_CLOEXEC as usize, LOWEST_NUMBER];
            // SAFETY: it only creates a descriptor.
            fd = Fd(unsafe { raw::call(libc::SYS_fcntl, args) }?);
        }
        let (device, inode) = identity(fd.0)?;
        self.device.store(device, Relaxed);
        self.inode.store(inode, Relaxed);
        self.number.store(ManuallyDrop::new(fd).0, Release);
        Ok(())
    }

    /// The descriptor, if in this thread's table its number still stands for the same file.
    pub(super) fn get(&self) -> Option<ManuallyDrop<Fd>> {
        let number = Some(self.number.load(Acquire)).filter(|number| *number != 0)?;
        let ours = identity(number) == Ok((self.device.load(Relaxed), self.inode.load(Relaxed)));
        ours.then(|| ManuallyDrop::new(Fd(number)))
    }

    pub(super) fn close(&self) {
        let fd = self.get();
        self.number.store(0, Release);
        drop(fd.map(ManuallyDrop::into_inner));
    }
}

fn identity(number: usize) -> Result<(u64, u64), i32> {
    // SAFETY: all zeros is a `stat`, and the call fills one.
    unsafe {
        let mut file: stat = mem::zeroed();
        raw::call(libc::SYS_fstat, [number, raw::address_of(&mut file)])?;
        Ok((file.st_dev, file.st_ino))
    }
}
