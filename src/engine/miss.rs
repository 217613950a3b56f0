//! The miss path: look again under the lock, share another thread's registration or decide what to
//! register, and how little would do. [`super::admission`] does the registering.

use super::Engine;
use super::admission::{Effort, Wanted};
use crate::budget::{BudgetGuard, BudgetState};
use crate::entry::hazard::Lookup;
use crate::entry::state::{Lifetime, Snapshot};
use crate::entry::{Candidate, Descriptor, EntryPtr, Reference};
use crate::error::Cause;
use crate::os::exit;
use crate::store::hold::Hold;
use crate::{Access, Error, Mode, Region};

/// After this many entries in a row have died without a hit, a new mapping's first request is not cached.
/// A wrong guess ends that and costs two hits at most, which is less than one in a hundred requests.
const THROWAWAY_STREAK: u64 = 200;

/// What the tree has around a request.
#[derive(Default)]
pub(super) struct Survey {
    /// An entry that serves the request, or will once the registrar has answered.
    cover: Option<(EntryPtr, Snapshot)>,
    /// Cached entries that only overlap it, or as many as there is memory for.
    pub(super) neighbours: Vec<Descriptor>,
    /// Keys are short, and some entry ends or begins where the request begins or ends.
    may_coalesce: bool,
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
        let mut least = may_pass_a_limit(asked, pages).then_some(asked);
        if self.policy.devices.is_some()
            && let Some(on_device) = self.device_descriptor(asked, access, mode)?
        {
            (descriptor, least) = (on_device, (on_device.region != asked).then_some(asked));
        }
        let lifetime = match mode {
            Mode::Bypass => Lifetime::Private,
            _ if !monitored && descriptor.identity.is_none() => Lifetime::Private,
            Mode::Cached if self.is_throwaway(descriptor) => Lifetime::Private,
            Mode::Cached if self.policy.leave_pinned => Lifetime::Cached,
            _ => Lifetime::Transient,
        };
        let wanted = Wanted { asked, descriptor, lifetime, least };

        let Some(budget) = &mut self.budget.lock() else { return Err(Cause::Forked.into()) };
        budget.spare_mappings();
        self.prepare(budget, descriptor.region)?;
        let mut survey = Survey::default();
        if mode == Mode::Cached && lifetime != Lifetime::Private {
            survey = self.survey(budget.state(), descriptor);
            if let Some((cover, seen)) = survey.cover {
                // SAFETY: the engine keeps the tree.
                let cover = unsafe { cover.candidate() };
                if let Some(hold) = await_registration(budget, cover, seen, descriptor) {
                    self.count(Lookup::Hit);
                    return Ok(hold);
                }
                // From here on other threads' entries are ignored. If the range cannot be registered,
                // sharing again would have this request wait for each waiter's failure in turn.
                self.prepare(budget, descriptor.region)?;
                survey = self.survey(budget.state(), descriptor);
            }
        }

        self.store.counters.misses.bump();
        let number = self.store.counters.misses.get();
        let new = if lifetime == Lifetime::Cached
            && (!survey.neighbours.is_empty() || survey.may_coalesce)
        {
            self.register_among(budget, wanted, &survey.neighbours)
        } else {
            self.register_exact(budget, wanted)
        };
        if descriptor.identity.is_some() {
            // The reaper looks for freed allocations while there are any entries of them.
            self.store.doorbell.ring();
        }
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
    pub(super) fn survey(&self, state: &BudgetState, wanted: Descriptor) -> Survey {
        let mut survey = Survey::default();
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
            if seen.is_invalid() || found.identity != wanted.identity {
                return;
            }
            if found.serves(wanted) && (seen.is_usable() || survey.cover.is_none()) {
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

    /// Registers what is wanted or, if that is refused, the least that will do.
    #[inline(always)]
    pub(super) fn register_exact(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted,
    ) -> Result<Reference, Error> {
        let attempt = |budget: &mut BudgetGuard<'_>, region, effort| {
            let descriptor = Descriptor { region, ..wanted.descriptor };
            let new = budget.state().publish(&self.store, descriptor, wanted.lifetime)?;
            self.admit(budget, new, wanted, effort)
        };
        // A device's window may be too small for a whole allocation, however much is evicted.
        let is_optional = wanted.least.is_some() && wanted.descriptor.identity.is_some();
        let effort = if is_optional { Effort::TryOnce } else { Effort::Insist };
        match (attempt(budget, wanted.descriptor.region, effort), wanted.least) {
            (Err(error), Some(least)) if is_optional || may_be_too_long(&error) => {
                budget.drop_unlocked(error);
                attempt(budget, least, Effort::Insist)
            }
            (result, _) => result,
        }
    }
}

/// What drivers say of a range that is too long. io_uring says `EFAULT`.
fn may_be_too_long(error: &Error) -> bool {
    use libc::{E2BIG, EFAULT, EFBIG, EINVAL, EMSGSIZE, EOVERFLOW, ERANGE};
    matches!(
        error.raw_os_error(),
        Some(E2BIG | EFAULT | EFBIG | EINVAL | EMSGSIZE | EOVERFLOW | ERANGE)
    ) || error.io_error().is_some_and(|error| error.kind() == std::io::ErrorKind::InvalidInput)
}

/// Whether rounding `asked` up to `pages` may have taken it past the most that a device registers at once.
/// Such limits are powers of two, or one less.
fn may_pass_a_limit(asked: Region, pages: Region) -> bool {
    const LOWEST_LIMIT: usize = 1 << 20;
    pages.len() >= LOWEST_LIMIT && asked != pages && asked.len().next_power_of_two() <= pages.len()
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
