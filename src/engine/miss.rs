//! The miss path: look again under the lock, share another thread's registration or decide what to
//! register. [`super::widening`] and [`super::extent`] choose the range, and [`super::admission`] registers it.

use std::cell::Cell;

use super::Engine;
use super::admission::Wanted;
use super::waiting::Witness;
use crate::budget::{BudgetGuard, BudgetState};
use crate::entry::hazard::Lookup;
use crate::entry::state::{Lifetime, Snapshot};
use crate::entry::{Candidate, Descriptor, EntryPtr, Reference};
use crate::error::Cause;
use crate::os::cancel::NoCancel;
use crate::os::exit;
use crate::reason::Fate;
use crate::store::hold::Hold;
use crate::trace::{Kind, request_terms};
use crate::{Error, MissReason, Mode, Options, Region};

/// After this many entries in a row have died without a hit, a new mapping's first request is not cached.
/// A wrong guess ends that and costs two hits at most, which is less than one in a hundred requests.
const THROWAWAY_STREAK: u64 = 200;

/// What the tree has around a request.
#[derive(Default)]
pub(super) struct Survey {
    /// An entry that serves the request, or will once the registrar has answered.
    pub(super) cover: Option<(EntryPtr, Snapshot)>,
    /// Cached entries that only overlap it, or as many as there is memory for.
    pub(super) neighbours: Vec<Descriptor>,
    /// Keys are short, and some entry ends or begins where the request begins or ends.
    may_coalesce: bool,
    /// A cached entry would serve it but for its access.
    lacks_rights: bool,
    /// One that covers it has lost its pages, and may have no ghost yet.
    was_replaced: bool,
}

/// A valid request that found no hit.
pub(super) struct Miss {
    pub(super) asked: Region,
    pub(super) pages: Region,
    /// The monitor could vouch for the host entries just now.
    pub(super) is_monitored: bool,
    pub(super) no_cancel: NoCancel,
}

impl Engine {
    pub(super) fn miss(
        &self,
        Miss { asked, pages, is_monitored, no_cancel: _no_cancel }: Miss,
        options: &Options,
        witness: Option<&Witness>,
    ) -> Result<Hold, Error> {
        let Options { mode, is_exact, .. } = *options;
        if !self.store.is_at_home() {
            return Err(Cause::OtherThread(asked).into());
        }
        self.store.announce_changes();
        let (own, descriptor) = self.describe(asked, pages, options)?;
        if descriptor.identity.is_none() && witness.is_some_and(|witness| !witness.was_on_host) {
            return Err(Cause::Unmapped(asked).into());
        }
        let lifetime = match mode {
            Mode::Bypass => Lifetime::Private,
            _ if !is_monitored && descriptor.identity.is_none() => Lifetime::Private,
            Mode::Cached if witness.is_none() && self.is_throwaway(descriptor) => Lifetime::Private,
            Mode::Cached if self.policy.leave_pinned => Lifetime::Cached,
            _ => Lifetime::Transient,
        };
        let obstacle = &Cell::new(evident_obstacle(mode, is_monitored, descriptor));
        let wanted = Wanted { asked, own, descriptor, lifetime, options, witness, obstacle };

        let Some(budget) = &mut self.budget.lock() else { return Err(Cause::Forked.into()) };
        budget.spare_mappings();
        self.prepare(budget, descriptor.region)?;
        let mut survey = Survey::default();
        if mode == Mode::Cached && lifetime != Lifetime::Private {
            survey = self.survey(budget.state(), wanted);
            if let Some((cover, seen)) = survey.cover {
                // SAFETY: the engine keeps the tree.
                let cover = unsafe { cover.candidate() };
                if let Some(hold) = await_registration(budget, cover, seen, wanted) {
                    self.count(Lookup::Hit);
                    return Ok(self.traced(Kind::Request, (asked, options), None, hold));
                }
                // From here on other threads' entries are ignored. If the range cannot be registered,
                // sharing again would have this request wait for each waiter's failure in turn.
                self.prepare(budget, descriptor.region)?;
                survey = self.survey(budget.state(), wanted);
            }
        }

        self.store.counters.misses.bump();
        let number = self.store.counters.misses.get();
        // Before the registration, whose evictions make new ghosts.
        let (history, _) = self.history(budget.state(), own, &survey);
        let new = if lifetime == Lifetime::Cached
            && !is_exact
            && (!survey.neighbours.is_empty() || survey.may_coalesce)
        {
            self.register_among(budget, wanted, &survey.neighbours)
        } else {
            self.register_alone(budget, wanted)
        };
        let reason = obstacle.get().unwrap_or(history);
        self.store.counters.misses_for(reason).bump();
        if descriptor.identity.is_some() {
            // The reaper looks for freed allocations while there are any entries of them.
            self.store.doorbell.ring();
        }
        // A driver may register its exit handler only when it is first used, and so may the program.
        if !cfg!(pincache_loom)
            && (self.policy.has_reaper || witness.is_some())
            && number.is_power_of_two()
        {
            budget.unlocked(exit::renew_handler);
        }
        let new = new.inspect_err(|_| {
            self.store.counters.failures.bump();
            let terms = request_terms(options, Some(reason));
            self.store.trace.inspect(|trace| trace.note(Kind::Request, terms, asked, 0));
        })?;
        Ok(self.traced(Kind::Request, (asked, options), Some(reason), new.into()))
    }

