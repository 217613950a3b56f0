//! The one way by which a published entry becomes a registration: watch its pages, make room, pin,
//! and complete it.
//!
//! Publishing comes first, so an invalidation at any of these steps finds the entry, and a second
//! thread that wants the same range waits for this one's answer.

use std::cell::Cell;
use std::io;

use super::Engine;
use super::waiting::Witness;
use crate::budget::{Amount, BudgetGuard, BudgetState, Registry, RetryState};
use crate::entry::state::{Lifetime, Snapshot};
use crate::entry::{Candidate, Descriptor, Entry, PendingEntry, Reference};
use crate::error::{Cause, Pinned, Prospect, Shortage};
use crate::monitor::{Claim, Coverage};
use crate::os::exit;
use crate::reason::{Eviction, Fate};
use crate::store::callback::guarded;
use crate::{Error, MissReason, Options, Region, RegisterError, Request, os};

/// What a request needs. A merged entry has more.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    /// The caller's own range.
    pub(super) asked: Region,
    /// The same, rounded as usual. Only for device memory does the descriptor have more.
    pub(super) own: Region,
    pub(super) descriptor: Descriptor,
    pub(super) lifetime: Lifetime,
    pub(super) options: &'a Options,
    /// For a request that was queued.
    pub(super) witness: Option<&'a Witness>,
    /// What keeps the registration out of the cache, once that is known.
    pub(super) obstacle: &'a Cell<Option<MissReason>>,
}

impl Wanted<'_> {
    #[inline]
    pub(super) fn is_served_by(self, entry: Candidate<'_>, seen: Snapshot) -> bool {
        entry.descriptor(seen).serves(self.descriptor)
            && (!self.options.is_exact || entry.is_exactly(self.asked, self.options.access))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// Register uncached if need be, and retry while anything can be evicted.
    Insist,
    /// The caller has a smaller registration to fall back on, so give up at the first obstacle.
    TryOnce,
    /// As `TryOnce`, and first gives back the keys of the idle entries that it makes unnecessary.
    Replace,
}

impl Engine {
    /// Completes the caller's pending entry, or abandons it.
    #[inline]
    pub(super) fn admit(
        &self,
        budget: &mut BudgetGuard<'_>,
        new: PendingEntry,
        wanted: Wanted<'_>,
        effort: Effort,
    ) -> Result<Reference, Error> {
        match budget.retrying(|budget, retry| self.pin(budget, &new, wanted, effort, retry)) {
            // SAFETY: `pin` has given the entry its handle.
            Ok(lifetime) => Ok(unsafe { budget.state().complete(new, lifetime) }),
            Err(error) => {
                budget.state().abandon(new.into());
                Err(error)
            }
        }
    }

    /// Gives the entry its handle, and tells how long it may live.
    fn pin(
        &self,
        budget: &mut BudgetGuard<'_>,
        new: &PendingEntry,
        wanted: Wanted<'_>,
        effort: Effort,
        retry: &mut RetryState,
    ) -> Result<Lifetime, Error> {
        let settle_for = |lifetime: Lifetime| match effort {
            Effort::Insist => Ok(lifetime),
            Effort::TryOnce | Effort::Replace => Err(Error::from(Cause::Uncacheable(wanted.asked))),
        };
        let cost = budget.state().registry.limits.admit(new.entry());
        let fits_at_all = |budget: &mut BudgetGuard<'_>, used: Amount| {
            cost.fits(used, budget.state().registry.limits.hard)
        };
        let mut lifetime = wanted.lifetime;
        if cost.is_oversize() {
            lifetime = settle_for(lifetime.min(Lifetime::Transient))?;
        }
        if !self.policy.allows_overlaps && fits_at_all(budget, Amount::default()) {
            self.clear_overlaps(budget, new.entry()).map_err(|other| {
                let why = Shortage::Overlap(other);
                exhausted(budget, wanted.asked, why, Some(Prospect::AfterReleases), cost)
            })?;
        }
        match self.watch_pages(budget, new, wanted) {
            Coverage::Watched | Coverage::WatchedLate => {}
            refusal => {
                if effort == Effort::Insist {
                    wanted.obstacle.set(obstacle_of(refusal).or(wanted.obstacle.get()));
                }
                if refusal == Coverage::Unmapped {
                    return Err(Cause::Unmapped(wanted.asked).into());
                }
                lifetime = settle_for(Lifetime::Private)?;
            }
        }
        if effort == Effort::Replace {
            self.for_each_subsumed(budget.state(), new.entry(), |registry, old| {
                registry.try_evict(old, Eviction::Regions)
            });
        }
        if cost.is_oversize() || !budget.charge_within_soft_limits(cost, retry) {
            lifetime = settle_for(lifetime.min(Lifetime::Transient))?;
            self.note_lack_of_room(&mut budget.state().registry, wanted, cost);
            budget.charge_within_hard_limits(cost, retry).map_err(|why| {
                let leaked = budget.state().registry.leaked;
                let never_fits = !fits_at_all(budget, leaked);
                exhausted(
                    budget,
                    wanted.asked,
                    why,
                    never_fits.then_some(Prospect::NeverFits),
                    cost,
                )
            })?;
        }

