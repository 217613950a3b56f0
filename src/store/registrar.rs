//! A store's two calls of its registrar, with what is measured and reported about them.

use std::io;

use super::Store;
use crate::entry::Entry;
use crate::trace::Kind;
use crate::{Notice, RegisterError, Request};

impl Store {
    /// # Safety
    /// As [`Backend::pin`](super::callback::Backend::pin), for an entry of this store.
    #[inline]
    pub(crate) unsafe fn pin(&self, request: &Request<'_>) -> Result<(), RegisterError> {
        // SAFETY: the caller's promise.
        let pin = || unsafe { self.backend.pin(request, self.budget_id()) };
        let (result, time) = self.stopwatches[0].time(&self.counters.register_nanoseconds, pin);
        if let Some((trace, nanoseconds)) = self.trace.zip(time) {
            let outcome = match result {
                Ok(()) => 0,
                Err(RegisterError::Failed(_)) => 1,
                Err(RegisterError::Exhausted(_)) => 2,
            };
            trace.note(Kind::Registered, outcome, request.region(), nanoseconds);
        }
        result
    }

    /// # Safety
    /// As [`Backend::unpin`](super::callback::Backend::unpin), for an entry of this store.
    #[inline]
    pub(crate) unsafe fn unpin(&self, entry: Entry<'_>) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let unpin = || unsafe { self.backend.unpin(entry, self.budget_id()) };
        let (result, time) = self.stopwatches[1].time(&self.counters.deregister_nanoseconds, unpin);
        if let Some((trace, nanoseconds)) = self.trace.zip(time) {
            trace.note(Kind::Deregistered, result.is_err().into(), entry.registered(), nanoseconds);
        }
        if let Err(error) = &result {
            self.announce(&Notice::DeregistrationFailed { region: entry.registered(), error });
        }
        result
    }
}
