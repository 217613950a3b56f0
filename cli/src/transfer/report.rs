//! What `transfer` found, as text or JSON.

use std::fmt;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use pincache::Stats;
use serde::Serialize;

use super::run::Tally;

pub const CACHED: &str = "cached";
pub const UNCACHED: &str = "registered each time";

#[derive(Serialize)]
pub struct Report {
    pub source: String,
    pub source_bytes: u64,
    pub backend: &'static str,
    pub can_show_staleness: bool,
    pub monitor: &'static str,
    pub monitor_reason: String,
    pub threads: usize,
    pub speedup: f64,
    pub wrong_bytes: u64,
    pub cached: Measurement,
    pub uncached: Measurement,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Measurement {
    pub seconds: f64,
    pub transfers: u64,
    pub bytes: u64,
    pub bytes_per_second: f64,
    /// The median time to register and release.
    pub registration_nanoseconds: u64,
    pub hit_rate: f64,
    pub hits: u64,
    pub invalidations: u64,
    pub evictions: u64,
    pub peak_pinned_bytes: u64,
    pub wrong_bytes: u64,
}

impl Measurement {
    pub fn new(tallies: &[Tally], elapsed: Duration, stats: &Stats) -> Self {
        let total = |field: fn(&Tally) -> u64| tallies.iter().map(field).sum::<u64>();
        let (transfers, bytes) = (total(|tally| tally.transfers), total(|tally| tally.bytes));
        let mut times: Vec<_> = tallies.iter().flat_map(|tally| &tally.cache_times).collect();
        times.sort_unstable();
        Self {
            seconds: elapsed.as_secs_f64(),
            transfers,
            bytes,
            bytes_per_second: bytes as f64 / elapsed.as_secs_f64(),
            registration_nanoseconds: times
                .get(times.len() / 2)
                .map_or(0, |time| time.as_nanos() as u64),
            hit_rate: stats.hits as f64 / transfers as f64,
            hits: stats.hits,
            invalidations: stats.invalidations,
            evictions: stats.evictions,
            peak_pinned_bytes: stats.peak_bytes,
            wrong_bytes: total(|tally| tally.wrong_bytes),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "source   {} ({})", self.source, HumanBytes(self.source_bytes))?;
        writeln!(f, "backend  {}", self.backend)?;
        writeln!(f, "monitor  {}", self.monitor)?;
        writeln!(f, "threads  {}", self.threads)?;

        writeln!(f, "\n{:18}{CACHED:>16}{UNCACHED:>24}", "")?;
        let mut row = |name: &str, cell: fn(&Measurement) -> String| {
            writeln!(f, "{name:18}{:>16}{:>24}", cell(&self.cached), cell(&self.uncached))
        };
        row("throughput", |run| format!("{}/s", HumanBytes(run.bytes_per_second as u64)))?;
        row("register + release", |run| {
            format!("{} ns", HumanCount(run.registration_nanoseconds))
        })?;
        row("transfers", |run| HumanCount(run.transfers).to_string())?;
        row("hit rate", |run| format!("{:.1}%", run.hit_rate * 100.0))?;
        row("invalidations", |run| HumanCount(run.invalidations).to_string())?;
        row("evictions", |run| HumanCount(run.evictions).to_string())?;
        row("peak pinned", |run| HumanBytes(run.peak_pinned_bytes).to_string())?;
        row("wrong bytes", |run| HumanCount(run.wrong_bytes).to_string())?;

        match self.wrong_bytes {
            0 => writeln!(
                f,
                "\nEvery byte was right. Caching gave {:.2} times the throughput.",
                self.speedup
            )?,
            wrong => writeln!(f, "\nFAILED: {} bytes were wrong.", HumanCount(wrong))?,
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {note}"))
    }
}
