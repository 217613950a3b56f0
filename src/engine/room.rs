//! Limits, and making room under them or after the registrar reports exhaustion.

use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

use super::books::Locked;
use crate::error::Shortage;
use crate::index::Entry;

/// After this many lost rounds a request stops new misses until it is done. Otherwise others could
/// take the room that it makes, or refill the cache, for ever.
const ROUNDS_BEFORE_RIGHT_OF_WAY: u32 = crate::sync::size(8, 1) as u32;

/// What limits measure. Bytes are those of host memory, since only they are locked.
#[derive(Clone, Copy, Default)]
pub(crate) struct Amount {
    pub(crate) bytes: usize,
    pub(crate) regions: usize,
}

impl Amount {
    pub(super) fn of(entry: &Entry) -> Self {
        let on_device = entry.state.load().is_device();
        Self { bytes: if on_device { 0 } else { entry.region().len() }, regions: 1 }
    }

    fn fits(self, used: Self, limit: Self) -> bool {
        // An excess of host bytes is no reason to refuse device memory.
        self.bytes <= limit.bytes.saturating_sub(used.bytes)
            && self.regions <= limit.regions.saturating_sub(used.regions)
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.regions += other.regions;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        self.bytes -= other.bytes;
        self.regions -= other.regions;
    }
}

/// The settings that belong to a budget. `soft` is never above `hard`.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) soft: Amount,
    pub(crate) hard: Amount,
    pub(crate) idle_regions: usize,
    pub(crate) idle_timeout: Option<Duration>,
}

/// One request's attempts to get room.
#[derive(Default)]
pub(super) struct Struggle {
    rounds: u32,
    exhaustions: u32,
    has_right_of_way: bool,
}

impl Locked<'_> {
    /// Runs one request's attempts to get room.
    #[inline]
    pub(super) fn struggling<T>(
        &mut self,
        attempts: impl FnOnce(&mut Self, &mut Struggle) -> T,
    ) -> T {
        let mut struggle = Struggle::default();
        let result = attempts(self, &mut struggle);
        if struggle.has_right_of_way {
            self.right_of_way_taken = false;
            self.notify();
        }
        result
    }

    #[must_use]
    pub(super) fn charge_within_soft_limits(
        &mut self,
        cost: Amount,
        struggle: &mut Struggle,
    ) -> bool {
        self.charge(cost, self.limits.soft, struggle)
    }

    pub(super) fn charge_within_hard_limits(
        &mut self,
        cost: Amount,
        struggle: &mut Struggle,
    ) -> Result<(), Shortage> {
        let hard = self.limits.hard;
        if self.charge(cost, hard, struggle) {
            Ok(())
        } else if cost.bytes > hard.bytes.saturating_sub(self.pinned.bytes) {
            Err(Shortage::Limit("hard_max_bytes", hard.bytes))
        } else {
            Err(Shortage::Limit("hard_max_regions", hard.regions))
        }
    }

    /// Evicts until `cost` fits under `limit`, and adds it to what is pinned.
    #[inline]
    fn charge(&mut self, cost: Amount, limit: Amount, struggle: &mut Struggle) -> bool {
        let fits = cost.fits(self.pinned, limit) || self.make_room(cost, limit, struggle);
        if fits {
            self.pinned += cost;
        }
        fits
    }

    fn make_room(&mut self, cost: Amount, limit: Amount, struggle: &mut Struggle) -> bool {
        // What could never fit evicts nothing.
        if !cost.fits(Amount::default(), limit) {
            return false;
        }
        while !cost.fits(self.pinned, limit) {
            self.collect_all_caches();
            loop {
                let mut staying = self.pinned;
                staying -= self.condemned_amount;
                if cost.fits(staying, limit) || !self.evict_oldest() {
                    break;
                }
            }
            if !self.let_room_come_free(struggle) {
                return false;
            }
        }
        true
    }

    /// The registrar was exhausted, in a call that began after `deregistrations`. Frees something,
    /// and tells whether another call has a chance.
    pub(super) fn relieve(&mut self, deregistrations: u64, struggle: &mut Struggle) -> bool {
        // 1, 1, 2, 4, ...: a large request needs few calls, and evicts at most twice what it must.
        let quota = 1usize << struggle.exhaustions.saturating_sub(1).min(30);
        struggle.exhaustions += 1;
        self.collect_all_caches();
        while self.condemned_amount.regions < quota && self.evict_oldest() {}
        if self.let_room_come_free(struggle) {
            return true;
        }
        let freed_meanwhile = self.deregistrations != deregistrations;
        if freed_meanwhile {
            self.count_round(struggle);
        }
        freed_meanwhile
    }

    /// Deregisters what this thread has condemned, or else waits for another thread's. False, with
    /// the lock never released, means that nothing is on its way out.
    fn let_room_come_free(&mut self, struggle: &mut Struggle) -> bool {
        if self.condemned.is_empty() && !self.others_are_burying() {
            return false;
        }
        self.wait();
        self.count_round(struggle);
        true
    }

    fn count_round(&mut self, struggle: &mut Struggle) {
        struggle.rounds += 1;
        if struggle.rounds > ROUNDS_BEFORE_RIGHT_OF_WAY && !struggle.has_right_of_way {
            self.give_way();
            self.right_of_way_taken = true;
            struggle.has_right_of_way = true;
        }
    }

    pub(super) fn give_way(&mut self) {
        while self.right_of_way_taken {
            self.wait();
        }
    }
}
