//! Learning when a revoked key is really gone.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use crate::Error;
use crate::engine::{Engine, Hold, in_callback};
use crate::error::Cause;
use crate::monitor::Gate;
use crate::sync::{Condvar, Mutex, lock};

/// The end of one deregistration: nothing yet, success, or the registrar's error.
#[derive(Default)]
pub(crate) struct Outcome {
    result: Mutex<Option<Result<(), Arc<io::Error>>>>,
    announced: Condvar,
}

impl Outcome {
    pub(crate) fn announce(&self, failure: Option<Arc<io::Error>>) {
        *lock(&self.result) = Some(failure.map_or(Ok(()), Err));
        self.announced.notify_all();
    }
}

/// Tells when a [revoked](crate::Registration::revoke) registration has been deregistered. Until
/// then a peer may still use its key. Dropping this does not undo the revocation.
#[must_use = "the key may still work until this says otherwise"]
pub struct Revocation {
    outcome: Arc<Outcome>,
    gate: Gate,
}

impl Revocation {
    pub(crate) fn of(hold: Hold) -> Self {
        let outcome = Arc::<Outcome>::default();
        let gate = Engine::revoke(hold, outcome.clone());
        Self { outcome, gate }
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
        if self.gate.is_forked() {
            return Some(Err(Cause::Forked.into()));
        }
        let began = Instant::now();
        let mut result = lock(&self.outcome.result);
        loop {
            if let Some(result) = result.clone() {
                return Some(result.map_err(|error| Cause::Deregistration(1, error).into()));
            }
            let left = timeout.checked_sub(began.elapsed()).filter(|left| !left.is_zero())?;
            if in_callback() {
                return Some(Err(Cause::Reentrant.into()));
            }
            result = self
                .outcome
                .announced
                .wait_timeout(result, left)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }
}

impl fmt::Debug for Revocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Revocation").field(&self.wait_timeout(Duration::ZERO)).finish()
    }
}
