//! The lock-free structures: entries with their state word, the VMA tree, and the GC stack.
//!
//! Nothing here knows about registrars or limits. A cache keeps its registrations in them, and the
//! monitors keep what they know about mappings.

mod arena;
pub(crate) mod entry;
mod gc;
pub(crate) mod state;
#[cfg(all(test, not(pincache_loom)))]
mod tests;
mod tree;
mod walkers;
mod writer;

pub(crate) use entry::{Entry, EntryRef};
pub(crate) use gc::GcStack;
pub(crate) use tree::{MAX_LEN, Tree};
pub(crate) use writer::TreeWriter;
