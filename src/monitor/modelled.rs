//! What takes the place of `linux/` under loom. Each model makes a process of its own.

use std::sync::Arc;

use super::client::{Choice, MonitorClient};
use super::fast_path::FastPathCheck;
use super::kernel::Kernel;
use super::observer::Observer;
use super::page_map::Fact;
use super::rung::{Monitor, Rung};
use super::status::{FORK_COPIES, HOOKS, Status, USERFAULTFD};
use super::watch::{External, Watch};
use crate::{Error, Region};

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

pub(crate) fn process_check() -> Result<FastPathCheck, Error> {
    Ok(FastPathCheck::of_process(leak(Status::alive())))
}

pub(crate) fn attach(_: Monitor, _: bool) -> Result<Arc<dyn Watch>, Error> {
    Ok(Arc::new(External(process_check()?)))
}

/// A process on `kernel` in which both monitors work, and `hooked` was mapped through libc.
pub fn observer<K: Kernel>(kernel: K, hooked: Region) -> &'static Observer<K> {
    let status = leak(Status::alive());
    status.set(HOOKS | USERFAULTFD | FORK_COPIES);
    let observer = leak(Observer::new(kernel, status));
    observer.pages.insert(Fact::Hooked, hooked);
    observer.admit_hooks();
    observer
}

/// The step down alone, without the proof that follows it.
pub fn lose_hooks<K: Kernel>(observer: &Observer<K>) {
    observer.lose(HOOKS);
}

pub(crate) fn client<K: Kernel>(observer: &'static Observer<K>, rung: Rung) -> Arc<dyn Watch> {
    let hooks = matches!(rung, Rung::HooksAndUserfaultfd | Rung::Hooks);
    let userfaultfd = matches!(rung, Rung::HooksAndUserfaultfd | Rung::Userfaultfd);
    let choice = Choice { hooks, userfaultfd, userfaultfd_suffices: true, ..Choice::default() };
    Arc::new(MonitorClient::new(observer, choice, false))
}
