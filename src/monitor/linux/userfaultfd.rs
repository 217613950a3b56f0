//! The userfaultfd descriptor, and the thread that reads its events.
//!
//! Ranges are registered in write-protect mode and nothing is ever protected, so no access faults to
//! us and only the events remain. Missing mode would make pinning an untouched page fail.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Linux;
use super::raw::{self, Fd};
use crate::bare_thread::BareThread;
use crate::monitor::kernel::Event;
use crate::monitor::observer::Observer;
use crate::monitor::status::USERFAULTFD;
use crate::{Region, os};

const USER_MODE_ONLY: usize = 1;
const CLOSE_RANGE_UNSHARE: usize = 2;
const API_VERSION: u64 = 0xaa;
const UFFDIO_API: usize = 0xc018_aa3f;
const UFFDIO_REGISTER: usize = 0xc020_aa00;
const UFFDIO_UNREGISTER: usize = 0x8010_aa01;
const UFFDIO_WRITEPROTECT: usize = 0xc018_aa06;
const MODE_WRITE_PROTECT: u64 = 2;

/// The remap, remove and unmap events. The fork event would need privileges.
const EVENTS: u64 = (1 << 2) | (1 << 3) | (1 << 6);
const HUGE_AND_SHARED_PAGES: u64 = 1 << 12;
/// Admits every kind of mapping.
const ASYNC_WRITE_PROTECT: u64 = 1 << 15;

const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;
const MESSAGES_PER_READ: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Message {
    event: u8,
    reserved: [u8; 7],
    args: [usize; 3],
}

impl Message {
    fn events(self) -> impl Iterator<Item = Event> {
        let [first, second, len] = self.args;
        let events = match self.event {
            EVENT_REMOVE => [Some(Event::Discarding(Region::between(first, second))), None],
            EVENT_UNMAP => [Some(Event::Unmapped(Region::between(first, second))), None],
            EVENT_REMAP => {
                [first, second].map(|addr| Some(Event::Unmapped(Region::new(addr, len))))
            }
            _ => [None, None],
        };
        events.into_iter().flatten()
    }
}

pub(super) struct Userfaultfd {
    fd: Fd,
    pub(super) counts_events: bool,
    /// For the self-test: [`Self::has_unread_event`] was true when an event was there to be read.
    pub(super) has_shown_unread_event: AtomicBool,
}

impl Userfaultfd {
    pub(super) fn open() -> io::Result<Self> {
        Self::with_features(EVENTS | HUGE_AND_SHARED_PAGES | ASYNC_WRITE_PROTECT)
            .or_else(|_| Self::with_features(EVENTS | HUGE_AND_SHARED_PAGES))
            .or_else(|_| Self::with_features(EVENTS))
            .map_err(io::Error::from_raw_os_error)
    }

    fn with_features(features: u64) -> Result<Self, i32> {
        // SAFETY: it only creates a descriptor.
        let create = |flags: usize| unsafe { raw::call(libc::SYS_userfaultfd, [flags]) };
        let flags = (libc::O_CLOEXEC | libc::O_NONBLOCK) as usize;
        // Kernels before 5.11 neither know the flag nor need it.
        let fd =
            Fd(create(flags | USER_MODE_ONLY).or_else(|error| create(flags).map_err(|_| error))?);
        // SAFETY: `struct uffdio_api`.
        unsafe { fd.ioctl(UFFDIO_API, &mut [API_VERSION, features, 0]) }?;
        Ok(Self {
            fd,
            counts_events: kernel_counts_events(),
            has_shown_unread_event: AtomicBool::new(false),
        })
    }

    pub(super) fn watch(&self, pages: Region) -> Result<usize, i32> {
        let mut register = [pages.addr() as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0];
        // SAFETY: `struct uffdio_register`.
        unsafe { self.fd.ioctl(UFFDIO_REGISTER, &mut register) }
    }

    /// A failure only means that the unmap that follows is reported twice.
    pub(super) fn unwatch(&self, pages: Region) {
        // SAFETY: `struct uffdio_range`.
        let _ = unsafe { self.fd.ioctl(UFFDIO_UNREGISTER, &mut [pages.addr(), pages.len()]) };
    }

    /// The kernel refuses an empty range with `EINVAL`, but while an event is outstanding it says
    /// `EAGAIN` first. Any other answer proves nothing, and counts as outstanding.
    pub(super) fn has_unread_event(&self) -> bool {
        // SAFETY: `struct uffdio_writeprotect`, for no pages.
        unsafe { self.fd.ioctl(UFFDIO_WRITEPROTECT, &mut [0u64; 3]) != Err(libc::EINVAL) }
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
            let above = [self.fd.0 + 1, u32::MAX as usize, CLOSE_RANGE_UNSHARE];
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
    observer: &'static Observer<Linux>,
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
fn read_once(observer: &Observer<Linux>, userfaultfd: &Userfaultfd) -> bool {
    if !userfaultfd.has_shown_unread_event.load(Relaxed) {
        userfaultfd.has_shown_unread_event.store(userfaultfd.has_unread_event(), Relaxed);
    }
    let mut usable = true;
    observer.read_events(|| {
        let mut messages = [Message::default(); MESSAGES_PER_READ];
        let read = userfaultfd.fd.read(&mut messages);
        usable = matches!(read, Ok(1..) | Err(libc::EAGAIN | libc::EINTR));
        messages
            .into_iter()
            .take(read.unwrap_or(0) / size_of::<Message>())
            .flat_map(Message::events)
    });
    usable
}
