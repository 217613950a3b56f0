//! A cache's *store*: its entries, and all that holders, hooks and the budget need to act on them.
//!
//! It can outlive the [`Cache`](crate::Cache). Its budget keeps it until the cache is closed and the
//! last entry is deregistered, so whoever has a protected entry may use that entry's store.

pub(crate) mod callback;
pub(crate) mod hold;
mod invalidate;
pub(crate) mod outcome;
#[cfg(feature = "key-table")]
pub(crate) mod weak;

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use self::callback::Backend;
use self::outcome::Outcome;
use crate::doorbell::Doorbell;
use crate::entry::clock::Clock;
use crate::entry::hazard::HazardRecords;
use crate::entry::thread_id::BudgetId;
use crate::entry::{Entry, EntryPtr, Reference, Registered};
use crate::monitor::{FastPathCheck, Watch};
use crate::stats::Counters;
use crate::sync::Counter;
use crate::tree::Tree;

/// What a store needs of its budget: the steps that take the lock to decide an entry's fate. In a
/// forked child they do nothing.
///
/// A step that gives up the caller's protection may free the store, and the store's `Arc` with it. So
/// those take one of their own.
pub(crate) trait Arbiter: Send + Sync {
    /// The result tells whether this is a forked child, in which `outcome` is never announced.
    fn revoke(&self, entry: Entry<'_>, outcome: Arc<Outcome>) -> FastPathCheck;

    fn release(self: Arc<Self>, reference: Reference);

    /// # Safety
    /// The entry's tracker counts a remote access of the caller's, which this ends.
    #[cfg_attr(not(feature = "key-table"), expect(dead_code))]
    unsafe fn end_access(self: Arc<Self>, entry: EntryPtr);
}

/// What misses and hooks write is padded, to keep it off the cache lines that hits read.
pub(crate) struct Store {
    pub(crate) tree: Tree<Registered>,
    pub(crate) hazards: HazardRecords,
    pub(crate) counters: CachePadded<Counters>,
    /// Written under the budget's lock.
    pub(crate) registered_bytes: CachePadded<Counter>,
    /// Grows as the registrar returns from deregistrations, as a sign of life. It may lose counts.
    pub(crate) unpins: CachePadded<Counter>,
    /// How many cached entries in a row have lost their pages before any hit. It may lose counts.
    pub(crate) unused_deaths: CachePadded<Counter>,
    /// The count of misses from which entries may be coalesced. Written under the budget's lock.
    pub(crate) next_coalescing: Counter,
    /// The lowest and the highest address of any device memory that has been registered.
    pub(crate) device_bounds: [AtomicUsize; 2],
    /// For holders, who may outlive the cache.
    pub(crate) watch: Arc<dyn Watch>,
    pub(crate) first_failed_deregistration: OnceLock<Arc<io::Error>>,
    /// Wakes the cache's reaper, if it has one.
    pub(crate) doorbell: CachePadded<Doorbell>,
    pub(crate) backend: Arc<dyn Backend>,
    budget: Arc<dyn Arbiter>,
    /// Its place among the budget's members.
    pub(crate) member: usize,
}

impl Store {
    pub(crate) fn new(
        backend: Arc<dyn Backend>,
        budget: Arc<dyn Arbiter>,
        watch: Arc<dyn Watch>,
        member: usize,
        clock: Arc<Clock>,
    ) -> Arc<Self> {
        let mut store = Arc::<Self>::new_uninit();
        let new = Arc::get_mut(&mut store).expect("it is new").as_mut_ptr();
        // SAFETY: this writes each field. It does so in place, since a store is too large for a small stack.
        unsafe {
            (&raw mut (*new).tree).write(Tree::new());
            HazardRecords::init(&raw mut (*new).hazards, clock);
            (&raw mut (*new).counters).write(CachePadded::default());
            (&raw mut (*new).registered_bytes).write(CachePadded::default());
            (&raw mut (*new).unpins).write(CachePadded::default());
            (&raw mut (*new).unused_deaths).write(CachePadded::default());
            (&raw mut (*new).next_coalescing).write(Counter::default());
            (&raw mut (*new).device_bounds).write([usize::MAX, 0].map(AtomicUsize::new));
            (&raw mut (*new).watch).write(watch);
            (&raw mut (*new).first_failed_deregistration).write(OnceLock::new());
            (&raw mut (*new).doorbell).write(CachePadded::default());
            (&raw mut (*new).backend).write(backend);
            (&raw mut (*new).budget).write(budget);
            (&raw mut (*new).member).write(member);
            // This stops compiling when there is a new field to write above.
            let Self {
                tree: _,
                hazards: _,
                counters: _,
                registered_bytes: _,
                unpins: _,
                unused_deaths: _,
                next_coalescing: _,
                device_bounds: _,
                watch: _,
                first_failed_deregistration: _,
                doorbell: _,
                backend: _,
                budget: _,
                member: _,
            } = *new;
            store.assume_init()
        }
    }

    #[inline(always)]
    pub(crate) fn of(entry: Entry<'_>) -> &Self {
        // SAFETY: `Pending::publish` has that promised, and the entry's tree is part of the store.
        unsafe { &*entry.owner().cast::<Self>() }
    }

    pub(crate) fn budget_id(&self) -> BudgetId {
        self.hazards.clock.budget_id()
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
