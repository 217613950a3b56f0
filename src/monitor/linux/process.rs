//! The state that belongs to this process and not to a forked child.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering::*};
use std::{io, ptr};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous};

use super::system::Linux;
use crate::error::Cause;
use crate::monitor::observer::Observer;
use crate::monitor::status::{ALIVE, Status};
use crate::{Error, os};

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

/// Never freed: a hook may be using it. A child leaves its parent's alone, locks and all, and makes
/// its own.
pub(super) struct Process {
    pub(super) observer: Observer<Linux>,
    pub(super) page_size: usize,
    pub(super) verdicts: Mutex<Verdicts>,
}

/// Each monitor's self-test runs once. A failure before that may pass, and is tried again.
#[derive(Default)]
pub(super) struct Verdicts {
    pub(super) userfaultfd: Option<Result<(), String>>,
}

impl Process {
    /// Async-signal-safe.
    pub(super) fn current() -> Option<&'static Self> {
        // SAFETY: it is null or leaked.
        unsafe { CURRENT.load(Acquire).as_ref() }
            .filter(|process| process.observer.status.has(ALIVE))
    }

    pub(super) fn current_or_new() -> Result<&'static Self, Error> {
        loop {
            let inherited = CURRENT.load(Acquire);
            if let Some(process) = Self::current() {
                return Ok(process);
            }
            let status =
                status_that_fork_wipes().map_err(|error| Cause::System("map a page", error))?;
            let process = Box::into_raw(Box::new(Self {
                observer: Observer::new(Linux::default(), status),
                page_size: os::page_size(),
                verdicts: Mutex::default(),
            }));
            if inherited.is_null() {
                // SAFETY: the handler is async-signal-safe. If it cannot be added, the wipe remains.
                unsafe { libc::pthread_atfork(None, None, Some(disown_in_child)) };
            }
            if CURRENT.compare_exchange(inherited, process, AcqRel, Acquire).is_err() {
                // SAFETY: another thread came first, so nobody has seen this one.
                drop(unsafe { Box::from_raw(process) });
            }
        }
    }
}

/// The kernel wipes the page in every child, even one made by a raw `clone`.
fn status_that_fork_wipes() -> io::Result<&'static Status> {
    const LEN: NonZeroUsize = NonZeroUsize::new(size_of::<Status>()).unwrap();
    // SAFETY: a new mapping, which is never unmapped, is large and aligned enough, and zero is a `Status`.
    unsafe {
        let page = mmap_anonymous(
            None,
            LEN,
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
            MapFlags::MAP_PRIVATE,
        )?;
        // Where this fails or is ignored, as in an emulator, the fork handler does the job.
        let _ = madvise(page, LEN.get(), MmapAdvise::MADV_WIPEONFORK);
        let status = page.cast::<Status>();
        status.write(Status::alive());
        Ok(status.as_ref())
    }
}

/// Async-signal-safe.
extern "C" fn disown_in_child() {
    if let Some(process) = Process::current() {
        process.observer.status.clear(u64::MAX);
    }
}
