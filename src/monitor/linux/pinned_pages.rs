//! Finds out whether this kernel keeps a pinned page in its place.
//!
//! `mprotect` and `fork` write-protect private pages, and the next write either reuses the page or goes
//! to a copy. If it is a copy, a pin stays on the original. Linux 5.19 never copies a pinned page. Vendors
//! backport that, so the version number does not tell.

use std::ptr;

use linux_raw_sys::general::{MADV_DONTNEED_LOCKED, MADV_POPULATE_READ};

use crate::monitor::status::{FORK_COPIES, MPROTECT_COPIES};
use crate::os::raw::{self, Fd};

const READ_WRITE: usize = (libc::PROT_READ | libc::PROT_WRITE) as usize;

/// Those of `MPROTECT_COPIES` and `FORK_COPIES` that may hold.
pub(super) fn probe() -> u64 {
    // Where a sandbox refuses the experiment, a feature of about the same age must stand in.
    let mprotect_copies = copies_after_mprotect().unwrap_or(!knows(MADV_DONTNEED_LOCKED));
    // A library cannot fork to try. Kernels before 5.9 pass the experiment and copy after `fork`.
    let fork_copies = mprotect_copies || !knows(MADV_POPULATE_READ);
    (u64::from(mprotect_copies) * MPROTECT_COPIES) | (u64::from(fork_copies) * FORK_COPIES)
}

fn knows(advice: u32) -> bool {
    // SAFETY: the range is empty.
    unsafe { raw::call(libc::SYS_madvise, [0, 0, advice as usize]) }.is_ok()
}

fn copies_after_mprotect() -> Option<bool> {
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;
    // SAFETY: a new page, which nothing else uses.
    unsafe {
        let page = raw::call(libc::SYS_mmap, [0, 1, READ_WRITE, flags, usize::MAX]).ok()?;
        let copies = write_around_mprotect(page);
        let _ = raw::call(libc::SYS_munmap, [page, 1]);
        copies
    }
}

/// A pipe holds the page as a pin would, and shows which writes have reached it.
///
/// # Safety
/// `page` is private, writable and the caller's.
unsafe fn write_around_mprotect(page: usize) -> Option<bool> {
    let [before, after] = [page, page + 1].map(ptr::with_exposed_provenance_mut::<u8>);
    let (mut ends, mut seen) = ([0i32; 2], [0u8; 2]);
    let mut held = libc::iovec { iov_base: before.cast(), iov_len: seen.len() };
    let flags = (libc::O_CLOEXEC | libc::O_NONBLOCK) as usize;
    // SAFETY: the caller's promise, and each call gets the structure that it expects.
    unsafe {
        before.write_volatile(0);
        raw::call(libc::SYS_pipe2, [raw::address_of(&mut ends), flags]).ok()?;
        let [output, input] = ends.map(|end| Fd(end as usize));
        raw::call(libc::SYS_vmsplice, [input.0, raw::address_of(&mut held), 1]).ok()?;
        before.write_volatile(1);
        raw::call(libc::SYS_mprotect, [page, 1, libc::PROT_READ as usize]).ok()?;
        raw::call(libc::SYS_mprotect, [page, 1, READ_WRITE]).ok()?;
        after.write_volatile(1);
        output.read(&mut seen).ok()?;
    }
    // The first byte is the control: an emulator's pipe may hold a copy all along.
    (seen[0] == 1).then_some(seen[1] == 0)
}
