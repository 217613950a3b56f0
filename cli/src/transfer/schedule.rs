//! Has the ways take turns in short slices, so that whatever else the machine does hits them alike.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::clock;
use super::lanes::Lanes;
use super::measurement::Record;
use super::transport::Transport;
use super::way::Way;
use super::worker::{CacheTimes, Tally, Worker, Workload};

const SLICE: Duration = Duration::from_millis(20);
/// Enough to free and reuse buffers in even the shortest run, so that a stale key can show.
const MIN_CACHED_TRANSFERS: u64 = 1280;
const MIN_CACHED_TRANSFERS_PER_THREAD: u64 = 48;
const PROGRESS_STEPS: u64 = 1000;

type Records = [Record; Way::ALL.len()];

/// The way of the next slice, and its deadline.
type Order = (Way, Instant);
/// A worker's end of a slice, with the CPU time of its whole life so far.
type Answer = Result<(Tally, i64)>;

/// The workers, which sleep between slices and end when this is dropped.
struct Crew(Vec<(Sender<Order>, Receiver<Answer>)>);

/// Runs each way that `T` has for `duration`, and at least over the whole file.
pub fn run<T: Transport>(
    lanes: &Lanes<T>,
    workload: &Workload<'_>,
    duration: Duration,
) -> Result<Records> {
    thread::scope(|scope| {
        let (mut crew, mut workers) = (Crew(Vec::new()), Vec::new());
        for thread in 0..workload.threads {
            let ((order, orders), (answer, answers)) = (mpsc::channel(), mpsc::channel());
            let work = move || match Worker::new(thread, lanes, workload) {
                Ok(worker) => serve(worker, orders, answer),
                Err(error) => {
                    let _ = answer.send(Err(error));
                    CacheTimes::default()
                }
            };
            let worker = thread::Builder::new().spawn_scoped(scope, work);
            workers.push(worker.context("cannot start a thread")?);
            crew.0.push((order, answers));
        }
        let mut records = take_turns(crew, lanes, workload, duration)?;
        for worker in workers {
            let times = worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
            records
                .iter_mut()
                .zip(times)
                .for_each(|(record, times)| record.cache_times.extend(times));
        }
        Ok(records)
    })
}

fn serve<T: Transport>(
    mut worker: Worker<'_, T>,
    orders: Receiver<Order>,
    answers: Sender<Answer>,
) -> CacheTimes {
    // The first answer only says that the thread has started.
    let mut result = Ok(Tally::default());
    loop {
        let has_failed = result.is_err();
        let _ = answers.send(result.map(|tally| (tally, clock::of_this_thread())));
        // Ending at a failure gives back the pins that other threads may be waiting for.
        match (!has_failed).then(|| orders.recv()) {
            Some(Ok((way, deadline))) => result = worker.slice(way, deadline),
            _ => return worker.cache_times,
        }
    }
}

fn take_turns<T: Transport>(
    crew: Crew,
    lanes: &Lanes<T>,
    workload: &Workload<'_>,
    duration: Duration,
) -> Result<Records> {
    // Drawn only if stderr is a terminal.
    let bar = ProgressBar::new(PROGRESS_STEPS)
        .with_style(ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%")?)
        .with_message("cached and uncached, in turns")
        .with_finish(ProgressFinish::AndClear);
    let mut ways = Way::ALL.to_vec();
    ways.retain(|&way| way != Way::Plain || T::READS_THE_FILE);

    let mut records = Records::default();
    let (_, mut helpers_before) = crew.wait()?;
    loop {
        // The way that is furthest behind goes next, so all are spread over the same stretch of time.
        let (way, least) = ways
            .iter()
            .map(|&way| (way, progress(way, &records[way as usize], workload, duration)))
            .min_by(|(_, one), (_, other)| one.total_cmp(other))
            .expect("there are ways");
        if least >= 1.0 {
            return Ok(records);
        }
        bar.set_position((least * PROGRESS_STEPS as f64) as u64);

        let started = Instant::now();
        crew.start(way, started + SLICE);
        let (mut tally, helpers) = crew.wait()?;
        tally.cpu_nanoseconds += helpers - helpers_before;
        helpers_before = helpers;
        records[way as usize].add(tally, started.elapsed(), lanes.take_peak(way));
    }
}

/// Reaches 1 when the way has had its time, and has moved the whole file.
fn progress(way: Way, record: &Record, workload: &Workload<'_>, duration: Duration) -> f64 {
    let progress = record.elapsed.div_duration_f64(duration).min(workload.cursor(way).passes());
    if way != Way::Cached {
        return progress;
    }
    let needed =
        MIN_CACHED_TRANSFERS.max(MIN_CACHED_TRANSFERS_PER_THREAD * workload.threads as u64);
    progress.min(record.total.transfers as f64 / needed as f64)
}

impl Crew {
    fn start(&self, way: Way, deadline: Instant) {
        for (orders, _) in &self.0 {
            // A worker that has gone shows in `wait`.
            let _ = orders.send((way, deadline));
        }
    }

    /// Waits for the end of a slice. Also returns the CPU time so far of the threads that work behind
    /// the scenes: io_uring's workers, and the cache's reaper and monitor.
    fn wait(&self) -> Result<(Tally, i64)> {
        let (mut total, mut workers) = (Tally::default(), 0);
        for (_, answers) in &self.0 {
            let (tally, lifetime) = answers.recv().context("a thread has panicked")??;
            total = total.plus(&tally);
            workers += lifetime;
        }
        Ok((total, clock::of_other_threads() - workers))
    }
}
