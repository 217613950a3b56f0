//! What misses have shown about the program's [new mappings](super::fresh). Async-signal-safe.

use crate::Region;
use crate::sync::Counter;

const NEIGHBOURS_PER_MISS: u64 = 256;
const THROWAWAYS_PER_WRONG_GUESS: u64 = 1024;

/// Hints, which may lose updates.
#[derive(Default)]
pub(super) struct Forecast {
    /// How many more mappings are watched because they extend a watched one.
    pub(super) neighbours: Counter,
    /// The next mapping of this length is watched wherever it is.
    pub(super) len: Counter,
    /// The next one of this length that refills a hole is likely to be used once and unmapped, and is not watched.
    throwaway_len: Counter,
    /// The address of the last such one, until it gets a request or guessing starts afresh.
    unconfirmed: Counter,
    /// How many throwaways have come elsewhere meanwhile.
    doubts: Counter,
}

impl Forecast {
    /// `mapping` has had a request that was not cached because it `is_first`, or one that ends such guesses.
    pub(super) fn note_throwaway(&self, mapping: Region, is_first: bool) {
        // A wrong guess may have added mappings for good, so the next one is long in coming.
        if is_first && ![0, mapping.addr() as u64].contains(&self.unconfirmed.get()) {
            self.doubts.bump();
            if self.doubts.get() < THROWAWAYS_PER_WRONG_GUESS {
                return;
            }
        }
        self.doubts.set(0);
        self.unconfirmed.set(0);
        self.throwaway_len.set(if is_first { mapping.len() as u64 } else { 0 });
    }

    /// Whether to take this new mapping for the next throwaway.
    pub(super) fn guess_throwaway(&self, pages: Region) -> bool {
        let is_due = self.throwaway_len.get() == pages.len() as u64;
        if is_due {
            self.throwaway_len.set(0);
            self.unconfirmed.set(pages.addr() as u64);
        }
        is_due
    }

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
