//! What `transfer` found, as text or JSON.

use std::fmt;

use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::comparison::Comparisons;
use super::measurement::{CacheUse, Measurement};
use super::way::Way;

const NARROWEST_COLUMN: usize = 13;

#[derive(Serialize)]
pub struct Report {
    pub source: String,
    pub source_bytes: u64,
    pub direct_io: bool,
    pub backend: &'static str,
    pub can_show_staleness: bool,
    pub monitor: &'static str,
    pub monitor_reason: String,
    pub threads: usize,
    pub rings: Option<usize>,
    pub speedup: f64,
    pub cpu_ratios: Comparisons,
    pub wrong_bytes: u64,
    pub cached: Measurement,
    pub uncached: Measurement,
    pub plain: Option<Measurement>,
    pub bounce: Measurement,
    pub notes: Vec<String>,
}

impl Report {
    fn row(
        &self,
        f: &mut fmt::Formatter<'_>,
        name: &str,
        cell: impl Fn(Way, &Measurement) -> String,
    ) -> fmt::Result {
        let runs =
            [Some(&self.cached), Some(&self.uncached), self.plain.as_ref(), Some(&self.bounce)];
        write!(f, "{name:18}")?;
        for (way, run) in Way::ALL.into_iter().zip(runs) {
            let Some(run) = run else { continue };
            let width = way.label().len().max(NARROWEST_COLUMN);
            write!(f, "  {:>width$}", cell(way, run))?;
        }
        writeln!(f)
    }

    fn table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.row(f, "", |way, _| way.label().into())?;
        self.row(f, "CPU time per byte", |_, run| {
            format!("{:.4} ns", run.cpu_nanoseconds_per_byte)
        })?;
        self.row(f, "checked throughput", |_, run| {
            format!("{}/s", HumanBytes(run.bytes_per_second as u64))
        })?;
        self.row(f, "transfers", |_, run| HumanCount(run.transfers).to_string())?;
        let mut cache_row = |name, cell: fn(&CacheUse) -> String| {
            self.row(f, name, |_, run| run.cache.as_ref().map_or("-".into(), cell))
        };
        cache_row("register + release", |it| {
            format!("{} ns", HumanCount(it.registration_nanoseconds))
        })?;
        cache_row("hit rate", |it| format!("{:.1}%", it.hit_rate * 100.0))?;
        cache_row("invalidations", |it| HumanCount(it.invalidations).to_string())?;
        cache_row("evictions", |it| HumanCount(it.evictions).to_string())?;
        self.row(f, "peak pinned", |_, run| HumanBytes(run.peak_pinned_bytes).to_string())?;
        self.row(f, "wrong bytes", |_, run| HumanCount(run.wrong_bytes).to_string())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let route = if self.direct_io { "with O_DIRECT" } else { "through the page cache" };
        writeln!(f, "source   {} ({}), read {route}", self.source, HumanBytes(self.source_bytes))?;
        writeln!(f, "backend  {}", self.backend)?;
        writeln!(f, "monitor  {}", self.monitor)?;
        match self.rings {
            None => writeln!(f, "threads  {}\n", self.threads),
            Some(rings) if rings == self.threads => {
                writeln!(f, "threads  {rings}, with a ring each\n")
            }
            Some(1) => writeln!(f, "threads  {}, sharing one ring\n", self.threads),
            Some(rings) => writeln!(f, "threads  {}, sharing {rings} rings\n", self.threads),
        }?;
        self.table(f)?;
        match self.wrong_bytes {
            0 => write!(f, "\nEvery byte was right. {}", self.cpu_ratios)?,
            wrong => writeln!(f, "\nFAILED: {} bytes were wrong.", HumanCount(wrong))?,
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {note}"))
    }
}