        let request =
            Request { entry: new.entry(), argument: wanted.options.argument, watch: &self.watch };
        let mut last_error = None;
        loop {
            if wanted.witness.is_some() && exit::has_begun() {
                budget.state().registry.pinned -= cost;
                last_error.into_iter().for_each(exit::drop_unless_exiting);
                return Err(Cause::Exiting.into());
            }
            let deregistrations = budget.state().registry.deregistrations;
            let result = budget.unlocked(|| {
                if let Some(error) = last_error.take() {
                    // Its destructor is user code, which must not wait for the pending entry.
                    let _ = guarded(self.store.budget_id(), || drop(error));
                }
                // SAFETY: the token is the creator's, and a failed call leaves no handle.
                let pinned = unsafe { self.store.pin(&request) };
                pinned.map_err(|error| (never_fits(&error, cost), error))
            });
            let Err((never_fits, error)) = result else {
                let is_fresh = wanted.witness.is_none_or(|it| self.has_seen_nothing(budget, it));
                return Ok(if is_fresh { lifetime } else { Lifetime::Private });
            };
            if effort == Effort::Insist
                && !never_fits
                && matches!(error, RegisterError::Exhausted(_))
                && budget.evict_for_retry(deregistrations, retry)
            {
                self.store.counters.retries.bump();
                // Not `drop_unlocked`, which allocates: memory may be what ran out.
                last_error = Some(error);
                continue;
            }
            budget.state().registry.pinned -= cost;
            return Err(match error {
                RegisterError::Exhausted(error) => {
                    let prospect = never_fits.then_some(Prospect::NeverFits);
                    exhausted(budget, wanted.asked, Shortage::Backend(error), prospect, cost)
                }
                RegisterError::Failed(error) => Cause::Backend(wanted.asked, error).into(),
            });
        }
    }

    /// For the reason of this miss if the entry is too large, and otherwise for that of the next.
    #[cold]
    fn note_lack_of_room(&self, registry: &mut Registry, wanted: Wanted<'_>, cost: Amount) {
        if wanted.lifetime != Lifetime::Cached || wanted.obstacle.get().is_some() {
            return;
        }
        if cost.is_oversize() || !cost.fits(Amount::default(), registry.limits.soft) {
            wanted.obstacle.set(Some(MissReason::TooLarge));
        } else if let Some(cause) = cost.lacks(registry.pinned, registry.soft_limit()) {
            let fate = Fate::CrowdedOut(cause);
            registry.ghosts.remember(self.store.serial, wanted.descriptor.region, fate);
        }
    }

    /// For a request that has not been tried.
    #[cold]
    pub(super) fn never_fits(&self, asked: Region, why: Shortage) -> Error {
        let Some(mut budget) = self.budget.lock() else { return Cause::Forked.into() };
        exhausted(&mut budget, asked, why, Some(Prospect::NeverFits), Amount::default())
    }

    /// Applies `step` to the other cached entries that `new` serves all the requests of.
    pub(super) fn for_each_subsumed(
        &self,
        state: &mut BudgetState,
        new: Entry<'_>,
        step: impl Fn(&mut Registry, Entry<'_>) -> bool,
    ) {
        let descriptor = new.descriptor(new.state.load());
        state.for_each_overlapping(&self.store, descriptor.region, |registry, old| {
            let its = old.state.load();
            if old != new && its.is_cached() && descriptor.serves(old.descriptor(its)) {
                step(registry, old);
            }
        });
    }

    /// Has the monitor watch the wanted pages, unless nothing depends on that. The other pages of a
    /// merged entry are watched already, for the entries that they come from.
    #[inline(always)]
    fn watch_pages(
        &self,
        budget: &mut BudgetGuard<'_>,
        new: &PendingEntry,
        wanted: Wanted<'_>,
    ) -> Coverage {
        let Descriptor { region, identity, .. } = wanted.descriptor;
        if wanted.lifetime == Lifetime::Private || identity.is_some() {
            return Coverage::Watched;
        }
        let pages = region.whole_pages(self.policy.page_size).unwrap_or(region);
        let is_own = region == wanted.own;
        let claim = Claim {
            vouches: is_own && wanted.options.vouches,
            keeps: is_own && wanted.witness.is_none(),
        };
        let known = self.watch.lookup(pages, claim);
        let coverage = known.unwrap_or_else(|| budget.unlocked(|| self.watch.query(pages, claim)));
        let whole = new.entry().region();
        if (coverage == Coverage::WatchedLate || whole != pages) && self.watch.needs_catch_up(whole)
        {
            new.entry().state.set_unhooked();
        }
        coverage
    }
}

