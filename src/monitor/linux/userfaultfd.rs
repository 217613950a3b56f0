//! The userfaultfd descriptor.
//!
//! Ranges are registered in write-protect mode and nothing is ever protected, so no access faults to
//! us and only the events remain. Missing mode would make pinning an untouched page fail.
//!
//! Async-signal-safe, but for opening the descriptor.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::{io, mem};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_EVENT_UNMAP, UFFD_FEATURE_EVENT_REMAP,
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_WP_ASYNC,
    UFFD_FEATURE_WP_HUGETLBFS_SHMEM, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, uffd_msg,
    uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use nix::unistd::gettid;

use crate::monitor::kernel::Event;
use crate::os::checked_fd::CheckedFd;
use crate::os::raw::{self, Fd};
use crate::{Region, os};

/// The fork event is left out, because it would need privileges.
const EVENTS: u32 = UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_UNMAP;
const MESSAGES_PER_READ: usize = 8;

fn events(message: uffd_msg) -> impl Iterator<Item = Event> {
    // SAFETY: both variants are plain integers, and the kernel writes whole messages.
    let (remove, remap) = unsafe { (message.arg.remove, message.arg.remap) };
    let removed = || Region::between(remove.start as usize, remove.end as usize);
    let events = match message.event.into() {
        UFFD_EVENT_REMOVE => [Some(Event::Discarding(removed())), None],
        UFFD_EVENT_UNMAP => [Some(Event::Unmapped(removed())), None],
        UFFD_EVENT_REMAP => {
            let at = |addr: u64| Region::new(addr as usize, remap.len as usize);
            [Some(Event::Unmapped(at(remap.from))), Some(Event::Arrived(at(remap.to)))]
        }
        _ => [None, None],
    };
    events.into_iter().flatten()
}

fn range(pages: Region) -> uffdio_range {
    uffdio_range { start: pages.addr() as u64, len: pages.len() as u64 }
}

#[derive(Default)]
pub(super) struct Userfaultfd {
    pub(super) fd: CheckedFd,
    pub(super) counts_events: AtomicBool,
    /// A watched page of our own. Discarding it wakes the reader, which needs no descriptor.
    bell: AtomicUsize,
    /// Zero while there is no reader.
    pub(super) reader_id: AtomicI32,
    dismissed: AtomicBool,
    stopped: AtomicBool,
    /// While this is set, the reader takes one event at a time, and counts the reads before which
    /// [`Self::has_unread_event`] was true.
    pub(super) is_under_test: AtomicBool,
    pub(super) announced_reads: AtomicUsize,
}

impl Userfaultfd {
    pub(super) fn open(&self) -> io::Result<()> {
        // Asynchronous write protection admits every kind of mapping.
        with_features(EVENTS | UFFD_FEATURE_WP_HUGETLBFS_SHMEM | UFFD_FEATURE_WP_ASYNC)
            .or_else(|_| with_features(EVENTS | UFFD_FEATURE_WP_HUGETLBFS_SHMEM))
            .or_else(|_| with_features(EVENTS))
            .and_then(|fd| self.fd.adopt(fd))
            .and_then(|()| self.hang_bell().inspect_err(|_| self.fd.close()))
            .map_err(io::Error::from_raw_os_error)?;
        self.dismissed.store(false, Relaxed);
        self.stopped.store(false, Relaxed);
        Ok(())
    }

    fn hang_bell(&self) -> Result<(), i32> {
        if self.bell.load(Relaxed) == 0 {
            let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as usize;
            // SAFETY: a new mapping, which is kept for good. The advice keeps it from merging.
            unsafe {
                let page =
                    raw::call(libc::SYS_mmap, [0, 1, libc::PROT_READ as usize, flags, usize::MAX])?;
                let _ = raw::call(libc::SYS_madvise, [page, 1, libc::MADV_DONTDUMP as usize]);
                self.bell.store(page, Relaxed);
            }
        }
        self.watch(self.bell()).map(drop)
    }

    pub(super) fn bell(&self) -> Region {
        Region::new(self.bell.load(Relaxed), os::page_size())
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.load(Acquire)
    }

