//! The ledger's lock. Its guard deregisters what was condemned under it, with the lock released.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, PoisonError};
use std::{io, mem};

use super::ledger::Ledger;
use super::{Amount, Engine, Limits, seat};
use crate::index::EntryRef;
use crate::monitor::Gate;
use crate::sync::{Condvar, Mutex, MutexGuard, lock};

struct Guarded {
    ledger: Ledger,
    /// The tickets of the batches that are being deregistered, oldest first.
    burials: Vec<u64>,
    next_ticket: u64,
    waiters: usize,
}

/// A ledger behind its lock: what the caches with one budget share.
pub(crate) struct Books {
    guarded: Mutex<Guarded>,
    /// A registration or a burial has ended, or the right of way is free.
    changed: Condvar,
    pub(crate) limits: Limits,
    process: Gate,
}

impl Books {
    pub(crate) fn new(limits: Limits, process: Gate) -> Self {
        let ledger = Ledger::new(limits);
        Self {
            guarded: Mutex::new(Guarded {
                ledger,
                burials: Vec::new(),
                next_ticket: 0,
                waiters: 0,
            }),
            changed: Condvar::new(),
            limits,
            process,
        }
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.process.is_forked()
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        Locked { books: self, guard: Some(lock(&self.guarded)) }
    }
}

/// Each method may release the lock for a while, but for `notify` and `others_are_burying`.
pub(super) struct Locked<'a> {
    books: &'a Books,
    /// `None` only inside a method.
    guard: Option<MutexGuard<'a, Guarded>>,
}

impl Locked<'_> {
    fn guarded(&mut self) -> &mut Guarded {
        self.guard.as_mut().expect("the lock is held")
    }

    /// Runs `work` without the lock.
    pub(super) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.bury();
        self.step_out(work)
    }

    fn step_out<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.guard = None;
        let result = work();
        self.guard = Some(lock(&self.books.guarded));
        result
    }

    /// Deregisters all that this thread has condemned.
    #[inline]
    pub(super) fn bury(&mut self) {
        while !self.condemned.is_empty() {
            self.bury_batch();
        }
    }

    fn bury_batch(&mut self) {
        let guarded = self.guarded();
        let mut batch = mem::take(&mut guarded.ledger.condemned);
        guarded.ledger.condemned_amount = Amount::default();
        let ticket = guarded.next_ticket;
        guarded.next_ticket += 1;
        guarded.burials.push(ticket);

        let failures = self.step_out(|| deregister_each(&batch));

        let mut unreported = failures.iter().peekable();
        for entry in batch.drain(..) {
            let failure = unreported.next_if(|(failed, _)| *failed == entry);
            self.strike_off(entry, failure.map(|(_, error)| error));
        }
        if !failures.is_empty() {
            self.drop_later(failures);
        }
        if self.condemned.is_empty() {
            // Keeps the allocation for the next batch.
            self.condemned = batch;
        }
        self.guarded().burials.retain(|burial| *burial != ticket);
        self.notify();
    }

    pub(super) fn others_are_burying(&mut self) -> bool {
        !self.guarded().burials.is_empty()
    }

    /// Buries, and waits for the burials that other threads have begun. A callback does not wait,
    /// since it may be part of one.
    pub(super) fn settle(&mut self) {
        self.bury();
        let horizon = self.guarded().next_ticket;
        while !seat::in_callback()
            && self.guarded().burials.first().is_some_and(|first| *first < horizon)
        {
            self.wait();
        }
    }

    /// Sleeps until the next `notify`. Like any wait it can end early, so call it in a loop.
    pub(super) fn wait(&mut self) {
        if !self.condemned.is_empty() {
            return self.bury();
        }
        self.guarded().waiters += 1;
        let guard = self.guard.take().expect("the lock is held");
        self.guard = Some(self.books.changed.wait(guard).unwrap_or_else(PoisonError::into_inner));
        self.guarded().waiters -= 1;
    }

    /// Waking costs a system call even when nobody waits, hence the count.
    pub(super) fn notify(&mut self) {
        if self.guarded().waiters > 0 {
            self.books.changed.notify_all();
        }
    }
}

fn deregister_each(batch: &[EntryRef]) -> Vec<(EntryRef, Arc<io::Error>)> {
    let mut failures = Vec::new();
    for &entry in batch.iter().filter(|entry| !entry.state.load().is_pending()) {
        // SAFETY: an entry is condemned once, and so is in one batch.
        if let Err(error) = unsafe { Engine::of(&entry).call_deregister(entry) } {
            failures.push((entry, Arc::new(error)));
        }
    }
    failures
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if self.guard.is_none() {
            return;
        }
        self.bury();
        if !self.leftovers.is_empty() {
            let leftovers = mem::take(&mut self.leftovers);
            self.guard = None;
            drop(leftovers);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Ledger;

    fn deref(&self) -> &Ledger {
        &self.guard.as_ref().expect("the lock is held").ledger
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Ledger {
        &mut self.guarded().ledger
    }
}
