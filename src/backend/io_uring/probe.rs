//! Finds out what the kernel's buffer tables can do. Its version does not tell, since vendors backport.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, ptr};

use super::calls::{EMPTY_SLOT, copy_slot, ring_with_slots, set_slot};
use crate::os::raw;

/// The kernel checks a buffer's length before it sees that the range wraps around, so a wrapping one
/// tells whether a length is allowed, and changes nothing.
pub(super) fn largest_buffer(ring: &OwnedFd) -> usize {
    const ALWAYS_ALLOWED: usize = 1 << 30;
    let is_allowed = |iov_len: &usize| {
        let buffer =
            libc::iovec { iov_base: ptr::without_provenance_mut(usize::MAX), iov_len: *iov_len };
        set_slot(ring, 0, buffer, 0).is_err_and(|it| it.raw_os_error() == Some(libc::EOVERFLOW))
    };
    let larger = (1..=ALWAYS_ALLOWED.leading_zeros()).map(|shift| ALWAYS_ALLOWED << shift);
    larger.take_while(is_allowed).last().unwrap_or(ALWAYS_ALLOWED)
}

/// Whether one slot can be copied into a table without harm to the others. A kernel may take the call
/// and yet drop the slots behind the copy, which a tag there would report.
pub(super) fn can_copy_slots() -> bool {
    let probe = || -> io::Result<bool> {
        let (page, from, to) = (Page::new()?, ring_with_slots(1)?, ring_with_slots(2)?);
        set_slot(&to, 1, page.buffer(), 1)?;
        let is_harmless = copy_slot((&from, 0), (&to, 0)).is_ok() && !has_completion(&to)?;
        set_slot(&to, 1, EMPTY_SLOT, 0)?;
        Ok(is_harmless && has_completion(&to)?)
    };
    probe().unwrap_or(false)
}

/// Whether clearing a slot unpins its pages at once.
///
/// False also if the probe cannot run: a needless wait does less harm than a needless failure.
pub(super) fn unpins_at_once() -> bool {
    static PROVEN: AtomicBool = AtomicBool::new(false);
    if !PROVEN.load(Relaxed) && probe().unwrap_or(false) {
        PROVEN.store(true, Relaxed);
    }
    PROVEN.load(Relaxed)
}

/// Clears a tagged slot, and looks for the tag's completion. That needs a ring of our own, because
/// the caller would not expect it.
fn probe() -> io::Result<bool> {
    let (page, ring) = (Page::new()?, ring_with_slots(1)?);
    set_slot(&ring, 0, page.buffer(), 1)?;
    set_slot(&ring, 0, EMPTY_SLOT, 0)?;
    has_completion(&ring)
}

fn has_completion(ring: &OwnedFd) -> io::Result<bool> {
    let mut completions = libc::pollfd { fd: ring.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let mut no_time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let args = [raw::address_of(&mut completions), 1, raw::address_of(&mut no_time)];
    // SAFETY: one `pollfd`, a time and no signal mask.
    unsafe { raw::call(libc::SYS_ppoll, args) }.map_err(io::Error::from_raw_os_error)?;
    Ok(completions.revents & libc::POLLIN != 0)
}

/// Shared, so that it merges with no other mapping. Part of a huge page would be charged whole.
struct Page(usize);

impl Page {
    fn new() -> io::Result<Self> {
        let protection = (libc::PROT_READ | libc::PROT_WRITE) as usize;
        let flags = (libc::MAP_SHARED | libc::MAP_ANONYMOUS) as usize;
        // SAFETY: a new mapping.
        unsafe { raw::call(libc::SYS_mmap, [0, 1, protection, flags, usize::MAX]) }
            .map(Self)
            .map_err(io::Error::from_raw_os_error)
    }

    fn buffer(&self) -> libc::iovec {
        libc::iovec { iov_base: ptr::with_exposed_provenance_mut(self.0), iov_len: 1 }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        let _ = unsafe { raw::call(libc::SYS_munmap, [self.0, 1]) };
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use nix::errno::Errno;
    use nix::fcntl::{FcntlArg, SealFlag, fcntl};
    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    /// A file of one page, which only the ring's slot refers to.
    fn pinned_file(ring: &OwnedFd) -> File {
        let file = File::from(memfd_create(c"pinned", MFdFlags::MFD_ALLOW_SEALING).unwrap());
        file.set_len(1).unwrap();
        let protection = (libc::PROT_READ | libc::PROT_WRITE) as usize;
        let args = [0, 1, protection, libc::MAP_SHARED as usize, file.as_raw_fd() as usize];
        // SAFETY: a new mapping.
        let page = Page(unsafe { raw::call(libc::SYS_mmap, args) }.unwrap());
        set_slot(ring, 0, page.buffer(), 0).unwrap();
        file
    }

    /// The kernel refuses this seal if a page stays pinned for 0.15 s.
    fn is_pinned(file: &File) -> bool {
        fcntl(file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_WRITE)) == Err(Errno::EBUSY)
    }

    #[test]
    fn the_probe_agrees_with_what_becomes_of_a_pinned_page() {
        let ring = match ring_with_slots(1) {
            Ok(ring) => ring,
            Err(error) => {
                assert!(std::env::var("CI").as_deref() != Ok("true"), "CI needs io_uring: {error}");
                assert!(!unpins_at_once());
                return eprintln!("skipped: needs io_uring: {error}");
            }
        };
        let file = pinned_file(&ring);
        assert!(is_pinned(&file));
        set_slot(&ring, 0, EMPTY_SLOT, 0).unwrap();
        let at_once = !is_pinned(&file);
        println!("this kernel unpins at once: {at_once}");
        assert_eq!((probe().unwrap(), unpins_at_once()), (at_once, at_once));
    }
}