    pub(super) fn is_dismissed(&self) -> bool {
        self.dismissed.load(Acquire)
    }

    /// Has the reader end every watch and leave. Nobody may be about to begin one.
    pub(super) fn stop_reader(&self) {
        self.stopped.store(true, Release);
        self.dismiss_reader();
    }

    /// Wakes the reader to end every watch. It stays, for those that are being begun just now.
    pub(super) fn dismiss_reader(&self) {
        self.dismissed.store(true, Release);
        // It would wait for itself.
        if self.reader_id.load(Relaxed) == gettid().as_raw() {
            return;
        }
        let bell = self.bell();
        // SAFETY: the page is ours, and holds nothing. A locked one would refuse the advice.
        unsafe {
            let _ = raw::call(libc::SYS_munlock, [bell.addr(), bell.len()]);
            let _ = raw::call(
                libc::SYS_madvise,
                [bell.addr(), bell.len(), libc::MADV_DONTNEED as usize],
            );
        }
    }

    /// # Safety
    /// `request` takes a pointer to a `T`.
    unsafe fn ioctl<T>(&self, request: u32, mut argument: T) -> Result<usize, i32> {
        // SAFETY: the caller's promise.
        unsafe { self.fd.get().ok_or(libc::EBADF)?.ioctl(request as usize, &mut argument) }
    }

    pub(super) fn watch(&self, pages: Region) -> Result<usize, i32> {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        // SAFETY: `struct uffdio_register`.
        unsafe {
            self.ioctl(UFFDIO_REGISTER, uffdio_register { range: range(pages), mode, ioctls: 0 })
        }
    }

    pub(super) fn unwatch(&self, pages: Region) -> Result<usize, i32> {
        // SAFETY: `struct uffdio_range`.
        unsafe { self.ioctl(UFFDIO_UNREGISTER, range(pages)) }
    }

    /// The kernel refuses an empty range with `EINVAL`, but while an event is outstanding it says
    /// `EAGAIN` first. Any other answer proves nothing.
    pub(super) fn has_unread_event(&self) -> Option<bool> {
        let nothing = uffdio_writeprotect { range: uffdio_range { start: 0, len: 0 }, mode: 0 };
        // SAFETY: `struct uffdio_writeprotect`, for no pages.
        match unsafe { self.ioctl(UFFDIO_WRITEPROTECT, nothing) } {
            Err(libc::EINVAL) => Some(false),
            Err(libc::EAGAIN) => Some(true),
            _ => None,
        }
    }

    /// The events that are there now. The error is an `errno` other than "none yet".
    pub(super) fn read(&self) -> Result<impl Iterator<Item = Event> + use<>, i32> {
        let most = if self.is_under_test.load(Relaxed) { 1 } else { MESSAGES_PER_READ };
        // SAFETY: a message holds only integers.
        let (messages, read) = unsafe {
            let mut messages: [uffd_msg; MESSAGES_PER_READ] = mem::zeroed();
            let read = self.fd.get_tagged().ok_or(libc::EBADF)?.read(&mut messages[..most]);
            (messages, read)
        };
        let len = read.or_else(|error| {
            matches!(error, libc::EAGAIN | libc::EINTR).then_some(0).ok_or(error)
        })?;
        Ok(messages.into_iter().take(len / size_of::<uffd_msg>()).flat_map(events))
    }
}

fn with_features(features: u32) -> Result<Fd, i32> {
    // SAFETY: it only creates a descriptor.
    let create = |flags: usize| unsafe { raw::call(libc::SYS_userfaultfd, [flags]) };
    let flags = (libc::O_CLOEXEC | libc::O_NONBLOCK) as usize;
    // Kernels before 5.11 neither know the flag nor need it.
    let fd = Fd(create(flags | UFFD_USER_MODE_ONLY as usize)
        .or_else(|error| create(flags).map_err(|_| error))?);
    let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
    // SAFETY: `struct uffdio_api`.
    unsafe { fd.ioctl(UFFDIO_API as usize, &mut api) }?;
    Ok(fd)
}
