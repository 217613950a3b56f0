//! The reaper: a thread that deregisters dead and long-idle entries when no caller does.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::Error;
use crate::budget::BudgetGuard;
use crate::engine::Engine;
use crate::entry::thread_id::in_callback;
use crate::error::Cause;
use crate::fork::FlushRequests;
use crate::os::exit;
use crate::os::thread::BareThread;

/// Once woken the reaper lingers this long, so that busy hooks find it awake and make no system call.
/// Much dead memory, or a fork, cuts it short.
const LINGER: Duration = Duration::from_millis(200);
/// The idle timeout is measured in steps of this fraction of itself.
const STEPS_PER_TIMEOUT: u32 = 8;
/// How often it asks the device whether the allocations that have entries are still there.
const DEVICE_PERIOD: Duration = Duration::from_millis(500);
/// Registrars run on it, and a driver expects more than the library's own code needs.
const STACK: usize = 512 << 10;

pub(crate) struct Reaper {
    thread: Mutex<Option<BareThread>>,
    pub(crate) flushes: Arc<FlushRequests>,
}

impl Reaper {
    pub(crate) fn start(engine: &Engine, flush_before_fork: bool) -> Result<Self, Error> {
        let flushes = FlushRequests::new(engine.store.clone());
        let (engine, to_serve) = (engine.clone(), flushes.clone());
        exit::renew_handler();
        let thread = BareThread::spawn_with_stack(c"pincache-reaper", STACK, move || {
            run(&engine, &to_serve)
        })
        .map_err(|error| Cause::System("start the reaper thread", error))?;
        if flush_before_fork {
            flushes.subscribe();
        }
        Ok(Self { thread: Mutex::new(Some(thread)), flushes })
    }

    pub(crate) fn stop(&self, engine: &Engine) {
        self.flushes.unsubscribe();
        engine.store.doorbell.stop();
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        // Inside a callback, joining could deadlock: the reaper may be waiting for this very call.
        if let Some(thread) = thread.filter(|_| !in_callback()) {
            thread.join();
        }
    }
}

/// Runs `step` under the budget's lock, and deregisters what it condemns.
fn with_budget<T: Default>(engine: &Engine, step: impl FnOnce(&mut BudgetGuard<'_>) -> T) -> T {
    engine.budget.lock_as_reaper().map(|mut budget| step(&mut budget)).unwrap_or_default()
}

fn run(engine: &Engine, flushes: &FlushRequests) {
    let doorbell = &engine.store.doorbell;
    let mut timer = engine.budget.limits.idle_timeout.map(IdleTimer::new);
    let linger = timer.as_ref().map_or(LINGER, |timer| timer.step().min(LINGER));
    let mut devices = engine.has_device_memory().then(DeviceTimer::default);
    loop {
        let running_timer = timer
            .as_ref()
            .filter(|_| with_budget(engine, |budget| budget.state().registry.has_idle_entries()));
        let for_devices = devices.as_ref().filter(|it| it.is_running).map(|_| DEVICE_PERIOD);
        let for_timer = running_timer.map(IdleTimer::step);
        doorbell.wait(for_timer.into_iter().chain(for_devices).min().map(|step| step - linger));
        if !doorbell.answer(linger) {
            return;
        }
        engine.watch.maintain();
        if let Some(devices) = &mut devices {
            devices.expire(engine);
        }
        with_budget(engine, |budget| {
            budget.collect(&engine.store);
            budget.recycle(&engine.store);
        });
        flushes.serve(|| {
            if let Some(mut budget) = engine.budget.lock_as_reaper() {
                engine.condemn_unused(&mut budget);
                budget.drain();
            }
        });
        if let Some(timer) = &mut timer {
            timer.expire(engine);
        }
    }
}

#[derive(Default)]
struct DeviceTimer {
    last_look: Option<Instant>,
    /// There may be entries of device memory.
    is_running: bool,
}

impl DeviceTimer {
    fn expire(&mut self, engine: &Engine) {
        self.is_running = true;
        if self.last_look.is_none_or(|time| time.elapsed() >= DEVICE_PERIOD) {
            self.is_running =
                exit::unless_exiting(|| engine.invalidate_freed_allocations()) == Some(true);
            self.last_look = Some(Instant::now());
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
            let tick = with_budget(engine, |budget| budget.state().registry.end_tick());
            self.ended.push_back((tick, Instant::now()));
        }
        while let Some(&(tick, time)) = self.ended.front()
            && time.elapsed() >= self.timeout
        {
            with_budget(engine, |budget| budget.evict_unused_since(tick));
            self.ended.pop_front();
        }
    }
}
