//! What misses have shown about the program's [new mappings](super::fresh). Async-signal-safe.

use crate::Region;
use crate::sync::Counter;

const NEIGHBOURS_PER_MISS: u64 = 256;

/// Hints, which may lose updates.
#[derive(Default)]
pub(super) struct Forecast {
    /// How many more mappings are watched because they extend a watched one.
    pub(super) neighbours: Counter,
    /// The next mapping of this length is watched wherever it is.
    pub(super) len: Counter,
    /// The next one of this length that refills a hole is likely to be used once and unmapped, and is not watched.
    pub(super) throwaway_len: Counter,
}

impl Forecast {
    /// `fresh` is the mapping that the miss was in, if a hook has just seen it being made.
    pub(super) fn note_miss(&self, fresh: Option<Region>) {
        if self.neighbours.get() != NEIGHBOURS_PER_MISS {
            self.neighbours.set(NEIGHBOURS_PER_MISS);
        }
        if let Some(len) = fresh.map(|it| it.len() as u64).filter(|len| *len != self.len.get()) {
            self.len.set(len);
        }
    }
}
