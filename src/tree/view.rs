//! Protected walks, which miss no item and whose results borrow from their protection.
//!
//! Async-signal-safe, all of it.

use super::item::{ItemRef, Payload};
use super::radix::Tree;
use super::readers::Reader;
use crate::Region;

/// An RCU read-side critical section: nothing that is in the tree now is recycled while it lives.
pub(crate) struct ReadGuard<'t, P: Payload> {
    tree: &'t Tree<P>,
    _reader: Reader<'t>,
}

impl<P: Payload> Tree<P> {
    /// It never waits, and delays only the reuse of memory.
    pub(crate) fn read(&self) -> ReadGuard<'_, P> {
        ReadGuard { tree: self, _reader: self.readers.enter() }
    }
}

impl<P: Payload> ReadGuard<'_, P> {
    pub(crate) fn view(&self) -> View<'_, P> {
        View(self.tree)
    }

    /// Runs `mark`, and if that gives true leaves `item` on the GC stack for the writer.
    ///
    /// # Safety
    /// `item` was found through this guard. `mark` gives true at most once in the item's life, and
    /// then by a write with release ordering.
    pub(crate) unsafe fn discard(&self, item: ItemRef<'_, P>, mark: impl FnOnce() -> bool) {
        // SAFETY: the caller's promise.
        unsafe { self.tree.gc.mark_and_push(item, mark) };
    }
}

/// A tree in which nothing is recycled for `'g`, because of a read guard or a borrow of its writer.
pub(crate) struct View<'g, P: Payload>(&'g Tree<P>);

impl<'g, P: Payload> View<'g, P> {
    /// # Safety
    /// Nothing that is in `tree` during `'g` is recycled before the end of `'g`.
    pub(super) unsafe fn new(tree: &'g Tree<P>) -> Self {
        Self(tree)
    }

    /// The first answer that `accept` gives for an item that covers `region`, which is not empty.
    #[inline(always)]
    pub(crate) fn find_covering<T>(
        &self,
        region: Region,
        accept: impl Fn(ItemRef<'g, P>) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: the view protects the item.
        self.0.search(region, |item| accept(unsafe { item.ptr().as_ref() }))
    }

    #[inline]
    pub(crate) fn for_each_overlapping(
        &self,
        region: Region,
        mut visit: impl FnMut(ItemRef<'g, P>),
    ) {
        self.0.scan(region, &mut |item| {
            if item.region().overlaps(region) {
                // SAFETY: the view protects the item.
                visit(unsafe { item.ptr().as_ref() });
            }
        });
    }
}
