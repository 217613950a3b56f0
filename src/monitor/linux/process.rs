//! The state that belongs to this process and not to a forked child, and starting its monitors.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicPtr, Ordering::*};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous};

use super::maps::Maps;
use super::userfaultfd::{self, Userfaultfd};
use super::{Linux, hooks, self_test};
use crate::error::Cause;
use crate::monitor::observer::Observer;
use crate::monitor::status::{ALIVE, HOOKS, Status, USERFAULTFD};
use crate::{Error, os};

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

/// Never freed: a hook may be using it. A child leaves its parent's alone, locks and all, and makes
/// its own.
pub(super) struct Process {
    pub(super) observer: Observer<Linux>,
    pub(super) page_size: usize,
    verdicts: Mutex<Verdicts>,
}

/// Each monitor's self-test runs once. A failure before that may pass, and is tried again.
#[derive(Default)]
struct Verdicts {
    hooks: Option<Result<(), String>>,
    userfaultfd: Option<Result<(), String>>,
}

impl Process {
    /// Safe in a hook.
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

    /// What both monitors need first. The loader is asked before the lock is taken, since a library's
    /// constructor may be waiting for that lock with the loader's own held.
    fn prepare(&self) -> Result<MutexGuard<'_, Verdicts>, String> {
        keep_this_library_loaded();
        let verdicts = self.verdicts.lock().unwrap_or_else(PoisonError::into_inner);
        let maps = &self.observer.kernel.maps;
        if maps.get().is_none() {
            let opened = Maps::open(self.page_size)
                .map_err(|error| format!("cannot open /proc/self/maps: {error}"))?;
            maps.get_or_init(|| opened);
        }
        Ok(verdicts)
    }

    pub(super) fn start_hooks(&'static self) -> Result<(), String> {
        let functions = hooks::locate()?;
        let mut verdicts = self.prepare()?;
        if verdicts.hooks.is_none() {
            hooks::install(&functions, self.page_size)?;
        }
        let verdict =
            verdicts.hooks.get_or_insert_with(|| self.enable(HOOKS, self_test::hooks(self)));
        self.still_works(HOOKS, verdict, "another library has patched libc over the hooks")
    }

    pub(super) fn start_userfaultfd(&'static self) -> Result<(), String> {
        let mut verdicts = self.prepare()?;
        let place = &self.observer.kernel.userfaultfd;
        let descriptor = match place.get() {
            Some(descriptor) => descriptor,
            None => {
                let opened = Userfaultfd::open()
                    .map_err(|error| format!("the userfaultfd system call failed: {error}"))?;
                place.get_or_init(|| opened)
            }
        };
        if verdicts.userfaultfd.is_none() {
            userfaultfd::start_reader(&self.observer, descriptor)
                .map_err(|error| format!("cannot start its reader: {error}"))?;
        }
        let verdict = verdicts
            .userfaultfd
            .get_or_insert_with(|| self.enable(USERFAULTFD, self_test::userfaultfd(self)));
        self.still_works(USERFAULTFD, verdict, "its descriptor was closed")
    }

    fn enable(&self, monitor: u64, self_test: Result<(), String>) -> Result<(), String> {
        self_test.map(|()| self.observer.status.set(monitor))
    }

    fn still_works(
        &self,
        monitor: u64,
        verdict: &Result<(), String>,
        lost: &str,
    ) -> Result<(), String> {
        verdict.clone()?;
        if self.observer.working() & monitor == 0 { Err(lost.to_owned()) } else { Ok(()) }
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

extern "C" fn disown_in_child() {
    if let Some(process) = Process::current() {
        process.observer.status.clear(u64::MAX);
    }
}

/// Hooks and the reader run this library's code until the process ends, so `dlclose` must keep it.
fn keep_this_library_loaded() {
    let mut found = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `found` is read only after dladdr has filled it, and NOLOAD runs no constructor.
    unsafe {
        if libc::dladdr((&raw const CURRENT).cast(), found.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // It fails for the executable, which stays anyway.
            if libc::dlopen(found.assume_init().dli_fname, flags).is_null() {
                libc::dlerror();
            }
        }
    }
}
