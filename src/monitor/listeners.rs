//! The caches that a hook reports to: a list that it can walk while they come and go.

use std::sync::Arc;
use std::{iter, ptr};

use crate::Region;
use crate::sync::{
    AcqRel, Acquire, AtomicBool, AtomicPtr, AtomicUsize, Relaxed, Release, SharedCell, wait_until,
};

/// Keeps the process's monitors running.
pub(super) type Lease = Arc<dyn Send + Sync>;

const LISTENING: usize = 1;
const ONE_CALLER: usize = 2;

/// What a report says about a range's pages. After any of them, nothing cached there may be used again.
/// The differences matter to those who hold such an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// A hooked call is about to replace them. `Finished` follows. `call` is not zero, and tells it
    /// from every other call under way.
    Imminent { call: usize },
    /// That call has returned. If it `replaced` them, the address may have a new owner by now.
    Finished { call: usize, replaced: bool },
    /// They have gone, or are about to.
    Certain,
    /// The kernel says that they went. That may have been before the address got its present owner.
    Delayed,
    /// They may have gone unseen.
    Possible,
}

impl Change {
    /// Whether this is news of pages going, and not a precaution or a repetition.
    /// Async-signal-safe.
    pub(crate) fn is_loss(self) -> bool {
        matches!(self, Self::Imminent { .. } | Self::Certain | Self::Delayed)
    }
}

/// Each method must be async-signal-safe.
pub(crate) trait Listener: Send + Sync {
    fn pages_replaced(&self, region: Region, change: Change);

    /// Whether it needs reports about any of `region`.
    fn has_entries(&self, _region: Region) -> bool {
        false
    }

    /// Has an ordinary thread call [`Watch::maintain`](super::Watch::maintain) soon, if it can.
    fn ask_for_maintenance(&self) {}
}

/// A place in the list. Places are reused, and never freed.
struct Place {
    taken: AtomicBool,
    /// `LISTENING`, and the number of hooks that are inside.
    state: AtomicUsize,
    /// Read by a hook that entered while `LISTENING` was set, and written only when there is none.
    listener: SharedCell<Option<&'static dyn Listener>>,
    next: AtomicPtr<Place>,
}

pub(super) struct Listeners(AtomicPtr<Place>);

/// Dropping it waits for the hooks that are inside the listener.
pub(crate) struct Subscription {
    place: &'static Place,
    _listener: Arc<dyn Listener>,
    pub(super) lease: Option<Lease>,
}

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
        // SAFETY: the place is ours and not yet listening. The subscription keeps the listener until no
        // hook can reach this reference.
        unsafe { place.listener.set(Some(&*Arc::as_ptr(&listener))) };
        place.state.fetch_or(LISTENING, Release);
        Subscription { place, _listener: listener, lease: None }
    }

    fn add_place(&self) -> &'static Place {
        let place: &'static Place = Box::leak(Box::new(Place {
            taken: AtomicBool::new(true),
            state: AtomicUsize::new(0),
            listener: SharedCell::new(None),
            next: AtomicPtr::new(ptr::null_mut()),
        }));
        let _ = self.0.fetch_update(AcqRel, Acquire, |head| {
            place.next.store(head, Relaxed);
            Some(ptr::from_ref(place).cast_mut())
        });
        place
    }

    /// Async-signal-safe.
    pub(super) fn notify(&self, region: Region, change: Change) {
        self.for_each(|listener| listener.pages_replaced(region, change));
    }

    /// Async-signal-safe.
    pub(super) fn have_entries(&self, region: Region) -> bool {
        let mut found = false;
        self.for_each(|listener| found = found || listener.has_entries(region));
        found
    }

    /// Async-signal-safe.
    pub(super) fn ask_for_maintenance(&self) {
        self.for_each(|listener| listener.ask_for_maintenance());
    }

    fn for_each(&self, mut visit: impl FnMut(&dyn Listener)) {
        // Skipping a place that is closing lets its count drain, however many hooks run.
        for place in self.places().filter(|place| place.state.load(Relaxed) & LISTENING != 0) {
            // Acquire pairs with `subscribe`, and the release below with the subscription's drop.
            if place.state.fetch_add(ONE_CALLER, Acquire) & LISTENING != 0
                // SAFETY: it is not written while a caller that found it listening is inside.
                && let Some(listener) = unsafe { place.listener.get() }
            {
                visit(listener);
            }
            place.state.fetch_sub(ONE_CALLER, Release);
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.place.state.fetch_and(!LISTENING, Relaxed);
        wait_until(|| self.place.state.load(Acquire) == 0);
        // SAFETY: no hook is inside, and a later one finds the place not listening.
        unsafe { self.place.listener.set(None) };
        self.place.taken.store(false, Release);
    }
}
