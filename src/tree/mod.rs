//! The range tree: address ranges with a payload, for lock-free readers and one writer.
//!
//! A cache keeps its entries in one (it is grdma's *VMA tree*), and the monitor keeps the mappings
//! that it knows in another. The tree knows nothing of either.
//!
//! | Part | Known as | File |
//! |---|---|---|
//! | the index | a radix tree for each size class, like a page table | [`radix`] |
//! | safe walks | read-copy-update (RCU) | [`readers`], [`writer`] |
//! | walks with no protection | type-stable memory, like Linux's `SLAB_TYPESAFE_BY_RCU` | [`item`], [`arena`], [`slabs`] |
//! | removal from a hook | a Treiber stack, grdma's *GC list* | [`gc`] |

mod arena;
mod gc;
mod item;
mod limbo;
mod radix;
mod readers;
mod slabs;
mod spare;
#[cfg(all(test, not(pincache_loom)))]
mod tests;
mod view;
mod writer;

pub(crate) use item::{Candidate, ITEM_ALIGN, ItemPtr, ItemRef, Payload};
pub(crate) use radix::{MAX_LEN, REUSES_PER_ERA, Tree, set_bits};
pub(crate) use readers::Drained;
pub(crate) use view::View;
pub(crate) use writer::Writer;
