//! A budget as users see it.

use std::fmt;
use std::sync::Arc;

use crate::budget::BudgetShared;
use crate::reaper::ReaperSlot;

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

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").finish_non_exhaustive()
    }
}
