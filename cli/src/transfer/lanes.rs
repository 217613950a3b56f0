//! The transports that the threads are spread over, each with the caches that register for it.
//!
//! An io_uring key means something only to its own ring, so each ring has its own caches. All share one
//! budget: the limits hold for the process, and a way that lacks room can take it from idle entries.
//! `Rings` would not do here, since it lets no two threads share a ring, and a small memlock limit has
//! no room for a ring each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use pincache::{
    Builder, Cache, Error, ErrorKind, Mode, Monitor, Region, Registration, Rung, Stats,
};

use super::meter::{Meter, Metered};
use super::transport::Transport;
use super::way::Way;

/// How long to wait for room that other threads hold. They all let go by the end of their slice.
const PATIENCE_WITH_THREADS: Duration = Duration::from_secs(60);
/// Linux before 6.4 gives room back a second late, and a ring knows only of its own unpins.
const PATIENCE_WITH_KERNEL: Duration = Duration::from_secs(3);
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

type LaneCache<T> = Cache<Metered<<T as Transport>::Registrar>>;
pub type Pin<'a, T> = Registration<'a, Metered<<T as Transport>::Registrar>>;

pub struct Lanes<T: Transport> {
    lanes: Vec<Lane<T>>,
    has_pinned: AtomicBool,
    waits: AtomicU64,
}

struct Lane<T: Transport> {
    cached: LaneCache<T>,
    /// Keeps nothing, so needs no monitor. It is apart so that the statistics are.
    bypass: LaneCache<T>,
    transport: T,
}

impl<T: Transport> Lane<T> {
    fn cache(&self, way: Way) -> &LaneCache<T> {
        if way == Way::Cached { &self.cached } else { &self.bypass }
    }
}

impl<T: Transport> Lanes<T> {
    pub fn open(count: usize, threads: usize, mut settings: Builder) -> Result<Self> {
        let meters: [Arc<Meter>; 2] = Default::default();
        let mut lanes = Vec::new();
        for _ in 0..count {
            let (transport, registrar) = T::open(threads.div_ceil(count))?;
            let registrar = Arc::new(registrar);
            let [for_cached, for_bypass] =
                meters.clone().map(|meter| Metered { registrar: registrar.clone(), meter });
            let cached = settings.clone().build(for_cached)?;
            settings = settings.without_budget_settings().budget(&cached.budget());
            let bypass =
                settings.clone().monitor(Monitor::External).print_stats(false).build(for_bypass)?;
            lanes.push(Lane { cached, bypass, transport });
        }
        Ok(Self { lanes, has_pinned: AtomicBool::new(false), waits: AtomicU64::new(0) })
    }

    fn lane(&self, thread: usize) -> &Lane<T> {
        &self.lanes[thread % self.lanes.len()]
    }

    pub fn transport(&self, thread: usize) -> &T {
        &self.lane(thread).transport
    }

    /// Registers `region` for the transport of `thread`, and waits if there is no room just now.
    ///
    /// # Safety
    /// As [`Cache::register_raw`].
    pub unsafe fn pin(&self, thread: usize, way: Way, region: Region) -> Result<Pin<'_, T>> {
        let cache = self.lane(thread).cache(way);
        let mode = if way == Way::Cached { Mode::Cached } else { Mode::Bypass };
        let mut waiting_since = None;
        loop {
            // SAFETY: the caller's promise.
            let error = match unsafe { cache.register_raw(region, T::ACCESS, mode) } {
                Ok(pin) => {
                    // Read first, so that threads do not fight over the cache line.
                    if !self.has_pinned.load(Relaxed) {
                        self.has_pinned.store(true, Relaxed);
                    }
                    return Ok(pin);
                }
                Err(error) => error,
            };
            let since = waiting_since.get_or_insert_with(|| {
                self.waits.fetch_add(1, Relaxed);
                Instant::now()
            });
            if since.elapsed() >= self.patience(&error) {
                return Err(error.into());
            }
            // Ever longer, or many waiting threads would crowd out those that hold the room.
            thread::sleep(since.elapsed().clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
    }

    fn patience(&self, error: &Error) -> Duration {
        if error.kind() != ErrorKind::Exhausted {
            Duration::ZERO
        } else if error.is_transient() {
            PATIENCE_WITH_THREADS
        } else if self.has_pinned.load(Relaxed) {
            PATIENCE_WITH_KERNEL
        } else {
            Duration::ZERO
        }
    }

    /// How many registrations had to wait for room.
    pub fn waits(&self) -> u64 {
        self.waits.load(Relaxed)
    }

    /// Deregisters what has been freed, which the reaper would otherwise do on another way's time.
    pub fn collect(&self, thread: usize) {
        self.lane(thread).cached.collect();
    }

    /// The most that `way` had pinned at one time in the slice that it has just finished.
    pub fn take_peak(&self, way: Way) -> u64 {
        match way {
            Way::Plain => 0,
            _ => self.lane(0).cache(way).registrar().meter.take_peak(),
        }
    }

    /// The rung, and the reason for it.
    pub fn monitor(&self) -> (Rung, String) {
        let cache = &self.lane(0).cached;
        (cache.rung(), cache.rung_reason())
    }

    pub fn stats(&self, way: Way) -> Vec<Stats> {
        self.lanes.iter().map(|lane| lane.cache(way).stats()).collect()
    }

    pub fn close(self) -> Result<(), Error> {
        self.lanes.iter().try_for_each(|lane| lane.cached.close().and(lane.bypass.close()))
    }
}
