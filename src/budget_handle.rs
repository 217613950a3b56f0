//! A budget as users see it.

use std::sync::atomic::{AtomicPtr, Ordering::*};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{fmt, io, ptr};

use crate::Error;
use crate::budget::{BudgetShared, Limits};
use crate::error::Cause;
use crate::monitor::{self, FastPathCheck};
use crate::os::OwnPage;
use crate::reaper::ReaperSlot;
use crate::sync::try_box;

/// The limits, the LRU order and the reaper of a cache, for others to join with
/// [`Builder::budget`](crate::Builder::budget).
///
/// The registrations of all its caches count against the limits, and a cache that needs room evicts
/// the least recently used of them all. So each registrar can be called by users of the other caches.
#[derive(Clone)]
pub struct Budget {
    pub(crate) shared: Arc<BudgetShared>,
    pub(crate) reaper: Arc<ReaperSlot>,
}

/// The budget that `process_budget` joins, while anything has it.
struct ProcessBudget {
    process: FastPathCheck,
    parts: Mutex<(Weak<BudgetShared>, Weak<ReaperSlot>)>,
}

/// None is freed. A forked child, which may have inherited the lock held, makes its own.
static CURRENT: OwnPage<AtomicPtr<OwnPage<ProcessBudget>>> =
    OwnPage(AtomicPtr::new(ptr::null_mut()));

impl ProcessBudget {
    fn current() -> Result<&'static Self, Error> {
        loop {
            let latest = CURRENT.0.load(Acquire);
            // SAFETY: it is null or leaked.
            let known = unsafe { latest.as_ref() };
            if let Some(OwnPage(it)) = known.filter(|it| !it.0.process.is_forked()) {
                return Ok(it);
            }
            let fresh = Self { process: monitor::process_check()?, parts: Mutex::default() };
            // SAFETY: it writes the one field.
            let new =
                unsafe { try_box(|page: *mut OwnPage<Self>| (&raw mut (*page).0).write(fresh)) };
            let new = new
                .ok_or_else(|| Cause::System("make a budget", io::ErrorKind::OutOfMemory.into()))?;
            // If another thread came first, a page is lost.
            let _ = CURRENT.0.compare_exchange(latest, Box::into_raw(new), AcqRel, Acquire);
        }
    }
}

impl Budget {
    pub(crate) fn new(limits: Limits, process: FastPathCheck) -> Self {
        Self { shared: Arc::new(BudgetShared::new(limits, process)), reaper: Arc::default() }
    }

    pub(crate) fn of_process(new: impl FnOnce() -> Result<Self, Error>) -> Result<Self, Error> {
        let mut parts =
            ProcessBudget::current()?.parts.lock().unwrap_or_else(PoisonError::into_inner);
        // A store that outlives its cache keeps the first part only.
        let budget = match (parts.0.upgrade(), parts.1.upgrade()) {
            (Some(shared), reaper) => Self { shared, reaper: reaper.unwrap_or_default() },
            (None, _) => new()?,
        };
        *parts = (Arc::downgrade(&budget.shared), Arc::downgrade(&budget.reaper));
        Ok(budget)
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").finish_non_exhaustive()
    }
}
