//! The GC stack: items on their way from a hook, which cannot remove them, to the writer.
//!
//! It is an intrusive Treiber stack. Items leave it only all at once, so it has no ABA problem. The
//! writer then works that [`Backlog`] off at its own pace.
//!
//! Async-signal-safe, all of it.

use std::marker::PhantomData;
use std::ptr;

use super::item::{GcLink, ItemPtr, ItemRef, Payload};
use crate::sync::{Acquire, AtomicPtr, AtomicUsize, Relaxed, Release};

/// The item is on the stack or in the backlog.
const LISTED: usize = 1;
/// And that is all that keeps it from being recycled.
const OVERDUE: usize = 2;

impl GcLink {
    fn next<P>(self) -> Option<ItemPtr<P>> {
        ItemPtr::from_raw(ptr::with_exposed_provenance_mut(self.0 & !(LISTED | OVERDUE)))
    }
}

pub(super) struct GcStack<P> {
    head: AtomicPtr<()>,
    /// How many threads may have marked an item as garbage, and not yet pushed it.
    pushes_in_flight: AtomicUsize,
    items: PhantomData<P>,
}

impl<P: Payload> GcStack<P> {
    pub(super) fn new() -> Self {
        Self {
            head: AtomicPtr::new(ptr::null_mut()),
            pushes_in_flight: AtomicUsize::new(0),
            items: PhantomData,
        }
    }

    /// Runs `mark`, and pushes `item` if that gives true.
    ///
    /// # Safety
    /// `item` is of this stack's tree, and `mark` gives true at most once in the item's life.
    pub(super) unsafe fn mark_and_push(&self, item: ItemRef<'_, P>, mark: impl FnOnce() -> bool) {
        // The mark publishes this count.
        self.pushes_in_flight.fetch_add(1, Relaxed);
        if mark() {
            // Release pairs with `refill`, and publishes the link.
            let _ = self.head.fetch_update(Release, Relaxed, |head| {
                // SAFETY: only this thread pushes the item, and nobody can take it yet.
                unsafe { item.links().gc.set(GcLink(head.expose_provenance() | LISTED)) };
                Some(item.ptr().as_raw().as_ptr())
            });
        }
        self.pushes_in_flight.fetch_sub(1, Release);
    }

    /// Whether every item whose mark this thread has seen has also been pushed.
    pub(super) fn is_complete(&self) -> bool {
        self.pushes_in_flight.load(Acquire) == 0
    }
}

/// What the writer has taken from the stack, and not yet looked at.
pub(super) struct Backlog<P>(Option<ItemPtr<P>>);

impl<P> Default for Backlog<P> {
    fn default() -> Self {
        Self(None)
    }
}

impl<P: Payload> Backlog<P> {
    pub(super) fn first(&self) -> Option<ItemPtr<P>> {
        self.0
    }

    /// Takes the whole stack, unless there is a backlog already.
    #[inline]
    pub(super) fn refill(&mut self, stack: &GcStack<P>) {
        if self.0.is_none() && !stack.head.load(Relaxed).is_null() {
            self.0 = ItemPtr::from_raw(stack.head.swap(ptr::null_mut(), Acquire));
        }
    }

    /// Also tells whether the item is now to be recycled.
    ///
    /// # Safety
    /// The tree lives.
    pub(super) unsafe fn pop(&mut self) -> Option<(ItemPtr<P>, bool)> {
        let item = self.0?;
        // SAFETY: the caller's promise, and the pusher is done with the link.
        let link = unsafe {
            let cell = &item.candidate().links().gc;
            let link = cell.get();
            cell.set(GcLink::default());
            link
        };
        self.0 = link.next();
        Some((item, link.0 & OVERDUE != 0))
    }

    /// If `item` is still listed, puts its recycling off until it is popped, and says so.
    ///
    /// # Safety
    /// The caller is the writer, and removed `item` a grace period ago, so that any pusher has left.
    pub(super) unsafe fn keeps(item: ItemPtr<P>) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let cell = &item.candidate().links().gc;
            let GcLink(link) = cell.get();
            if link & LISTED != 0 {
                cell.set(GcLink(link | OVERDUE));
            }
            link & LISTED != 0
        }
    }
}
