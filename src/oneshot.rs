//! One value, handed from one thread to another that waits for it or polls it as a future.

use std::sync::PoisonError;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::sync::{Condvar, Mutex, lock};

struct Slot<T> {
    value: Option<T>,
    waker: Option<Waker>,
    /// The receiver has gone.
    is_closed: bool,
}

/// Wakers are user code, so none is cloned, woken or dropped under its lock.
pub(crate) struct Oneshot<T> {
    slot: Mutex<Slot<T>>,
    filled: Condvar,
}

impl<T> Default for Oneshot<T> {
    fn default() -> Self {
        let slot = Slot { value: None, waker: None, is_closed: false };
        Self { slot: Mutex::new(slot), filled: Condvar::new() }
    }
}

impl<T> Oneshot<T> {
    /// Gives the waker for the caller to wake, or the value back if nobody wants it.
    pub(crate) fn send(&self, value: T) -> Result<Option<Waker>, T> {
        let mut slot = lock(&self.slot);
        if slot.is_closed {
            return Err(value);
        }
        slot.value = Some(value);
        self.filled.notify_all();
        Ok(slot.waker.take())
    }

    /// What `read` makes of the value, unless `timeout` passes before that is there.
    pub(crate) fn wait<U>(
        &self,
        timeout: Duration,
        read: impl FnOnce(&mut Option<T>) -> Option<U>,
    ) -> Option<U> {
        let began = Instant::now();
        let mut slot = lock(&self.slot);
        while slot.value.is_none() {
            let left = timeout.checked_sub(began.elapsed()).filter(|left| !left.is_zero())?;
            slot = self.filled.wait_timeout(slot, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        read(&mut slot.value)
    }

    /// What `read` makes of the value. If that is not there yet, `waker` is woken when it comes.
    pub(crate) fn poll<U>(
        &self,
        waker: &Waker,
        read: impl FnOnce(&mut Option<T>) -> Option<U>,
    ) -> Option<U> {
        let mut waker = Some(waker.clone());
        let mut slot = lock(&self.slot);
        if slot.value.is_none() {
            std::mem::swap(&mut slot.waker, &mut waker);
        }
        read(&mut slot.value)
    }

    /// Refuses the value from now on, and gives it if it has come.
    pub(crate) fn close(&self) -> Option<T> {
        let mut slot = lock(&self.slot);
        slot.is_closed = true;
        let (value, _waker) = (slot.value.take(), slot.waker.take());
        drop(slot);
        value
    }
}
