//! A dry run of a request: the questions that a miss asks, with no registration and nothing counted.

use std::cell::Cell;

use super::Engine;
use super::admission::{Wanted, obstacle_of};
use super::miss::evident_obstacle;
use crate::budget::{Amount, Bounds, BudgetGuard, BudgetState};
use crate::entry::state::Lifetime;
use crate::entry::{Candidate, Descriptor};
use crate::error::Cause;
use crate::explanation::{Finding, Full};
use crate::monitor::{Claim, Coverage};
use crate::os::cancel::NoCancel;
use crate::{Error, Explanation, MissReason, Mode, Options, Region, Rung};

impl Engine {
    pub(crate) fn explain(&self, asked: Region, options: Options) -> Result<Explanation, Error> {
        // It grants nothing, so any rights may be asked about.
        let options = &Options { allows_remote: true, ..options };
        let pages = self.check_request(asked, options)?;
        let _no_cancel = NoCancel::new();
        let is_monitored = options.mode != Mode::Bypass && self.watch.catch_up(pages);
        let (own, descriptor) = self.describe(asked, pages, options)?;
        let obstacle = &Cell::new(evident_obstacle(options.mode, is_monitored, descriptor));
        let (lifetime, witness) = (Lifetime::Cached, None);
        let wanted = Wanted { asked, own, descriptor, lifetime, options, witness, obstacle };

        let mut budget = self.budget.lock().ok_or(Cause::Forked)?;
        budget.postpone_deregistrations();
        if !budget.state().is_open(&self.store) {
            return Err(Cause::Closed.into());
        }
        let (miss, finding) = self.diagnose(&mut budget, wanted)?;
        let full_at = self.full_at(budget.state(), wanted);
        let limits = budget.state().registry.given;
        drop(budget);
        let finding = match miss {
            Some(MissReason::Unwatchable) => match self.watch.rung() {
                rung if rung != Rung::Unwatched && !is_monitored => Finding::Busy,
                rung => Finding::Rung(rung, self.watch.reason()),
            },
            Some(MissReason::FirstUse) if options.is_exact => Finding::Exact,
            _ => finding,
        };
        Ok(Explanation::new(miss, finding, limits, full_at))
    }

    fn diagnose(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
    ) -> Result<(Option<MissReason>, Finding), Error> {
        let Wanted { asked, own, descriptor, options, .. } = wanted;
        if let Some(obstacle) = wanted.obstacle.get() {
            return Ok((Some(obstacle), Finding::Mode(options.mode)));
        }
        let survey = self.survey(budget.state(), wanted);
        let fits = |entry: Candidate<'_>| {
            entry.identity(entry.state.load()) == descriptor.identity
                && (!options.is_exact || entry.is_exactly(asked, options.access))
        };
        if survey.cover.is_some() || self.search_where(asked, options.access, fits).is_some() {
            return Ok((None, Finding::Nothing));
        }
        let (history, fate) = self.history(budget.state(), own, &survey);
        if descriptor.identity.is_none()
            && let Some(obstacle) = obstacle_of(self.coverage(budget, wanted)?)
        {
            return Ok((Some(obstacle), Finding::Nothing));
        }
        Ok(match self.exceeded_alone(budget.state().registry.limits, wanted) {
            Some(finding) if self.policy.leave_pinned => (Some(MissReason::TooLarge), finding),
            _ => (Some(history), fate.map_or(Finding::Nothing, Finding::Fate)),
        })
    }

    /// Only an attempt tells whether pages can be watched, so afterwards they may be.
    fn coverage(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
    ) -> Result<Coverage, Error> {
        let pages = self.pages_of(wanted.asked)?;
        // An entry keeps the cache from closing meanwhile, and so its monitors from stopping.
        let access = wanted.options.access.as_witness([false; 2]);
        let descriptor = Descriptor { region: pages, access, identity: None };
        let witness = budget.state().publish(&self.store, descriptor, 1, Lifetime::Private)?;
        let claim = Claim { vouches: wanted.options.vouches, keeps: true };
        let coverage = budget.unlocked(|| self.watch.query(pages, claim));
        budget.state().abandon(witness.into());
        match coverage {
            Coverage::Unmapped => Err(Cause::Unmapped(wanted.asked).into()),
            coverage => Ok(coverage),
        }
    }

    /// The request can have the room of the dead entries that it overlaps. Other dead ones are not looked for.
    fn full_at(&self, state: &mut BudgetState, wanted: Wanted<'_>) -> Full {
        let mut used = state.registry.pinned;
        state.for_each_overlapping(&self.store, wanted.own, |_, entry| {
            let seen = entry.state.load();
            if seen.is_invalid() && !seen.is_pending() && !self.store.seems_in_use(entry) {
                used -= Amount::of(entry, self.policy.page_size);
            }
        });
        let ((_, cost), given) = (self.cost(wanted), state.registry.given);
        let full = |name, limit: usize, cost, used| {
            (cost > limit.saturating_sub(used)).then_some((name, limit))
        };
        // Leaked keys count only against the hard limit.
        let cached_regions = used.regions.saturating_sub(state.registry.leaked.regions);
        [
            full("max_bytes", given.max_bytes, cost.cacheable_bytes, used.cacheable_bytes),
            full("hard_max_bytes", given.hard_max_bytes, cost.bytes, used.bytes),
            full("max_device_bytes", given.max_device_bytes, cost.device_bytes, used.device_bytes),
            full("max_regions", given.max_regions, cost.regions, cached_regions),
            full("hard_max_regions", given.hard_max_regions, cost.regions, used.regions),
        ]
    }

    /// What would be registered for the request alone, and what that would count for.
    fn cost(&self, Wanted { own, descriptor, options, .. }: Wanted<'_>) -> (Region, Amount) {
        let registered = self.aligned(own).filter(|_| !options.is_exact).unwrap_or(own);
        (
            registered,
            Amount::for_range(registered, descriptor.identity.is_some(), self.policy.page_size),
        )
    }

    /// The limit that the request's own entry would exceed in an empty cache.
    fn exceeded_alone(&self, limits: Bounds, wanted: Wanted<'_>) -> Option<Finding> {
        let (registered, cost) = self.cost(wanted);
        match () {
            () if !cost.fits(Amount::default(), limits.hard) => Some(Finding::NeverFits),
            () if registered.len() > limits.entry_bytes => Some(Finding::Oversize),
            () => cost.lacks(Amount::default(), limits.soft).map(Finding::Exceeds),
        }
    }
}
