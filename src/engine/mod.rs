//! The cache proper: what each call does. It knows neither the registrar's type nor how pages are
//! watched, and makes no system call of its own.
//!
//! | Path | File | Locks |
//! |---|---|---|
//! | hit, `find` | [`hit`] | none |
//! | release | [`store::hold`](crate::store::hold) | none, unless it decides the entry's fate |
//! | invalidation | `store::invalidate` | none, ever |
//! | miss | [`miss`], [`widening`], [`merge`], [`admission`] | the budget's |
//! | eviction, collection, closing | [`maintenance`] | the budget's |
//!
//! [`crate::entry`] has the ownership rules and the lock order.

mod admission;
mod device;
mod hit;
mod maintenance;
mod merge;
mod miss;
mod stats;
mod widening;

use std::sync::Arc;

use crate::budget::BudgetShared;
use crate::error::Cause;
use crate::monitor::{Change, FastPathCheck, Listener, Watch};
use crate::store::Store;
use crate::store::callback::Backend;
use crate::{DeviceMemory, Error, Region};

/// The settings that belong to one cache, not to its budget.
#[derive(Clone)]
pub(crate) struct Policy {
    pub(crate) leave_pinned: bool,
    pub(crate) merge: bool,
    pub(crate) has_reaper: bool,
    pub(crate) max_whole_allocation: usize,
    pub(crate) page_size: usize,
    pub(crate) devices: Option<Arc<dyn DeviceMemory>>,
}

/// Clones are the same cache. Each handle has its own, which spares a hit one pointer to follow.
#[derive(Clone)]
pub(crate) struct Engine {
    check: FastPathCheck,
    pub(crate) store: Arc<Store>,
    pub(crate) budget: Arc<BudgetShared>,
    pub(crate) watch: Arc<dyn Watch>,
    policy: Policy,
}

impl Engine {
    pub(crate) fn open(
        policy: Policy,
        backend: Arc<dyn Backend>,
        watch: Arc<dyn Watch>,
        budget: Arc<BudgetShared>,
    ) -> Result<Self, Error> {
        let store = budget.join(backend, &watch).ok_or(Cause::Forked)?;
        Ok(Self { check: watch.fast_path_check(), store, budget, watch, policy })
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.check.is_forked()
    }

    pub(crate) fn has_device_memory(&self) -> bool {
        self.policy.devices.is_some()
    }

    /// Async-signal-safe.
    pub(crate) fn invalidate(&self, region: Region) {
        self.watch.distrust(region);
        self.store.pages_replaced(region, Change::Certain);
    }
}
