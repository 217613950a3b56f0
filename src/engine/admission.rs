//! The one way by which a published entry becomes a registration: watch its pages, make room, pin,
//! and complete it.
//!
//! Publishing comes first, so an invalidation at any of these steps finds the entry, and a second
//! thread that wants the same range waits for this one's answer.

use std::io;

use super::Engine;
use crate::budget::{Amount, BudgetGuard, BudgetState, Registry, RetryState};
use crate::entry::state::Lifetime;
use crate::entry::{Descriptor, Entry, Pending, Reference};
use crate::error::{Cause, Shortage};
use crate::monitor::Coverage;
use crate::store::callback::guarded;
use crate::{Error, Region, RegisterError, Request, os};

/// What a request needs. A merged entry has more.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    /// The caller's own range, for messages.
    pub(super) asked: Region,
    pub(super) descriptor: Descriptor,
    pub(super) lifetime: Lifetime,
    /// A narrower range that would do, if the registrar may refuse the descriptor's for its size.
    pub(super) least: Option<Region>,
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
        new: Pending,
        wanted: Wanted,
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
        new: &Pending,
        wanted: Wanted,
        effort: Effort,
        retry: &mut RetryState,
    ) -> Result<Lifetime, Error> {
        let settle_for = |lifetime: Lifetime| match effort {
            Effort::Insist => Ok(lifetime),
            Effort::TryOnce | Effort::Replace => Err(Error::from(Cause::Uncacheable(wanted.asked))),
        };
        let mut lifetime = match self.watch_pages(budget, new, wanted) {
            Coverage::Watched | Coverage::WatchedLate => wanted.lifetime,
            Coverage::Unwatchable => settle_for(Lifetime::Private)?,
            Coverage::Unmapped => return Err(Cause::Unmapped(wanted.asked).into()),
        };
        if effort == Effort::Replace {
            self.for_each_subsumed(budget.state(), new.entry(), Registry::try_evict);
        }
        let cost = Amount::of(new.entry());
        if !budget.charge_within_soft_limits(cost, retry) {
            lifetime = settle_for(lifetime.min(Lifetime::Transient))?;
            budget.charge_within_hard_limits(cost, retry).map_err(|why| {
                let never_fits = cost.bytes > budget.state().registry.limits.hard.bytes;
                exhausted(budget.state(), wanted.asked, why, never_fits)
            })?;
        }

        let request = Request { entry: new.entry(), watch: &self.watch };
        let mut last_error = None;
        loop {
            let deregistrations = budget.state().registry.deregistrations;
            let result = budget.unlocked(|| {
                if let Some(error) = last_error.take() {
                    // Its destructor is user code, which must not wait for the pending entry.
                    let _ = guarded(self.store.budget_id(), || drop(error));
                }
                // SAFETY: the token is the creator's, and a failed call leaves no handle.
                let pinned = unsafe { self.store.backend.pin(&request, self.store.budget_id()) };
                pinned.map_err(|error| (never_fits(&error, cost), error))
            });
            let Err((never_fits, error)) = result else { return Ok(lifetime) };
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
                    exhausted(budget.state(), wanted.asked, Shortage::Backend(error), never_fits)
                }
                RegisterError::Failed(error) => Cause::Backend(wanted.asked, error).into(),
            });
        }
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
    fn watch_pages(&self, budget: &mut BudgetGuard<'_>, new: &Pending, wanted: Wanted) -> Coverage {
        let Descriptor { region: pages, identity, .. } = wanted.descriptor;
        if wanted.lifetime == Lifetime::Private || identity.is_some() {
            return Coverage::Watched;
        }
        let coverage =
            self.watch.lookup(pages).unwrap_or_else(|| budget.unlocked(|| self.watch.query(pages)));
        let whole = new.entry().region();
        if (coverage == Coverage::WatchedLate || whole != pages) && self.watch.needs_catch_up(whole)
        {
            new.entry().state.set_unhooked();
        }
        coverage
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

#[cold]
fn exhausted(state: &BudgetState, asked: Region, why: Shortage, never_fits: bool) -> Error {
    let Amount { bytes: pinned, regions } = state.registry.pinned;
    let memlock = os::memlock_limit_text();
    Cause::Exhausted { asked, why, never_fits, pinned, regions, memlock }.into()
}
