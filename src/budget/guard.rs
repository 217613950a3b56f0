//! The budget's lock. Its guard deregisters what was condemned under it, with the lock dropped.

use std::sync::{Arc, PoisonError};
use std::{io, mem};

use super::limits::Limits;
use super::state::BudgetState;
use crate::entry::{Condemned, Entry, EntryPtr, Reference, thread_id};
use crate::monitor::{FastPathCheck, Watch};
use crate::store::callback::Backend;
use crate::store::outcome::Outcome;
use crate::store::{Arbiter, Store};
use crate::sync::{Condvar, Mutex, MutexGuard, lock};

/// The state, and what only the guard needs.
struct Inner {
    state: BudgetState,
    /// The tickets of the batches that are being deregistered, oldest first.
    batches: Vec<u64>,
    next_ticket: u64,
    waiters: usize,
}

/// What the caches with one budget share.
pub(crate) struct BudgetShared {
    inner: Mutex<Inner>,
    changed: Condvar,
    pub(crate) limits: Limits,
    process: FastPathCheck,
}

impl BudgetShared {
    pub(crate) fn new(limits: Limits, process: FastPathCheck) -> Self {
        let state = BudgetState::new(limits);
        let inner = Inner { state, batches: Vec::new(), next_ticket: 0, waiters: 0 };
        Self { inner: Mutex::new(inner), changed: Condvar::new(), limits, process }
    }

    /// `None` in a forked child, where the lock may be held by a thread that is not there, and the
    /// registrations are the parent's.
    pub(crate) fn lock(&self) -> Option<BudgetGuard<'_>> {
        (!self.process.is_forked()).then(|| BudgetGuard {
            shared: self,
            inner: Some(lock(&self.inner)),
            deferred_drops: Vec::new(),
        })
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.process.is_forked()
    }

    /// Makes the store of a new cache, unless this is a forked child.
    pub(crate) fn join(
        self: &Arc<Self>,
        backend: Arc<dyn Backend>,
        watch: &dyn Watch,
    ) -> Option<Arc<Store>> {
        Some(self.lock()?.state().add_member(self.clone(), backend, watch))
    }
}

impl Arbiter for BudgetShared {
    fn revoke(&self, entry: Entry<'_>, outcome: Arc<Outcome>) -> FastPathCheck {
        if let Some(mut budget) = self.lock() {
            budget.state().registry.revoke(entry, outcome);
        }
        self.process
    }

    fn release(self: Arc<Self>, reference: Reference) {
        if let Some(mut budget) = self.lock() {
            budget.state().registry.release(reference);
        }
    }

    unsafe fn end_access(self: Arc<Self>, entry: EntryPtr) {
        if let Some(mut budget) = self.lock() {
            // SAFETY: the caller's promise, and a store calls only its own budget.
            unsafe { budget.state().registry.end_access(entry) };
        }
    }
}

/// The budget's lock, held. Dropping it, or any method that takes `&mut self` but
/// [`state`](Self::state), may let go of the lock for a while and run a registrar.
pub(crate) struct BudgetGuard<'a> {
    shared: &'a BudgetShared,
    /// `None` only inside a method.
    inner: Option<MutexGuard<'a, Inner>>,
    /// Values whose destructors are user code. This thread drops them once it has let go for good.
    deferred_drops: Vec<Box<dyn Send>>,
}

impl<'a> BudgetGuard<'a> {
    #[inline(always)]
    fn inner(&mut self) -> &mut Inner {
        self.inner.as_mut().expect("the lock is held")
    }

    /// The lock is kept for as long as the result, or anything found through it, is in use.
    #[inline(always)]
    pub(crate) fn state(&mut self) -> &mut BudgetState {
        &mut self.inner().state
    }

