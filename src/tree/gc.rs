//! The GC stack: items on their way from a hook, which cannot remove them, to the writer.
//!
//! It is an intrusive Treiber stack. Items leave it only all at once, so it has no ABA problem.
//!
//! Async-signal-safe, all of it.

use std::marker::PhantomData;
use std::{iter, ptr};

use super::item::{ItemPtr, ItemRef, Payload};
use crate::sync::{Acquire, AtomicPtr, AtomicUsize, Relaxed, Release};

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
            // Release pairs with `take`, and publishes the link.
            let _ = self.head.fetch_update(Release, Relaxed, |head| {
                // SAFETY: only this thread pushes the item, and nobody can take it yet.
                unsafe { item.links().next_in_gc.set(ItemPtr::from_raw(head)) };
                Some(item.ptr().as_raw().as_ptr())
            });
        }
        self.pushes_in_flight.fetch_sub(1, Release);
    }

    /// Whether every item whose mark this thread has seen has also been pushed.
    pub(super) fn is_complete(&self) -> bool {
        self.pushes_in_flight.load(Acquire) == 0
    }

    /// Takes the whole stack.
    ///
    /// # Safety
    /// No item that is on it now is recycled for `'a`.
    pub(super) unsafe fn take<'a>(&self) -> impl Iterator<Item = ItemRef<'a, P>> + use<'a, P> {
        let mut head = self.head.load(Relaxed);
        if !head.is_null() {
            head = self.head.swap(ptr::null_mut(), Acquire);
        }
        // SAFETY: the caller's promise, and the pushers are done with the links.
        unsafe {
            iter::successors(ItemPtr::<P>::from_raw(head).map(|head| head.as_ref()), |item| {
                item.links().next_in_gc.get().map(|next| next.as_ref())
            })
        }
    }
}
