//! The result of one deregistration, for a thread that waits for it.

use std::io;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use crate::sync::{Condvar, Mutex, lock};

/// Nothing yet, success, or the registrar's error.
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

    /// The result, unless `timeout` passes first.
    pub(crate) fn wait(&self, timeout: Duration) -> Option<Result<(), Arc<io::Error>>> {
        let began = Instant::now();
        let mut result = lock(&self.result);
        while result.is_none() {
            let left = timeout.checked_sub(began.elapsed()).filter(|left| !left.is_zero())?;
            let waited = self.announced.wait_timeout(result, left);
            result = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        result.clone()
    }
}
