//! The budget's lock. Its guard deregisters what was condemned under it, with the lock dropped.

use std::sync::{Arc, PoisonError};
use std::task::Waker;
use std::time::Duration;
use std::{iter, mem};

use super::limits::Bounds;
use super::state::BudgetState;
use crate::Limits;
use crate::entry::{Entry, EntryPtr, Reference, thread_id};
use crate::error::Cause;
use crate::monitor::FastPathCheck;
use crate::os::cancel::NoCancel;
use crate::os::exit;
use crate::store::callback::guarded;
use crate::store::{Arbiter, Fittings, Outcome, Store, When};
use crate::sync::{Condvar, Counter, Mutex, MutexGuard, lock, poll, size};

/// How many entries a call works on before it lets other threads have the lock.
const STEPS_PER_PAUSE: usize = size(128, 2);
/// How long a pause waits for them to take it: about a millisecond.
const POLLS_FOR_CONTENDERS: usize = 48;

/// The state, and what only the guard needs.
struct Inner {
    state: BudgetState,
    /// The tickets of the batches that are being deregistered, oldest first.
    batches: Vec<u64>,
    next_ticket: u64,
    /// How often a reaper has left a part of its batch to others, because `exit` had begun.
    hand_backs: u64,
    waiters: usize,
    /// The count of vacancies that those who wait for room were last woken for.
    announced_vacancies: u64,
    room_waiters: usize,
}

impl Inner {
    fn take_ticket(&mut self) -> u64 {
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        self.batches.push(ticket);
        ticket
    }

    fn return_ticket(&mut self, ticket: u64) {
        self.batches.retain(|other| *other != ticket);
        self.state.notify();
    }
}

/// What the caches with one budget share.
pub(crate) struct BudgetShared {
    inner: Mutex<Inner>,
    changed: Condvar,
    vacated: Condvar,
    /// How many threads have had to wait for the lock, and how many of those have got it since.
    contended: [Counter; 2],
    process: FastPathCheck,
}

impl BudgetShared {
    pub(crate) fn new(limits: Limits, process: FastPathCheck) -> Self {
        let state = BudgetState::new(limits);
        let inner = Inner {
            state,
            batches: Vec::new(),
            next_ticket: 0,
            hand_backs: 0,
            waiters: 0,
            announced_vacancies: 0,
            room_waiters: 0,
        };
        Self {
            inner: Mutex::new(inner),
            changed: Condvar::new(),
            vacated: Condvar::new(),
            contended: Default::default(),
            process,
        }
    }

    #[inline]
    fn lock_inner(&self) -> MutexGuard<'_, Inner> {
        if cfg!(pincache_loom) {
            return lock(&self.inner);
        }
        self.inner.try_lock().unwrap_or_else(|poisoned_or_taken| {
            drop(poisoned_or_taken);
            let [waiting, served] = &self.contended;
            waiting.bump_shared();
            let inner = lock(&self.inner);
            served.bump();
            inner
        })
    }

    /// `None` in a forked child, where the lock may be held by a thread that is not there, and the
    /// registrations are the parent's.
    pub(crate) fn lock(&self) -> Option<BudgetGuard<'_>> {
        (!self.process.is_forked()).then(|| BudgetGuard {
            shared: self,
            inner: Some(self.lock_inner()),
            steps: 0,
            caller: Caller::Program,
            deregisters: When::Now,
            deferred_drops: Vec::new(),
            _no_cancel: NoCancel::new(),
        })
    }

    /// As [`Self::lock`], but the guard calls no registrar once `exit` has begun. It leaves those
    /// entries to the next guard, such as that of an exit handler which closes the cache.
    pub(crate) fn lock_as_reaper(&self) -> Option<BudgetGuard<'_>> {
        let mut budget = self.lock()?;
        budget.caller = Caller::Reaper;
        Some(budget)
    }

    /// The limits in force. `None` in a forked child.
    pub(crate) fn bounds(&self) -> Option<Bounds> {
        Some(self.lock()?.state().registry.limits)
    }

    /// Read it before a request, for [`Self::await_vacancy`].
    pub(crate) fn vacancies(&self) -> u64 {
        self.lock().map_or(0, |mut budget| budget.state().registry.vacancies)
    }

    /// Sleeps for at most `timeout`, unless there has been a vacancy since they were `seen`.
    pub(crate) fn await_vacancy(&self, seen: u64, timeout: Duration) {
        let mut inner = self.lock_inner();
        if inner.state.registry.vacancies == seen {
            (inner.room_waiters, inner.announced_vacancies) = (inner.room_waiters + 1, seen);
            inner =
                self.vacated.wait_timeout(inner, timeout).unwrap_or_else(PoisonError::into_inner).0;
            inner.room_waiters -= 1;
        }
    }

    /// Ends each [`Self::await_vacancy`].
    pub(crate) fn interrupt_waits(&self) {
        self.lock().into_iter().for_each(|mut budget| budget.state().registry.vacancies += 1);
    }

    /// Makes the store of a new cache.
    pub(crate) fn join(self: &Arc<Self>, fittings: Fittings) -> Result<Arc<Store>, Cause> {
        let mut budget = self.lock().ok_or(Cause::Forked)?;
        if budget.state().registry.given.idle_timeout.is_some() && !fittings.is_reaped {
            return Err(Cause::TimeoutWithoutReaper);
        }
        Ok(budget.state().add_member(self.clone(), fittings))
    }
}

