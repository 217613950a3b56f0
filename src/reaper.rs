//! The reaper: a thread that deregisters dead and long-idle entries when no caller does.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::Error;
use crate::engine::Engine;
use crate::entry::thread_id::in_callback;
use crate::error::Cause;
use crate::os::thread::BareThread;

/// Once woken the reaper lingers this long, so that busy hooks find it awake and make no system call.
const LINGER: Duration = Duration::from_millis(200);
/// The idle timeout is measured in steps of this fraction of itself.
const STEPS_PER_TIMEOUT: u32 = 8;

pub(crate) struct Reaper(Mutex<Option<BareThread>>);

impl Reaper {
    pub(crate) fn start(engine: &Engine) -> Result<Self, Error> {
        let engine = engine.clone();
        let thread = BareThread::spawn(c"pincache-reaper", move || run(&engine))
            .map_err(|error| Cause::System("start the reaper thread", error))?;
        Ok(Self(Mutex::new(Some(thread))))
    }

    pub(crate) fn stop(&self, engine: &Engine) {
        engine.store.doorbell.stop();
        let thread = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        // Inside a callback, joining could deadlock: the reaper may be waiting for this very call.
        if let Some(thread) = thread.filter(|_| !in_callback()) {
            thread.join();
        }
    }
}

fn run(engine: &Engine) {
    let doorbell = &engine.store.doorbell;
    let mut timer = engine.budget.limits.idle_timeout.map(IdleTimer::new);
    let linger = timer.as_ref().map_or(LINGER, |timer| timer.step().min(LINGER));
    loop {
        let running_timer = timer
            .as_ref()
            .filter(|_| engine.with_budget(|state| state.registry.has_idle_entries()));
        doorbell.wait(running_timer.map(|timer| timer.step() - linger));
        if !doorbell.answer(linger) {
            return;
        }
        engine.with_budget(|state| state.collect(&engine.store));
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
            let tick = engine.with_budget(|state| state.registry.end_tick());
            self.ended.push_back((tick, Instant::now()));
        }
        while let Some(&(tick, time)) = self.ended.front()
            && time.elapsed() >= self.timeout
        {
            engine.with_budget(|state| state.registry.evict_unused_since(tick));
            self.ended.pop_front();
        }
    }
}
