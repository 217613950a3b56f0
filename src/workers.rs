//! The threads that make a cache's registrations in the background. There are none until the first is
//! needed, and they end when the cache closes.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, PoisonError};
use std::task::Waker;

use crate::Error;
use crate::error::Cause;
use crate::os::exit;
use crate::os::thread::{BareThread, REGISTRAR_STACK};
use crate::sync::{AtomicBool, Condvar, Mutex, MutexGuard, Relaxed, lock, size};

/// Enough for small registrations to get past a few large ones.
const MAX_THREADS: usize = size(8, 1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attempt {
    Done,
    /// It wants to wait for room.
    NoRoom,
    /// It wants to wait for one registration, which need not keep others waiting.
    Obstructed,
}

/// One request.
pub(crate) trait Work: Send {
    fn attempt(&mut self) -> Attempt;

    /// It may return early.
    fn await_room(&mut self);

    /// Lets go of the cache, and hands the result over.
    fn finish(self: Box<Self>) -> Option<Waker>;
}

/// What the workers and a request's owner both know of it. The workers' lock, or the budget's, orders the
/// flags where that matters.
pub(crate) struct Ticket {
    is_abandoned: AtomicBool,
    /// Its result is being handed over, and whoever gets that may close the cache at once.
    is_finishing: AtomicBool,
    /// Requests with the same key want the same registration.
    key: Option<usize>,
    /// It is not the first with its key.
    is_repeat: bool,
}

impl Ticket {
    pub(crate) fn new(key: Option<usize>, is_repeat: bool) -> Arc<Self> {
        let [is_abandoned, is_finishing] = Default::default();
        Arc::new(Self { is_abandoned, is_finishing, key, is_repeat })
    }

    /// Nobody wants the result.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    /// Closing the cache waits for it, and does not fail as busy.
    fn ends_soon(&self) -> bool {
        self.is_abandoned() || self.is_finishing.load(Relaxed)
    }
}

struct Job {
    ticket: Arc<Ticket>,
    work: Box<dyn Work>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    /// Repeats of a job that is running. They would only keep threads waiting for it.
    repeats: VecDeque<Job>,
    /// Those that found no room. One worker at a time serves the first, so that it is not overtaken by the others.
    line: VecDeque<Job>,
    is_line_served: bool,
    running: Vec<Arc<Ticket>>,
    /// How many threads there are, or are about to be, and how many of them are in a job or its waker.
    started: usize,
    busy: usize,
    threads: Vec<BareThread>,
    /// How many threads are in `end_prefetches`.
    closers: usize,
    is_stopped: bool,
}

impl State {
    fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        let waiting = self.queue.iter().chain(&self.repeats).chain(&self.line);
        self.running.iter().chain(waiting.map(|job| &job.ticket)).map(|ticket| &**ticket)
    }

    /// Makes room for one more job in each list, so that none needs memory to change its place.
    fn reserve(&mut self) -> Option<()> {
        let mut lists = [&mut self.queue, &mut self.repeats, &mut self.line];
        let jobs = lists.iter().map(|list| list.len()).sum::<usize>() + MAX_THREADS + 1;
        lists.iter_mut().try_for_each(|list| list.try_reserve(jobs - list.len()).ok())
    }

    /// The next job, and whether it is from the line.
    fn take(&mut self) -> Option<(Job, bool)> {
        while let Some(job) = self.queue.pop_front() {
            let is_first = |other: &Arc<Ticket>| !other.is_repeat && other.key == job.ticket.key;
            if !job.ticket.is_repeat || !self.running.iter().any(is_first) {
                return Some((job, false));
            }
            self.repeats.push_back(job);
        }
        let first = (!self.is_line_served).then(|| self.line.pop_front())??;
        self.is_line_served = true;
        Some((first, true))
    }

    fn stop_running(&mut self, ticket: &Arc<Ticket>) {
        self.running.retain(|other| !Arc::ptr_eq(other, ticket));
        for _ in 0..if ticket.is_repeat { 0 } else { self.repeats.len() } {
            let Some(job) = self.repeats.pop_front() else { break };
            let is_due = job.ticket.key == ticket.key;
            if is_due { &mut self.queue } else { &mut self.repeats }.push_back(job);
        }
    }

    fn has_work(&self) -> bool {
        !self.queue.is_empty() || !self.line.is_empty() && !self.is_line_served
    }
}

#[derive(Default)]
pub(crate) struct Workers {
    state: Mutex<State>,
    has_work: Condvar,
    has_finished: Condvar,
}