    /// Runs `work` without the lock.
    pub(crate) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.deregister_pending();
        self.step_out(work)
    }

    fn step_out<T>(&mut self, work: impl FnOnce() -> T) -> T {
        drop(self.prepare_to_unlock());
        let result = work();
        self.inner = Some(lock(&self.shared.inner));
        result
    }

    /// Wakes whom the state says to wake, and hands the lock over to be let go.
    #[inline]
    fn prepare_to_unlock(&mut self) -> MutexGuard<'a, Inner> {
        let mut inner = self.inner.take().expect("the lock is held");
        // Waking costs a system call even when nobody waits, hence the count.
        if mem::take(&mut inner.state.changed) && inner.waiters > 0 {
            self.shared.changed.notify_all();
        }
        if mem::take(&mut inner.state.registry.needs_timer) {
            inner.state.wake_reapers();
        }
        inner
    }

    /// Drops `value` when the guard goes, and so outside the lock.
    pub(crate) fn drop_unlocked(&mut self, value: impl Send + 'static) {
        self.deferred_drops.push(Box::new(value));
    }

    /// Deregisters all that this thread has condemned.
    #[inline(always)]
    pub(crate) fn deregister_pending(&mut self) {
        while self.state().registry.has_condemned() {
            self.deregister_batch();
        }
    }

    #[inline(never)]
    fn deregister_batch(&mut self) {
        let inner = self.inner();
        let mut batch = inner.state.registry.take_condemned();
        let ticket = inner.next_ticket;
        inner.next_ticket += 1;
        inner.batches.push(ticket);

        // SAFETY: each token is in one batch, and is used up below.
        let failures = self.step_out(|| unsafe { deregister_each(&batch) });

        let mut unreported = failures.iter().peekable();
        for (index, condemned) in batch.drain(..).enumerate() {
            let failure = unreported.next_if(|(failed, _)| *failed == index);
            let failure = failure.map(|(_, error)| error);
            if let Some(member) = self.state().finish_deregistration(condemned, failure) {
                self.drop_unlocked(member);
            }
        }
        if !failures.is_empty() {
            self.drop_unlocked(failures);
        }
        let inner = self.inner();
        inner.batches.retain(|other| *other != ticket);
        inner.state.registry.reuse_list(batch);
        inner.state.notify();
    }

    pub(super) fn others_are_deregistering(&self) -> bool {
        self.inner.as_ref().is_some_and(|inner| !inner.batches.is_empty())
    }

    /// Deregisters what is pending, and waits for the batches that other threads have begun. A
    /// callback does not wait, since it may be part of one.
    pub(crate) fn drain(&mut self) {
        self.deregister_pending();
        let horizon = self.inner().next_ticket;
        while !thread_id::in_callback()
            && self.inner().batches.first().is_some_and(|first| *first < horizon)
        {
            self.wait();
        }
    }

    /// Closes a store, drains, and takes it out of the budget: now, or with its last held entry.
    pub(crate) fn leave(mut self, store: &Store) {
        self.state().close(store);
        self.drain();
        if let Some(member) = self.state().orphan(store) {
            self.drop_unlocked(member);
        }
    }

    /// Sleeps until the next [`notify`](BudgetState::notify). It can end early, so call it in a loop.
    pub(crate) fn wait(&mut self) {
        if self.state().registry.has_condemned() {
            return self.deregister_pending();
        }
        let mut inner = self.prepare_to_unlock();
        inner.waiters += 1;
        inner = self.shared.changed.wait(inner).unwrap_or_else(PoisonError::into_inner);
        inner.waiters -= 1;
        self.inner = Some(inner);
    }
}

/// Gives the failures, each with its place in the batch.
///
/// # Safety
/// It is called once for each token.
unsafe fn deregister_each(batch: &[Condemned]) -> Vec<(usize, Arc<io::Error>)> {
    let mut failures = Vec::new();
    for (index, entry) in batch.iter().map(Condemned::entry).enumerate() {
        if entry.state.load().is_pending() {
            continue;
        }
        // SAFETY: an entry that is not pending has a handle, which the token owns (entry rule 3).
        if let Err(error) = unsafe { Store::of(entry).backend.unpin(entry) } {
            failures.push((index, Arc::new(error)));
        }
    }
    failures
}

impl Drop for BudgetGuard<'_> {
    fn drop(&mut self) {
        if self.inner.is_some() {
            self.deregister_pending();
            drop(self.prepare_to_unlock());
        }
    }
}
