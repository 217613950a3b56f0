//! The LRU order, kept without help from hits: a calendar queue with lazy promotion.
//!
//! A coarse clock ticks once in every `max(1, entries / 16)` insertions, and a release stamps its
//! entry with the reading. There is a list for each of the last 64 ticks. The evictor looks at the
//! oldest, and moves an entry that has a newer stamp to that tick's list.
//!
//! So entries leave in exact LRU order, but for two kinds of tie: those last used in the same tick,
//! and those that have all been unused for 64 ticks. And a search for the oldest is cut short if thousands
//! in a row have been used again.

use std::sync::Arc;

use crate::entry::clock::Clock;
use crate::entry::{Entry, EntryPtr};
use crate::reason::Eviction;

const LISTS: u64 = 64;
const TICKS_PER_TURNOVER: usize = 16;
/// The most entries that one search moves. Even if each misses the processor's caches, that takes
/// well under a millisecond.
const LONGEST_SEARCH: usize = 2048;

pub(super) struct Oldest {
    pub(super) entry: EntryPtr,
    /// The tick of its last use.
    pub(super) used: u64,
    /// It is only the oldest of those that the search has seen. The next one goes on from there.
    pub(super) is_guess: bool,
}

#[derive(Clone, Copy, Default)]
struct List {
    oldest: Option<EntryPtr>,
    newest: Option<EntryPtr>,
}

impl List {
    /// Makes `newer` follow `older`. `None` stands for that end of the list.
    ///
    /// # Safety
    /// Both are in this LRU, or are entering it.
    unsafe fn join(&mut self, older: Option<EntryPtr>, newer: Option<EntryPtr>) {
        // SAFETY: the LRU has their links to itself (entry rule 4).
        unsafe {
            match older {
                Some(older) => older.as_ref().cold().newer.set(newer),
                None => self.oldest = newer,
            }
            match newer {
                Some(newer) => newer.as_ref().cold().older.set(older),
                None => self.newest = older,
            }
        }
    }
}

/// The entries of one kind of memory.
struct Calendar {
    lists: [List; LISTS as usize],
    /// The tick of the oldest list, which also has whatever is older than that.
    oldest_tick: u64,
    len: usize,
}

impl Calendar {
    fn list(&mut self, tick: u64) -> &mut List {
        &mut self.lists[(tick % LISTS) as usize]
    }

    /// The next tick may need the oldest one's list, whose entries then go in front of the next.
    fn end_tick(&mut self, ended: u64) {
        if ended + 1 - self.oldest_tick == LISTS {
            let expired = std::mem::take(self.list(self.oldest_tick));
            self.oldest_tick += 1;
            if expired.oldest.is_some() {
                let next = self.list(self.oldest_tick);
                // SAFETY: both come from the lists.
                unsafe { next.join(expired.newest, next.oldest) };
                next.oldest = expired.oldest;
            }
        }
    }

    /// # Safety
    /// As [`Lru::push`].
    unsafe fn append(&mut self, entry: Entry<'_>, tick: u64) {
        let list = self.list(tick);
        // SAFETY: the caller's promise.
        unsafe {
            list.join(list.newest, Some(entry.ptr()));
            list.join(Some(entry.ptr()), None);
        }
        self.len += 1;
    }

    /// # Safety
    /// `entry` is in this calendar.
    unsafe fn remove(&mut self, entry: Entry<'_>, clock: &Clock) {
        // SAFETY: the LRU has its links to itself (entry rule 4).
        let (older, newer) = unsafe { (entry.cold().older.get(), entry.cold().newer.get()) };
        // Only an entry at an end changes its list's head, and only then must the list be found.
        let mut ticks = self.oldest_tick..clock.now() + 1;
        let tick = match (older, newer) {
            (None, _) => ticks.find(|tick| self.list(*tick).oldest == Some(entry.ptr())),
            (_, None) => ticks.rfind(|tick| self.list(*tick).newest == Some(entry.ptr())),
            _ => None,
        };
        // SAFETY: its neighbours are in the calendar too.
        unsafe { self.list(tick.unwrap_or_default()).join(older, newer) };
        self.len -= 1;
    }

