//! The miss path: publish a pending entry, watch its pages, make room, pin, complete.
//!
//! Publishing comes first, so an invalidation at any later step finds the entry, and a second thread
//! that wants the same range waits for this one's answer.

use std::sync::Arc;

use super::books::Locked;
use super::lanes::Event;
use super::merge::{Widening, widen};
use super::room::{Amount, Fit, Struggle};
use super::{Engine, Hold};
use crate::error::{Cause, Shortage};
use crate::index::entry::Key;
use crate::index::state::{Change, Life};
use crate::index::{EntryRef, MAX_LEN};
use crate::monitor::Coverage;
use crate::sync::Relaxed;
use crate::{Access, Error, Mode, Region, RegisterError, os};

/// What a request needs.
#[derive(Clone, Copy)]
struct Wanted {
    /// The caller's own range, for messages.
    asked: Region,
    key: Key,
    life: Life,
}

/// What the tree has around a request.
#[derive(Default)]
struct Survey {
    /// An entry that serves the request, or will once the registrar has answered.
    cover: Option<EntryRef>,
    /// Cached entries that overlap it.
    neighbours: Vec<EntryRef>,
}

impl Engine {
    /// `monitored` is whether the monitor could vouch for the host entries just now.
    pub(super) fn miss(
        self: &Arc<Self>,
        asked: Region,
        pages: Region,
        access: Access,
        mode: Mode,
        monitored: bool,
    ) -> Result<Hold, Error> {
        let key = self.key_for(asked, pages, access, mode)?;
        let life = match mode {
            Mode::Bypass => Life::Private,
            _ if !monitored && key.identity.is_none() => Life::Private,
            Mode::Cached if self.policy.leave_pinned => Life::Cached,
            _ => Life::Transient,
        };
        let wanted = Wanted { asked, key, life };
        let may_share = mode == Mode::Cached && life != Life::Private;

        let mut ledger = self.books.lock();
        let mut survey = self.prepare(&mut ledger, key, may_share)?;
        if let Some(cover) = survey.cover {
            if let Some(hold) = share(&mut ledger, cover) {
                self.lanes.count(Event::Hit);
                return Ok(hold);
            }
            // Waiting a second time could mean queueing behind one failure after another.
            survey = self.prepare(&mut ledger, key, may_share)?;
        }

        self.counters.misses.bump();
        let neighbours = if life == Life::Cached {
            &survey.neighbours[..]
        } else {
            &[]
        };
        let max_len = MAX_LEN.min(if key.identity.is_none() {
            ledger.limits.soft.bytes
        } else {
            MAX_LEN
        });
        let mut entry = None;
        if let Some(widening) = widen(key, neighbours, self.policy.merge, max_len) {
            entry = self.register_widened(&mut ledger, wanted, widening);
        }
        let entry = match entry {
            Some(entry) => entry,
            None => self
                .register_exact(&mut ledger, wanted)
                .inspect_err(|_| self.counters.failures.bump())?,
        };
        if !neighbours.is_empty() {
            self.retire_subsumed(&mut ledger, entry);
        }
        Ok(Hold::shared(entry))
    }

    /// Whole pages of host memory, or a whole device allocation.
    fn key_for(
        &self,
        asked: Region,
        pages: Region,
        access: Access,
        mode: Mode,
    ) -> Result<Key, Error> {
        let Some(allocation) = self.allocation_at(asked.addr())? else {
            return Ok(Key {
                region: pages,
                access,
                identity: None,
            });
        };
        let whole = allocation.region();
        if !whole.covers(asked) || whole.len() > MAX_LEN {
            return Err(Cause::OutsideAllocation(asked, whole).into());
        }
        let identity = Key::identity_of(Some(allocation));
        self.invalidate_where(whole, Change::Certain, |entry| entry.identity() != identity);
        Ok(Key {
            region: if mode == Mode::Bypass { asked } else { whole },
            access,
            identity,
        })
    }

    /// Clears away the dead, and surveys the range. The survey holds until the lock is released.
    fn prepare(&self, ledger: &mut Locked<'_>, key: Key, may_share: bool) -> Result<Survey, Error> {
        ledger.collect(self);
        ledger.bury();
        ledger.give_way();
        self.ensure_open()?;
        let mut survey = Survey::default();
        if may_share {
            self.tree.for_each_overlapping(key.region, |entry| {
                let state = entry.state.load();
                if state.is_invalid() || entry.identity() != key.identity {
                    return;
                }
                if entry.key().serves(key) && (state.is_usable() || survey.cover.is_none()) {
                    survey.cover = Some(entry);
                } else if state.is_cached() {
                    survey.neighbours.push(entry);
                }
            });
        }
        Ok(survey)
    }

    fn ensure_open(&self) -> Result<(), Error> {
        if self.closed.load(Relaxed) {
            Err(Cause::Closed.into())
        } else {
            Ok(())
        }
    }

    fn register_exact(
        self: &Arc<Self>,
        ledger: &mut Locked<'_>,
        wanted: Wanted,
    ) -> Result<EntryRef, Error> {
        self.ensure_open()?;
        let entry = ledger
            .writer(self)
            .publish(&self.tree, wanted.key, wanted.life);
        self.fill(ledger, entry, wanted).map(|()| entry)
    }

