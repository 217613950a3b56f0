//! The LRU order, kept without help from hits.
//!
//! A coarse clock ticks once in every `max(1, entries / 16)` insertions, and a release stamps its
//! entry with the reading. There is a list for each of the last 64 ticks. The evictor looks at the
//! oldest, and moves an entry that has a newer stamp to that tick's list.
//!
//! So entries leave in exact LRU order, but for two kinds of tie: those last used in the same tick,
//! and those that have all been unused for 64 ticks.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use crate::index::{Entry, EntryRef};
use crate::sync::{Counter, Relaxed};

const LISTS: u64 = 64;
const TICKS_PER_TURNOVER: usize = 16;

#[derive(Default)]
pub(super) struct Clock(CachePadded<Counter>);

impl Clock {
    /// Writes at most once in a tick, so in the steady state an entry's line stays shared.
    #[inline(always)]
    pub(super) fn stamp(&self, entry: &Entry) {
        let now = self.0.get() as u32;
        if entry.used.load(Relaxed) != now {
            entry.used.store(now, Relaxed);
        }
    }
}

#[derive(Clone, Copy, Default)]
struct List {
    oldest: Option<EntryRef>,
    newest: Option<EntryRef>,
}

impl List {
    /// Makes `newer` follow `older`. `None` stands for that end of the list.
    fn join(&mut self, older: Option<EntryRef>, newer: Option<EntryRef>) {
        match older {
            Some(older) => older.links().newer.set(newer),
            None => self.oldest = newer,
        }
        match newer {
            Some(newer) => newer.links().older.set(older),
            None => self.newest = older,
        }
    }
}

pub(super) struct Lru {
    clock: Arc<Clock>,
    lists: [List; LISTS as usize],
    /// The tick of the oldest list, which also has whatever was filed before it.
    oldest_tick: u64,
    len: usize,
    pushes_this_tick: usize,
}

impl Lru {
    pub(super) fn new() -> Self {
        Self {
            clock: Arc::default(),
            lists: [List::default(); LISTS as usize],
            oldest_tick: 0,
            len: 0,
            pushes_this_tick: 0,
        }
    }

    pub(super) fn clock(&self) -> Arc<Clock> {
        self.clock.clone()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    fn now(&self) -> u64 {
        self.clock.0.get()
    }

    fn list(&mut self, tick: u64) -> &mut List {
        &mut self.lists[(tick % LISTS) as usize]
    }

    /// Ends the current tick, and returns it.
    pub(super) fn tick(&mut self) -> u64 {
        let ended = self.now();
        if ended + 1 - self.oldest_tick == LISTS {
            let expired = std::mem::take(self.list(self.oldest_tick));
            self.oldest_tick += 1;
            if expired.oldest.is_some() {
                let next = self.list(self.oldest_tick);
                next.join(expired.newest, next.oldest);
                next.oldest = expired.oldest;
            }
        }
        self.clock.0.set(ended + 1);
        self.pushes_this_tick = 0;
        ended
    }

    /// Adds `entry` as the most recently used.
    pub(super) fn push(&mut self, entry: EntryRef) {
        if self.pushes_this_tick >= (self.len / TICKS_PER_TURNOVER).max(1) {
            self.tick();
        }
        self.pushes_this_tick += 1;
        self.clock.stamp(&entry);
        self.file(entry, self.now());
    }

    fn file(&mut self, entry: EntryRef, tick: u64) {
        let list = self.list(tick);
        list.join(list.newest, Some(entry));
        list.join(Some(entry), None);
        self.len += 1;
    }

    pub(super) fn remove(&mut self, entry: EntryRef) {
        let (older, newer) = (entry.links().older.get(), entry.links().newer.get());
        // Its list matters only if it is at an end, and then the search starts where that is likely.
        let mut ticks = self.oldest_tick..self.now() + 1;
        let tick = match (older, newer) {
            (None, _) => ticks.find(|tick| self.list(*tick).oldest == Some(entry)),
            (_, None) => ticks.rfind(|tick| self.list(*tick).newest == Some(entry)),
            _ => None,
        };
        self.list(tick.unwrap_or_default()).join(older, newer);
        self.len -= 1;
    }

    /// The tick in which `entry` was last used.
    pub(super) fn last_use(&self, entry: &Entry) -> u64 {
        let age = (self.now() as u32).wrapping_sub(entry.used.load(Relaxed));
        self.now().saturating_sub(age.into())
    }

    /// The least recently used entry. It stays on the list.
    pub(super) fn oldest(&mut self) -> Option<EntryRef> {
        while self.len > 0 {
            let Some(entry) = self.list(self.oldest_tick).oldest else {
                self.oldest_tick += 1;
                continue;
            };
            let used = self.last_use(&entry);
            if used <= self.oldest_tick {
                return Some(entry);
            }
            self.remove(entry);
            self.file(entry, used);
        }
        None
    }
}
