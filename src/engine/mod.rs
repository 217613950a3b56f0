//! The cache proper: what each call does. It knows neither the registrar's type nor how pages are
//! watched, and makes no system call of its own.
//!
//! | Path | File | Locks |
//! |---|---|---|
//! | hit, `find` | [`fast_hit`], [`hit`] | none |
//! | release | [`store::hold`](crate::store::hold) | none, unless it decides the entry's fate |
//! | invalidation | `store::invalidate` | none, ever |
//! | miss | [`miss`], [`widening`], [`merge`], [`extent`], [`overlap`], [`admission`] | the budget's |
//! | lists, and requests that are made later | [`list`], [`waiting`], [`prefault`] | as a hit or a miss |
//! | why a request misses | [`explain`] | the budget's |
//! | eviction, collection, closing | [`maintenance`] | the budget's |
//!
//! [`crate::entry`] has the ownership rules and the lock order.

mod admission;
mod device;
mod explain;
mod extent;
mod fast_hit;
mod hit;
mod list;
mod maintenance;
mod merge;
mod miss;
mod overlap;
mod prefault;
mod stats;
mod traced;
mod waiting;
mod widening;

use std::sync::Arc;

use crate::budget::BudgetShared;
use crate::monitor::{Change, FastPathCheck, Watch};
use crate::store::{Fittings, Store};
use crate::trace::Kind;
use crate::{DeviceMemory, Error, Region};

pub(crate) use list::List;
pub(crate) use waiting::{Failure, RoomWait};

/// The settings that belong to one cache, not to its budget.
#[derive(Clone)]
pub(crate) struct Policy {
    pub(crate) leave_pinned: bool,
    pub(crate) merge: bool,
    /// A reaper deregisters for it.
    pub(crate) has_reaper: bool,
    pub(crate) max_whole_allocation: usize,
    /// The largest registration.
    pub(crate) longest: usize,
    pub(crate) alignment: usize,
    pub(crate) allows_overlaps: bool,
    pub(crate) prefaults: bool,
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
        fittings: Fittings,
        budget: Arc<BudgetShared>,
    ) -> Result<Self, Error> {
        let watch = fittings.watch.clone();
        let store = budget.join(fittings)?;
        let check = watch.fast_path_check();
        let check = if store.trace.is_some() { check.never_passing() } else { check };
        Ok(Self { check, store, budget, watch, policy })
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.check.is_forked()
    }

    pub(crate) fn has_device_memory(&self) -> bool {
        self.policy.devices.is_some()
    }

    /// Async-signal-safe.
    pub(crate) fn invalidate(&self, region: Region) {
        // An exact entry may have none of these bytes, and yet one of their pages.
        let pages = region.whole_pages(self.policy.page_size).filter(|_| !region.is_empty());
        self.watch.distrust(region);
        self.store.trace.inspect(|trace| trace.note(Kind::Invalidate, 0, region, 0));
        self.store.invalidate_where(pages.unwrap_or(region), Change::Certain, |entry| {
            !entry.state.load().is_device() || entry.region().overlaps(region)
        });
    }
}
