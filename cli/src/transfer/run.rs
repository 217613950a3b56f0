//! One timed run: threads register a buffer, move a chunk into it, and compare every byte.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pincache::{Cache, Mode, Region};

use super::pool::Pool;
use super::report::Measurement;
use super::source::{Chunk, Cursor, Source};
use super::transport::Transport;

/// Enough to free some buffers in even the shortest run, so that a stale key can show.
const MIN_CACHED_TRANSFERS_PER_THREAD: u64 = 256;
const TIMES_KEPT_PER_THREAD: usize = 4096;
const PROGRESS_STEPS: u64 = 1000;

/// The work, which is the same with and without caching.
pub struct Workload<'a> {
    pub source: &'a Source,
    pub threads: usize,
    pub duration: Duration,
    pub largest_buffer: usize,
}

/// A transport, and the cache and mode that its buffers are registered with.
pub struct Channel<T: Transport> {
    pub transport: T,
    pub cache: Cache<T::Registrar>,
    pub mode: Mode,
}

#[derive(Default)]
pub struct Tally {
    pub transfers: u64,
    pub bytes: u64,
    pub wrong_bytes: u64,
    /// The time to register and release, for the latest transfers.
    pub cache_times: VecDeque<Duration>,
}

impl Tally {
    fn add(&mut self, len: usize, cache_time: Duration) {
        self.transfers += 1;
        self.bytes += len as u64;
        if self.cache_times.len() == TIMES_KEPT_PER_THREAD {
            self.cache_times.pop_front();
        }
        self.cache_times.push_back(cache_time);
    }
}

impl<T: Transport> Channel<T> {
    /// Moves `chunk` into `buffer`, checks it, and adds the result to `tally`.
    pub fn transfer(
        &self,
        thread: usize,
        chunk: &Chunk<'_>,
        buffer: &mut [u8],
        tally: &mut Tally,
    ) -> Result<()> {
        // A byte that does not arrive must differ, whatever the file holds.
        for (byte, expected) in buffer.iter_mut().zip(chunk.bytes) {
            *byte = !expected;
        }
        let registering = Instant::now();
        // SAFETY: the buffer outlives the registration, and its key goes only to the transport,
        // which is done with it when `fetch` returns.
        let registration =
            unsafe { self.cache.register_raw(Region::of(buffer), T::ACCESS, self.mode) }?;
        let register_time = registering.elapsed();
        self.transport
            .fetch(thread, chunk, buffer, &registration)
            .with_context(|| format!("a transfer through {} failed", T::NAME))?;
        let releasing = Instant::now();
        drop(registration);
        tally.add(buffer.len(), register_time + releasing.elapsed());

        if buffer != chunk.bytes {
            tally.wrong_bytes +=
                buffer.iter().zip(chunk.bytes).filter(|(got, expected)| got != expected).count()
                    as u64;
        }
        Ok(())
    }

    /// Runs `workload` and closes the cache, so that its pins do not crowd the next run.
    pub fn measure(self, workload: &Workload<'_>, label: &'static str) -> Result<Measurement> {
        let run = Run {
            channel: &self,
            workload,
            cursor: Cursor::new(workload.source.len()),
            started: Instant::now(),
            failed: AtomicBool::new(false),
        };
        let tallies = run.on_all_threads(label)?;
        let measurement = Measurement::new(&tallies, run.started.elapsed(), &self.cache.stats());
        self.cache.close()?;
        Ok(measurement)
    }
}

struct Run<'a, T: Transport> {
    channel: &'a Channel<T>,
    workload: &'a Workload<'a>,
    cursor: Cursor,
    started: Instant,
    failed: AtomicBool,
}

impl<T: Transport> Run<'_, T> {
    fn on_all_threads(&self, label: &'static str) -> Result<Vec<Tally>> {
        let stop_the_others = |_: &anyhow::Error| self.failed.store(true, Ordering::Relaxed);
        thread::scope(|scope| {
            let spawn = |thread| {
                thread::Builder::new()
                    .spawn_scoped(scope, move || self.work(thread).inspect_err(stop_the_others))
                    .context("cannot start a thread")
                    .inspect_err(stop_the_others)
            };
            let workers = (0..self.workload.threads).map(spawn).collect::<Result<Vec<_>>>()?;

            // Drawn only if stderr is a terminal.
            let bar = ProgressBar::new(PROGRESS_STEPS)
                .with_style(ProgressStyle::with_template("{msg:22} {wide_bar} {percent:>3}%")?)
                .with_message(label)
                .with_finish(ProgressFinish::AndClear);
            while !bar.is_hidden() && !workers.iter().all(|worker| worker.is_finished()) {
                bar.set_position((self.progress() * PROGRESS_STEPS as f64) as u64);
                thread::sleep(Duration::from_millis(10));
            }
            workers
                .into_iter()
                .map(|worker| worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
                .collect()
        })
    }

    /// Reaches 1 when the time is up and the whole file has been dealt out.
    fn progress(&self) -> f64 {
        self.started.elapsed().div_duration_f64(self.workload.duration).min(self.cursor.passes())
    }

    fn work(&self, thread: usize) -> Result<Tally> {
        let mut pool = Pool::new(self.workload.largest_buffer, thread as u64);
        let mut scratch = vec![0; self.workload.largest_buffer];
        let mut tally = Tally::default();
        let min_transfers =
            if self.channel.mode == Mode::Cached { MIN_CACHED_TRANSFERS_PER_THREAD } else { 0 };
        while !self.failed.load(Ordering::Relaxed)
            && (self.progress() < 1.0 || tally.transfers < min_transfers)
        {
            let buffer = pool.pick().context("cannot allocate a buffer")?;
            let (offset, len) = self.cursor.next(buffer.len());
            let chunk = self.workload.source.chunk(offset, &mut scratch[..len])?;
            self.channel.transfer(thread, &chunk, &mut buffer[..len], &mut tally)?;
        }
        Ok(tally)
    }
}
