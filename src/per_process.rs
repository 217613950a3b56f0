//! A global of which each process has its own: a forked child starts afresh, and never touches the
//! parent's, whose lock it may have inherited held.

use std::sync::atomic::{AtomicPtr, Ordering::*};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use crate::Error;
use crate::error::Cause;
use crate::monitor::{self, FastPathCheck};
use crate::os::OwnPage;
use crate::sync::try_box;

struct Owned<T> {
    process: FastPathCheck,
    value: Mutex<T>,
}

/// For a static. No value is ever freed.
pub(crate) struct PerProcess<T>(OwnPage<AtomicPtr<OwnPage<Owned<T>>>>);

impl<T: Default + Send> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(OwnPage(AtomicPtr::new(ptr::null_mut())))
    }

    pub(crate) fn lock(&'static self) -> Result<MutexGuard<'static, T>, Error> {
        loop {
            let latest = self.0.0.load(Acquire);
            if let Some(value) = self.existing() {
                return Ok(value.lock().unwrap_or_else(PoisonError::into_inner));
            }
            let fresh = Owned { process: monitor::process_check()?, value: Mutex::default() };
            // SAFETY: it writes the one field.
            let new = unsafe {
                try_box(|page: *mut OwnPage<Owned<T>>| (&raw mut (*page).0).write(fresh))
            };
            let new = new.ok_or_else(|| {
                Cause::System("allocate a page", io::ErrorKind::OutOfMemory.into())
            })?;
            let new = Box::into_raw(new);
            if self.0.0.compare_exchange(latest, new, AcqRel, Acquire).is_err() {
                // SAFETY: another thread came first, so nothing has seen this one.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    /// `None` if this process has never locked it.
    pub(crate) fn existing(&'static self) -> Option<&'static Mutex<T>> {
        // SAFETY: it is null or leaked.
        let OwnPage(latest) = unsafe { self.0.0.load(Acquire).as_ref() }?;
        (!latest.process.is_forked()).then_some(&latest.value)
    }
}