pub(super) fn obstacle_of(coverage: Coverage) -> Option<MissReason> {
    match coverage {
        Coverage::Watched | Coverage::WatchedLate | Coverage::Unmapped => None,
        Coverage::Shared => Some(MissReason::SharedMapping),
        Coverage::Unwatchable => Some(MissReason::Unwatchable),
    }
}

/// Whether the refusal is due to a request above the memlock limit, so that no eviction can help. Not every
/// registrar is charged to that limit, and one that is not leaves the process with no pinned pages.
#[cold]
fn never_fits(error: &RegisterError, cost: Amount) -> bool {
    matches!(error, RegisterError::Exhausted(error) if error.kind() == io::ErrorKind::OutOfMemory)
        && os::exceeds_memlock_limit(cost.bytes)
        && os::has_pinned_pages()
}

/// The kernel's count can be ahead by a few pages that it has yet to release, such as those of a probe.
const STRAY_PINS: usize = 64 << 10;

/// Without a `prospect`, that depends on whether the budget has anything to release.
#[cold]
fn exhausted(
    budget: &mut BudgetGuard<'_>,
    asked: Region,
    why: Shortage,
    prospect: Option<Prospect>,
    cost: Amount,
) -> Error {
    let Registry { pinned: Amount { bytes, regions, .. }, leaked, .. } = budget.state().registry;
    let by_holds =
        if regions > leaked.regions { Prospect::AfterReleases } else { Prospect::Unknown };
    let memlock = os::memlock_limit();
    let is_puzzling = matches!(&why, Shortage::Backend(error) if error.kind() == io::ErrorKind::OutOfMemory)
        && memlock.is_some_and(|limit| bytes + cost.bytes <= limit);
    let on_huge_pages = asked.whole_pages(os::HUGE_PAGE).unwrap_or(asked).len();
    // Rings and the user's other processes are charged too, so a refusal alone proves nothing.
    let explains = |charged: &usize| {
        Some(charged + on_huge_pages) > memlock
            && (*charged > bytes + STRAY_PINS
                || on_huge_pages > cost.bytes && os::huge_pages::are_near(asked))
    };
    let charged =
        is_puzzling.then(|| budget.unlocked(|| os::pinned_bytes().filter(explains))).flatten();
    let usage = Pinned {
        bytes,
        regions,
        leaked_bytes: leaked.bytes,
        leaked_regions: leaked.regions,
        memlock,
        charged,
    };
    Cause::Exhausted { asked, why, prospect: prospect.unwrap_or(by_holds), usage }.into()
}
