//! Registering more than a request needs, to make other entries unnecessary. [`super::merge`] decides how
//! much more.

use super::admission::{Effort, Wanted};
use super::merge::{Merging, coalesce, widen};
use super::{Engine, Policy};
use crate::budget::{BudgetGuard, BudgetState, Registry};
use crate::entry::state::Lifetime;
use crate::entry::{Descriptor, Reference};
use crate::{Error, Region};

/// One request pays for pinning all of it again, so it must not take long.
const LONGEST_COALESCED: usize = 256 << 20;
/// After a refusal, the next attempt waits until the misses have quadrupled, or for this many.
const LONGEST_BACKOFF: u64 = 1 << 16;

impl Engine {
    /// Whether a miss should free keys by joining entries, before any is evicted. Not with remote
    /// rights, where revoking one buffer's key would wait for the holders of all the others.
    #[inline]
    pub(super) fn should_coalesce(&self, state: &BudgetState, wanted: Descriptor) -> bool {
        state.registry.lacks_keys()
            && self.policy.merge
            && wanted.identity.is_none()
            && !wanted.access.is_remote()
            && self.store.counters.misses.get() >= self.store.next_coalescing.get()
    }

    /// Takes in the neighbours that it can, and drops those that the new entry makes unnecessary.
    #[inline(never)]
    pub(super) fn register_among(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
        neighbours: &[Descriptor],
    ) -> Result<Reference, Error> {
        let new = match self.register_merged(budget, wanted, neighbours) {
            Some(merged) => merged,
            None => self.register_alone(budget, wanted)?,
        };
        if new.entry().state.load().is_cached() {
            self.for_each_subsumed(budget.state(), new.entry(), Registry::retire);
        }
        Ok(new)
    }

    /// Other host entries are exact, or as long as the registrar allows, and so are never merged.
    pub(super) fn is_whole_pages(&self, region: Region) -> bool {
        (region.addr() | region.len()) & (self.policy.page_size - 1) == 0
    }

    fn plan(
        &self,
        state: &BudgetState,
        wanted: Descriptor,
        neighbours: &[Descriptor],
    ) -> (Descriptor, Effort) {
        let merging = match self.policy {
            Policy { merge: false, .. } => Merging::RightsOnly,
            Policy { allows_overlaps: false, .. } => Merging::Eager,
            _ => Merging::IfItPays,
        };
        let longest = self.policy.longest.min(state.registry.limits.entry_bytes);
        let wide = widen(wanted, neighbours, merging, longest);
        let entries = state.entries(&self.store).filter(|_| self.should_coalesce(state, wide));
        let Some(entries) = entries else { return (wide, Effort::TryOnce) };
        let max_len =
            LONGEST_COALESCED.min(longest).min(state.registry.limits.soft.cacheable_bytes / 4);
        let region = coalesce(wide.region, max_len, |addr| {
            entries.find_covering(Region::new(addr, 1), |entry| {
                let seen = entry.state.load();
                let is_alike =
                    seen.is_cached() && !seen.is_device() && entry.access() == wide.access;
                Some(entry.region()).filter(|region| is_alike && self.is_whole_pages(*region))
            })
        });
        (
            Descriptor { region, ..wide },
            if region == wide.region { Effort::TryOnce } else { Effort::Replace },
        )
    }

    /// Registers more than is wanted, if that pays and can be cached at the first try.
    ///
    /// The extra pages are not the caller's, so their owner may be discarding them, which is reported
    /// *before* they go. A report that comes after the publication finds the new entry. One that
    /// came before has invalidated a neighbour, or is still under way.
    fn register_merged(
        &self,
        budget: &mut BudgetGuard<'_>,
        wanted: Wanted<'_>,
        neighbours: &[Descriptor],
    ) -> Option<Reference> {
        let state = budget.state();
        let (wide, effort) = self.plan(state, wanted.descriptor, neighbours);
        if wide == wanted.descriptor || self.aligned(wide.region).is_none() {
            return None;
        }
        let new = state.publish(&self.store, wide, self.policy.alignment, Lifetime::Cached).ok()?;
        let is_justified = state.has_no_readers(&self.store) && {
            let still_valid = self.survey(state, wanted).neighbours;
            self.plan(state, wanted.descriptor, &still_valid).0 == wide
        };
        if !is_justified {
            state.abandon(new.into());
            return None;
        }
        match self.admit(budget, new, wanted, effort) {
            Ok(new) if new.entry().state.load().is_cached() => {
                self.store.counters.merges.bump();
                return Some(new);
            }
            Ok(invalidated) => budget.state().abandon(invalidated),
            Err(error) => {
                if effort == Effort::Replace && error.io_error().is_some() {
                    // The registrar may lack something else than keys.
                    let misses = self.store.counters.misses.get();
                    self.store.next_coalescing.set(misses + (3 * misses).min(LONGEST_BACKOFF));
                }
                budget.drop_unlocked(error);
            }
        }
        None
    }
}
