//! A cache's *store*: its entries, and all that holders, hooks and the budget need to act on them.
//!
//! It can outlive the [`Cache`](crate::Cache). Its budget keeps it until the cache is closed and the
//! last entry is deregistered, so whoever has a protected entry may use that entry's store.

pub(crate) mod callback;
pub(crate) mod hold;
mod invalidate;
mod notices;
mod registrar;
mod stopwatch;
#[cfg(feature = "key-table")]
pub(crate) mod weak;

use std::io;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use self::callback::Backend;
use self::stopwatch::Stopwatch;
use crate::Counters;
use crate::doorbell::Doorbell;
use crate::entry::clock::Clock;
use crate::entry::hazard::{HazardRecords, Lookup};
use crate::entry::thread_id::BudgetId;
use crate::entry::{Entry, EntryPtr, Reference, Registered};
use crate::hull::Hull;
use crate::monitor::Watch;
use crate::notice::Notices;
use crate::oneshot::Oneshot;
use crate::os::thread::ThreadId;
use crate::stats::CounterCells;
use crate::sync::Counter;
use crate::trace::Trace;
use crate::tree::Tree;

/// The result of one deregistration, for whoever waits for it.
pub(crate) type Outcome = Oneshot<Result<(), Arc<io::Error>>>;

/// When a release deregisters what it has made unnecessary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum When {
    Now,
    Later,
}

/// What a store needs of its budget: the steps that take the lock to decide an entry's fate. In a
/// forked child they do nothing.
///
/// A step that gives up the caller's protection may free the store, and the store's `Arc` with it. So
/// those take one of their own.
pub(crate) trait Arbiter: Send + Sync {
    fn is_forked(&self) -> bool;

    fn revoke(&self, entry: Entry<'_>, outcome: Arc<Outcome>);

    fn release(self: Arc<Self>, reference: Reference, deregister: When);

    /// Deregisters what has been postponed, as far as this thread may.
    fn deregister_postponed(&self);

    /// # Safety
    /// The entry's tracker counts a remote access of the caller's, which this ends.
    #[cfg_attr(not(feature = "key-table"), expect(dead_code))]
    unsafe fn end_access(self: Arc<Self>, entry: EntryPtr);
}

/// What misses and hooks write is padded, to keep it off the cache lines that hits read.
pub(crate) struct Store {
    pub(crate) tree: Tree<Registered>,
    pub(crate) hazards: HazardRecords,
    pub(crate) counters: CachePadded<CounterCells>,
    /// For registering, and for deregistering.
    stopwatches: CachePadded<[Stopwatch; 2]>,
    /// Grows as the registrar returns from deregistrations, as a sign of life. It may lose counts.
    pub(crate) unpins: CachePadded<Counter>,
    /// How many cached entries in a row have lost their pages before any hit. It may lose counts.
    pub(crate) unused_deaths: CachePadded<Counter>,
    /// The count of misses from which entries may be coalesced. Written under the budget's lock.
    pub(crate) next_coalescing: Counter,
    /// All device memory that has been registered.
    pub(crate) device_bounds: Hull,
    /// For holders, who may outlive the cache.
    pub(crate) watch: Arc<dyn Watch>,
    pub(crate) first_failed_deregistration: OnceLock<Arc<io::Error>>,
    /// Wakes the budget's reaper, if this cache uses it.
    pub(crate) doorbell: Arc<CachePadded<Doorbell>>,
    pub(crate) is_reaped: bool,
    pub(crate) trace: Option<Trace>,
    notices: CachePadded<Notices>,
    backend: Arc<dyn Backend>,
    /// The only one that may call the backend, if it is so particular.
    pub(crate) thread: Option<ThreadId>,
    budget: Arc<dyn Arbiter>,
    /// Its place among the budget's members.
    pub(crate) member: usize,
    /// Tells it from those that had that place before.
    pub(crate) serial: u16,
}

/// The fields of a store that its cache provides.
pub(crate) struct Fittings {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) thread: Option<ThreadId>,
    pub(crate) watch: Arc<dyn Watch>,
    pub(crate) doorbell: Arc<CachePadded<Doorbell>>,
    pub(crate) is_reaped: bool,
    pub(crate) trace: Option<Trace>,
    pub(crate) notices: Notices,
}

