//! The miss path: look again under the lock, share another thread's registration or decide what to
//! register, and drop what the new entry makes unnecessary. [`super::admission`] does the registering.

use super::Engine;
use super::admission::{Effort, Wanted};
use super::merge::widen;
use crate::budget::{BudgetGuard, BudgetState};
use crate::entry::hazard::Lookup;
use crate::entry::state::{Lifetime, Snapshot};
use crate::entry::{Candidate, Descriptor, Entry, Reference};
use crate::error::Cause;
use crate::os::exit;
use crate::store::hold::Hold;
use crate::{Access, Error, Mode, Region};

/// After this many entries in a row have died without a hit, a new mapping's first request is not cached.
/// A wrong guess ends that and costs two hits at most, which is less than one in a hundred requests.
const THROWAWAY_STREAK: u64 = 200;

/// What the tree has around a request.
#[derive(Default)]
struct Survey<'s> {
    /// An entry that serves the request, or will once the registrar has answered.
    cover: Option<(Entry<'s>, Snapshot)>,
    /// Cached entries that only overlap it, or as many as there is memory for.
    neighbours: Vec<Descriptor>,
}

impl Engine {
    /// `monitored` is whether the monitor could vouch for the host entries just now.
    pub(super) fn miss(
        &self,
        asked: Region,
        pages: Region,
        access: Access,
        mode: Mode,
        monitored: bool,
    ) -> Result<Hold, Error> {
        let mut descriptor = Descriptor { region: pages, access, identity: None };
        if self.policy.devices.is_some() {
            descriptor = self.device_descriptor(asked, access, mode)?.unwrap_or(descriptor);
        }
        let lifetime = match mode {
            Mode::Bypass => Lifetime::Private,
            _ if !monitored && descriptor.identity.is_none() => Lifetime::Private,
            Mode::Cached if self.is_throwaway(descriptor) => Lifetime::Private,
            Mode::Cached if self.policy.leave_pinned => Lifetime::Cached,
            _ => Lifetime::Transient,
        };
        let wanted = Wanted { asked, descriptor, lifetime };

        let Some(budget) = &mut self.budget.lock() else { return Err(Cause::Forked.into()) };
        budget.spare_mappings();
        self.prepare(budget, descriptor.region)?;
        let mut neighbours = Vec::new();
        if mode == Mode::Cached && lifetime != Lifetime::Private {
            let survey = self.survey(budget.state(), descriptor);
            neighbours = survey.neighbours;
            if let Some((cover, seen)) = survey.cover {
                // SAFETY: the engine keeps the tree.
                let cover = unsafe { cover.ptr().candidate() };
                if let Some(hold) = await_registration(budget, cover, seen, descriptor) {
                    self.count(Lookup::Hit);
                    return Ok(hold);
                }
                // From here on other threads' entries are ignored. If the range cannot be registered,
                // sharing again would have this request wait for each waiter's failure in turn.
                self.prepare(budget, descriptor.region)?;
                neighbours = self.survey(budget.state(), descriptor).neighbours;
            }
        }

        self.store.counters.misses.bump();
        let number = self.store.counters.misses.get();
        let new = if lifetime == Lifetime::Cached && !neighbours.is_empty() {
            self.register_among(budget, wanted, &neighbours)
        } else {
            self.register_exact(budget, wanted)
        };
        // A driver may register its exit handler only when it is first used, and so may the program.
        if !cfg!(pincache_loom) && self.policy.has_reaper && number.is_power_of_two() {
            budget.unlocked(exit::renew_handler);
        }
        new.map(Hold::from).inspect_err(|_| self.store.counters.failures.bump())
    }

    /// Whether the program is likely to unmap this memory after one use, so that watching it would be a
    /// waste.
    fn is_throwaway(&self, descriptor: Descriptor) -> bool {
        let streak = &self.store.unused_deaths;
        if streak.get() < THROWAWAY_STREAK || descriptor.identity.is_some() {
            return false;
        }
        let is_first = self.watch.is_first_request(descriptor.region);
        if is_first == Some(false) {
            streak.set(0);
        }
        is_first == Some(true)
    }

