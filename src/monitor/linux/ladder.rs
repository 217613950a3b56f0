//! Starts the process's monitors, and picks the best rung that works for a cache.

use std::sync::Arc;

use super::process::Process;
use super::{hooks, reader, self_test};
use crate::error::Cause;
use crate::monitor::client::{Choice, MonitorClient};
use crate::monitor::fast_path::FastPathCheck;
use crate::monitor::kernel::Kernel;
use crate::monitor::status::{MPROTECT_COPIES, USERFAULTFD};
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
    if monitor == Monitor::Unwatched {
        let reason = "monitor=none was asked for, so nothing is cached".into();
        let choice = Choice { reason, ..Choice::default() };
        return Ok(Arc::new(MonitorClient::new(&process.observer, choice, false)));
    }
    let lease = process.join_session();
    let start = |monitor: fn(&'static Process) -> Result<(), String>| {
        lease.as_ref().map_err(String::clone).and_then(|_| monitor(process))
    };
    let hooks = (monitor != Monitor::Userfaultfd).then(|| start(start_hooks));
    let works = |result: &Option<Result<(), String>>| matches!(result, Some(Ok(())));
    let mut userfaultfd = (monitor != Monitor::Hooks).then(|| start(start_userfaultfd));
    let mprotect_copies = process.observer.status.has(MPROTECT_COPIES);
    let need_for_hooks = if !process.observer.kernel.counts_events() {
        Some("without hooks it needs a kernel that counts outstanding events, as Linux 5.15 does")
    } else if mprotect_copies && monitor != Monitor::Userfaultfd {
        Some("only hooks see mprotect, after which this kernel copies pinned pages")
    } else {
        None
    };
    if let Some(why) = need_for_hooks.filter(|_| works(&userfaultfd) && !works(&hooks)) {
        userfaultfd = Some(Err(why.into()));
    }

    let reason = match (&hooks, &userfaultfd) {
        (Some(Err(why)), None) | (None, Some(Err(why))) => {
            return Err(Cause::Monitor(monitor.to_string(), why.clone()).into());
        }
        (Some(Err(why)), _) | (_, Some(Err(why))) if monitor == Monitor::HooksAndUserfaultfd => {
            return Err(Cause::Monitor(monitor.to_string(), why.clone()).into());
        }
        (None, _) if mprotect_copies => {
            "monitor=userfaultfd was asked for, and passed its self-test; \
            it does not see mprotect, after which this kernel copies pinned pages"
                .to_owned()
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
    let lease = lease.ok().filter(|_| hooks || userfaultfd).map(|lease| Arc::new(lease) as _);
    let userfaultfd_suffices = need_for_hooks.is_none();
    let choice = Choice { hooks, userfaultfd, userfaultfd_suffices, reason, lease };
    Ok(Arc::new(MonitorClient::new(&process.observer, choice, cache_shared_mappings)))
}

fn start_hooks(process: &'static Process) -> Result<(), String> {
    hooks::start(process)?;
    process.adopt_older_memory();
    Ok(())
}

fn start_userfaultfd(process: &'static Process) -> Result<(), String> {
    let (mut session, observer) = (process.session(), &process.observer);
    if session.userfaultfd.is_none() {
        let userfaultfd = &observer.kernel.userfaultfd;
        userfaultfd
            .open()
            .map_err(|error| format!("the userfaultfd system call failed: {error}"))?;
        let reader = reader::start(observer).inspect_err(|_| userfaultfd.fd.close());
        session.reader = Some(reader.map_err(|error| format!("cannot start its reader: {error}"))?);
        let verdict =
            self_test::userfaultfd(process).inspect(|()| observer.status.set(USERFAULTFD));
        session.userfaultfd = Some(verdict);
    }
    session.userfaultfd.clone().transpose()?;
    observer.check_userfaultfd();
    if observer.status.has(USERFAULTFD) { Ok(()) } else { Err("its descriptor was closed".into()) }
}