impl Arbiter for BudgetShared {
    fn is_forked(&self) -> bool {
        self.process.is_forked()
    }

    fn revoke(&self, entry: Entry<'_>, outcome: Arc<Outcome>) {
        if let Some(mut budget) = self.lock() {
            budget.state().registry.revoke(entry, outcome);
        }
    }

    fn release(self: Arc<Self>, reference: Reference, deregister: When) {
        if let Some(mut budget) = self.lock() {
            budget.deregisters = deregister;
            budget.state().registry.release(reference);
        }
    }

    fn deregister_postponed(&self) {
        if let Some(mut budget) = self.lock() {
            budget.resume_postponed();
        }
    }

    unsafe fn end_access(self: Arc<Self>, entry: EntryPtr) {
        if let Some(mut budget) = self.lock() {
            // SAFETY: the caller's promise, and a store calls only its own budget.
            unsafe { budget.state().registry.end_access(entry) };
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Caller {
    Program,
    Reaper,
    ReaperDuringExit,
}

/// The budget's lock, held. Dropping it, or any method that takes `&mut self` but
/// [`state`](Self::state), may let go of the lock for a while and run a registrar.
pub(crate) struct BudgetGuard<'a> {
    shared: &'a BudgetShared,
    /// `None` only inside a method.
    inner: Option<MutexGuard<'a, Inner>>,
    /// Since the lock was last taken.
    steps: usize,
    caller: Caller,
    deregisters: When,
    /// Values whose destructors are user code. This thread drops them once it has let go for good.
    deferred_drops: Vec<Box<dyn Send>>,
    /// Last, so that it also covers those destructors.
    _no_cancel: NoCancel,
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

    /// From now on this guard leaves the registrar to other threads.
    pub(crate) fn postpone_deregistrations(&mut self) {
        self.deregisters = When::Later;
    }

    /// Lists what has been postponed, as far as this thread may deregister it.
    pub(super) fn resume_postponed(&mut self) {
        while self.state().resume_any() {
            self.pause_if_due();
        }
    }

    /// Runs `work` without the lock.
    pub(crate) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.deregister_pending();
        self.step_out(work)
    }

    /// Counts a step of a long task, and [pauses](Self::pause) after every so many.
    #[inline]
    pub(super) fn pause_if_due(&mut self) {
        self.steps += 1;
        if self.steps >= STEPS_PER_PAUSE {
            self.pause();
        }
    }

    /// Deregisters what is pending, and lets those who wait for the lock have it first. Without that wait
    /// this thread would take it back long before they had woken.
    #[cold]
    pub(super) fn pause(&mut self) {
        let [waiting, served] = &self.shared.contended;
        self.unlocked(|| {
            let ahead = waiting.get();
            poll(POLLS_FOR_CONTENDERS, || served.get() >= ahead);
        });
    }

    fn step_out<T>(&mut self, work: impl FnOnce() -> T) -> T {
        drop(self.prepare_to_unlock());
        let result = work();
        self.steps = 0;
        self.inner = Some(self.shared.lock_inner());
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
        let vacancies = inner.state.registry.vacancies;
        if inner.room_waiters > 0
            && mem::replace(&mut inner.announced_vacancies, vacancies) != vacancies
        {
            self.shared.vacated.notify_all();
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
        while self.state().registry.has_condemned() && self.caller != Caller::ReaperDuringExit {
            self.deregister_batch();
        }
    }

    #[inline(never)]
    fn deregister_batch(&mut self) {
        let stops_at_exit = self.caller == Caller::Reaper;
        if stops_at_exit && exit::has_begun() {
            // It would only hand the batch back, and keep `drain` waiting.
            self.caller = Caller::ReaperDuringExit;
            return;
        }
        let deregisters = self.deregisters;
        let inner = self.inner();
        let (mut batch, ticket) = (inner.state.take_condemned(deregisters), inner.take_ticket());

        let (budget, mut failure) = (inner.state.registry.budget_id(), None);
        while !batch.is_empty() && self.caller != Caller::ReaperDuringExit {
            let done;
            (done, failure) = self.step_out(|| {
                if failure.is_some() {
                    // Its destructor is user code, which must not wait for this batch.
                    let _ = guarded(budget, || {
                        if stops_at_exit {
                            exit::drop_unless_exiting(failure)
                        } else {
                            drop(failure)
                        }
                    });
                }
                // SAFETY: they are popped below.
                unsafe { batch.deregister(stops_at_exit) }
            });
            for (later, condemned) in iter::zip((0..done).rev(), iter::from_fn(|| batch.pop())) {
                let failure = failure.as_ref().filter(|_| later == 0);
                if let Some(member) = self.state().finish_deregistration(condemned, failure) {
                    self.drop_unlocked(member);
                }
            }
            if failure.is_none() && !batch.is_empty() {
                self.caller = Caller::ReaperDuringExit;
            }
        }
        if let Some(failure) = failure {
            self.drop_unlocked(failure);
        }
        let inner = self.inner();
        inner.hand_backs += u64::from(!batch.is_empty());
        iter::from_fn(|| batch.pop()).for_each(|left| inner.state.registry.list(left));
        inner.return_ticket(ticket);
        if !inner.state.registry.wakers.is_empty() {
            let wakers = mem::take(&mut inner.state.registry.wakers);
            self.step_out(|| {
                wakers.into_iter().for_each(|it| _ = guarded(budget, || Waker::wake(it)))
            });
        }
    }

    /// Runs `work` as if it were a batch, so that a cache which begins to close waits for it. It must not wait
    /// for batches itself.
    pub(super) fn delaying_drains(&mut self, work: impl FnOnce(&mut Self)) {
        let ticket = self.inner().take_ticket();
        work(self);
        self.inner().return_ticket(ticket);
    }

    /// Whether it is safe to wait for other calls. While a callback of this thread has yet to return
    /// it is not: that callback may be what they wait for, or be part of one.
    pub(crate) fn may_wait(&self) -> bool {
        self.caller != Caller::ReaperDuringExit && !thread_id::in_callback()
    }

    /// Only batches that this thread may wait for count.
    pub(super) fn others_are_deregistering(&self) -> bool {
        self.inner.as_ref().is_some_and(|inner| !inner.batches.is_empty()) && self.may_wait()
    }

    /// Deregisters what is pending and, if it [may](Self::may_wait), waits for the batches that other
    /// threads have begun.
    pub(crate) fn drain(&mut self) {
        self.deregister_pending();
        let (mut horizon, mut hand_backs) = (self.inner().next_ticket, self.inner().hand_backs);
        while self.inner().batches.first().is_some_and(|first| *first < horizon) && self.may_wait()
        {
            self.wait();
            // A reaper may have handed entries back, and another thread taken them under a new ticket.
            self.deregister_pending();
            let inner = self.inner();
            if mem::replace(&mut hand_backs, inner.hand_backs) != inner.hand_backs {
                horizon = inner.next_ticket;
            }
        }
    }

    /// Closes a store, drains, and takes it out of the budget: now, or with its last held entry.
    pub(crate) fn leave(mut self, store: &Store) {
        self.state().close(store);
        // They go in the first batch, which is all that a second closer waits for.
        self.state().resume_for_closing(store);
        self.drain();
        while self.state().resume_for_closing(store) {
            self.drain();
        }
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

impl Drop for BudgetGuard<'_> {
    fn drop(&mut self) {
        if self.inner.is_some() {
            self.deregister_pending();
            drop(self.prepare_to_unlock());
        }
        if self.caller != Caller::Program && !self.deferred_drops.is_empty() {
            exit::drop_unless_exiting(mem::take(&mut self.deferred_drops));
        }
    }
}
