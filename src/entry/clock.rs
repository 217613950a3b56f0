//! The coarse clock by which a release dates its entry for the LRU, without touching the lists.

use std::ptr::NonNull;

use crossbeam_utils::CachePadded;

use super::payload::Registered;
use super::thread_id::BudgetId;
use crate::sync::{Counter, Relaxed};

/// One for each budget, whose LRU makes it tick.
#[derive(Default)]
pub(crate) struct Clock(CachePadded<Counter>);

impl Clock {
    pub(crate) fn budget_id(&self) -> BudgetId {
        BudgetId(NonNull::from(self).addr())
    }

    pub(crate) fn now(&self) -> u64 {
        self.0.get()
    }

    pub(crate) fn tick(&self) {
        self.0.bump();
    }

    /// Writes at most once in a tick, so in the steady state an entry's cache line stays shared.
    #[inline(always)]
    pub(crate) fn stamp(&self, entry: &Registered) {
        let now = self.0.get() as u32;
        if entry.used.load(Relaxed) != now {
            entry.used.store(now, Relaxed);
        }
    }

    /// The tick in which `entry` was last stamped.
    pub(crate) fn last_use(&self, entry: &Registered) -> u64 {
        let age = (self.now() as u32).wrapping_sub(entry.used.load(Relaxed));
        self.now().saturating_sub(age.into())
    }
}
