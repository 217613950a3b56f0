//! The real system: the process's one [`Observer`], and the ladder that picks a cache's rung.

mod hooks;
mod maps;
mod process;
mod raw;
mod self_test;
mod userfaultfd;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use process::Process;

use super::attachment::Attachment;
use super::gate::Sentinel;
use super::kernel::{Kernel, Mapping};
#[cfg(doc)]
use super::observer::Observer;
use super::{External, Gate, Watch};
use crate::error::Cause;
use crate::{Error, Monitor, Region};

/// The mappings are counted once in this many new watches, since counting reads all of them.
const WATCHES_PER_COUNT: usize = 1024;

pub(crate) fn process_gate() -> Result<Gate, Error> {
    Ok(Gate::of_process(Process::current_or_new()?.observer.status))
}

/// Starts the monitors that `monitor` calls for, unless they are running.
pub(crate) fn attach(
    monitor: Monitor,
    cache_shared_mappings: bool,
) -> Result<Box<dyn Watch>, Error> {
    if monitor == Monitor::External {
        return Ok(Box::new(External(process_gate()?)));
    }
    let process = Process::current_or_new()?;
    let hooks = (monitor != Monitor::Userfaultfd).then(|| process.start_hooks());
    let works = |result: &Option<Result<(), String>>| matches!(result, Some(Ok(())));
    let mut userfaultfd = (monitor != Monitor::Hooks).then(|| process.start_userfaultfd());
    if works(&userfaultfd) && !works(&hooks) && !process.observer.kernel.counts_events() {
        userfaultfd = Some(Err("without hooks it needs Linux 5.15".into()));
    }

    let reason = match (&hooks, &userfaultfd) {
        (Some(Err(why)), None) | (None, Some(Err(why))) => {
            return Err(Cause::Monitor(monitor, why.clone()).into());
        }
        (None, _) => "monitor=userfaultfd was asked for, and passed its self-test".to_owned(),
        (_, None) => {
            "monitor=hooks was asked for, and passed its self-test; raw system calls go unseen"
                .to_owned()
        }
        (Some(Ok(())), Some(Ok(()))) => {
            "hooks and userfaultfd both passed their self-tests".to_owned()
        }
        (Some(Err(why)), Some(Ok(()))) => {
            format!("hooks cannot work ({why}), so each hit asks the kernel")
        }
        (Some(Ok(())), Some(Err(why))) => {
            format!("userfaultfd cannot work ({why}), so raw system calls go unseen")
        }
        (Some(Err(hooks)), Some(Err(userfaultfd))) => {
            format!(
                "neither hooks ({hooks}) nor userfaultfd ({userfaultfd}) can work, so nothing is cached"
            )
        }
    };
    let (hooks, userfaultfd) = (works(&hooks), works(&userfaultfd));
    Ok(Box::new(Attachment::new(
        &process.observer,
        hooks,
        userfaultfd,
        cache_shared_mappings,
        reason,
    )))
}

#[derive(Default)]
struct Linux {
    maps: OnceLock<maps::Maps>,
    userfaultfd: OnceLock<userfaultfd::Userfaultfd>,
    watches: AtomicUsize,
    crowded: AtomicBool,
}

impl Kernel for Linux {
    fn mapping_at(&self, addr: usize) -> Option<Mapping> {
        self.maps.get()?.mapping_at(addr)
    }

    fn has_hole(&self, pages: Region) -> bool {
        // SAFETY: an asynchronous msync only checks that the range is mapped.
        let checked = unsafe {
            raw::call(libc::SYS_msync, [pages.addr(), pages.len(), libc::MS_ASYNC as usize])
        };
        checked == Err(libc::ENOMEM)
    }

    fn may_watch_more(&self) -> bool {
        if self.watches.fetch_add(1, Relaxed) % WATCHES_PER_COUNT == WATCHES_PER_COUNT - 1 {
            self.crowded.store(maps::is_crowded(), Relaxed);
        }
        !self.crowded.load(Relaxed)
    }

    fn watch(&self, pages: Region) -> bool {
        self.userfaultfd.get().is_some_and(|userfaultfd| userfaultfd.watch(pages).is_ok())
    }

    fn unwatch(&self, pages: Region) {
        if let Some(userfaultfd) = self.userfaultfd.get() {
            userfaultfd.unwatch(pages);
        }
    }

    fn has_unread_event(&self) -> bool {
        self.userfaultfd.get().is_none_or(userfaultfd::Userfaultfd::has_unread_event)
    }

    fn counts_events(&self) -> bool {
        self.userfaultfd.get().is_some_and(|userfaultfd| userfaultfd.counts_events)
    }

    fn hooks_are_intact(&self) -> bool {
        hooks::sentinels().iter().fold(0, |changed, sentinel| changed | sentinel.difference()) == 0
    }

    fn sentinels(&self) -> [Sentinel; 2] {
        hooks::sentinels().first_chunk().copied().unwrap_or([Sentinel::none(); 2])
    }
}
