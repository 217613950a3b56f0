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
mod ghosts;
mod guard;
mod limits;
mod lru;
mod mappings;
mod registry;
mod resize;
mod retry;
mod state;
mod sweep;

pub(crate) use guard::{BudgetGuard, BudgetShared};
pub(crate) use limits::{Amount, Bounds};
pub(crate) use registry::Registry;
pub(crate) use retry::RetryState;
pub(crate) use state::BudgetState;
