//! One thread's part of a slice: it moves chunks into its buffers, and compares every byte.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pincache::Region;

use super::clock;
use super::lanes::{Lanes, Pin};
use super::pool::Pool;
use super::source::{Chunk, Cursor, Source};
use super::transport::Transport;
use super::way::Way;
use crate::pages::Pages;

/// So that a thread which wakes after the deadline still does more than wake.
const MIN_TRANSFERS_PER_SLICE: u64 = 8;
const TIMES_KEPT: usize = 4096;

/// The work, which is the same for each way.
pub struct Workload<'a> {
    source: &'a Source,
    pub threads: usize,
    largest_buffer: usize,
    cursors: [Cursor; Way::ALL.len()],
}

impl<'a> Workload<'a> {
    pub fn new(source: &'a Source, threads: usize, largest_buffer: usize) -> Self {
        let largest_buffer = largest_buffer.next_multiple_of(source.alignment());
        Self {
            source,
            threads,
            largest_buffer,
            cursors: Way::ALL.map(|_| Cursor::new(source.len())),
        }
    }

    pub fn cursor(&self, way: Way) -> &Cursor {
        &self.cursors[way as usize]
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub transfers: u64,
    pub bytes: u64,
    pub wrong_bytes: u64,
    /// Spent on allocating, registering, moving, releasing and freeing, but not on checking.
    pub cpu_nanoseconds: i64,
}

impl Tally {
    pub fn plus(self, other: &Self) -> Self {
        Self {
            transfers: self.transfers + other.transfers,
            bytes: self.bytes + other.bytes,
            wrong_bytes: self.wrong_bytes + other.wrong_bytes,
            cpu_nanoseconds: self.cpu_nanoseconds + other.cpu_nanoseconds,
        }
    }
}

/// For each way, the time to register and release in the latest transfers.
pub type CacheTimes = [VecDeque<Duration>; Way::ALL.len()];

pub struct Worker<'a, T: Transport> {
    mover: Mover<'a, T>,
    workload: &'a Workload<'a>,
    /// One for each way, so that no way pays for freeing what another has cached.
    pools: [Pool; Way::ALL.len()],
    expected: Vec<u8>,
    pub cache_times: CacheTimes,
}

impl<'a, T: Transport> Worker<'a, T> {
    pub fn new(thread: usize, lanes: &'a Lanes<T>, workload: &'a Workload<'a>) -> Result<Self> {
        let (largest, alignment) = (workload.largest_buffer, workload.source.alignment());
        let bounce = Pages::anonymous(largest).context("cannot allocate a buffer")?;
        Ok(Self {
            mover: Mover { thread, lanes, bounce_pin: None, bounce },
            workload,
            pools: Way::ALL.map(|_| Pool::new(largest, alignment, thread)),
            expected: vec![0; largest],
            cache_times: Default::default(),
        })
    }

    pub fn slice(&mut self, way: Way, deadline: Instant) -> Result<Tally> {
        let (thread, lanes) = (self.mover.thread, self.mover.lanes);
        if way == Way::Bounce {
            // A program would pin it once, so this is not charged. It is unpinned between slices
            // only to leave a small memlock limit to the other ways.
            // SAFETY: the pin is dropped before the buffer, and its key goes only to the transport.
            let pin = unsafe { lanes.pin(thread, way, Region::of(&self.mover.bounce)) }?;
            self.mover.bounce_pin = Some(pin);
        }
        let mut tally = Tally::default();
        while tally.transfers < MIN_TRANSFERS_PER_SLICE || Instant::now() < deadline {
            self.step(way, &mut tally)?;
        }
        self.mover.bounce_pin = None;
        if way == Way::Cached {
            clock::charge(&mut tally.cpu_nanoseconds, || lanes.collect(thread));
        }
        Ok(tally)
    }

    /// Makes one transfer, or replaces a buffer.
    fn step(&mut self, way: Way, tally: &mut Tally) -> Result<()> {
        let pool = &mut self.pools[way as usize];
        let Some(buffer) = pool.pick() else {
            // Charged, because a monitor makes freeing dearer.
            return clock::charge(&mut tally.cpu_nanoseconds, || pool.renew())
                .context("cannot allocate a buffer");
        };
        let (offset, len) = self.workload.cursor(way).next(buffer.len());
        let chunk = self.workload.source.chunk(offset, &mut self.expected[..len])?;
        let buffer = &mut buffer[..chunk.room];

        chunk.spoil(buffer);
        let cache_time =
            clock::charge(&mut tally.cpu_nanoseconds, || self.mover.transfer(way, &chunk, buffer))?;
        tally.wrong_bytes += chunk.wrong_bytes(buffer);
        tally.transfers += 1;
        tally.bytes += len as u64;

        let times = &mut self.cache_times[way as usize];
        if times.len() == TIMES_KEPT {
            times.pop_front();
        }
        times.push_back(cache_time);
        Ok(())
    }
}

/// The part of a transfer that a real program would do too.
struct Mover<'a, T: Transport> {
    thread: usize,
    lanes: &'a Lanes<T>,
    /// Declared before its buffer, so that it is dropped first.
    bounce_pin: Option<Pin<'a, T>>,
    bounce: Pages,
}

impl<T: Transport> Mover<'_, T> {
    /// Returns the time to register and release. Every way reads the clock, so that none is favoured.
    fn transfer(&mut self, way: Way, chunk: &Chunk<'_>, buffer: &mut [u8]) -> Result<Duration> {
        let registering = Instant::now();
        let pin = match way {
            Way::Cached | Way::Uncached => {
                // SAFETY: the buffer outlives the pin, and its key goes only to the transport, which
                // is done with it when `fetch` returns.
                Some(unsafe { self.lanes.pin(self.thread, way, Region::of(buffer)) }?)
            }
            Way::Plain | Way::Bounce => None,
        };
        let register_time = registering.elapsed();

        let transport = self.lanes.transport(self.thread);
        match &self.bounce_pin {
            Some(bounce_pin) => {
                let (landing, len) = (&mut self.bounce[..buffer.len()], chunk.bytes.len());
                transport
                    .fetch(chunk, landing, Some(&bounce_pin.handle().key))
                    .map(|()| buffer[..len].copy_from_slice(&landing[..len]))
            }
            None => transport.fetch(chunk, buffer, pin.as_ref().map(|pin| &pin.handle().key)),
        }
        .with_context(|| format!("a transfer through {} failed", T::NAME))?;

        let releasing = Instant::now();
        drop(pin);
        Ok(register_time + releasing.elapsed())
    }
}
