//! Proves that userfaultfd works in this process, by moving a page and seeing it reported.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::process::Process;
use crate::Region;
use crate::monitor::listeners::{Change, Listener};
use crate::os::raw;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// A page, and whether the reader has reported it.
struct Probe {
    page: Region,
    heard: AtomicBool,
}

impl Listener for Probe {
    fn pages_replaced(&self, region: Region, change: Change) {
        if change == Change::Delayed && region.overlaps(self.page) {
            self.heard.store(true, Relaxed);
        }
    }
}

fn failed(call: &str, errno: i32) -> String {
    format!("{call} failed in the self-test: {}", io::Error::from_raw_os_error(errno))
}

/// Nothing else may be watched yet.
pub(super) fn userfaultfd(process: &Process) -> Result<(), String> {
    let (observer, len) = (&process.observer, process.page_size);
    let userfaultfd = &observer.kernel.userfaultfd;
    let args = [0, 2 * len, READ_WRITE as usize, PRIVATE as usize, usize::MAX];
    // SAFETY: a new anonymous mapping.
    let addr = unsafe { raw::call(libc::SYS_mmap, args) }.map_err(|error| failed("mmap", error))?;
    let (page, destination) = (Region::new(addr, len), addr + len);
    let probe = Arc::new(Probe { page, heard: AtomicBool::new(false) });
    let _subscription = observer.listeners.subscribe(probe.clone());

    let quiet_before = userfaultfd.has_unread_event() == Some(false);
    let watched = userfaultfd.watch(page);
    userfaultfd.announced_reads.store(0, Relaxed);
    userfaultfd.is_under_test.store(true, Relaxed);
    // A move has two events outstanding at once, and sends them one after the other.
    let fixed = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
    // SAFETY: both pages are the test's own.
    let moved = unsafe { raw::call(libc::SYS_mremap, [addr, len, len, fixed, destination]) };
    observer.status.wait_for_reader();
    userfaultfd.is_under_test.store(false, Relaxed);
    let announced_reads = userfaultfd.announced_reads.load(Relaxed);
    let left = Region::between(if moved.is_ok() { destination } else { addr }, destination + len);
    observer.end_watch(left);
    // SAFETY: as above. The address that was moved from may have a new owner.
    let _ = unsafe { raw::call(libc::SYS_munmap, [left.addr(), left.len()]) };

    watched.map_err(|error| failed("registering for write protection", error))?;
    moved.map_err(|error| failed("mremap", error))?;
    if !probe.heard.load(Relaxed) {
        return Err("the self-test's mremap was not reported".into());
    } else if !quiet_before || announced_reads == 0 {
        return Err("the kernel does not tell whether an event is outstanding".into());
    }
    // Before Linux 5.15 the kernel kept a flag, which reading the first event cleared.
    userfaultfd.counts_events.store(announced_reads > 1, Relaxed);
    Ok(())
}
