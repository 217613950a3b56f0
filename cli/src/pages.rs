//! Memory straight from `mmap`.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ops::{Deref, DerefMut};
use std::{io, ptr, slice};

use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
pub const ANONYMOUS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// A readable and writable mapping that is unmapped on drop.
pub struct Pages {
    start: *mut c_void,
    len: usize,
}

impl Pages {
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::map(len, ANONYMOUS, -1)
    }

    pub fn map(len: usize, flags: c_int, fd: c_int) -> io::Result<Self> {
        // SAFETY: with no address, mmap replaces nothing.
        let start = mapped(unsafe { libc::mmap(ptr::null_mut(), len, READ_WRITE, flags, fd, 0) })?;
        Ok(Self { start, len })
    }

    pub fn start(&self) -> *mut c_void {
        self.start
    }
}

/// Checks the result of `mmap`, `mremap`, `shmat` or `sbrk`.
pub fn mapped(result: *mut c_void) -> io::Result<*mut c_void> {
    if result == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// An empty file that lives in memory.
pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create("pincache", MFdFlags::MFD_CLOEXEC)?.into())
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is ours, and the kernel initialised it.
        unsafe { slice::from_raw_parts(self.start.cast(), self.len) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.start, self.len) };
    }
}