    /// Clears away the dead that nobody else would, or not in time, and waits for this request's turn.
    #[inline(always)]
    fn prepare(&self, budget: &mut BudgetGuard<'_>, region: Region) -> Result<(), Error> {
        if self.policy.has_reaper {
            budget.collect_overlapping(&self.store, region);
        } else {
            budget.collect(&self.store);
        }
        budget.deregister_pending();
        budget.wait_for_starving_request();
        if budget.state().is_open(&self.store) { Ok(()) } else { Err(Cause::Closed.into()) }
    }

    #[inline(always)]
    fn survey<'s>(&self, state: &'s BudgetState, wanted: Descriptor) -> Survey<'s> {
        let mut survey = Survey::default();
        let Some(entries) = state.entries(&self.store) else { return survey };
        entries.for_each_overlapping(wanted.region, |entry| {
            let seen = entry.state.load();
            let found = entry.descriptor(seen);
            if seen.is_invalid() || found.identity != wanted.identity {
                return;
            }
            if found.serves(wanted) && (seen.is_usable() || survey.cover.is_none()) {
                survey.cover = Some((entry, seen));
            } else if seen.is_cached() && survey.neighbours.try_reserve(1).is_ok() {
                survey.neighbours.push(found);
            }
        });
        survey
    }

    #[inline]
    fn register_exact(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted,
    ) -> Result<Reference, Error> {
        let new = budget.state().publish(&self.store, wanted.descriptor, wanted.lifetime)?;
        self.admit(budget, new, wanted, Effort::Insist)
    }

    /// Takes in the neighbours that it can, and drops those that the new entry makes unnecessary.
    #[inline(never)]
    fn register_among(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted,
        neighbours: &[Descriptor],
    ) -> Result<Reference, Error> {
        let wide = widen(wanted.descriptor, neighbours, self.policy.merge);
        let new = match self.register_merged(budget, wanted, wide) {
            Some(merged) => merged,
            None => self.register_exact(budget, wanted)?,
        };
        let (entry, seen) = (new.entry(), new.entry().state.load());
        if seen.is_cached() {
            budget.state().for_each_overlapping(&self.store, entry.region(), |registry, old| {
                let its = old.state.load();
                if old != entry
                    && its.is_cached()
                    && entry.descriptor(seen).serves(old.descriptor(its))
                {
                    registry.retire(old);
                }
            });
        }
        Ok(new)
    }

    /// Registers `wide` if it is more than is wanted, and can be cached at the first try.
    ///
    /// The extra pages are not the caller's, so their owner may be discarding them, which is reported
    /// *before* they go. A report that comes after the publication finds the new entry. One that
    /// came before has invalidated a neighbour, or is still under way.
    fn register_merged(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted,
        wide: Descriptor,
    ) -> Option<Reference> {
        if wide == wanted.descriptor {
            return None;
        }
        let state = budget.state();
        let new = state.publish(&self.store, wide, Lifetime::Cached).ok()?;
        let is_justified = state.has_no_readers(&self.store) && {
            let still_valid = self.survey(state, wanted.descriptor).neighbours;
            widen(wanted.descriptor, &still_valid, self.policy.merge) == wide
        };
        if !is_justified {
            state.abandon(new.into());
            return None;
        }
        match self.admit(budget, new, wanted, Effort::TryOnce) {
            Ok(new) if new.entry().state.load().is_cached() => {
                self.store.counters.merges.bump();
                return Some(new);
            }
            Ok(invalidated) => budget.state().abandon(invalidated),
            Err(error) => budget.drop_unlocked(error),
        }
        None
    }
}

/// Holds the entry that was `seen`, once the registrar has answered. `None` if it failed or has gone,
/// or if this thread cannot wait.
///
/// A waiter has no reference, since that would keep a dead entry's room taken until it woke.
fn await_registration(
    budget: &mut BudgetGuard<'_>,
    cover: Candidate<'_>,
    mut seen: Snapshot,
    wanted: Descriptor,
) -> Option<Hold> {
    while seen.is_pending() {
        if !budget.may_wait() {
            return None;
        }
        budget.wait();
        // By now the memory may be another entry's, which will do if it serves the request too.
        seen = cover.state.load();
        if seen.is_invalid() || !cover.descriptor(seen).serves(wanted) {
            return None;
        }
    }
    Reference::acquire(cover, seen).map(Hold::from)
}
