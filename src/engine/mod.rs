//! The cache proper. It knows neither the registrar's type nor how pages are watched.
//!
//! | Path | File | Locks |
//! |---|---|---|
//! | hit, `find` | [`hit`] | none |
//! | release | [`hold`] | none, unless it decides the entry's fate |
//! | invalidation | [`invalidate`] | none, ever |
//! | miss | [`miss`], [`merge`], [`pin`], [`room`] | the ledger's |
//! | eviction, collection, deregistration | [`ledger`], [`books`] | the ledger's |
//!
//! There is one lock, the ledger's, which caches with one budget share. No user code runs under it.
//!
//! An engine lives as long as its account in the ledger, which lasts until the cache is closed
//! and its last entry is deregistered. So whoever has a hold, or has condemned an entry, may use the
//! entry's engine.

mod books;
mod callback;
mod census;
mod hit;
mod hold;
mod invalidate;
mod lanes;
mod ledger;
#[cfg(feature = "key-table")]
mod liveness;
mod lru;
mod merge;
mod miss;
mod pin;
mod room;
mod seat;
mod upkeep;

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};

use crossbeam_utils::CachePadded;

pub(crate) use books::Books;
pub(crate) use callback::{Backend, handle_in};
pub(crate) use hold::Hold;
#[cfg(feature = "key-table")]
pub(crate) use liveness::Liveness;
pub(crate) use room::{Amount, Limits};
pub(crate) use seat::in_callback;

use crate::DeviceMemory;
use crate::index::{EntryRef, GcStack, Tree};
use crate::monitor::{Gate, Watch};
use crate::sync::{AtomicBool, Counter};

/// The settings that belong to one cache, not to its budget.
pub(crate) struct Policy {
    pub(crate) leave_pinned: bool,
    pub(crate) merge: bool,
    pub(crate) page_size: usize,
    pub(crate) devices: Option<Arc<dyn DeviceMemory>>,
}

/// Written under the ledger's lock, but for the first two, which hooks write.
#[derive(Default)]
struct Counters {
    invalidations: Counter,
    held_unmaps: Counter,
    misses: Counter,
    evictions: Counter,
    merges: Counter,
    retries: Counter,
    failures: Counter,
    failed_deregistrations: Counter,
    bytes: Counter,
    peak_bytes: Counter,
}

/// What misses and hooks write is padded, to keep it off the lines that hits read.
pub(crate) struct Engine {
    gate: Gate,
    tree: Tree,
    lanes: lanes::Lanes,
    gc: CachePadded<GcStack>,
    counters: CachePadded<Counters>,
    policy: Policy,
    backend: Arc<dyn Backend>,
    pub(crate) watch: Box<dyn Watch>,
    pub(crate) books: Arc<Books>,
    /// The place of its account in the ledger.
    account: usize,
    /// Written under the ledger's lock.
    closed: AtomicBool,
    first_failed_deregistration: OnceLock<Arc<std::io::Error>>,
    reaper: OnceLock<Thread>,
}

impl Engine {
    pub(crate) fn open(
        policy: Policy,
        backend: Arc<dyn Backend>,
        watch: Box<dyn Watch>,
        books: Arc<Books>,
    ) -> Arc<Self> {
        let mut ledger = books.lock();
        let engine = Arc::new(Self {
            gate: watch.gate(),
            tree: Tree::new(),
            lanes: lanes::Lanes::new(ledger.lru.clock()),
            gc: CachePadded::new(GcStack::new()),
            counters: CachePadded::default(),
            policy,
            backend,
            watch,
            books: books.clone(),
            account: ledger.vacant_account(),
            closed: AtomicBool::new(false),
            first_failed_deregistration: OnceLock::new(),
            reaper: OnceLock::new(),
        });
        ledger.open_account(&engine);
        engine
    }

    /// The engine of an entry that is held, condemned, or reached under the ledger's lock.
    #[inline(always)]
    fn of(entry: &EntryRef) -> &Self {
        // SAFETY: an account makes its engine the owner of its entries, and outlives them.
        unsafe { &*entry.links().owner.cast::<Self>() }
    }

    /// In a forked child the locks may be held by threads that are not there, and the registrations
    /// are the parent's. Every call that would take the lock asks this first.
    pub(crate) fn is_forked(&self) -> bool {
        self.gate.is_forked()
    }

    /// Makes the calling thread the one to wake. It must then look for work before it parks.
    pub(crate) fn become_reaper(&self) {
        self.reaper.get_or_init(thread::current);
        fence(SeqCst);
    }

    /// Safe in a hook: one atomic swap and, if the reaper sleeps, one futex wake.
    pub(crate) fn wake_reaper(&self) {
        // Pairs with `become_reaper`: a reaper that is just starting is seen here, or sees the work.
        let look_again = || {
            fence(SeqCst);
            self.reaper.get()
        };
        if let Some(reaper) = self.reaper.get().or_else(look_again) {
            reaper.unpark();
        }
    }
}
