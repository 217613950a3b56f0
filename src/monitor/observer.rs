//! What hooks and the userfaultfd reader do with what they see. All of it is safe inside `free()`.

use super::kernel::{Event, Kernel};
use super::listeners::Listeners;
use super::mappings::Mappings;
use super::status::{HOOKS, Status, USERFAULTFD};
use crate::Region;
use crate::index::state::Change;
use crate::sync::{Counter, back_off, size};

/// After a miss in fresh memory, this many new neighbours of watched mappings are watched at once.
/// Memory that nobody registers soon uses the allowance up, and then costs nothing more.
const EAGER_WATCHES: u64 = 256;
/// How often a request on the second rung asks whether events are outstanding before it gives up.
const EVENT_POLLS: usize = size(36, 2);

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
    pub(super) mappings: Mappings,
    pub(super) listeners: Listeners,
    eager_watches: Counter,
    heap_is_watched: Counter,
}

impl<K: Kernel> Observer<K> {
    pub(crate) fn new(kernel: K, status: &'static Status) -> Self {
        Self {
            kernel,
            status,
            mappings: Mappings::new(),
            listeners: Listeners::new(),
            eager_watches: Counter::default(),
            heap_is_watched: Counter::default(),
        }
    }

    /// Knowledge goes first. A miss publishes its entry and then recalls, so it either finds the
    /// knowledge gone or has its entry invalidated.
    pub(super) fn report_unmapped(&self, pages: Region, change: Change) {
        self.mappings.forget(pages);
        self.listeners.notify(pages, change);
    }

    /// Runs a hooked call that discards `pages` and leaves them mapped.
    ///
    /// The report before it covers threads that see the effect before the call returns. The report
    /// after it catches an entry that pinned the old pages in between.
    pub fn discarding<T>(&self, pages: Region, call: impl FnOnce() -> T) -> T {
        self.listeners.notify(pages, Change::Certain);
        let result = call();
        self.listeners.notify(pages, Change::Possible);
        result
    }

    /// Runs a hooked call that unmaps `pages`, or maps over them. It reports twice, like
    /// [`Self::discarding`].
    pub fn unmapping<T>(&self, pages: Region, call: impl FnOnce() -> T) -> T {
        // Unwatching spares the round trip through the reader. The knowledge must be dropped after
        // it, or another thread could learn in between that the pages are watched.
        self.unwatch(pages);
        self.report_unmapped(pages, Change::Certain);
        let result = call();
        self.report_unmapped(pages, Change::Possible);
        result
    }

    fn unwatch(&self, pages: Region) {
        if !self.status.has(USERFAULTFD) {
            return;
        }
        match self.mappings.recall(pages, |_| true) {
            Some((known, _)) if known.watched => self.kernel.unwatch(pages),
            None if self.mappings.hints_at_watch(pages) => _ = self.unwatch_if_ours(pages),
            _ => {}
        }
    }

    /// Runs a hooked call that needs `pages` to be one mapping, if ending our watch can make them one.
    pub(super) fn unsplitting<T>(&self, pages: Region, call: impl FnOnce() -> T) -> Option<T> {
        let unwatched = self.status.has(USERFAULTFD)
            && !self.kernel.has_hole(pages)
            && self.unwatch_if_ours(pages);
        unwatched.then(|| self.unmapping(pages, call))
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
            self.mappings.note_fresh(fresh.pages, fresh.readable, watched);
        }
    }

    /// A new mapping merges with a watched neighbour only if it is watched before its first touch.
    fn should_watch_at_once(&self, fresh: Fresh) -> bool {
        let touches_watched = || {
            let around = Region::between(
                fresh.pages.addr().saturating_sub(1),
                fresh.pages.end().saturating_add(1),
            );
            self.mappings.hints_at_watch(around)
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
    /// since a trim drops the knowledge that tells.
    pub(super) fn heap_is_watched(&self, end: usize) -> bool {
        if self.heap_is_watched.get() == 0
            && self.mappings.hints_at_watch(Region::new(end.saturating_sub(1), 1))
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
                    Event::Discarding(pages) => self.listeners.notify(pages, Change::Certain),
                    Event::Unmapped(pages) => self.report_unmapped(pages, Change::Certain),
                }
            }
        });
    }

    /// An address is free before its event is sent, so another thread may already have mapped it again.
    /// Only the kernel knows. The wait is bounded, because busy threads can keep events coming.
    pub(super) fn all_events_get_read(&self) -> bool {
        (0..EVENT_POLLS).any(|round| {
            let read = !self.kernel.has_unread_event();
            if !read {
                back_off(round);
            }
            read
        })
    }

    /// The monitors that work now. This is where another library's patch is noticed.
    pub(super) fn working(&self) -> u64 {
        if self.status.has(HOOKS) && !self.kernel.hooks_are_intact() {
            self.lose(HOOKS);
        }
        self.status.load() & (HOOKS | USERFAULTFD)
    }

    /// Drops everything, since calls may have gone unseen, and only then lets others see the lower rung.
    #[cold]
    pub(super) fn lose(&self, monitor: u64) {
        self.report_unmapped(Region::EVERYTHING, Change::Possible);
        self.status.clear(monitor);
        // Again, for a miss that still went by the higher rung in deciding what it may cache.
        self.report_unmapped(Region::EVERYTHING, Change::Possible);
    }
}
