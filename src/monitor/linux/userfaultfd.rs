//! The userfaultfd descriptor, and the thread that reads its events.
//!
//! Ranges are registered in write-protect mode and nothing is ever protected, so no access faults to
//! us and only the events remain. Missing mode would make pinning an untouched page fail.
//!
//! Async-signal-safe, but for opening the descriptor and starting the reader.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, mem};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_EVENT_UNMAP, UFFD_FEATURE_EVENT_REMAP,
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_WP_ASYNC,
    UFFD_FEATURE_WP_HUGETLBFS_SHMEM, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP, uffd_msg,
    uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};

use crate::monitor::kernel::{Event, Kernel};
use crate::monitor::observer::Observer;
use crate::monitor::status::USERFAULTFD;
use crate::os::raw::{self, Fd};
use crate::os::thread::BareThread;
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
        UFFD_EVENT_REMAP => [remap.from, remap.to]
            .map(|addr| Some(Event::Unmapped(Region::new(addr as usize, remap.len as usize)))),
        _ => [None, None],
    };
    events.into_iter().flatten()
}

fn range(pages: Region) -> uffdio_range {
    uffdio_range { start: pages.addr() as u64, len: pages.len() as u64 }
}

pub(super) struct Userfaultfd {
    fd: Fd,
    pub(super) counts_events: bool,
    /// For the self-test: [`Self::has_unread_event`] was true when an event was there to be read.
    pub(super) has_shown_unread_event: AtomicBool,
}

impl Userfaultfd {
    pub(super) fn open() -> io::Result<Self> {
        // Asynchronous write protection admits every kind of mapping.
        Self::with_features(EVENTS | UFFD_FEATURE_WP_HUGETLBFS_SHMEM | UFFD_FEATURE_WP_ASYNC)
            .or_else(|_| Self::with_features(EVENTS | UFFD_FEATURE_WP_HUGETLBFS_SHMEM))
            .or_else(|_| Self::with_features(EVENTS))
            .map_err(io::Error::from_raw_os_error)
    }

    fn with_features(features: u32) -> Result<Self, i32> {
        // SAFETY: it only creates a descriptor.
        let create = |flags: usize| unsafe { raw::call(libc::SYS_userfaultfd, [flags]) };
        let flags = (libc::O_CLOEXEC | libc::O_NONBLOCK) as usize;
        // Kernels before 5.11 neither know the flag nor need it.
        let fd = Fd(create(flags | UFFD_USER_MODE_ONLY as usize)
            .or_else(|error| create(flags).map_err(|_| error))?);
        let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
        // SAFETY: `struct uffdio_api`.
        unsafe { fd.ioctl(UFFDIO_API as usize, &mut api) }?;
        Ok(Self {
            fd,
            counts_events: kernel_counts_events(),
            has_shown_unread_event: AtomicBool::new(false),
        })
    }

    pub(super) fn watch(&self, pages: Region) -> Result<usize, i32> {
        let mut register = uffdio_register {
            range: range(pages),
            mode: UFFDIO_REGISTER_MODE_WP.into(),
            ioctls: 0,
        };
        // SAFETY: `struct uffdio_register`.
        unsafe { self.fd.ioctl(UFFDIO_REGISTER as usize, &mut register) }
    }

    /// A failure only means that the unmap that follows is reported twice.
    pub(super) fn unwatch(&self, pages: Region) {
        // SAFETY: `struct uffdio_range`.
        let _ = unsafe { self.fd.ioctl(UFFDIO_UNREGISTER as usize, &mut range(pages)) };
    }

    /// The kernel refuses an empty range with `EINVAL`, but while an event is outstanding it says
    /// `EAGAIN` first. Any other answer proves nothing.
    pub(super) fn has_unread_event(&self) -> Option<bool> {
        let mut nothing = uffdio_writeprotect { range: uffdio_range { start: 0, len: 0 }, mode: 0 };
        // SAFETY: `struct uffdio_writeprotect`, for no pages.
        match unsafe { self.fd.ioctl(UFFDIO_WRITEPROTECT as usize, &mut nothing) } {
            Err(libc::EINVAL) => Some(false),
            Err(libc::EAGAIN) => Some(true),
            _ => None,
        }
    }

    /// Sleeps until there is an event. False means that the descriptor is no longer usable.
    fn await_event(&self) -> bool {
        let mut poll = libc::pollfd { fd: self.fd.0 as i32, events: libc::POLLIN, revents: 0 };
        // SAFETY: one `pollfd`, and no timeout or mask.
        match unsafe { raw::call(libc::SYS_ppoll, [raw::address_of(&mut poll), 1]) } {
            Ok(_) => poll.revents == libc::POLLIN,
            Err(error) => error == libc::EINTR || error == libc::ENOMEM,
        }
    }

    /// Gives the calling thread a descriptor table of its own, with this descriptor alone. A program
    /// that closes all its descriptors then ends no watch, and the reader cannot come to poll and read
    /// whatever gets the number next. Before Linux 5.9 this does nothing.
    fn isolate(&self) {
        // SAFETY: the second call runs only once the table is this thread's own.
        unsafe {
            let above = [self.fd.0 + 1, u32::MAX as usize, libc::CLOSE_RANGE_UNSHARE as usize];
            if raw::call(libc::SYS_close_range, above).is_ok() && self.fd.0 > 0 {
                let _ = raw::call(libc::SYS_close_range, [0, self.fd.0 - 1]);
            }
        }
    }
}

/// Before Linux 5.15 the kernel kept a flag for outstanding events, which reading any one of them cleared.
fn kernel_counts_events() -> bool {
    os::kernel_version().is_some_and(|version| version >= (5, 15))
}

/// Starts the reader, for the life of the process.
///
/// Every unmap of watched memory waits for this thread, so it must never unmap, allocate or lock.
pub(super) fn start_reader(
    observer: &'static Observer<impl Kernel>,
    userfaultfd: &'static Userfaultfd,
) -> io::Result<()> {
    let read = move || {
        userfaultfd.isolate();
        while userfaultfd.await_event() && read_once(observer, userfaultfd) {}
        observer.lose(USERFAULTFD);
    };
    BareThread::spawn(c"pincache-uffd", read).map(drop)
}

/// False means that the descriptor is no longer usable.
fn read_once(observer: &Observer<impl Kernel>, userfaultfd: &Userfaultfd) -> bool {
    if !userfaultfd.has_shown_unread_event.load(Relaxed) {
        userfaultfd
            .has_shown_unread_event
            .store(userfaultfd.has_unread_event() == Some(true), Relaxed);
    }
    let mut usable = true;
    observer.read_events(|| {
        // SAFETY: a message holds only integers.
        let mut messages: [uffd_msg; MESSAGES_PER_READ] = unsafe { mem::zeroed() };
        // SAFETY: as above.
        let read = unsafe { userfaultfd.fd.read(&mut messages) };
        usable = matches!(read, Ok(1..) | Err(libc::EAGAIN | libc::EINTR));
        messages.into_iter().take(read.unwrap_or(0) / size_of::<uffd_msg>()).flat_map(events)
    });
    usable
}
