//! Starts the process's monitors, and picks the best rung that works for a cache.

use std::sync::{Arc, MutexGuard, PoisonError};

use super::maps::Maps;
use super::process::{Process, Verdicts};
use super::userfaultfd::{self, Userfaultfd};
use super::{hooks, self_test};
use crate::error::Cause;
use crate::monitor::client::MonitorClient;
use crate::monitor::fast_path::FastPathCheck;
use crate::monitor::kernel::Kernel;
use crate::monitor::status::USERFAULTFD;
use crate::monitor::watch::{External, Watch};
use crate::{Error, Monitor};

pub(crate) fn process_check() -> Result<FastPathCheck, Error> {
    Ok(FastPathCheck::of_process(Process::current_or_new()?.observer.status))
}

/// Starts the monitors that `monitor` calls for, unless they are running.
pub(crate) fn attach(
    monitor: Monitor,
    cache_shared_mappings: bool,
) -> Result<Arc<dyn Watch>, Error> {
    if monitor == Monitor::External {
        return Ok(Arc::new(External(process_check()?)));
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
            return Err(Cause::Monitor(monitor.to_string(), why.clone()).into());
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
    Ok(Arc::new(MonitorClient::new(
        &process.observer,
        hooks,
        userfaultfd,
        cache_shared_mappings,
        reason,
    )))
}

impl Process {
    /// What both monitors need first. The loader is asked before the lock is taken, since a library's
    /// constructor may be waiting for that lock with the loader's own held.
    fn prepare(&self) -> Result<MutexGuard<'_, Verdicts>, String> {
        let verdicts = self.verdicts.lock().unwrap_or_else(PoisonError::into_inner);
        let maps = &self.observer.kernel.maps;
        if maps.get().is_none() {
            let opened = Maps::open(self.page_size)
                .map_err(|error| format!("cannot open /proc/self/maps: {error}"))?;
            maps.get_or_init(|| opened);
        }
        Ok(verdicts)
    }

    fn start_hooks(&'static self) -> Result<(), String> {
        drop(self.prepare()?);
        hooks::start(self)
    }

    fn start_userfaultfd(&'static self) -> Result<(), String> {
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
