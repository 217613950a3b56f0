//! Learning when a revoked key is really gone.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use crate::entry::thread_id::in_callback;
use crate::error::Cause;
use crate::monitor::FastPathCheck;
use crate::store::hold::Hold;
use crate::store::outcome::Outcome;

/// Tells when a [revoked](crate::Registration::revoke) registration has been deregistered. Until
/// then a peer may still use its key. Dropping this does not undo the revocation.
#[must_use = "the key may still work until this says otherwise"]
pub struct Revocation {
    outcome: Arc<Outcome>,
    process: FastPathCheck,
}

impl Revocation {
    pub(crate) fn of(hold: Hold) -> Self {
        let outcome = Arc::<Outcome>::default();
        Self { process: hold.revoke(outcome.clone()), outcome }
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
        if self.process.is_forked() {
            return Some(Err(Cause::Forked.into()));
        }
        let refuses_to_wait = in_callback() && !timeout.is_zero();
        match self.outcome.wait(if refuses_to_wait { Duration::ZERO } else { timeout }) {
            Some(result) => Some(result.map_err(|error| Cause::Deregistration(1, error).into())),
            None => refuses_to_wait.then(|| Err(Cause::Reentrant.into())),
        }
    }
}

impl fmt::Debug for Revocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Revocation").field(&self.wait_timeout(Duration::ZERO)).finish()
    }
}
