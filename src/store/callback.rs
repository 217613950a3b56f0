//! Calls into user code: erases the registrar's type, refuses reentry, and catches panics.

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::entry::thread_id::BudgetId;
use crate::entry::{Entry, HandleWord, thread_id};
use crate::{RegisterError, Registrar, Request};

/// A [`Registrar`] that keeps its handles in the entries.
pub(crate) trait Backend: Send + Sync {
    /// Gives the request's entry its handle.
    ///
    /// # Safety
    /// The caller created that entry, which is pending and has no handle yet.
    unsafe fn pin(&self, request: &Request<'_>, budget: BudgetId) -> Result<(), RegisterError>;

    /// # Safety
    /// This backend's `pin` gave the entry its handle, which nobody uses any more.
    unsafe fn unpin(&self, entry: Entry<'_>, budget: BudgetId) -> io::Result<()>;
}

const fn fits_inline<H>() -> bool {
    size_of::<H>() <= size_of::<HandleWord>() && align_of::<H>() <= align_of::<HandleWord>()
}

impl<R: Registrar> Backend for R {
    unsafe fn pin(&self, request: &Request<'_>, budget: BudgetId) -> Result<(), RegisterError> {
        let handle =
            guarded(budget, || self.register(request)).map_err(RegisterError::Failed)??;
        let mut word = HandleWord::default();
        if fits_inline::<R::Handle>() {
            // SAFETY: the handle fits the word, in size and alignment.
            unsafe { word.0.as_mut_ptr().cast::<R::Handle>().write(handle) };
        } else {
            word.0.write(Box::into_raw(Box::new(handle)).cast());
        }
        // SAFETY: the caller's promise, and entry rule 3.
        unsafe { request.entry.warm().set(word) };
        Ok(())
    }

    unsafe fn unpin(&self, entry: Entry<'_>, budget: BudgetId) -> io::Result<()> {
        // SAFETY: the caller's promise, and this undoes `pin`.
        let handle = unsafe {
            let HandleWord(word) = entry.warm().get();
            // A write, so that loom reports any holder that could still be reading.
            entry.warm().set(HandleWord::default());
            if fits_inline::<R::Handle>() {
                word.as_ptr().cast::<R::Handle>().read()
            } else {
                *Box::from_raw(word.assume_init().cast::<R::Handle>())
            }
        };
        guarded(budget, || self.deregister(handle))?
    }
}

/// # Safety
/// The entry is held for `'a` and is not pending, and its registrar's handle type is `H`.
#[inline(always)]
pub(crate) unsafe fn handle_in<'a, H>(entry: Entry<'a>) -> &'a H {
    let word = entry.warm().as_ptr();
    // SAFETY: `pin` packed it this way, and a held entry keeps its handle (entry rule 3).
    unsafe {
        &*if fits_inline::<H>() { word.cast::<H>() } else { (*word).0.assume_init().cast::<H>() }
    }
}

/// Runs user code. The error is a panic.
#[inline]
pub(crate) fn guarded<T>(budget: BudgetId, callback: impl FnOnce() -> T) -> io::Result<T> {
    thread_id::as_callback(budget, || {
        catch_unwind(AssertUnwindSafe(callback)).map_err(describe_panic)
    })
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
