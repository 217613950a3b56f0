//! The thread that reads userfaultfd's events.
//!
//! An inline unmap of watched memory sleeps until its event is read, and only a fatal signal ends that.
//! So this thread never unmaps, allocates or locks, and it does not leave while a watch exists.
//!
//! Async-signal-safe, but for starting it.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::maps;
use super::system::Linux;
use crate::Region;
use crate::monitor::observer::Observer;
use crate::monitor::page_map::Fact;
use crate::monitor::status::USERFAULTFD;
use crate::os::futex::Futex;
use crate::os::raw;
use crate::os::thread::BareThread;

/// How often it looks for events where a sandbox does not let it sleep on the descriptor.
const NAP: Duration = Duration::from_millis(1);

pub(super) fn start(observer: &'static Observer<Linux>) -> io::Result<BareThread> {
    BareThread::spawn(c"pincache-uffd", move || run(observer))
}

fn run(observer: &Observer<Linux>) {
    let userfaultfd = &observer.kernel.userfaultfd;
    let Some(number) = userfaultfd.fd.get().map(|fd| fd.0) else { return };
    let isolated = isolate(number);
    userfaultfd.reader_id.store(nix::unistd::gettid().as_raw(), Relaxed);
    while !userfaultfd.is_stopped() {
        await_event(number, isolated);
        // Before the read, so that the watches are gone when whoever rang the bell goes on.
        if userfaultfd.is_dismissed() {
            end_all_watches(observer);
        }
        if !read_once(observer) {
            observer.lose(USERFAULTFD);
            break;
        }
    }
    // Closing would end the watches too, but not while a child has a copy of the descriptor.
    end_all_watches(observer);
    let _ = userfaultfd.unwatch(userfaultfd.bell());
    while userfaultfd.has_unread_event() == Some(true) && read_once(observer) {
        // A mapping may have moved, and taken its watch along.
        end_all_watches(observer);
        Futex::default().wait(0, Some(NAP / 20));
    }
    userfaultfd.reader_id.store(0, Relaxed);
}

/// Gives the calling thread a descriptor table of its own, with this descriptor alone. A program that
/// closes all its descriptors then cannot make the reader sleep on another file. It needs Linux 5.9.
fn isolate(number: usize) -> bool {
    let above = [number + 1, u32::MAX as usize, libc::CLOSE_RANGE_UNSHARE as usize];
    // SAFETY: the second call runs only once the table is this thread's own.
    unsafe {
        raw::call(libc::SYS_close_range, above).is_ok()
            && raw::call(libc::SYS_close_range, [0, number - 1]).is_ok()
    }
}

/// Sleeps until there may be an event.
fn await_event(number: usize, isolated: bool) {
    let mut poll = libc::pollfd { fd: number as i32, events: libc::POLLIN, revents: 0 };
    // In a shared table the number may come to stand for a file that is never ready.
    let mut second = libc::timespec { tv_sec: 1, tv_nsec: 0 };
    let timeout = if isolated { 0 } else { raw::address_of(&mut second) };
    // SAFETY: one `pollfd`, a `timespec` or null, and no mask.
    if unsafe { raw::call(libc::SYS_ppoll, [raw::address_of(&mut poll), 1, timeout]) }.is_err() {
        Futex::default().wait(0, Some(NAP));
    }
}

/// False means that the descriptor can no longer be read.
fn read_once(observer: &Observer<Linux>) -> bool {
    let userfaultfd = &observer.kernel.userfaultfd;
    let announced =
        userfaultfd.is_under_test.load(Relaxed) && userfaultfd.has_unread_event() == Some(true);
    let mut readable = true;
    observer.read_events(|| {
        let events = userfaultfd.read().inspect_err(|_| readable = false);
        let mut events = events.into_iter().flatten().peekable();
        if announced && events.peek().is_some() {
            userfaultfd.announced_reads.fetch_add(1, Relaxed);
        }
        events
    });
    readable
}

fn end_all_watches(observer: &Observer<Linux>) {
    let Observer { kernel: Linux { userfaultfd, .. }, pages, .. } = observer;
    let unwatch_if_ours = |region: Region| {
        pages.insert(Fact::Parted, region);
        pages.remove(Fact::Watched, region);
        if !region.overlaps(userfaultfd.bell()) {
            let _ = userfaultfd.watch(region).and_then(|_| userfaultfd.unwatch(region));
        }
    };
    if pages.any(Fact::Watched, Region::EVERYTHING) {
        // By mapping, since a stack that grows takes its watch along unseen.
        maps::for_each_area(|area| {
            if pages.any(Fact::Watched, area.region) {
                unwatch_if_ours(area.region);
            }
        });
        pages.runs(Fact::Watched, Region::EVERYTHING).for_each(unwatch_if_ours);
    }
}
