//! The reaper: a thread that deregisters dead and long-idle entries when no caller does.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::Error;
use crate::bare_thread::BareThread;
use crate::engine::{Engine, in_callback};
use crate::error::Cause;

/// Once woken the reaper lingers this long, so that busy hooks find it awake and make no system call.
const LINGER: Duration = Duration::from_millis(200);
/// The idle timeout is measured in steps of this fraction of itself.
const STEPS_PER_TIMEOUT: u32 = 8;

#[derive(Default)]
struct StopSignal {
    raised: Mutex<bool>,
    changed: Condvar,
}

impl StopSignal {
    fn is_raised_within(&self, time: Duration) -> bool {
        let raised = self.raised.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.changed.wait_timeout_while(raised, time, |raised| !*raised);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

pub(crate) struct Reaper {
    stop: Arc<StopSignal>,
    thread: Mutex<Option<BareThread>>,
}

impl Reaper {
    pub(crate) fn start(engine: &Arc<Engine>) -> Result<Self, Error> {
        let stop = Arc::<StopSignal>::default();
        let work = {
            let (engine, stop) = (engine.clone(), stop.clone());
            move || run(&engine, &stop)
        };
        let thread = BareThread::spawn(c"pincache-reaper", work)
            .map_err(|error| Cause::System("start the reaper thread", error))?;
        Ok(Self { stop, thread: Mutex::new(Some(thread)) })
    }

    pub(crate) fn stop(&self, engine: &Engine) {
        *self.stop.raised.lock().unwrap_or_else(PoisonError::into_inner) = true;
        self.stop.changed.notify_all();
        engine.wake_reaper();
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A callback may be what the reaper is waiting for.
        if let Some(thread) = thread.filter(|_| !in_callback()) {
            thread.join();
        }
    }
}

fn run(engine: &Engine, stop: &StopSignal) {
    engine.become_reaper();
    let mut timer = engine.books.limits.idle_timeout.map(IdleTimer::new);
    let linger = timer.as_ref().map_or(LINGER, |timer| timer.step().min(LINGER));
    // A callback on this thread can swallow an unpark, so each reason to wake is checked before parking.
    while !stop.is_raised_within(Duration::ZERO) {
        match timer.as_ref().filter(|_| engine.has_idle_entries()) {
            _ if engine.has_garbage() => {}
            Some(timer) => thread::park_timeout(timer.step() - linger),
            None => thread::park(),
        }
        if stop.is_raised_within(linger) {
            return;
        }
        engine.collect();
        if let Some(timer) = &mut timer {
            timer.expire(engine);
        }
    }
}

/// Relates the LRU clock's ticks to real time, so that hits need not read the time.
struct IdleTimer {
    timeout: Duration,
    /// Ticks, each with a time at which it had ended.
    ended: VecDeque<(u64, Instant)>,
}

impl IdleTimer {
    fn new(timeout: Duration) -> Self {
        Self { timeout, ended: VecDeque::new() }
    }

    fn step(&self) -> Duration {
        (self.timeout / STEPS_PER_TIMEOUT).max(Duration::from_millis(1))
    }

    fn expire(&mut self, engine: &Engine) {
        if self.ended.back().is_none_or(|(_, time)| time.elapsed() >= self.step()) {
            self.ended.push_back((engine.end_tick(), Instant::now()));
        }
        while let Some(&(tick, time)) = self.ended.front()
            && time.elapsed() >= self.timeout
        {
            engine.evict_unused_since(tick);
            self.ended.pop_front();
        }
    }
}
