//! Which range to register for a request that joins no other entry: the widest that is worth having, or
//! else ever narrower ones, down to the caller's own bytes. So rounding never fails a request.
//!
//! A registrar's alignment adds pages that are not the caller's. An entry *serves* them only if the
//! monitor can vouch for them. Otherwise they are *padding*: registered, but neither watched nor served.

use super::Engine;
use super::admission::{Effort, Wanted};
use crate::budget::BudgetGuard;
use crate::entry::state::Lifetime;
use crate::entry::{Descriptor, Reference};
use crate::{Error, ErrorKind, Mode, Options, Region, os};

impl Engine {
    #[inline(always)]
    pub(super) fn register_alone(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
    ) -> Result<Reference, Error> {
        let Descriptor { region, identity, .. } = wanted.descriptor;
        if wanted.options.is_exact || identity.is_some() || self.aligned(region) != Some(region) {
            return self.register_shaped(budget, wanted);
        }
        self.register_unpadded(budget, wanted, region)
    }

    /// What the registrar would be given for `region`, unless that is more than it takes.
    #[inline]
    pub(super) fn aligned(&self, region: Region) -> Option<Region> {
        region.whole_pages(self.policy.alignment).filter(|it| it.len() <= self.policy.longest)
    }

    #[inline(never)]
    fn register_shaped(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
    ) -> Result<Reference, Error> {
        let Wanted { asked, own, descriptor: Descriptor { region, identity, .. }, .. } = wanted;
        if wanted.options.is_exact {
            return self.register_range(budget, wanted, asked, 1);
        }
        let aligned = self.aligned(own).filter(|aligned| *aligned != own);
        let wide = match identity {
            Some(_) => Some(region).filter(|whole| *whole != own),
            None => aligned.filter(|_| wanted.lifetime != Lifetime::Private),
        };
        if let Some(new) = wide.and_then(|wide| self.try_wide(budget, wanted, wide)) {
            return Ok(new);
        }
        let mut first_error = None;
        if let Some(aligned) = aligned
            && (identity.is_some() || budget.unlocked(|| can_be_padded(own, aligned)))
        {
            match self.register_range(budget, wanted, own, self.policy.alignment) {
                Err(error) if error.kind() != ErrorKind::Unmapped => first_error = Some(error),
                result => return result,
            }
        }
        let least = if own.len() > self.policy.longest { asked } else { own };
        let result = self.register_unpadded(budget, wanted, least);
        // A registrar that insists on its alignment has just hidden the real reason.
        let (result, unused) = match (result, first_error) {
            (Err(second), Some(first)) if first.kind() == ErrorKind::Exhausted => {
                (Err(first), Some(second))
            }
            other => other,
        };
        unused.into_iter().for_each(|error| budget.drop_unlocked(error));
        result
    }

    /// What `asked` needs of the allocations `whole`, and what to try first.
    pub(super) fn on_device(
        &self,
        asked: Region,
        whole: Region,
        options: &Options,
    ) -> (Region, Region) {
        if options.is_exact {
            return (asked, asked);
        }
        let own = self.aligned(asked).map_or(asked, |aligned| aligned.intersection(whole));
        let takes_whole = options.mode != Mode::Bypass
            && whole.len() <= self.policy.max_whole_allocation
            && self.aligned(whole).is_some();
        (own, if takes_whole { whole } else { own })
    }

    /// Tries once for an entry that serves all of `wide`. A device's window may be too small for that,
    /// however much is evicted.
    fn try_wide(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
        wide: Region,
    ) -> Option<Reference> {
        let descriptor = Descriptor { region: wide, ..wanted.descriptor };
        let is_host = descriptor.identity.is_none();
        let state = budget.state();
        let new =
            state.publish(&self.store, descriptor, self.policy.alignment, wanted.lifetime).ok()?;
        if is_host && !(state.has_no_readers(&self.store) && self.watch.is_settled(wide)) {
            state.abandon(new.into());
            return None;
        }
        let wanted = Wanted { descriptor, ..wanted };
        self.admit(budget, new, wanted, Effort::TryOnce)
            .map_err(|error| budget.drop_unlocked(error))
            .ok()
    }

    /// Registers `pages` or, if they are refused for their length, the caller's own bytes.
    #[inline(always)]
    fn register_unpadded(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
        pages: Region,
    ) -> Result<Reference, Error> {
        match self.register_range(budget, wanted, pages, 1) {
            Err(error) if may_pass_a_limit(wanted.asked, pages) && may_be_too_long(&error) => {
                budget.drop_unlocked(error);
                self.register_range(budget, wanted, wanted.asked, 1)
            }
            result => result,
        }
    }

    #[inline(always)]
    fn register_range(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
        region: Region,
        alignment: usize,
    ) -> Result<Reference, Error> {
        let descriptor = Descriptor { region, ..wanted.descriptor };
        let new = budget.state().publish(&self.store, descriptor, alignment, wanted.lifetime)?;
        self.admit(budget, new, wanted, Effort::Insist)
    }
}

/// False if the padding has a hole or a guard page. `mlock` would take that for exhaustion, and have the
/// cache emptied. If the caller's own pages are no better, the registrar does not touch them either.
fn can_be_padded(own: Region, aligned: Region) -> bool {
    let padding =
        [Region::between(aligned.addr(), own.addr()), Region::between(own.end(), aligned.end())];
    padding.into_iter().all(os::is_readable) || !os::is_readable(Region::new(own.addr(), 1))
}

/// What drivers say of a range that is too long. io_uring says `EFAULT`.
fn may_be_too_long(error: &Error) -> bool {
    use libc::{E2BIG, EFAULT, EFBIG, EINVAL, EMSGSIZE, EOVERFLOW, ERANGE};
    matches!(
        error.raw_os_error(),
        Some(E2BIG | EFAULT | EFBIG | EINVAL | EMSGSIZE | EOVERFLOW | ERANGE)
    ) || error.io_error().is_some_and(|error| error.kind() == std::io::ErrorKind::InvalidInput)
}

/// Whether rounding `asked` up to `pages` may have taken it past a limit that the registrar has not stated.
/// Such limits are powers of two, or one less.
fn may_pass_a_limit(asked: Region, pages: Region) -> bool {
    const LOWEST_LIMIT: usize = 1 << 20;
    pages.len() >= LOWEST_LIMIT && asked != pages && asked.len().next_power_of_two() <= pages.len()
}
