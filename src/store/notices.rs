//! Delivers [`Notice`]s. Hooks and hits only change the state, and ordinary calls that may run user code
//! anyway look for changes in it: misses, collection and the reaper. Each change of rung drops every
//! entry, so one of those soon follows.

use std::sync::Mutex;

use super::Store;
use super::callback::guarded;
use crate::Notice;
use crate::os::exit;

impl Store {
    /// Runs user code, so hold no lock that anyone waits for.
    #[cold]
    pub(super) fn announce(&self, notice: &Notice<'_>) {
        #[cfg(feature = "tracing")]
        let _ = guarded(self.budget_id(), || notice.pass_to_tracing());
        if let Some(handler) = &self.notices.handler {
            let _ = guarded(self.budget_id(), || handler(notice));
        }
    }

    /// As [`Self::announce`], for whatever has changed since the last call.
    #[inline]
    pub(crate) fn announce_changes(&self) {
        let Some(Ok(mut announced)) = self.notices.announced.as_ref().map(Mutex::try_lock) else {
            return;
        };
        if let Some(to) = self.watch.settled_rung().filter(|rung| *rung != announced.rung) {
            let (from, reason) = (std::mem::replace(&mut announced.rung, to), &self.watch.reason());
            exit::unless_exiting(|| self.announce(&Notice::RungChanged { from, to, reason }));
        }
        if let Some(error) = self.trace.and_then(|trace| trace.failure())
            && !std::mem::replace(&mut announced.trace_has_stopped, true)
        {
            exit::unless_exiting(|| self.announce(&Notice::TraceStopped { error }));
        }
    }
}
