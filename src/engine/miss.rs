//! The miss path: look again under the lock, share another thread's registration or decide what to
//! register, and drop what the new entry makes unnecessary. [`super::pin`] does the registering.

use std::sync::Arc;

use super::books::Locked;
use super::lanes::Event;
use super::merge::widen;
use super::pin::Wanted;
use super::{Engine, Hold};
use crate::error::Cause;
use crate::index::entry::Key;
use crate::index::state::{Change, Life};
use crate::index::{EntryRef, MAX_LEN};
use crate::sync::Relaxed;
use crate::{Access, Error, Mode, Region};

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
        let mut key = Key { region: pages, access, identity: None };
        if self.policy.devices.is_some() {
            key = self.device_key(asked, access, mode)?.unwrap_or(key);
        }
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
        let entry = if life == Life::Cached && !survey.neighbours.is_empty() {
            self.register_among(&mut ledger, wanted, &survey.neighbours)
        } else {
            self.register_exact(&mut ledger, wanted)
        };
        entry.map(Hold::shared).inspect_err(|_| self.counters.failures.bump())
    }

    /// Takes in the neighbours that it can, and drops those that the new entry makes unnecessary.
    #[inline(never)]
    fn register_among(
        self: &Arc<Self>,
        ledger: &mut Locked<'_>,
        wanted: Wanted,
        neighbours: &[EntryRef],
    ) -> Result<EntryRef, Error> {
        let widening = widen(wanted.key, neighbours, self.policy.merge);
        let new =
            match widening.and_then(|widening| self.register_widened(ledger, wanted, widening)) {
                Some(new) => new,
                None => self.register_exact(ledger, wanted)?,
            };
        if new.state.load().is_cached() {
            self.tree.for_each_overlapping(new.region(), |old| {
                if old != new && old.state.load().is_cached() && new.key().serves(old.key()) {
                    ledger.retire(old);
                }
            });
        }
        Ok(new)
    }

    /// The whole allocation, if `asked` is device memory.
    #[inline(never)]
    fn device_key(&self, asked: Region, access: Access, mode: Mode) -> Result<Option<Key>, Error> {
        let Some((whole, identity)) = self.allocation_at(asked.addr())? else {
            return Ok(None);
        };
        if !whole.covers(asked) || whole.len() > MAX_LEN {
            return Err(Cause::OutsideAllocation(asked, whole).into());
        }
        let identity = Some(identity);
        self.invalidate_where(whole, Change::Certain, |entry| entry.identity() != identity);
        Ok(Some(Key { region: if mode == Mode::Bypass { asked } else { whole }, access, identity }))
    }

    /// Clears away the dead, and surveys the range. The survey holds until the lock is released.
    #[inline(always)]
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

    pub(super) fn ensure_open(&self) -> Result<(), Error> {
        if self.closed.load(Relaxed) { Err(Cause::Closed.into()) } else { Ok(()) }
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
