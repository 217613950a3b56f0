//! What hooks and the userfaultfd reader do with what they see.
//!
//! Async-signal-safe, but for making the observer and the two waits: `await_events` and `dismiss_hooks`.

use super::forecast::Forecast;
use super::in_flight::CallsInFlight;
use super::kernel::{Event, Kernel};
use super::listeners::{Change, Listeners};
use super::page_map::{Fact, PageMap};
use super::segments::Segments;
use super::status::{FORK_COPIES, MPROTECT_COPIES, Status, USERFAULTFD};
use super::vma_cache::VmaCache;
use crate::Region;
use crate::hull::Hull;
use crate::sync::{Acquire, AtomicU64, AtomicUsize, Counter, Relaxed, Release, poll, size};

/// In the count of hooks: they have somebody to report to.
const ADMITTED: usize = 1;
const ONE_HOOK: usize = 2;
/// How long the last cache waits for hooked calls to return: about two seconds.
const POLLS_FOR_HOOKS: usize = size(30_000, 2);

/// A mapping that a hooked call has just made.
#[derive(Clone, Copy)]
pub struct Fresh {
    /// Whole pages.
    pub pages: Region,
    /// Private, anonymous, and of ordinary pages.
    pub private: bool,
    /// Not `PROT_NONE`.
    pub readable: bool,
    /// How it came to be where it is.
    pub placement: Placement,
}

/// Who chose a new mapping's address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// The kernel.
    Anywhere,
    /// The caller, who may well treat it as one with its neighbours, as the `brk` heap does.
    Chosen,
}

/// The process's monitors.
pub struct Observer<K> {
    pub(super) kernel: K,
    pub(super) status: &'static Status,
    pub(super) vmas: VmaCache,
    pub(super) listeners: Listeners,
    pub(super) pages: PageMap,
    pub(super) calls: CallsInFlight,
    pub(super) segments: Segments,
    pub(super) forecast: Forecast,
    /// A hint, which may lose counts.
    pub(super) paused_discards: Counter,
    /// Where a change was reported only before it took effect, as userfaultfd does with a discard.
    pub(super) announced: Hull,
    /// Counts the calls that may have [shared](super::sharing) a mapping.
    pub(super) sharings: AtomicU64,
    /// `ADMITTED`, and the number of hooks that are inside.
    hooks: AtomicUsize,
}

/// A hook that is at work.
pub struct InHook<'a>(&'a AtomicUsize);

impl Drop for InHook<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(ONE_HOOK, Release);
    }
}

impl<K: Kernel> Observer<K> {
    pub(super) fn new(kernel: K, status: &'static Status) -> Self {
        Self {
            kernel,
            status,
            vmas: VmaCache::new(),
            listeners: Listeners::new(),
            segments: Segments::new(),
            forecast: Forecast::default(),
            paused_discards: Counter::default(),
            pages: PageMap::default(),
            calls: CallsInFlight::default(),
            announced: Hull::default(),
            sharings: AtomicU64::new(0),
            hooks: AtomicUsize::new(0),
        }
    }

    /// The order matters to a miss, which publishes its entry and then looks its mapping up. If that
    /// lookup still finds the mapping, the listeners have yet to be told, and will find the entry.
    pub(super) fn report_unmapped(&self, pages: Region, change: Change) {
        self.vmas.invalidate(pages);
        self.listeners.notify(pages, change);
    }

