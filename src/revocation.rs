//! Learning when a revoked key is really gone.

use std::fmt;
use std::io;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::Error;
use crate::entry::thread_id::in_callback;
use crate::error::Cause;
use crate::os::cancel::NoCancel;
use crate::store::hold::Hold;
use crate::store::{Arbiter, Outcome};

/// How often a waiting thread looks whether the deregistration has been left to it.
const HELP_PERIOD: Duration = Duration::from_millis(20);

/// Tells when a [revoked](crate::Registration::revoke) registration has been deregistered. Until
/// then a peer may still use its key. Dropping this does not undo the revocation.
///
/// As a [`Future`] it gives what [`wait`](Self::wait) gives, on any executor.
#[must_use = "the key may still work until this says otherwise"]
pub struct Revocation {
    outcome: Arc<Outcome>,
    budget: AssertUnwindSafe<Arc<dyn Arbiter>>,
}

impl Revocation {
    pub(crate) fn of(hold: Hold) -> Self {
        let outcome = Arc::<Outcome>::default();
        Self { budget: AssertUnwindSafe(hold.revoke(outcome.clone())), outcome }
    }

    /// Waits until the key is gone, which is never if this thread still holds the registration.
    ///
    /// # Errors
    /// The registrar failed to deregister, so the key may still work. Or waiting could not end: in a
    /// forked child, or inside a registrar.
    pub fn wait(&self) -> Result<(), Error> {
        loop {
            if let Some(result) = self.wait_timeout(Duration::MAX) {
                return result;
            }
        }
    }

    /// As [`wait`](Self::wait), but gives `None` after `timeout`. A zero timeout just looks.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<(), Error>> {
        if self.budget.is_forked() {
            return Some(Err(Cause::Forked.into()));
        }
        let _no_cancel = NoCancel::new();
        let (began, mut slice) = (Instant::now(), Duration::ZERO);
        loop {
            if let Some(result) = self.outcome.wait(slice, |result| result.clone()) {
                return Some(described(result));
            }
            slice = timeout.saturating_sub(began.elapsed()).min(HELP_PERIOD);
            if in_callback() && !timeout.is_zero() {
                return Some(Err(Cause::Reentrant.into()));
            } else if slice.is_zero() {
                return None;
            }
            self.budget.deregister_postponed();
        }
    }
}

fn described(result: Result<(), Arc<io::Error>>) -> Result<(), Error> {
    result.map_err(|error| Cause::Deregistration(1, error).into())
}

impl Future for Revocation {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.budget.is_forked() {
            return Poll::Ready(Err(Cause::Forked.into()));
        }
        let result = self.outcome.poll(context.waker(), |result| result.clone());
        result.map(described).map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for Revocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Revocation").field(&self.wait_timeout(Duration::ZERO)).finish()
    }
}
