//! A descriptor that the program may close at any time, and whose number it may then reuse.
//!
//! Async-signal-safe, all of it.

use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};

use linux_raw_sys::general::{F_GETSIG, F_SETSIG, stat};

use super::raw::{self, Fd};

/// Below this, a program takes a descriptor for its standard input or output.
const LOWEST_NUMBER: usize = 3;
/// An inode does not tell one open file from another, and before Linux 5.12 a userfaultfd shares its
/// inode with every epoll. So ours also name this as their signal for I/O, which is never sent.
const TAG: usize = 61;

#[derive(Default)]
pub(crate) struct CheckedFd {
    /// Zero while there is none.
    number: AtomicUsize,
    device: AtomicU64,
    inode: AtomicU64,
}

impl CheckedFd {
    /// The error is an `errno`.
    pub(crate) fn adopt(&self, mut fd: Fd) -> Result<(), i32> {
        if fd.0 < LOWEST_NUMBER {
            let args = [fd.0, libc::F_DUPFD_CLOEXEC as usize, LOWEST_NUMBER];
            // SAFETY: it only creates a descriptor.
            fd = Fd(unsafe { raw::call(libc::SYS_fcntl, args) }?);
        }
        let (device, inode) = identity(fd.0)?;
        // SAFETY: it only sets a number in our own open file.
        unsafe { raw::call(libc::SYS_fcntl, [fd.0, F_SETSIG as usize, TAG]) }?;
        self.device.store(device, Relaxed);
        self.inode.store(inode, Relaxed);
        self.number.store(ManuallyDrop::new(fd).0, Release);
        Ok(())
    }

    /// The descriptor, unless in this thread's table its number stands for another inode. That is check
    /// enough for an `ioctl` that other files refuse.
    pub(crate) fn get(&self) -> Option<ManuallyDrop<Fd>> {
        let number = Some(self.number.load(Acquire)).filter(|number| *number != 0)?;
        let ours = (self.device.load(Relaxed), self.inode.load(Relaxed));
        may_be(identity(number), ours).then(|| ManuallyDrop::new(Fd(number)))
    }

    /// As [`Self::get`], and it must be the very file that we opened.
    pub(crate) fn get_tagged(&self) -> Option<ManuallyDrop<Fd>> {
        // SAFETY: it only reads a number.
        let tag = |fd: &Fd| unsafe { raw::call(libc::SYS_fcntl, [fd.0, F_GETSIG as usize]) };
        self.get().filter(|fd| may_be(tag(fd), TAG))
    }

    pub(crate) fn close(&self) {
        let fd = self.get_tagged();
        self.number.store(0, Release);
        drop(fd.map(ManuallyDrop::into_inner));
    }
}

/// A sandbox that refuses the question has not closed the file. A reader that left then would leave
/// its events unread.
fn may_be<T: PartialEq>(answer: Result<T, i32>, ours: T) -> bool {
    answer.map_or_else(|error| error != libc::EBADF, |answer| answer == ours)
}

fn identity(number: usize) -> Result<(u64, u64), i32> {
    // SAFETY: all zeros is a `stat`, and the call fills one.
    unsafe {
        let mut file: stat = mem::zeroed();
        raw::call(libc::SYS_fstat, [number, raw::address_of(&mut file)])?;
        Ok((file.st_dev, file.st_ino))
    }
}