impl Workers {
    pub(crate) fn submit(
        self: &Arc<Self>,
        ticket: Arc<Ticket>,
        work: Box<dyn Work>,
    ) -> Result<(), Error> {
        let mut state = lock(&self.state);
        if state.is_stopped {
            return Err(Cause::Closed.into());
        }
        state.reserve().ok_or(Cause::NoMemoryForRequest)?;
        if state.started == 0 {
            exit::renew_handler();
            state.threads.push(self.spawn()?);
            state.started = 1;
        }
        state.queue.push_back(Job { ticket, work });
        drop(state);
        self.has_work.notify_one();
        Ok(())
    }

    fn spawn(self: &Arc<Self>) -> Result<BareThread, Cause> {
        let workers = self.clone();
        BareThread::spawn_with_stack(c"pincache-worker", REGISTRAR_STACK, move || workers.run())
            .map_err(|error| Cause::System("start a thread to register in the background", error))
    }

    /// A job that has not begun goes on as a prefetch, unless it is a repeat or has found no room.
    pub(crate) fn abandon(&self, ticket: &Arc<Ticket>, may_be_in_line: impl FnOnce() -> bool) {
        let mut state = lock(&self.state);
        ticket.is_abandoned.store(true, Relaxed);
        let remove = |jobs: &mut VecDeque<Job>| {
            jobs.remove(jobs.iter().rposition(|job| Arc::ptr_eq(&job.ticket, ticket))?)
        };
        let repeat = ticket
            .is_repeat
            .then(|| remove(&mut state.queue).or_else(|| remove(&mut state.repeats)));
        let waiting = may_be_in_line().then(|| remove(&mut state.line));
        drop(state);
        drop((repeat, waiting));
        self.has_finished.notify_all();
    }

    /// Drops the prefetches that have not begun, and waits for the others, unless some request is still
    /// wanted and will keep the cache from closing anyway.
    pub(crate) fn end_prefetches(&self) {
        let mut state = lock(&self.state);
        if state.tickets().all(Ticket::ends_soon) {
            state.closers += 1;
            while state.tickets().next().is_some_and(Ticket::ends_soon) {
                state = self.has_finished.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
            state.closers -= 1;
        }
    }

    /// The threads end once they have done what is left, which a closed cache refuses at once.
    pub(crate) fn stop(&self, joins: bool) {
        lock(&self.state).is_stopped = true;
        self.has_work.notify_all();
        // Each thread has listed those that it started by the time it ends.
        while let Some(thread) = joins.then(|| lock(&self.state).threads.pop()).flatten() {
            thread.join();
        }
    }

    fn run(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        loop {
            state = match state.take() {
                Some((job, is_from_line)) => self.serve(state, job, is_from_line),
                None if state.is_stopped => return,
                None => self.has_work.wait(state).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    fn serve<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, State>,
        Job { ticket, mut work }: Job,
        is_from_line: bool,
    ) -> MutexGuard<'a, State> {
        state.running.push(ticket.clone());
        state.busy += 1;
        // A spare is started here and not by `submit`, since mapping a stack can wait for a long pin.
        let needs_spare = state.busy == state.started && state.started < MAX_THREADS;
        state.started += usize::from(needs_spare);
        let skips_prefetch = is_from_line || state.closers > 0;
        self.unlock(state);
        let spare = needs_spare.then(|| self.spawn());

        if is_from_line {
            work.await_room();
        }
        let attempt =
            if skips_prefetch && ticket.is_abandoned() { Attempt::Done } else { work.attempt() };
        let (mut state, mut waker) = (lock(&self.state), None);
        // Under the lock, so that `abandon` either finds the job in the line or is seen here.
        if attempt == Attempt::Done || ticket.is_abandoned() || state.is_stopped {
            ticket.is_finishing.store(true, Relaxed);
            drop(state);
            waker = work.finish();
            state = lock(&self.state);
        } else if is_from_line && attempt == Attempt::NoRoom {
            state.line.push_front(Job { ticket: ticket.clone(), work });
        } else {
            state.line.push_back(Job { ticket: ticket.clone(), work });
        }
        state.is_line_served &= !is_from_line;
        state.stop_running(&ticket);
        match spare {
            Some(Ok(thread)) => state.threads.push(thread),
            Some(Err(_)) => state.started -= 1,
            None => {}
        }
        self.has_finished.notify_all();

        // The job no longer counts as running, since its task may close the cache at once.
        if let Some(waker) = waker {
            self.unlock(state);
            let _ =
                catch_unwind(AssertUnwindSafe(|| exit::call_unless_exiting(waker, Waker::wake)));
            state = lock(&self.state);
        }
        state.busy -= 1;
        state
    }

    /// Leaves what is to be done to another thread, since this one may be away for long.
    fn unlock(&self, state: MutexGuard<'_, State>) {
        let has_work = state.has_work();
        drop(state);
        if has_work {
            self.has_work.notify_one();
        }
    }
}
