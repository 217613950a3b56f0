//! What one way did, slice by slice and in sum.

use std::time::Duration;

use pincache::Stats;
use serde::Serialize;

use super::worker::Tally;

#[derive(Default)]
pub struct Record {
    /// Those that the CPU time is taken from. The total includes outliers too.
    pub slices: Vec<Tally>,
    pub total: Tally,
    pub elapsed: Duration,
    pub cache_times: Vec<Duration>,
    peak_pinned_bytes: u64,
}

impl Record {
    pub fn add(&mut self, slice: Tally, elapsed: Duration, peak_pinned_bytes: u64) {
        self.slices.push(slice);
        self.total = self.total.plus(&slice);
        self.elapsed += elapsed;
        self.peak_pinned_bytes = self.peak_pinned_bytes.max(peak_pinned_bytes);
    }
}

pub fn cpu_per_byte(slices: &[Tally]) -> f64 {
    let total = slices.iter().fold(Tally::default(), Tally::plus);
    total.cpu_nanoseconds.max(0) as f64 / total.bytes as f64
}

#[derive(Serialize)]
pub struct Measurement {
    pub seconds: f64,
    pub transfers: u64,
    pub bytes: u64,
    pub bytes_per_second: f64,
    pub cpu_nanoseconds_per_byte: f64,
    /// Only for the ways that register each transfer's buffer.
    #[serde(flatten)]
    pub cache: Option<CacheUse>,
    pub peak_pinned_bytes: u64,
    pub wrong_bytes: u64,
}

#[derive(Serialize)]
pub struct CacheUse {
    /// The median time to register and release.
    pub registration_nanoseconds: u64,
    pub hit_rate: f64,
    pub hits: u64,
    pub invalidations: u64,
    pub evictions: u64,
}

impl Measurement {
    pub fn new(record: &Record) -> Self {
        let (Tally { transfers, bytes, wrong_bytes, .. }, seconds) =
            (record.total, record.elapsed.as_secs_f64());
        Self {
            seconds,
            transfers,
            bytes,
            bytes_per_second: bytes as f64 / seconds,
            cpu_nanoseconds_per_byte: cpu_per_byte(&record.slices),
            cache: None,
            peak_pinned_bytes: record.peak_pinned_bytes,
            wrong_bytes,
        }
    }

    /// Adds what the way's caches, with these `stats`, did for it.
    pub fn with_cache(self, record: Record, stats: &[Stats]) -> Self {
        let total = |field: fn(&Stats) -> u64| stats.iter().map(field).sum::<u64>();
        let (mut times, hits) = (record.cache_times, total(|stats| stats.hits));
        times.sort_unstable();
        let cache = CacheUse {
            registration_nanoseconds: times
                .get(times.len() / 2)
                .map_or(0, |time| time.as_nanos() as u64),
            hit_rate: hits as f64 / self.transfers as f64,
            hits,
            invalidations: total(|stats| stats.invalidations),
            evictions: total(|stats| stats.evictions),
        };
        Self { cache: Some(cache), ..self }
    }
}
