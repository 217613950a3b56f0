//! The state that belongs to this process and not to a forked child.

use std::alloc::{Layout, alloc, dealloc};
use std::io;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering::*};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous};

use super::system::Linux;
use crate::error::Cause;
use crate::monitor::observer::Observer;
use crate::monitor::status::{ALIVE, Status};
use crate::os::OwnPage;
use crate::os::thread::BareThread;
use crate::{Error, os};

/// A child's hooks and fork handler read this, so it has pages of its own. So has what it points to.
static CURRENT: OwnPage<AtomicPtr<Process>> = OwnPage(AtomicPtr::new(ptr::null_mut()));

/// Never freed: a hook may be using it. A child leaves its parent's alone, locks and all, and makes
/// its own.
pub(super) struct Process {
    pub(super) observer: Observer<Linux>,
    pub(super) page_size: usize,
    pub(super) session: Mutex<Session>,
}

/// What lasts from the first watched cache to the last.
#[derive(Default)]
pub(super) struct Session {
    pub(super) leases: usize,
    pub(super) reader: Option<BareThread>,
    /// The result of the self-test. A failure before that may pass, and is tried again.
    pub(super) userfaultfd: Option<Result<(), String>>,
    /// Whether the memory that is older than the hooks has been looked at.
    pub(super) has_adopted: bool,
}

impl Process {
    /// This process's, or else an ancestor's. Async-signal-safe.
    fn latest() -> Option<&'static Self> {
        // SAFETY: it is null or leaked.
        unsafe { CURRENT.0.load(Acquire).as_ref() }
    }

    /// False in a forked child. Async-signal-safe.
    pub(super) fn is_alive(&self) -> bool {
        self.observer.status.has(ALIVE)
    }

    /// Async-signal-safe.
    pub(super) fn current() -> Option<&'static Self> {
        Self::latest().filter(|process| process.is_alive())
    }

    pub(super) fn current_or_new() -> Result<&'static Self, Error> {
        loop {
            let inherited = CURRENT.0.load(Acquire);
            if let Some(process) = Self::current() {
                return Ok(process);
            }
            let process = Self::new().map_err(|error| Cause::System("map a page", error))?;
            if inherited.is_null() {
                // SAFETY: the handlers are async-signal-safe. If they cannot be added, the wipe remains.
                unsafe {
                    libc::pthread_atfork(
                        Some(prepare_for_fork),
                        Some(resume_in_parent),
                        Some(disown_in_child),
                    )
                };
            }
            if CURRENT.0.compare_exchange(inherited, process.as_ptr(), AcqRel, Acquire).is_err() {
                // A leak checker would report it. Only its page of status is lost.
                // SAFETY: another thread came first, so nothing has seen this one. `new` allocated it so.
                unsafe {
                    process.drop_in_place();
                    dealloc(process.as_ptr().cast(), Self::layout());
                }
            }
        }
    }

    fn layout() -> Layout {
        let layout = Layout::new::<Self>();
        layout.align_to(os::page_size()).unwrap_or(layout).pad_to_align()
    }

    fn new() -> io::Result<NonNull<Self>> {
        let (status, page_size) = (status_that_fork_wipes()?, os::page_size());
        // On the heap, because a leak checker follows no pointer out of a mapping that it does not know.
        // SAFETY: the size is not zero.
        let process = NonNull::new(unsafe { alloc(Self::layout()) }.cast::<Self>())
            .ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
        let observer = Observer::new(Linux::default(), status);
        // SAFETY: the block is new, and has room for one.
        unsafe { process.write(Self { observer, page_size, session: Mutex::default() }) };
        Ok(process)
    }
}

/// The kernel wipes the page in every child, even one made by a raw `clone`.
fn status_that_fork_wipes() -> io::Result<&'static Status> {
    let len = const { NonZeroUsize::new(size_of::<Status>()).unwrap() };
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the page is new and is never unmapped, and zero is a `Status`.
    unsafe {
        let page = mmap_anonymous(None, len, access, MapFlags::MAP_PRIVATE)?;
        // Where this fails or is ignored, as in an emulator, the fork handler does the job.
        let _ = madvise(page, len.get(), MmapAdvise::MADV_WIPEONFORK);
        let status = page.cast::<Status>();
        status.write(Status::alive());
        Ok(status.as_ref())
    }
}

/// Async-signal-safe.
extern "C" fn prepare_for_fork() {
    if let Some(process) = Process::current() {
        process.observer.join_split_mappings();
        process.observer.begin_fork();
    }
}

/// Async-signal-safe.
extern "C" fn resume_in_parent() {
    if let Some(process) = Process::current() {
        process.observer.end_fork();
    }
}

/// Async-signal-safe.
extern "C" fn disown_in_child() {
    if let Some(Process { observer, .. }) = Process::latest() {
        observer.status.clear(u64::MAX);
        observer.kernel.close_descriptors();
    }
}
