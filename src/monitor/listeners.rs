//! The caches that a hook reports to: a list that it can walk while they come and go.

use std::sync::Arc;
use std::{iter, ptr};

use crate::Region;
use crate::index::state::Change;
use crate::sync::{
    AcqRel, Acquire, AtomicBool, AtomicPtr, AtomicUsize, Relaxed, Release, wait_until,
};

pub(crate) trait Listener: Send + Sync {
    /// Called inside hooks, so it must not allocate, lock or wait.
    fn pages_replaced(&self, region: Region, change: Change);
}

/// A place in the list. Places are reused, and never freed.
struct Place {
    taken: AtomicBool,
    listener: AtomicPtr<Arc<dyn Listener>>,
    /// The hooks that may be using the listener.
    callers: AtomicUsize,
    next: AtomicPtr<Place>,
}

pub(super) struct Listeners(AtomicPtr<Place>);

/// Dropping it waits for the hooks that are inside the listener, and then drops that.
pub(crate) struct Subscription(&'static Place);

impl Listeners {
    pub(super) fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    fn places(&self) -> impl Iterator<Item = &'static Place> {
        // SAFETY: a link is null or a leaked place. Acquire pairs with `add_place`.
        let follow = |link: &AtomicPtr<Place>| unsafe { link.load(Acquire).as_ref() };
        iter::successors(follow(&self.0), move |place| follow(&place.next))
    }

    pub(super) fn subscribe(&self, listener: Arc<dyn Listener>) -> Subscription {
        let free = self.places().find(|place| !place.taken.swap(true, Acquire));
        let place = free.unwrap_or_else(|| self.add_place());
        place
            .listener
            .store(Box::into_raw(Box::new(listener)), Release);
        Subscription(place)
    }

    fn add_place(&self) -> &'static Place {
        let place: &'static Place = Box::leak(Box::new(Place {
            taken: AtomicBool::new(true),
            listener: AtomicPtr::new(ptr::null_mut()),
            callers: AtomicUsize::new(0),
            next: AtomicPtr::new(ptr::null_mut()),
        }));
        let _ = self.0.fetch_update(AcqRel, Acquire, |head| {
            place.next.store(head, Relaxed);
            Some(ptr::from_ref(place).cast_mut())
        });
        place
    }

    pub(super) fn notify(&self, region: Region, change: Change) {
        // Skipping an empty place lets its count drain, however many hooks run.
        for place in self
            .places()
            .filter(|place| !place.listener.load(Relaxed).is_null())
        {
            // Pairs with the subscription's drop: it sees this caller, or this caller sees null.
            place.callers.fetch_add(1, AcqRel);
            // SAFETY: the box is freed only after the count has been seen at zero.
            if let Some(listener) = unsafe { place.listener.load(Acquire).as_ref() } {
                listener.pages_replaced(region, change);
            }
            place.callers.fetch_sub(1, Release);
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let listener = self.0.listener.swap(ptr::null_mut(), AcqRel);
        if self.0.callers.fetch_add(0, AcqRel) != 0 {
            wait_until(|| self.0.callers.load(Acquire) == 0);
        }
        self.0.taken.store(false, Release);
        // SAFETY: `subscribe` made it from a box, and no hook can reach it any more.
        drop(unsafe { Box::from_raw(listener) });
    }
}
