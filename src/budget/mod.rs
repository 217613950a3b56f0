//! A budget: the limits, the LRU and the one lock that some caches share.
//!
//! It acts on their [stores](crate::store), and knows nothing of requests. The type that a function
//! takes says what it does with the lock:
//!
//! | It takes | The lock | User code |
//! |---|---|---|
//! | a [`BudgetState`] or its [`Registry`] | stays held | never runs |
//! | a [`BudgetGuard`] | may be dropped and taken again | may run meanwhile |
//!
//! Entries that are found under the lock borrow from the state, and the state borrows from the guard.
//! So none of them survives a call that may drop the lock.

mod batch;
mod guard;
mod limits;
mod lru;
mod mappings;
mod registry;
mod retry;
mod state;
mod sweep;

use std::fmt;
use std::sync::Arc;

pub(crate) use guard::{BudgetGuard, BudgetShared};
pub(crate) use limits::{Amount, Limits};
pub(crate) use registry::Registry;
pub(crate) use retry::RetryState;
pub(crate) use state::BudgetState;

/// The limits and the LRU order of a cache, for others to join with
/// [`Builder::budget`](crate::Builder::budget).
///
/// The registrations of all its caches count against the limits, and a cache that needs room evicts
/// the least recently used of them all. So each registrar can be called by users of the other caches.
#[derive(Clone)]
pub struct Budget(pub(crate) Arc<BudgetShared>);

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").finish_non_exhaustive()
    }
}
