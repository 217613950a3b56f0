//! Proves that userfaultfd works in this process, by replacing a page and seeing it reported.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::process::Process;
use crate::Region;
use crate::monitor::listeners::{Change, Listener, Subscription};
use crate::os::raw;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// Two pages of its own, and whether they were reported.
struct Probe {
    pages: Region,
    listening_for: fn(Change) -> bool,
    heard: AtomicBool,
}

impl Listener for Probe {
    fn pages_replaced(&self, region: Region, change: Change) {
        if (self.listening_for)(change) && region.overlaps(self.pages) {
            self.heard.store(true, Relaxed);
        }
    }
}

impl Probe {
    /// The test unmaps the pages.
    fn new(
        process: &Process,
        listening_for: fn(Change) -> bool,
    ) -> Result<(Arc<Self>, Subscription), String> {
        let len = 2 * process.page_size;
        let args = [0, len, READ_WRITE as usize, PRIVATE as usize, usize::MAX];
        // SAFETY: a new anonymous mapping.
        let addr =
            unsafe { raw::call(libc::SYS_mmap, args) }.map_err(|error| failed("mmap", error))?;
        let pages = Region::new(addr, len);
        let probe = Arc::new(Self { pages, listening_for, heard: AtomicBool::new(false) });
        Ok((probe.clone(), process.observer.listeners.subscribe(probe)))
    }
}

fn failed(call: &str, errno: i32) -> String {
    format!("{call} failed in the self-test: {}", io::Error::from_raw_os_error(errno))
}

pub(super) fn userfaultfd(process: &Process) -> Result<(), String> {
    let userfaultfd = &process.observer.kernel.userfaultfd;
    let (probe, _subscription) = Probe::new(process, |change| change == Change::Delayed)?;
    let quiet_before = userfaultfd.has_unread_event() == Some(false);
    let watched = userfaultfd.watch(probe.pages);
    // SAFETY: the probe's own pages.
    let unmapped = unsafe { raw::call(libc::SYS_munmap, [probe.pages.addr(), probe.pages.len()]) };
    watched.map_err(|error| failed("registering for write protection", error))?;
    unmapped.map_err(|error| failed("munmap", error))?;
    process.observer.status.wait_for_reader();

    if !probe.heard.load(Relaxed) {
        Err("the self-test's munmap was not reported".into())
    } else if !quiet_before || !userfaultfd.has_shown_unread_event.load(Relaxed) {
        Err("the kernel does not tell whether an event is outstanding".into())
    } else {
        Ok(())
    }
}