    fn oldest(&mut self, clock: &Clock) -> Option<Oldest> {
        let (mut moved, mut guess) = (0, None::<Oldest>);
        while self.len > 0 && moved < LONGEST_SEARCH {
            let Some(oldest) = self.list(self.oldest_tick).oldest else {
                self.oldest_tick += 1;
                continue;
            };
            // SAFETY: it is in this calendar, and so in its tree.
            unsafe {
                let entry = oldest.as_ref();
                let used = clock.last_use(&entry);
                if used <= self.oldest_tick {
                    return Some(Oldest { entry: oldest, used, is_guess: false });
                }
                self.remove(entry, clock);
                self.append(entry, used);
                moved += 1;
                if guess.as_ref().is_none_or(|guess| used < guess.used) {
                    guess = Some(Oldest { entry: oldest, used, is_guess: true });
                }
            }
        }
        guess
    }
}

/// Which entries would free what is short.
#[derive(Clone, Copy)]
pub(super) enum Pool {
    Host,
    Device,
    Any,
}

impl From<Eviction> for Pool {
    fn from(cause: Eviction) -> Self {
        match cause {
            Eviction::Bytes | Eviction::Mappings => Self::Host,
            Eviction::DeviceBytes => Self::Device,
            _ => Self::Any,
        }
    }
}

pub(super) struct Lru {
    pub(super) clock: Arc<Clock>,
    /// Of host memory, and of device memory.
    calendars: Box<[Calendar; 2]>,
    pushes_this_tick: usize,
}

impl Lru {
    pub(super) fn new() -> Self {
        const EMPTY: Calendar = Calendar {
            lists: [List { oldest: None, newest: None }; LISTS as usize],
            oldest_tick: 0,
            len: 0,
        };
        Self { clock: Arc::default(), calendars: Box::new([EMPTY; 2]), pushes_this_tick: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.calendars[0].len + self.calendars[1].len
    }

    /// Ends the current tick, and returns it.
    pub(super) fn tick(&mut self) -> u64 {
        let ended = self.clock.now();
        self.calendars.iter_mut().for_each(|calendar| calendar.end_tick(ended));
        self.clock.tick();
        self.pushes_this_tick = 0;
        ended
    }

    /// Adds `entry` as the most recently used.
    ///
    /// # Safety
    /// It is in no LRU, and stays in its tree until it has been removed from this one.
    pub(super) unsafe fn push(&mut self, entry: Entry<'_>) {
        if self.pushes_this_tick >= (self.len() / TICKS_PER_TURNOVER).max(1) {
            self.tick();
        }
        self.pushes_this_tick += 1;
        self.clock.stamp(&entry);
        // SAFETY: the caller's promise.
        unsafe { self.calendars[place_of(entry)].append(entry, self.clock.now()) };
    }

    /// # Safety
    /// `entry` is in this LRU.
    pub(super) unsafe fn remove(&mut self, entry: Entry<'_>) {
        // SAFETY: the caller's promise, and an entry's kind of memory never changes.
        unsafe { self.calendars[place_of(entry)].remove(entry, &self.clock) };
    }

    /// The least recently used entry of `pool`. It stays on the list.
    pub(super) fn oldest(&mut self, pool: Pool) -> Option<Oldest> {
        let [host, device] = &mut *self.calendars;
        match pool {
            Pool::Host => host.oldest(&self.clock),
            Pool::Device => device.oldest(&self.clock),
            Pool::Any => match (host.oldest(&self.clock), device.oldest(&self.clock)) {
                (Some(one), Some(other)) => {
                    let is_guess = one.is_guess || other.is_guess;
                    Some(Oldest { is_guess, ..if other.used < one.used { other } else { one } })
                }
                (one, other) => one.or(other),
            },
        }
    }
}

fn place_of(entry: Entry<'_>) -> usize {
    entry.state.load().is_device().into()
}

#[cfg(all(test, not(pincache_loom)))]
mod tests;
