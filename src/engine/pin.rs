//! The second half of a miss: publish a pending entry, watch its pages, make room, pin, complete.
//!
//! Publishing comes first, so an invalidation at any later step finds the entry, and a second thread
//! that wants the same range waits for this one's answer.

use std::sync::Arc;

use super::books::Locked;
use super::merge::Widening;
use super::room::{Amount, Struggle};
use super::{Counters, Engine};
use crate::error::{Cause, Shortage};
use crate::index::EntryRef;
use crate::index::entry::Key;
use crate::index::state::Life;
use crate::monitor::Coverage;
use crate::{Error, Region, RegisterError, os};

/// What a request needs.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    /// The caller's own range, for messages.
    pub(super) asked: Region,
    pub(super) key: Key,
    pub(super) life: Life,
}

impl Engine {
    /// Registers just what is wanted. The caller holds the new entry.
    #[inline]
    pub(super) fn register_exact(
        self: &Arc<Self>,
        ledger: &mut Locked<'_>,
        wanted: Wanted,
    ) -> Result<EntryRef, Error> {
        self.ensure_open()?;
        let entry = ledger.writer(self).publish(&self.tree, wanted.key, wanted.life);
        let life = ledger
            .struggling(|ledger, struggle| self.pin_exact(ledger, entry, wanted, struggle))
            .inspect_err(|_| abandon(ledger, entry))?;
        self.complete(ledger, entry, life);
        Ok(entry)
    }

    /// Tells how long the entry may live.
    fn pin_exact(
        self: &Arc<Self>,
        ledger: &mut Locked<'_>,
        entry: EntryRef,
        wanted: Wanted,
        struggle: &mut Struggle,
    ) -> Result<Life, Error> {
        let mut life = match self.cover(ledger, wanted) {
            Coverage::Watched => wanted.life,
            Coverage::Unwatchable => Life::Private,
            Coverage::Unmapped => return Err(Cause::Unmapped(wanted.asked).into()),
        };
        let cost = Amount::of(&entry);
        if !ledger.charge_within_soft_limits(cost, struggle) {
            ledger
                .charge_within_hard_limits(cost, struggle)
                .map_err(|why| exhausted(ledger, wanted.asked, why))?;
            life = life.min(Life::Transient);
        }
        loop {
            let deregistrations = ledger.deregistrations;
            let Err(error) = ledger.unlocked(|| self.call_register(entry)) else {
                return Ok(life);
            };
            if matches!(error, RegisterError::Exhausted(_))
                && ledger.relieve(deregistrations, struggle)
            {
                self.counters.retries.bump();
                ledger.drop_later(error);
                continue;
            }
            ledger.pinned -= cost;
            return Err(match error {
                RegisterError::Exhausted(error) => {
                    exhausted(ledger, wanted.asked, Shortage::Backend(error))
                }
                RegisterError::Failed(error) => Cause::Backend(wanted.asked, error).into(),
            });
        }
    }

    /// Registers more than is wanted, if that can be cached at the first try.
    ///
    /// The extra pages are not the caller's, so they may be on their way out. That is reported *before*
    /// the pages go, so the new entry must catch each such report, or learn of it from a source.
    pub(super) fn register_widened(
        self: &Arc<Self>,
        ledger: &mut Locked<'_>,
        wanted: Wanted,
        widening: Widening,
    ) -> Option<EntryRef> {
        let entry = ledger.writer(self).publish(&self.tree, widening.key, Life::Cached);
        // A walk in progress may have passed the new entry's place, and not yet reached a source.
        let sources_live = self.tree.has_no_walkers()
            && widening.sources.iter().all(|source| !source.state.load().is_invalid());
        // The sources' pages are watched already.
        if sources_live
            && self.cover(ledger, wanted) == Coverage::Watched
            && self.pin_once(ledger, entry)
        {
            self.complete(ledger, entry, Life::Cached);
            if entry.state.load().is_cached() {
                self.counters.merges.bump();
                return Some(entry);
            }
        }
        abandon(ledger, entry);
        None
    }

    fn pin_once(self: &Arc<Self>, ledger: &mut Locked<'_>, entry: EntryRef) -> bool {
        let cost = Amount::of(&entry);
        if !ledger.struggling(|ledger, struggle| ledger.charge_within_soft_limits(cost, struggle)) {
            return false;
        }
        let pinned = ledger.unlocked(|| self.call_register(entry).is_ok());
        if !pinned {
            ledger.pinned -= cost;
        }
        pinned
    }

    /// Has the monitor watch the wanted pages, unless nothing depends on that.
    #[inline(always)]
    fn cover(&self, ledger: &mut Locked<'_>, wanted: Wanted) -> Coverage {
        if wanted.life == Life::Private || wanted.key.identity.is_some() {
            return Coverage::Watched;
        }
        let pages = wanted.key.region;
        self.watch.recall(pages).unwrap_or_else(|| ledger.unlocked(|| self.watch.learn(pages)))
    }

    fn complete(&self, ledger: &mut Locked<'_>, entry: EntryRef, life: Life) {
        let Counters { bytes, peak_bytes, .. } = &*self.counters;
        bytes.set(bytes.get().wrapping_add(entry.region().len() as u64));
        peak_bytes.set(peak_bytes.get().max(bytes.get()));
        // Under a bound on idle entries, an entry joins the LRU only when it is released.
        let into_lru = ledger.limits.idle_regions == usize::MAX;
        if entry.state.complete(life, into_lru).in_lru() {
            ledger.enter_lru(entry);
        }
        ledger.notify();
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
    let Amount { bytes: pinned, regions } = ledger.pinned;
    Cause::Exhausted { asked, why, pinned, regions, memlock: os::memlock_limit_text() }.into()
}
