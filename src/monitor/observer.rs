//! What hooks and the userfaultfd reader do with what they see.
//!
//! Async-signal-safe, but for making the observer and `await_events`.

use super::kernel::{Event, Kernel};
use super::listeners::{Change, Listeners};
use super::status::{Status, USERFAULTFD};
use super::vma_cache::VmaCache;
use crate::Region;
use crate::sync::{Counter, poll};

/// After a miss in fresh memory, this many new neighbours of watched mappings are watched at once.
/// Memory that nobody registers soon uses the allowance up, and then costs nothing more.
const EAGER_WATCHES: u64 = 256;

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
    /// The caller, who may well treat it as one with its neighbours.
    Chosen,
    /// It extends the `brk` heap.
    Heap,
}

/// The process's monitors.
pub struct Observer<K> {
    pub(super) kernel: K,
    pub(super) status: &'static Status,
    pub(super) vmas: VmaCache,
    pub(super) listeners: Listeners,
    eager_watches: Counter,
    heap_is_watched: Counter,
}

impl<K: Kernel> Observer<K> {
    pub(super) fn new(kernel: K, status: &'static Status) -> Self {
        Self {
            kernel,
            status,
            vmas: VmaCache::new(),
            listeners: Listeners::new(),
            eager_watches: Counter::default(),
            heap_is_watched: Counter::default(),
        }
    }

    /// The order matters to a miss, which publishes its entry and then looks its mapping up. If that
    /// lookup still finds the mapping, the listeners have yet to be told, and will find the entry.
    pub(super) fn report_unmapped(&self, pages: Region, change: Change) {
        self.vmas.invalidate(pages);
        self.listeners.notify(pages, change);
    }

    /// Runs a hooked call that discards `pages` and leaves them mapped. It tells whether they went.
    ///
    /// The report before it covers threads that see the effect before the call returns. The report
    /// after it catches an entry that pinned the old pages in between.
    pub fn discarding(&self, pages: Region, call: impl FnOnce() -> bool) {
        // A place on this thread's stack.
        let place = 0u8;
        let id = (&raw const place).addr();
        self.listeners.notify(pages, Change::Imminent { call: id });
        let replaced = call();
        self.listeners.notify(pages, Change::Finished { call: id, replaced });
    }

    /// As [`Self::discarding`], for a call that unmaps `pages` or maps over them.
    pub fn unmapping(&self, pages: Region, call: impl FnOnce() -> bool) {
        // Unwatching spares the round trip through the reader. It comes before the report, or a miss
        // in between could watch the mapping again and record that, just before the watch ends.
        let unwatched = self.unwatch(pages);
        let id = (&raw const unwatched).addr();
        self.report_unmapped(pages, Change::Imminent { call: id });
        let replaced = call();
        if unwatched && !replaced {
            // A held software key goes on reaching these pages.
            self.kernel.watch(pages);
        }
        self.report_unmapped(pages, Change::Finished { call: id, replaced });
    }

    /// Tells whether it ended a watch.
    fn unwatch(&self, pages: Region) -> bool {
        if !self.status.has(USERFAULTFD) {
            return false;
        }
        match self.vmas.lookup(pages, |_| true) {
            Some((known, _)) if known.watched => {
                self.kernel.unwatch(pages);
                true
            }
            Some(_) => false,
            None => self.vmas.hints_at_watch(pages) && self.unwatch_if_ours(pages),
        }
    }

    /// Ends our watch on `pages`, which may be all that splits them into several mappings. Tells
    /// whether it did.
    pub(super) fn unsplit(&self, pages: Region) -> bool {
        let unwatched = self.status.has(USERFAULTFD)
            && !self.kernel.has_hole(pages)
            && self.unwatch_if_ours(pages);
        if unwatched {
            self.report_unmapped(pages, Change::Possible);
        }
        unwatched
    }

    /// Watching first proves that no other userfaultfd owns the pages. Follow it with a report.
    fn unwatch_if_ours(&self, pages: Region) -> bool {
        let ours = self.kernel.watch(pages);
        if ours {
            self.kernel.unwatch(pages);
        }
        ours
    }

    /// A hooked call is about to return a new mapping.
    ///
    /// Its address may have been freed by a raw system call whose event is still on its way, so
    /// whatever is cached there goes now.
    pub fn mapped(&self, fresh: Fresh) {
        let extend = fresh.private && self.should_watch_at_once(fresh);
        self.report_unmapped(fresh.pages, Change::Certain);
        if fresh.private {
            let watched = extend && self.kernel.watch(fresh.pages);
            self.vmas.note_fresh(fresh.pages, fresh.readable, watched);
        }
    }

    /// A new mapping merges with a watched neighbour only if it is watched before its first touch.
    fn should_watch_at_once(&self, fresh: Fresh) -> bool {
        let touches_watched = || {
            let around = Region::between(
                fresh.pages.addr().saturating_sub(1),
                fresh.pages.end().saturating_add(1),
            );
            self.vmas.hints_at_watch(around)
        };
        match fresh.placement {
            _ if !self.status.has(USERFAULTFD) => false,
            Placement::Chosen => touches_watched(),
            Placement::Heap => self.heap_is_watched(fresh.pages.addr()),
            Placement::Anywhere => {
                let allowance = self.eager_watches.get();
                let eager = allowance > 0 && fresh.readable && touches_watched();
                if eager {
                    self.eager_watches.set(allowance - 1);
                }
                eager
            }
        }
    }

    /// Whether the `brk` heap, which ends at `end`, has ever been watched. Ask before each trim too,
    /// since a trim makes the VMA cache forget that.
    pub(super) fn heap_is_watched(&self, end: usize) -> bool {
        if self.heap_is_watched.get() == 0
            && self.vmas.hints_at_watch(Region::new(end.saturating_sub(1), 1))
        {
            self.heap_is_watched.set(1);
        }
        self.heap_is_watched.get() != 0
    }

    pub(super) fn expect_fresh_memory(&self) {
        if self.eager_watches.get() != EAGER_WATCHES {
            self.eager_watches.set(EAGER_WATCHES);
        }
    }

    /// One turn of the reader: `read` takes events from the kernel.
    pub fn read_events<E: IntoIterator<Item = Event>>(&self, read: impl FnOnce() -> E) {
        self.status.while_reading(|| {
            for event in read() {
                match event {
                    Event::Discarding(pages) => self.listeners.notify(pages, Change::Delayed),
                    Event::Unmapped(pages) => self.report_unmapped(pages, Change::Delayed),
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
        // In this order: an event that has been read is either handled, or has the reader's flag up.
        self.status.wait_for_reader();
        unread == Some(false)
    }
}