    /// The extra pages are not the caller's, so they may be on their way out. Hooks and userfaultfd
    /// both report that *before* the pages go, so the new entry must catch each such report, or learn
    /// of it from a source.
    fn register_widened(
        self: &Arc<Self>,
        ledger: &mut Locked<'_>,
        wanted: Wanted,
        widening: Widening,
    ) -> Option<EntryRef> {
        let entry = ledger
            .writer(self)
            .publish(&self.tree, widening.key, wanted.life);
        // A walk in progress may have passed the new entry's place, and not yet reached a source.
        let sources_live = self.tree.has_no_walkers()
            && widening
                .sources
                .iter()
                .all(|source| !source.state.load().is_invalid());
        if sources_live {
            self.fill(ledger, entry, wanted).ok()?;
            if entry.state.load().is_cached() {
                self.counters.merges.bump();
                return Some(entry);
            }
        }
        abandon(ledger, entry);
        None
    }

    /// Takes a pending entry to its completion, or abandons it.
    fn fill(
        self: &Arc<Self>,
        ledger: &mut Locked<'_>,
        entry: EntryRef,
        wanted: Wanted,
    ) -> Result<(), Error> {
        let mut struggle = Struggle::default();
        let pinned = self.watch_and_pin(ledger, entry, wanted, &mut struggle);
        ledger.end_struggle(struggle);
        let life = pinned.inspect_err(|_| abandon(ledger, entry))?;

        // Under a bound on idle entries, an entry joins the LRU only when it is released.
        if entry
            .state
            .complete(life, ledger.limits.idle_regions == usize::MAX)
            .in_lru()
        {
            ledger.enter_lru(entry);
        }
        let bytes = self
            .counters
            .bytes
            .get()
            .wrapping_add(entry.region().len() as u64);
        self.counters.bytes.set(bytes);
        self.counters
            .peak_bytes
            .set(self.counters.peak_bytes.get().max(bytes));
        ledger.notify();
        Ok(())
    }

    /// Tells how long the entry may live.
    fn watch_and_pin(
        self: &Arc<Self>,
        ledger: &mut Locked<'_>,
        entry: EntryRef,
        wanted: Wanted,
        struggle: &mut Struggle,
    ) -> Result<Life, Error> {
        let mut life = wanted.life;
        if life != Life::Private && wanted.key.identity.is_none() {
            // The pages of a merge's sources are watched already.
            let pages = wanted.key.region;
            match self
                .watch
                .recall(pages)
                .unwrap_or_else(|| ledger.unlocked(|| self.watch.learn(pages)))
            {
                Coverage::Watched => {}
                Coverage::Unwatchable => life = Life::Private,
                Coverage::Unmapped => return Err(Cause::Unmapped(wanted.asked).into()),
            }
        }

        let cost = Amount::of(&entry);
        let fit = ledger
            .charge(cost, struggle)
            .map_err(|why| exhausted(ledger, wanted.asked, why))?;
        if fit == Fit::WithinHardOnly && life == Life::Cached {
            life = Life::Transient;
        }
        // A widened range is not worth an eviction after exhaustion: the exact one is tried instead.
        let is_exact = entry.key() == wanted.key;
        let error = loop {
            let deregistrations = ledger.deregistrations;
            match ledger.unlocked(|| self.call_register(entry)) {
                Ok(()) => return Ok(life),
                Err(RegisterError::Exhausted(_))
                    if is_exact && ledger.relieve(deregistrations, struggle) =>
                {
                    self.counters.retries.bump();
                }
                Err(error) => break error,
            }
        };
        ledger.pinned -= cost;
        Err(match error {
            RegisterError::Exhausted(error) => {
                exhausted(ledger, wanted.asked, Shortage::Backend(error))
            }
            RegisterError::Failed(error) => Cause::Backend(wanted.asked, error).into(),
        })
    }

    fn retire_subsumed(&self, ledger: &mut Locked<'_>, new: EntryRef) {
        if !new.state.load().is_cached() {
            return;
        }
        self.tree.for_each_overlapping(new.region(), |old| {
            if old != new && old.state.load().is_cached() && new.key().serves(old.key()) {
                ledger.retire(old);
            }
        });
    }
}

/// Holds `entry`, and waits for its registration if another thread is still making it.
fn share(ledger: &mut Locked<'_>, entry: EntryRef) -> Option<Hold> {
    if !entry.state.try_hold(true) {
        return None;
    }
    loop {
        let state = entry.state.load();
        if state.is_invalid() {
            ledger.release(entry);
            return None;
        }
        if state.is_usable() {
            return Some(Hold::shared(entry));
        }
        ledger.wait();
    }
}

/// Gives up the caller's own new entry, and sends its waiters off to try for themselves.
fn abandon(ledger: &mut Locked<'_>, entry: EntryRef) {
    ledger.retire(entry);
    ledger.release(entry);
    ledger.notify();
}

#[cold]
fn exhausted(ledger: &Locked<'_>, asked: Region, why: Shortage) -> Error {
    let Amount {
        bytes: pinned,
        regions,
    } = ledger.pinned;
    Cause::Exhausted {
        asked,
        why,
        pinned,
        regions,
        memlock: os::memlock_limit_text(),
    }
    .into()
}
