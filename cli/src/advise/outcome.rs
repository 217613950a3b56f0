//! What came of a replay.

use super::trace::REASONS;

/// Counts and times are sums over all traces, and peaks those of the largest budget.
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub hits: u64,
    pub misses: [u64; REASONS.len()],
    /// What the registrar would take: with no cache, in this replay, and in the run that was traced.
    pub uncached_seconds: f64,
    pub seconds: f64,
    pub recorded_seconds: f64,
    pub peak_bytes: u64,
    pub peak_regions: u64,
    pub longest: u64,
}

impl Outcome {
    pub fn add(&mut self, more: Self) {
        self.hits += more.hits;
        self.misses.iter_mut().zip(more.misses).for_each(|(sum, more)| *sum += more);
        self.uncached_seconds += more.uncached_seconds;
        self.seconds += more.seconds;
        self.recorded_seconds += more.recorded_seconds;
        self.peak_bytes = self.peak_bytes.max(more.peak_bytes);
        self.peak_regions = self.peak_regions.max(more.peak_regions);
        self.longest = self.longest.max(more.longest);
    }

    pub fn seconds_saved(&self) -> f64 {
        self.uncached_seconds - self.seconds
    }
}
