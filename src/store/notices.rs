//! Delivers [`Notice`]s. Hooks and hits only change the state, and ordinary calls that may run user code
//! anyway look for changes in it: misses, collection, closing and the reaper. A change of rung drops every
//! entry, which wakes the reaper and makes the next request miss.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use super::Store;
use super::callback::guarded;
use crate::Notice;
use crate::entry::thread_id::in_callback;
use crate::os::exit;

impl Store {
    /// Runs user code, so hold no lock but the notices' own.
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
        let Some(Ok(mut told)) = self.notices.rung.as_ref().map(Mutex::try_lock) else { return };
        if self.notices.is_closed.load(Relaxed) || !self.is_at_home() {
            return;
        }
        if let Some(to) = self.watch.settled_rung().filter(|rung| *rung != *told) {
            let (from, reason) = (std::mem::replace(&mut *told, to), &self.watch.reason());
            exit::unless_exiting(|| self.announce(&Notice::RungChanged { from, to, reason }));
        }
        self.announce_stopped_trace();
    }

    /// Tells what is left to tell. Outside a callback it also waits for another thread that is telling.
    pub(crate) fn end_notices(&self) {
        let rung = self.notices.rung.as_ref().filter(|_| !in_callback());
        let turn = rung.map(|rung| rung.lock().unwrap_or_else(PoisonError::into_inner));
        if !self.notices.is_closed.swap(true, Relaxed) && turn.is_some() {
            self.announce_stopped_trace();
        }
    }

    /// The error of a trace that has stopped, until that has been told.
    pub(crate) fn news_of_trace(&self) -> Option<&io::Error> {
        self.trace?.failure().filter(|_| !self.notices.knows_of_stopped_trace.load(Relaxed))
    }

    fn announce_stopped_trace(&self) {
        if let Some(error) = self.news_of_trace() {
            self.notices.knows_of_stopped_trace.store(true, Relaxed);
            exit::unless_exiting(|| self.announce(&Notice::TraceStopped { error }));
        }
    }
}
