//! The GC stack: invalidated entries on their way from a hook to an ordinary call.

use std::{iter, ptr};

use super::EntryRef;
use crate::sync::{Acquire, AtomicPtr, Relaxed, Release};

/// An intrusive lock-free LIFO. Entries leave it only all at once, so it has no ABA problem.
pub(crate) struct GcStack(AtomicPtr<()>);

impl GcStack {
    pub(crate) fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// Only the thread that invalidated `entry` may push it, and only during its walk, which keeps
    /// the entry from being recycled.
    pub(crate) fn push(&self, entry: EntryRef) {
        let mut head = self.0.load(Relaxed);
        loop {
            // SAFETY: the head is null or an entry.
            entry.links().next_in_gc.set(unsafe { EntryRef::from_ptr(head) });
            // Release pairs with `take`, and publishes the link.
            match self.0.compare_exchange(head, entry.as_ptr(), Release, Relaxed) {
                Ok(_) => return,
                Err(seen) => head = seen,
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.load(Relaxed).is_null()
    }

    /// Takes the whole stack. Use it up before the writer recycles anything.
    pub(crate) fn take(&self) -> impl Iterator<Item = EntryRef> + use<> {
        let head =
            if self.is_empty() { ptr::null_mut() } else { self.0.swap(ptr::null_mut(), Acquire) };
        // SAFETY: the head is null or an entry.
        iter::successors(unsafe { EntryRef::from_ptr(head) }, |entry| {
            entry.links().next_in_gc.get()
        })
    }
}
