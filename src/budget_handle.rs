//! A budget as users see it.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::budget::BudgetShared;
use crate::entry::thread_id;
use crate::error::Cause;
use crate::monitor::FastPathCheck;
use crate::per_process::PerProcess;
use crate::reaper::ReaperSlot;
use crate::{Counters, Error, Limits};

/// The limits, the LRU order and the reaper that some caches share. Clones are the same budget.
///
/// Each cache [has one](crate::Cache::budget), or make one [on its own](crate::Builder::build_budget).
/// Other caches [join it](crate::Builder::budget).
///
/// The registrations of all its caches count against the limits, and a cache that needs room evicts
/// the least recently used of them all. So each registrar can be called by users of the other caches.
#[derive(Clone)]
pub struct Budget {
    pub(crate) shared: Arc<BudgetShared>,
    pub(crate) reaper: Arc<ReaperSlot>,
}

/// The budget that `process_budget` joins, while anything has it.
static OF_PROCESS: PerProcess<(Weak<BudgetShared>, Weak<ReaperSlot>)> = PerProcess::new();

impl Budget {
    pub(crate) fn new(limits: Limits, process: FastPathCheck) -> Self {
        Self { shared: Arc::new(BudgetShared::new(limits, process)), reaper: Arc::default() }
    }

    pub(crate) fn of_process(new: impl FnOnce() -> Result<Self, Error>) -> Result<Self, Error> {
        let mut parts = OF_PROCESS.lock()?;
        // A store that outlives its cache keeps the first part only.
        let budget = match (parts.0.upgrade(), parts.1.upgrade()) {
            (Some(shared), reaper) => Self { shared, reaper: reaper.unwrap_or_default() },
            (None, _) => new()?,
        };
        *parts = (Arc::downgrade(&budget.shared), Arc::downgrade(&budget.reaper));
        Ok(budget)
    }

    /// The limits, whether they come from code, the environment or the defaults.
    ///
    /// # Errors
    /// The budget was inherited through `fork`.
    pub fn limits(&self) -> Result<Limits, Error> {
        Ok(self.shared.lock().ok_or(Cause::Forked)?.state().registry.given)
    }

    /// Changes the limits while the caches are in use. It deregisters what is idle beyond them before it
    /// returns, so it calls the registrars. One that must stay on another thread does its part there, later.
    /// What is held beyond them stays valid, and goes at its release.
    ///
    /// ```
    /// # let budget = pincache::Cache::builder().build_budget()?;
    /// let mut limits = budget.limits()?;
    /// limits.max_bytes /= 2;
    /// budget.set_limits(limits)?;
    /// # Ok::<(), pincache::Error>(())
    /// ```
    ///
    /// # Errors
    /// A soft limit is changed to more than its hard one, a hard one is zero, there is an idle timeout and a
    /// cache has no reaper, the budget was inherited through `fork`, or the call comes from one of its
    /// registrars. Nothing has changed then.
    pub fn set_limits(&self, limits: Limits) -> Result<(), Error> {
        self.change_limits(|old| *old = limits)
    }

    /// `change` runs under the budget's lock.
    pub(crate) fn change_limits(&self, change: impl FnOnce(&mut Limits)) -> Result<(), Error> {
        let mut budget = self.shared.lock().ok_or(Cause::Forked)?;
        if thread_id::in_callback_of(budget.state().registry.budget_id()) {
            return Err(Cause::Reentrant.into());
        }
        Ok(budget.change_limits(change)?)
    }

    /// The totals of all the caches that it has had. `peak_bytes` is that of the budget as a whole. The time
    /// that this takes does not depend on the number of registrations. In a forked child all are zero.
    pub fn counters(&self) -> Counters {
        self.shared.lock().map(|mut budget| budget.state().counters()).unwrap_or_default()
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").finish_non_exhaustive()
    }
}