    /// The range that a request needs, and the entry to try for first.
    #[inline(always)]
    pub(super) fn describe(
        &self,
        asked: Region,
        pages: Region,
        options: &Options,
    ) -> Result<(Region, Descriptor), Error> {
        if self.policy.devices.is_some()
            && let Some(whole) = self.device_descriptor(asked, options.access)?
        {
            let (own, region) = self.on_device(asked, whole.region, options);
            return Ok((own, Descriptor { region, ..whole }));
        }
        let own = if options.is_exact { asked } else { pages };
        Ok((own, Descriptor { region: own, access: options.access, identity: None }))
    }

    /// Why no entry serves `own`, if nothing would keep a new one out of the cache.
    #[inline]
    pub(super) fn history(
        &self,
        state: &BudgetState,
        own: Region,
        survey: &Survey,
    ) -> (MissReason, Option<Fate>) {
        let fate = match () {
            () if !self.policy.leave_pinned => return (MissReason::Bypass, None),
            () if survey.lacks_rights => return (MissReason::MoreRights, None),
            () if survey.was_replaced => Some(Fate::Replaced),
            () => state.registry.ghosts.recall(self.store.serial, own),
        };
        (fate.map_or(MissReason::FirstUse, Fate::reason), fate)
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
    pub(super) fn survey(&self, state: &BudgetState, request: Wanted<'_>) -> Survey {
        let (mut survey, wanted) = (Survey::default(), request.descriptor);
        let Some(entries) = state.entries(&self.store) else { return survey };
        let margin = usize::from(self.should_coalesce(state, wanted));
        let around = Region::between(
            wanted.region.addr().saturating_sub(margin),
            wanted.region.end().saturating_add(margin),
        );
        entries.for_each_overlapping(around, |entry| {
            if !entry.region().overlaps(wanted.region) {
                survey.may_coalesce = true;
                return;
            }
            let seen = entry.state.load();
            let found = entry.descriptor(seen);
            let covers = found.region.covers(request.own);
            if seen.is_invalid() || found.identity != wanted.identity {
                survey.was_replaced |= covers && seen.was_replaced() && !seen.is_condemned();
                return;
            }
            survey.lacks_rights |= seen.is_cached()
                && match request.options.is_exact {
                    true => found.region == request.own && found.access != wanted.access,
                    false => covers && !found.access.serves(wanted.access),
                };
            if request.is_served_by(*entry, seen) && (seen.is_usable() || survey.cover.is_none()) {
                survey.cover = Some((entry.ptr(), seen));
            } else if seen.is_cached()
                && (seen.is_device() || self.is_whole_pages(found.region))
                && survey.neighbours.try_reserve(1).is_ok()
            {
                survey.neighbours.push(found);
            }
        });
        survey
    }
}

/// What keeps a request from the cache before its pages and its size are even looked at.
#[inline]
pub(super) fn evident_obstacle(
    mode: Mode,
    is_monitored: bool,
    descriptor: Descriptor,
) -> Option<MissReason> {
    match () {
        () if mode != Mode::Cached => Some(MissReason::Bypass),
        () => (!is_monitored && descriptor.identity.is_none()).then_some(MissReason::Unwatchable),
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
    wanted: Wanted<'_>,
) -> Option<Hold> {
    while seen.is_pending() {
        if !budget.may_wait() {
            return None;
        }
        budget.wait();
        // By now the memory may be another entry's, which will do if it serves the request too.
        seen = cover.state.load();
        if seen.is_invalid() || !wanted.is_served_by(cover, seen) {
            return None;
        }
    }
    Reference::acquire(cover, seen).map(Hold::from)
}
