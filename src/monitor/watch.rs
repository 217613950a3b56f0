//! The interface between a cache and its monitor.

use std::sync::Arc;

use super::fast_path::FastPathCheck;
use super::listeners::{Listener, Subscription};
use super::rung::Rung;
use crate::Region;

/// Whether a cache would hear of it if a range's pages were replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coverage {
    Watched,
    /// As `Watched`, but hits may have to catch up: ask [`Watch::needs_catch_up`].
    WatchedLate,
    /// Unwatchable, unless the program answers for what cannot be seen of shared memory.
    Shared,
    Unwatchable,
    Unmapped,
}

/// What a request can say for its pages.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    /// It answers for what cannot be seen of shared memory.
    pub(crate) vouches: bool,
    /// They stay mapped for as long as it lasts.
    pub(crate) keeps: bool,
}

/// What a cache asks of its monitor.
pub(crate) trait Watch: Send + Sync {
    /// While the check passes, a hit need not call [`Self::catch_up`].
    fn fast_path_check(&self) -> FastPathCheck;

    /// Call it once. The monitors run, and report to `listener`, until the result is dropped.
    fn subscribe(&self, listener: Arc<dyn Listener>) -> Option<Subscription>;

    /// Waits briefly until all that has been replaced in `pages` has been reported. False means that
    /// the cache's host entries there cannot be trusted for this request.
    #[must_use]
    fn catch_up(&self, pages: Region) -> bool;

    /// Whether hits on `pages` must call [`Self::catch_up`] even while the check passes. Ask after
    /// their entry is published.
    fn needs_catch_up(&self, _pages: Region) -> bool {
        false
    }

    /// Waits until each [`Change::Delayed`](super::Change::Delayed) that is on its way has arrived,
    /// unless other threads keep more coming for a tenth of a second or so.
    #[cfg_attr(not(feature = "key-table"), expect(dead_code))]
    fn await_delayed_reports(&self) {}

    /// Whether each change to `pages` that has been reported has also taken effect. Otherwise only the
    /// pages' owner can know that they are there to stay.
    ///
    /// Ask once the entry is published and no invalidation is under way.
    fn is_settled(&self, _pages: Region) -> bool {
        false
    }

    /// The coverage of `pages`, if it is known without a lock or a system call.
    ///
    /// The answer may be out of date at once. Publish the entry first, so that it is then invalidated.
    fn lookup(&self, pages: Region, claim: Claim) -> Option<Coverage>;

    /// As [`Self::lookup`], but asks the kernel, and starts watching `pages` if it can.
    fn query(&self, pages: Region, claim: Claim) -> Coverage;

    /// Whether this is the first such call for a small new mapping, whose watch would cost more than
    /// its making, and those of earlier calls are being unmapped. `None` for any other memory.
    fn is_first_request(&self, _pages: Region) -> Option<bool> {
        None
    }

    /// Does what hooks must leave to an ordinary thread. Call it with no lock held.
    fn maintain(&self) {}

    /// The program says that `region` has changed, perhaps in a way that went unseen.
    /// Async-signal-safe.
    fn distrust(&self, _region: Region) {}

    fn rung(&self) -> Rung;

    /// The rung that requests have last found, without a system call. `None` while that is in doubt, and if
    /// it cannot change.
    fn settled_rung(&self) -> Option<Rung> {
        None
    }

    fn reason(&self) -> String;
}

/// Takes the program's word for everything.
pub(super) struct External(pub(super) FastPathCheck);

impl Watch for External {
    fn fast_path_check(&self) -> FastPathCheck {
        self.0
    }

    fn subscribe(&self, _: Arc<dyn Listener>) -> Option<Subscription> {
        None
    }

    fn catch_up(&self, _: Region) -> bool {
        true
    }

    fn lookup(&self, _: Region, _: Claim) -> Option<Coverage> {
        Some(Coverage::Watched)
    }

    fn query(&self, _: Region, _: Claim) -> Coverage {
        Coverage::Watched
    }

    fn rung(&self) -> Rung {
        Rung::External
    }

    fn reason(&self) -> String {
        "monitor=external was asked for: the program reports what it frees".into()
    }
}
