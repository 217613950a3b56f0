//! The reaper: one thread for each budget, which deregisters dead and long-idle entries when no caller does.

use std::collections::VecDeque;
use std::sync::{Arc, PoisonError, Weak};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use crate::Error;
use crate::budget::{BudgetGuard, BudgetShared};
use crate::doorbell::Doorbell;
use crate::engine::Engine;
use crate::entry::thread_id::in_callback;
use crate::error::Cause;
use crate::fork::FlushRequests;
use crate::os::exit;
use crate::os::thread::{BareThread, REGISTRAR_STACK};
use crate::sync::{Condvar, Mutex, lock};

/// Once woken the reaper lingers this long, so that busy hooks find it awake and make no system call.
/// Much dead memory, or a fork, cuts it short.
const LINGER: Duration = Duration::from_millis(200);
/// The idle timeout is measured in steps of this fraction of itself.
const STEPS_PER_TIMEOUT: u32 = 8;
/// How often it asks the device whether the allocations that have entries are still there.
const DEVICE_PERIOD: Duration = Duration::from_millis(500);

/// A budget's reaper, while any of its caches has a [`Seat`].
#[derive(Default)]
pub(crate) struct ReaperSlot(Mutex<Weak<Reaper>>);

/// Dropping it ends the thread.
struct Reaper {
    thread: Option<BareThread>,
    shared: Arc<Shared>,
}

// SAFETY: only `drop` touches the thread.
unsafe impl Sync for Reaper {}

#[derive(Default)]
struct Shared {
    doorbell: Arc<CachePadded<Doorbell>>,
    roster: Mutex<Roster>,
    visit_ended: Condvar,
}

#[derive(Default)]
struct Roster {
    /// By their numbers.
    clients: Vec<Arc<Client>>,
    last_number: u64,
    /// The one that the reaper is working for.
    visited: Option<u64>,
}

struct Client {
    number: u64,
    engine: Engine,
    flushes: Arc<FlushRequests>,
}

/// One cache's share in the reaper. Once it is dropped, the reaper has let go of that cache.
pub(crate) struct Seat {
    reaper: Arc<Reaper>,
    client: Option<Arc<Client>>,
}

impl ReaperSlot {
    /// Starts the thread, unless another cache has.
    pub(crate) fn take_seat(&self, budget: &Arc<BudgetShared>) -> Result<Seat, Error> {
        exit::renew_handler();
        let mut slot = lock(&self.0);
        if let Some(reaper) = slot.upgrade() {
            return Ok(Seat { reaper, client: None });
        }
        let shared = Arc::<Shared>::default();
        let (its, budget) = (shared.clone(), budget.clone());
        let thread = BareThread::spawn_with_stack(c"pincache-reaper", REGISTRAR_STACK, move || {
            its.run(&budget)
        })
        .map_err(|error| Cause::System("start the reaper thread", error))?;
        let reaper = Arc::new(Reaper { thread: Some(thread), shared });
        *slot = Arc::downgrade(&reaper);
        Ok(Seat { reaper, client: None })
    }
}

impl Seat {
    pub(crate) fn doorbell(&self) -> Arc<CachePadded<Doorbell>> {
        self.reaper.shared.doorbell.clone()
    }

    /// `engine` is new, and rings this seat's doorbell.
    pub(crate) fn serve(&mut self, engine: &Engine, flush_before_fork: bool) {
        let flushes = FlushRequests::new(engine.store.clone());
        let mut roster = lock(&self.reaper.shared.roster);
        roster.last_number += 1;
        let client = Client { number: roster.last_number, engine: engine.clone(), flushes };
        let client = self.client.insert(Arc::new(client));
        roster.clients.push(client.clone());
        drop(roster);
        if flush_before_fork {
            client.flushes.subscribe();
        }
    }

