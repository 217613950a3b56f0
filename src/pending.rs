//! The result of a request that does not wait.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, mem};

use crate::Error;
use crate::budget::BudgetShared;
use crate::engine::{Failure, RoomWait};
use crate::entry::thread_id::in_callback;
use crate::error::Cause;
use crate::oneshot::Oneshot;
use crate::os::cancel::NoCancel;
use crate::os::exit;
use crate::store::Arbiter;
use crate::sync::{Mutex, lock};
use crate::workers::{Attempt, Ticket, Work, Workers};

/// A registration, or a list of them, that is being made in the background, or was there at once. See
/// [`Cache::begin`](crate::Cache::begin).
///
/// Ask it now and then whether it [is ready](Self::is_ready), or await it on any executor.
///
/// Dropping it neither waits nor calls the registrar. The registration is still made, and cached, which is
/// how to prefetch. Only waiting for room ends.
#[must_use = "to prefetch, drop it"]
pub struct Pending<T> {
    state: State<T>,
    /// Releases without calling the registrar.
    discard: fn(T),
}

enum State<T> {
    Ready(Result<T, Error>),
    Begun(Arc<Task<T>>),
    Taken,
}

/// What a [`Pending`] shares with the worker.
struct Task<T> {
    result: Oneshot<Result<T, Error>>,
    ticket: Arc<Ticket>,
    workers: Arc<Workers>,
    home: Arc<BudgetShared>,
    /// The one in which it last found no room. A list may have several.
    short_budget: Mutex<Option<Arc<BudgetShared>>>,
}

struct Background<T, F> {
    task: Arc<Task<T>>,
    attempt: F,
    discard: fn(T),
    pace: RoomWait,
    result: Option<Result<T, Error>>,
}

impl<T: Send, F: FnMut(&Ticket) -> Result<T, Failure> + Send> Work for Background<T, F> {
    fn attempt(&mut self) -> Attempt {
        let result = exit::unless_exiting(|| (self.attempt)(&self.task.ticket));
        match result.unwrap_or_else(|| Err((Cause::Exiting.into(), None))) {
            Err((error, Some(budget))) => {
                *lock(&self.task.short_budget) = Some(budget);
                if error.is_overlap() { Attempt::Obstructed } else { Attempt::NoRoom }
            }
            result => {
                self.result = Some(result.map_err(|(error, _)| error));
                Attempt::Done
            }
        }
    }

    fn await_room(&mut self) {
        let budget = lock(&self.task.short_budget).clone();
        budget.inspect(|budget| self.pace.wait(budget, || self.task.ticket.is_abandoned()));
    }

    fn finish(self: Box<Self>) -> Option<Waker> {
        let Self { task, attempt, result, discard, .. } = *self;
        // First, since its witness would keep whoever gets the result from closing a list's other caches.
        drop(attempt);
        let result = result.unwrap_or_else(|| Err(Cause::Closed.into()));
        let mut unwanted = match task.result.send(result) {
            Ok(waker) => return waker,
            Err(result) => Some(result),
        };
        exit::unless_exiting(|| unwanted = None);
        // An exit handler may yet close the cache.
        unwanted?.map_or_else(mem::forget, discard);
        None
    }
}

impl<T> Pending<T> {
    #[inline]
    pub(crate) fn ready(result: Result<T, Error>, discard: fn(T)) -> Self {
        Self { state: State::Ready(result), discard }
    }

    /// Has one of `workers`, who belong to a cache of the budget `home`, make the attempts.
    pub(crate) fn begin(
        (workers, home): (&Arc<Workers>, &Arc<BudgetShared>),
        ticket: Arc<Ticket>,
        attempt: impl FnMut(&Ticket) -> Result<T, Failure> + Send + 'static,
        discard: fn(T),
    ) -> Result<Self, Error>
    where
        T: Send + 'static,
    {
        let task = Arc::new(Task {
            result: Oneshot::default(),
            ticket: ticket.clone(),
            workers: workers.clone(),
            home: home.clone(),
            short_budget: Mutex::new(None),
        });
        let pace = RoomWait::default();
        workers.submit(
            ticket,
            Box::new(Background { task: task.clone(), attempt, discard, pace, result: None }),
        )?;
        Ok(Self { state: State::Begun(task), discard })
    }

    /// Whether the request was left to a worker, however quick that has been. If not, it was a hit or was refused.
    /// Ask before it has completed as a future.
    pub fn is_background(&self) -> bool {
        matches!(self.state, State::Begun(_))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.is_ready_within(Duration::ZERO)
    }

    /// As [`is_ready`](Self::is_ready), but waits up to `timeout` for that. Inside a registrar it does not wait.
    pub fn is_ready_within(&self, timeout: Duration) -> bool {
        let State::Begun(task) = &self.state else { return true };
        let timeout = if in_callback() { Duration::ZERO } else { timeout };
        task.home.is_forked() || task.result.wait(timeout, |_| Some(())).is_some()
    }

    /// Blocks until the result is there, and gives it.
    ///
    /// # Errors
    /// As [`Cache::acquire`](crate::Cache::acquire). Or waiting could not end: in a forked child, or inside
    /// a registrar.
    ///
    /// # Panics
    /// If it has completed as a future already.
    pub fn wait(mut self) -> Result<T, Error> {
        let timeout = if in_callback() { Duration::ZERO } else { Duration::MAX };
        let result = self.take(|result| result.wait(timeout, Option::take));
        result.unwrap_or_else(|| Err(Cause::Reentrant.into()))
    }

    fn take(
        &mut self,
        receive: impl FnOnce(&Oneshot<Result<T, Error>>) -> Option<Result<T, Error>>,
    ) -> Option<Result<T, Error>> {
        if let State::Begun(task) = &self.state {
            if task.home.is_forked() {
                return Some(Err(Cause::Forked.into()));
            }
            self.state = State::Ready(receive(&task.result)?);
        }
        match mem::replace(&mut self.state, State::Taken) {
            State::Ready(result) => Some(result),
            _ => panic!("the result of this request has been taken"),
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let result = self.take(|result| result.poll(context.waker(), Option::take));
        result.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Task<T> {
    /// Gives the result, if it has come.
    fn abandon(&self) -> Option<Result<T, Error>> {
        let _no_cancel = NoCancel::new();
        let result = self.result.close();
        if result.is_none() {
            let short_budget = || lock(&self.short_budget).clone();
            self.workers.abandon(&self.ticket, || short_budget().is_some());
            short_budget().inspect(|budget| budget.interrupt_waits());
        }
        result
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        let result = match mem::replace(&mut self.state, State::Taken) {
            State::Ready(result) => Some(result),
            // Its locks may be held by threads that are not there.
            State::Begun(task) if task.home.is_forked() => return mem::forget(task),
            State::Begun(task) => task.abandon(),
            State::Taken => None,
        };
        result.into_iter().flatten().for_each(self.discard);
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_ready", &self.is_ready()).finish()
    }
}

// It never lends its result out, so nothing is pinned or left half changed.
impl<T> Unpin for Pending<T> {}
impl<T> UnwindSafe for Pending<T> {}
impl<T> RefUnwindSafe for Pending<T> {}