    /// `None` while there is no cache, when a hook just makes its call.
    pub fn enter_hook(&self) -> Option<InHook<'_>> {
        if self.hooks.load(Relaxed) & ADMITTED == 0 {
            return None;
        }
        let admitted = self.hooks.fetch_add(ONE_HOOK, Acquire) & ADMITTED != 0;
        Some(InHook(&self.hooks)).filter(|_| admitted)
    }

    /// Acquire pairs with a hook's leaving, which comes after its last report.
    pub(super) fn has_hooks_inside(&self) -> bool {
        self.hooks.load(Acquire) >= ONE_HOOK
    }

    pub(super) fn admit_hooks(&self) {
        self.hooks.fetch_or(ADMITTED, Release);
    }

    /// Turns hooks away, and waits for those that are inside. If that takes too long, they stay admitted.
    pub fn dismiss_hooks(&self) -> bool {
        self.hooks.fetch_and(!ADMITTED, Relaxed);
        let left = poll(POLLS_FOR_HOOKS, || self.hooks.load(Acquire) == 0);
        if !left {
            self.admit_hooks();
            self.report_unmapped(Region::EVERYTHING, Change::Possible);
        }
        left
    }

    /// Runs a hooked call that discards `pages` and leaves them mapped. It tells whether they went.
    ///
    /// The report before it covers threads that see the effect before the call returns. The report
    /// after it catches an entry that pinned the old pages in between, or while they were not watched.
    pub fn discarding(&self, pages: Region, call: impl FnOnce() -> bool) {
        let flight = self.status.has(USERFAULTFD).then(|| self.calls.enter(pages));
        let id = (&raw const flight).addr();
        self.listeners.notify(pages, Change::Imminent { call: id });
        let paused = flight.as_ref().and_then(|_| self.pause_watch(pages));
        let replaced = call();
        paused.inspect(|paused| self.renew_watch(*paused));
        self.listeners.notify(pages, Change::Finished { call: id, replaced });
        paused.inspect(|paused| self.retreat_if_unused(*paused));
    }

    /// As [`Self::discarding`], for a call that unmaps `pages` or maps over them.
    ///
    /// The page map changes before the call, since afterwards the address may have a new owner.
    pub fn unmapping(&self, pages: Region, call: impl FnOnce() -> bool) {
        let flight = self.status.has(USERFAULTFD).then(|| self.calls.enter(pages));
        let id = (&raw const flight).addr();
        // This comes before the report, or a miss in between could watch the mapping again and record
        // that, just before the watch ends.
        let unwatched = flight.as_ref().and_then(|_| self.end_watch(pages));
        let was_hooked = self.pages.remove(Fact::Hooked, pages);
        self.report_unmapped(pages, Change::Imminent { call: id });
        let replaced = call();
        if !replaced {
            // A held software key goes on reaching these pages, so they must be watched again.
            unwatched.inspect(|unwatched| _ = self.watch(*unwatched));
            was_hooked.then(|| self.pages.insert(Fact::Hooked, pages));
        }
        self.report_unmapped(pages, Change::Finished { call: id, replaced });
    }

    /// A hooked call is about to return a new mapping.
    ///
    /// Its address may have been freed by a raw system call whose event is still on its way, so
    /// whatever is cached there goes now.
    pub fn mapped(&self, fresh: Fresh) {
        let Fresh { pages, private, .. } = fresh;
        // An inline unmap leaves its marks behind, and a discard would renew a watch from them.
        if private && self.status.has(USERFAULTFD) && self.pages.any(Fact::Watched, pages) {
            let _flight = self.calls.enter(pages);
            self.end_watch(pages);
        }
        self.report_unmapped(pages, Change::Certain);
        self.pages.insert(Fact::Hooked, pages);
        self.pages.remove(Fact::Joinable, pages);
        self.pages.remove(Fact::Parted, pages);
        self.pages.remove(Fact::Unshared, pages);
        if private {
            self.add_fresh(fresh);
        }
    }

    /// A hooked call is about to change the protection of `pages`, or may have done so.
    pub fn protected(&self, pages: Region) {
        if self.status.has(MPROTECT_COPIES) {
            self.listeners.notify(pages, Change::Possible);
        }
    }

    /// On an older kernel any thread's write after the fork may go to a copy of a pinned page, and that thread knows nothing
    /// of the fork. So until [`Self::end_fork`] no request uses the cache.
    pub fn begin_fork(&self) {
        self.begin_sharing();
        if self.status.has(FORK_COPIES) {
            self.status.count_fork();
        }
    }

    /// For the parent.
    pub fn end_fork(&self) {
        self.end_sharing();
        if self.status.has(FORK_COPIES) {
            self.listeners.notify(Region::EVERYTHING, Change::Possible);
            self.status.uncount_fork();
        }
    }

    /// One turn of the reader: `read` takes events from the kernel.
    pub fn read_events<E: IntoIterator<Item = Event>>(&self, read: impl FnOnce() -> E) {
        self.status.while_reading(|| {
            for event in read() {
                match event {
                    Event::Discarding(pages) => {
                        self.announced.add(pages);
                        self.listeners.notify(pages, Change::Delayed);
                    }
                    Event::Unmapped(pages) | Event::Arrived(pages) => {
                        // Whoever unmaps without libc may map without it too.
                        self.pages.remove(Fact::Hooked, pages);
                        // The mark of a watch stays, since by now it may be the next owner's.
                        if matches!(event, Event::Arrived(_)) {
                            self.pages.insert(Fact::Watched, pages);
                        }
                        self.report_unmapped(pages, Change::Delayed);
                        self.note_border();
                    }
                }
            }
        });
    }

    /// Waits for the events of calls that have begun, and tells whether they have all been handled.
    ///
    /// An address is free before its event is sent, so another thread may already have mapped it
    /// again. Only the kernel knows, and it is asked up to `polls` times.
    pub(super) fn await_events(&self, polls: usize) -> bool {
        let mut unread = None;
        poll(polls, || {
            unread = self.kernel.has_unread_event();
            unread != Some(true)
        });
        if unread.is_none() {
            self.check_userfaultfd();
        }
        // In this order: an event that has been read is either handled, or has the reader's flag up.
        self.status.wait_for_reader();
        unread == Some(false)
    }
}
