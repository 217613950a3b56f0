//! Making room: under a limit, or after the registrar reports exhaustion.

use super::guard::BudgetGuard;
use super::limits::Amount;
use super::registry::Registry;
use crate::error::Shortage;
use crate::reason::Eviction;

/// The lock is dropped while entries are deregistered, so other misses can take the room that a
/// request makes, or refill the cache, for ever. After this many rounds it takes the *starvation
/// lock*, which stops new misses until it is done.
const ROUNDS_BEFORE_STARVING: u32 = crate::sync::size(8, 1) as u32;

/// Evicting a single-threaded registrar's entries frees nothing until its thread calls. After this many such
/// rounds a request does without caching, and does not empty that cache for nothing.
const FRUITLESS_ROUNDS: u32 = 4;

/// It is read anew after each deregistration, since one that fails can change it.
type Limit = fn(&Registry) -> Amount;

/// One request's attempts to get room.
#[derive(Default)]
pub(crate) struct RetryState {
    rounds: u32,
    exhaustions: u32,
    has_starvation_lock: bool,
}

impl BudgetGuard<'_> {
    /// Runs one request's attempts to get room.
    #[inline]
    pub(crate) fn retrying<T>(
        &mut self,
        attempts: impl FnOnce(&mut Self, &mut RetryState) -> T,
    ) -> T {
        let mut retry = RetryState::default();
        let result = attempts(self, &mut retry);
        if retry.has_starvation_lock {
            self.state().starvation_lock_taken = false;
            self.state().notify();
        }
        result
    }

    #[must_use]
    pub(crate) fn charge_within_soft_limits(
        &mut self,
        cost: Amount,
        retry: &mut RetryState,
    ) -> bool {
        self.charge(cost, (Registry::soft_limit, FRUITLESS_ROUNDS), retry)
    }

    pub(crate) fn charge_within_hard_limits(
        &mut self,
        cost: Amount,
        retry: &mut RetryState,
    ) -> Result<(), Shortage> {
        let hard = self.state().registry.limits.hard;
        if self.charge(cost, (|registry| registry.limits.hard, u32::MAX), retry) {
            Ok(())
        } else if cost.bytes > hard.bytes.saturating_sub(self.state().registry.pinned.bytes) {
            Err(Shortage::Bytes(hard.bytes))
        } else {
            Err(Shortage::Regions(hard.regions))
        }
    }

    /// Evicts until `cost` fits under `limit`, and adds it to what is pinned.
    #[inline]
    fn charge(
        &mut self,
        cost: Amount,
        (limit, patience): (Limit, u32),
        retry: &mut RetryState,
    ) -> bool {
        let fits = self.has_room(cost, limit) || self.make_room(cost, limit, patience, retry);
        if fits {
            let registry = &mut self.state().registry;
            registry.pinned += cost;
            registry.charges += 1;
        }
        fits
    }

    #[inline]
    fn has_room(&mut self, cost: Amount, limit: Limit) -> bool {
        let registry = &self.state().registry;
        cost.fits(registry.pinned, limit(registry))
    }

    fn make_room(
        &mut self,
        cost: Amount,
        limit: Limit,
        mut patience: u32,
        retry: &mut RetryState,
    ) -> bool {
        // What could never fit evicts nothing.
        let registry = &self.state().registry;
        if !cost.fits(registry.leaked, limit(registry)) {
            return false;
        }
        let mut postponements = self.state().postponements;
        while !self.has_room(cost, limit) {
            let now = self.state().postponements;
            patience -= u32::from(std::mem::replace(&mut postponements, now) != now);
            if patience == 0 {
                return false;
            }
            let mut charges = self.state().registry.charges;
            while let Some(cause) =
                cost.lacks(self.state().registry.staying(), limit(&self.state().registry))
                && self.step_towards_room(cause)
            {
                // Other requests have taken room during a pause.
                if charges != self.state().registry.charges {
                    self.count_round(retry);
                    charges = self.state().registry.charges;
                }
            }
            // A pause may have deregistered enough already.
            if !self.has_room(cost, limit) && !self.let_room_come_free(retry) {
                return false;
            }
        }
        true
    }

    /// The registrar was exhausted, in a call that began when the budget had seen `deregistrations`.
    /// Frees something, and tells whether another call has a chance.
    pub(crate) fn evict_for_retry(&mut self, deregistrations: u64, retry: &mut RetryState) -> bool {
        // 1, 1, 2, 4, ...: a large request needs few calls, and evicts at most twice what it must.
        let quota = 1 << retry.exhaustions.saturating_sub(1).min(30);
        retry.exhaustions += 1;
        let registry = &mut self.state().registry;
        // Near the limit on bytes, that is the likelier cause. The count includes this request.
        if retry.exhaustions == 1
            && registry.pinned.bytes < registry.limits.soft.cacheable_bytes / 2
        {
            registry.keys = registry.pinned.regions - 1;
        }
        let goal = self.state().registry.condemnations + quota;
        while self.state().registry.condemnations < goal
            && self.step_towards_room(Eviction::Exhaustion)
        {}
        if self.let_room_come_free(retry) {
            return true;
        }
        let freed_meanwhile = self.state().registry.deregistrations != deregistrations;
        if freed_meanwhile {
            self.count_round(retry);
        }
        freed_meanwhile
    }

    /// Deregisters what this thread has condemned, or else waits for another thread's. False, with
    /// the lock never dropped, means that nothing is on its way out.
    fn let_room_come_free(&mut self, retry: &mut RetryState) -> bool {
        if !self.state().registry.has_condemned() && !self.others_are_deregistering() {
            return false;
        }
        self.wait();
        self.count_round(retry);
        true
    }

    fn count_round(&mut self, retry: &mut RetryState) {
        retry.rounds += 1;
        if retry.rounds > ROUNDS_BEFORE_STARVING && !retry.has_starvation_lock {
            self.wait_for_starving_request();
            retry.has_starvation_lock =
                !std::mem::replace(&mut self.state().starvation_lock_taken, true);
        }
    }

    pub(crate) fn wait_for_starving_request(&mut self) {
        while self.state().starvation_lock_taken && self.may_wait() {
            self.wait();
        }
    }
}
