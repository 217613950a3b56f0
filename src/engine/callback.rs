//! Calls into user code: erases the registrar's type, refuses reentry, and catches panics.

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::{Engine, seat};
use crate::error::Cause;
use crate::index::EntryRef;
use crate::index::entry::{HandleWord, Identity};
use crate::{DeviceMemory, Error, Region, RegisterError, Registrar, Request};

/// A [`Registrar`] whose handles are packed into a word.
pub(crate) trait Backend: Send + Sync {
    fn pin(&self, request: &Request<'_>) -> Result<HandleWord, RegisterError>;

    /// # Safety
    /// `word` came from this backend's `pin`, and is not used again.
    unsafe fn unpin(&self, word: HandleWord) -> io::Result<()>;
}

const fn fits_inline<H>() -> bool {
    size_of::<H>() <= size_of::<HandleWord>() && align_of::<H>() <= align_of::<HandleWord>()
}

impl<R: Registrar> Backend for R {
    fn pin(&self, request: &Request<'_>) -> Result<HandleWord, RegisterError> {
        let handle = self.register(request)?;
        if !fits_inline::<R::Handle>() {
            return Ok(HandleWord::new(Box::into_raw(Box::new(handle)).cast()));
        }
        let mut word = HandleWord::uninit();
        // SAFETY: the handle fits the word, in size and alignment.
        unsafe { word.as_mut_ptr().cast::<R::Handle>().write(handle) };
        Ok(word)
    }

    unsafe fn unpin(&self, word: HandleWord) -> io::Result<()> {
        // SAFETY: this undoes `pin`, once.
        self.deregister(unsafe {
            if fits_inline::<R::Handle>() {
                word.as_ptr().cast::<R::Handle>().read()
            } else {
                *Box::from_raw(word.assume_init().cast::<R::Handle>())
            }
        })
    }
}

/// # Safety
/// The entry is held and not pending, and its registrar's handle type is `H`.
#[inline(always)]
pub(crate) unsafe fn handle_in<H>(entry: &EntryRef) -> &H {
    let word = entry.handle().as_ptr();
    // SAFETY: `pin` packed it this way, and a held entry keeps its handle (entry rule 3).
    unsafe {
        &*if fits_inline::<H>() { word.cast::<H>() } else { (*word).assume_init().cast::<H>() }
    }
}

/// The outer error is a panic.
#[inline]
fn guarded<T>(callback: impl FnOnce() -> T) -> io::Result<T> {
    seat::as_callback(|| catch_unwind(AssertUnwindSafe(callback))).map_err(describe_panic)
}

#[cold]
fn describe_panic(panic: Box<dyn Any + Send>) -> io::Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let error = io::Error::other(format!("the callback panicked: {text}"));
    // A payload's destructor can panic too.
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
    error
}

impl Engine {
    /// Gives the caller's pending entry its handle.
    pub(super) fn call_register(self: &Arc<Self>, entry: EntryRef) -> Result<(), RegisterError> {
        let request = Request::new(self, entry);
        entry.handle().set(guarded(|| self.backend.pin(&request)).map_err(RegisterError::Failed)??);
        Ok(())
    }

    /// # Safety
    /// The caller has condemned `entry`, which is this engine's and not pending, and calls this once.
    pub(super) unsafe fn call_deregister(&self, entry: EntryRef) -> io::Result<()> {
        let word = entry.handle().get();
        // A write, so that loom reports any holder that could still be reading.
        entry.handle().set(HandleWord::uninit());
        // SAFETY: the entry was completed with this handle, and is condemned once (entry rule 3).
        guarded(|| unsafe { self.backend.unpin(word) })?
    }

    /// The extent and identity of the device allocation at `addr`, if there is one.
    pub(super) fn allocation_at(&self, addr: usize) -> Result<Option<(Region, Identity)>, Error> {
        let Some(devices) = &self.policy.devices else {
            return Ok(None);
        };
        query_device(&**devices, addr).map_err(|error| Cause::DeviceQuery(addr, error).into())
    }
}

fn query_device(devices: &dyn DeviceMemory, addr: usize) -> io::Result<Option<(Region, Identity)>> {
    let Some(allocation) = guarded(|| devices.allocation_at(addr))?? else {
        return Ok(None);
    };
    let device = allocation
        .device()
        .try_into()
        .map_err(|_| io::Error::other("the device's ordinal is above 65535"))?;
    Ok(Some((allocation.region(), Identity { device, id: allocation.id() })))
}
