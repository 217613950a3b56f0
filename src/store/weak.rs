//! Lets a registrar that serves remote accesses in software reach the entry behind one of its keys.

use std::sync::Arc;

use super::Store;
use crate::entry::EntryPtr;
use crate::entry::state::Groups;
use crate::entry::tracker::Tracker;
use crate::monitor::{FastPathCheck, Watch};
use crate::{Region, Request, os};

/// Stands for one registration. It keeps neither the entry nor its cache alive, and may outlive both.
pub(crate) struct WeakEntry {
    entry: EntryPtr,
    tracker: Arc<Tracker>,
    watch: Arc<dyn Watch>,
    check: FastPathCheck,
}

/// One remote access. Until it is dropped, the entry is neither evicted nor deregistered.
pub(crate) struct RemoteAccess(EntryPtr);

impl WeakEntry {
    /// For a request of host memory. `None` if there is no memory for the tracker.
    pub(crate) fn new(request: &Request<'_>) -> Option<Self> {
        let page_size = os::page_size();
        let tracker = Tracker::new(request.entry.region().whole_pages(page_size)?, page_size)?;
        // The last owner of these addresses may have unmapped them with the event still on its way.
        // The tracker would take that for the loss of the new pages.
        request.watch.await_delayed_reports();
        Some(Self {
            entry: request.entry.ptr(),
            // SAFETY: a request's entry is pending.
            tracker: unsafe { request.entry.track(tracker) },
            watch: request.watch.clone(),
            check: request.watch.fast_path_check(),
        })
    }

    /// Whether every access is refused from now on.
    pub(crate) fn has_ended(&self) -> bool {
        self.check.is_forked() || self.tracker.has_ended()
    }

    /// Begins an access to `region`, without a lock. It is refused if a page of `region` has gone, if
    /// the registration was revoked, or if the entry is dead and nobody holds it any more. Accesses
    /// are no holds, so they cannot keep each other going.
    pub(crate) fn upgrade(&self, region: Region) -> Option<RemoteAccess> {
        if self.has_ended() || !self.tracker.tracks(region) {
            return None;
        }
        if !self.check.passes() {
            let _no_cancel = os::cancel::NoCancel::new();
            // Its answer is about unmaps that have yet to return, which no access can be safe from.
            let _ = self.watch.catch_up(region);
        }
        if self.tracker.has_lost(region) || !self.tracker.accesses.try_begin() {
            return None;
        }
        // SAFETY: an entry is not deregistered while its tracker counts an access.
        let entry = unsafe { self.entry.as_ref() };
        let state = entry.state.load();
        // All groups, because a retirer clears the bits before it promotes their slots.
        let alive =
            !state.is_invalid() || Store::of(entry).hazards.is_held(entry, state, Groups::ALL);
        // Once the budget has counted an access, others have acted on that, so it must succeed.
        // SAFETY: the access has begun above.
        (alive || !unsafe { self.tracker.accesses.try_end() }).then(|| RemoteAccess(self.entry))
    }
}

impl Drop for RemoteAccess {
    /// The last one can call the registrar.
    fn drop(&mut self) {
        // SAFETY: the entry is not deregistered while its tracker counts this access.
        unsafe {
            let entry = self.0.as_ref();
            if entry.tracker(entry.state.load()).is_some_and(|it| !it.accesses.try_end()) {
                Store::of(entry).budget.clone().end_access(self.0);
            }
        }
    }
}
