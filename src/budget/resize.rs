//! Changing the limits of a budget that is in use.
//!
//! Lower limits come into force step by step, as the caller evicts. If they did so at once, another
//! thread's next miss would have to do all that evicting.

use super::guard::BudgetGuard;
use super::limits::Bounds;
use super::registry::{LIMITED, Registry};
use crate::error::Cause;
use crate::reason::Eviction;
use crate::store::callback::guarded;
use crate::{Limits, Region};

impl BudgetGuard<'_> {
    /// Evicts what is idle beyond the new limits. What is held beyond them goes at its release.
    pub(crate) fn change_limits(&mut self, change: impl FnOnce(&mut Limits)) -> Result<(), Cause> {
        let state = self.state();
        let (old, mut new) = (state.registry.given, state.registry.given);
        change(&mut new);
        new.idle_timeout = new.running_timeout();
        new.check([Some(old.max_bytes), Some(old.max_regions)])?;
        if new.idle_timeout.is_some() && !state.open_stores().all(|store| store.is_reaped) {
            return Err(Cause::TimeoutWithoutReaper);
        }
        state.registry.given = new;
        state.registry.needs_timer |= new.idle_timeout != old.idle_timeout;
        state.registry.is_shrinking = true;
        state.registry.approach_given_limits();

        if new.max_entry_bytes < old.max_entry_bytes {
            self.evict_oversize();
        }
        for cause in LIMITED {
            while self.state().registry.exceeds_given_limits(cause) && self.step_towards_room(cause)
            {
                self.state().registry.approach_given_limits();
            }
        }
        let registry = &mut self.state().registry;
        // Not `new`, since another change may have come during a pause.
        registry.limits = Bounds::new(&registry.given);
        // Requests that wait for room may have some now, or may never get any.
        registry.vacancies += 1;
        self.resume_postponed();
        self.drain();
        Ok(())
    }

    fn evict_oversize(&mut self) {
        let mut next = 0;
        loop {
            let store = self.state().open_stores().find(|store| store.member >= next).cloned();
            let Some(store) = store else { return };
            next = store.member + 1;
            // Otherwise its cache could be dropped meanwhile, and leave its registrar to this thread.
            self.delaying_drains(|budget| {
                budget.sweep(&store, Region::EVERYTHING, |registry, entry| {
                    entry.registered().len() > registry.limits.entry_bytes
                        && registry.expel(entry, Eviction::Request)
                });
                // A callback that drops a cache waits for nobody, so this may be the last of it after all.
                _ = budget.unlocked(|| guarded(store.budget_id(), || drop(store)));
            });
        }
    }
}

impl Registry {
    /// Puts the given limits in force, but for those that what is there now exceeds.
    fn approach_given_limits(&mut self) {
        let (now, mut next, there) = (self.limits, Bounds::new(&self.given), self.staying());
        for (next, mut now) in [(&mut next.soft, now.soft), (&mut next.hard, now.hard)] {
            now.combine(there, usize::min);
            next.combine(now, usize::max);
        }
        next.idle_regions = next.idle_regions.max(now.idle_regions.min(self.idle_entries()));
        self.limits = next;
    }
}