impl Store {
    pub(crate) fn new(
        Fittings { backend, thread, watch, doorbell, is_reaped, trace, notices }: Fittings,
        budget: Arc<dyn Arbiter>,
        (member, serial): (usize, u16),
        clock: Arc<Clock>,
    ) -> Arc<Self> {
        let mut store = Arc::<Self>::new_uninit();
        let new = Arc::get_mut(&mut store).expect("it is new").as_mut_ptr();
        // SAFETY: this writes each field. It does so in place, since a store is too large for a small stack.
        unsafe {
            (&raw mut (*new).tree).write(Tree::new());
            HazardRecords::init(&raw mut (*new).hazards, clock);
            (&raw mut (*new).counters).write(CachePadded::default());
            (&raw mut (*new).stopwatches).write(CachePadded::default());
            (&raw mut (*new).unpins).write(CachePadded::default());
            (&raw mut (*new).unused_deaths).write(CachePadded::default());
            (&raw mut (*new).next_coalescing).write(Counter::default());
            (&raw mut (*new).device_bounds).write(Hull::default());
            (&raw mut (*new).watch).write(watch);
            (&raw mut (*new).first_failed_deregistration).write(OnceLock::new());
            (&raw mut (*new).doorbell).write(doorbell);
            (&raw mut (*new).thread).write(thread);
            (&raw mut (*new).backend).write(backend);
            (&raw mut (*new).budget).write(budget);
            (&raw mut (*new).member).write(member);
            (&raw mut (*new).serial).write(serial);
            (&raw mut (*new).is_reaped).write(is_reaped);
            (&raw mut (*new).trace).write(trace);
            (&raw mut (*new).notices).write(CachePadded::new(notices));
            // This stops compiling when there is a new field to write above.
            let Self {
                tree: _,
                hazards: _,
                counters: _,
                stopwatches: _,
                unpins: _,
                unused_deaths: _,
                next_coalescing: _,
                device_bounds: _,
                watch: _,
                first_failed_deregistration: _,
                doorbell: _,
                backend: _,
                thread: _,
                budget: _,
                member: _,
                serial: _,
                is_reaped: _,
                trace: _,
                notices: _,
            } = *new;
            store.assume_init()
        }
    }

    #[inline(always)]
    pub(crate) fn of(entry: Entry<'_>) -> &Self {
        // SAFETY: `PendingEntry::publish` has that promised, and the entry's tree is part of the store.
        unsafe { &*entry.owner().cast::<Self>() }
    }

    /// Whether this thread may call the backend.
    #[inline]
    pub(crate) fn is_at_home(&self) -> bool {
        self.thread.is_none_or(|thread| thread == ThreadId::current())
    }

    pub(crate) fn budget_id(&self) -> BudgetId {
        self.hazards.clock.budget_id()
    }

    /// Its time depends only on the number of threads.
    pub(crate) fn read_counters(&self) -> Counters {
        let mut counters = self.counters.read();
        counters.hits += self.hazards.total(Lookup::Hit);
        counters.found += self.hazards.total(Lookup::Found);
        counters.not_found += self.hazards.total(Lookup::NotFound);
        counters
    }

    /// Whether the entry was held or remotely accessed just now. Async-signal-safe.
    pub(crate) fn seems_in_use(&self, entry: Entry<'_>) -> bool {
        let state = entry.state.load();
        self.hazards.is_held(entry, state, state.groups())
            || entry.tracker(state).is_some_and(|tracker| tracker.accesses.under_way() > 0)
    }
}

impl AsRef<Tree<Registered>> for Store {
    fn as_ref(&self) -> &Tree<Registered> {
        &self.tree
    }
}