    #[cfg(pincache_loom)]
    pub(crate) fn flushes(&self) -> Option<Arc<FlushRequests>> {
        Some(self.client.as_ref()?.flushes.clone())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let (Some(client), shared) = (self.client.take(), &self.reaper.shared) else { return };
        client.flushes.unsubscribe();
        let mut roster = lock(&shared.roster);
        roster.clients.retain(|other| other.number != client.number);
        // Inside a callback, waiting could deadlock: the reaper may be waiting for this very call.
        while roster.visited == Some(client.number) && !in_callback() {
            roster = shared.visit_ended.wait(roster).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        self.shared.doorbell.stop();
        self.thread.take().filter(|_| !in_callback()).into_iter().for_each(BareThread::join);
    }
}

/// Runs `step` under the budget's lock, and deregisters what it condemns.
fn with_budget<T: Default>(
    budget: &BudgetShared,
    step: impl FnOnce(&mut BudgetGuard<'_>) -> T,
) -> T {
    budget.lock_as_reaper().map(|mut budget| step(&mut budget)).unwrap_or_default()
}

impl Shared {
    fn run(&self, budget: &BudgetShared) {
        let (mut timer, mut devices) = (None::<IdleTimer>, DeviceTimer::default());
        loop {
            let (timeout, idle_entries) = with_budget(budget, |budget| {
                let registry = &budget.state().registry;
                (registry.given.idle_timeout, registry.idle_entries())
            });
            if timeout != timer.as_ref().map(|timer| timer.timeout) {
                timer = timeout.map(IdleTimer::new);
            }
            let linger = timer.as_ref().map_or(LINGER, |timer| timer.step().min(LINGER));
            let running_timer = timer.as_ref().filter(|_| idle_entries > 0);
            let for_devices = devices.is_running.then_some(DEVICE_PERIOD);
            let for_timer = running_timer.map(IdleTimer::step);
            self.doorbell
                .wait(for_timer.into_iter().chain(for_devices).min().map(|step| step - linger));
            if !self.doorbell.answer(linger) {
                return;
            }
            devices.begin_round();
            self.visit_each(|client| client.reap(&mut devices));
            if let Some(timer) = &mut timer {
                timer.expire(budget);
            }
        }
    }

    fn visit_each(&self, mut visit: impl FnMut(&Client)) {
        let mut roster = lock(&self.roster);
        let mut last = 0;
        while let Some(client) = roster.clients.iter().find(|it| it.number > last).cloned() {
            last = client.number;
            roster.visited = Some(last);
            drop(roster);
            visit(&client);
            // If a callback has dropped the cache, this drops its registrar.
            Arc::into_inner(client).into_iter().for_each(exit::drop_unless_exiting);
            roster = lock(&self.roster);
            roster.visited = None;
            self.visit_ended.notify_all();
        }
    }
}

impl Client {
    fn reap(&self, devices: &mut DeviceTimer) {
        let Engine { watch, budget, store, .. } = &self.engine;
        watch.maintain();
        store.announce_changes();
        devices.expire(&self.engine);
        with_budget(budget, |budget| {
            budget.collect(store);
            budget.recycle(store);
        });
        self.flushes.serve(|| {
            with_budget(budget, |budget| {
                self.engine.condemn_unused(budget);
                budget.drain();
            });
        });
    }
}

#[derive(Default)]
struct DeviceTimer {
    last_look: Option<Instant>,
    /// This round asks the devices.
    is_due: bool,
    /// There may be entries of device memory.
    is_running: bool,
}

impl DeviceTimer {
    fn begin_round(&mut self) {
        self.is_running = false;
        self.is_due = self.last_look.is_none_or(|time| time.elapsed() >= DEVICE_PERIOD);
    }

    fn expire(&mut self, engine: &Engine) {
        if engine.has_device_memory() && self.is_due {
            self.is_running |=
                exit::unless_exiting(|| engine.invalidate_freed_allocations()) == Some(true);
            self.last_look = Some(Instant::now());
        } else {
            self.is_running |= engine.has_device_memory();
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

    fn expire(&mut self, budget: &BudgetShared) {
        if self.ended.back().is_none_or(|(_, time)| time.elapsed() >= self.step()) {
            let tick = with_budget(budget, |budget| budget.state().registry.end_tick());
            self.ended.push_back((tick, Instant::now()));
        }
        while let Some(&(tick, time)) = self.ended.front()
            && time.elapsed() >= self.timeout
        {
            with_budget(budget, |budget| {
                if budget.state().registry.given.idle_timeout == Some(self.timeout) {
                    budget.evict_unused_since(tick);
                }
            });
            self.ended.pop_front();
        }
    }
}
