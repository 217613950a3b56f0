//! Requests that never wait.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use pincache::{Error, Pending, Pieces};

use crate::backend::Callbacks;
use crate::boundary::{Failure, borrow, non_null, or_else, requested, status, timeout};
use crate::cache::pincache_t;
use crate::notifier::Notifier;
use crate::pieces::{buffers_of, pincache_buffer_t, pincache_pieces, pincache_pieces_t};
use crate::registration::{Hold, pincache_reg_t};
use crate::request::options;
use crate::reserve;

/// Polling a future that is ready takes its result, which must then be kept.
enum Progress<T> {
    Begun(Pending<T>),
    Done(Result<T, Error>),
}

impl<T> Progress<T> {
    fn notify(&mut self, fd: c_int) -> Result<Notifier, Failure> {
        let Self::Begun(pending) = self else {
            return Ok(Notifier::watch(&mut std::future::ready(()), fd)?.0);
        };
        let (notifier, result) = Notifier::watch(pending, fd)?;
        result.into_iter().for_each(|result| *self = Self::Done(result));
        Ok(notifier)
    }

    fn is_ready_within(&self, timeout_ms: c_int) -> bool {
        match self {
            Self::Begun(pending) => pending.is_ready_within(timeout(timeout_ms)),
            Self::Done(_) => true,
        }
    }

    fn wait(self) -> Result<T, Error> {
        match self {
            Self::Begun(pending) => pending.wait(),
            Self::Done(result) => result,
        }
    }
}

enum Request {
    One(Progress<Hold>),
    List(Progress<Pieces<Callbacks>>),
}

pub struct pincache_pending {
    /// First, so that it is dropped first.
    notifier: Option<Notifier>,
    request: Request,
}

/// A request that is being served in the background. One thread at a time may use it. It needs one call
/// of a take function, or of pincache_pending_free(). Since 0.2.0.
pub type pincache_pending_t = pincache_pending;

/// Refuses only before `begin` runs. Afterwards a worker may have the request, and would pass its
/// `argument` to the callback when the caller has been told that it failed.
fn if_memory_allows<T>(begin: impl FnOnce() -> Pending<T>) -> Result<Pending<T>, Failure> {
    (!reserve::is_low()).then(begin).ok_or_else(Failure::out_of_memory)
}

/// Hands a result over at once if it is there, and otherwise the request. Null outputs get neither.
///
/// # Safety
/// The outputs are null or writable.
unsafe fn hand_over<T, C>(
    begin: impl FnOnce() -> Result<Pending<T>, Failure>,
    (result, to_c): (*mut *mut C, impl FnOnce(T) -> Result<*mut C, Failure>),
    (pending, wrap): (*mut *mut pincache_pending_t, fn(Progress<T>) -> Request),
) -> Result<(), Failure> {
    if result.is_null() != pending.is_null() {
        return Err(Failure::new(libc::EINVAL, "to prefetch, make both outputs null pointers"));
    }
    let begun = begin()?;
    if begun.is_background() {
        if let Some(out) = NonNull::new(pending) {
            let request = wrap(Progress::Begun(begun));
            // SAFETY: the caller's promise.
            unsafe {
                out.write(Box::into_raw(Box::new(pincache_pending { notifier: None, request })))
            };
        }
        return Err(Failure::IN_PROGRESS);
    }
    let value = begun.wait().map_err(|error| Failure::from(error).unless_in_progress())?;
    match NonNull::new(result) {
        // SAFETY: the caller's promise.
        Some(out) => unsafe { out.write(to_c(value)?) },
        None => discard(wrap(Progress::Done(Ok(value)))),
    }
    Ok(())
}

/// It runs no callback.
fn discard(request: Request) {
    match request {
        Request::One(Progress::Done(Ok(hold))) => hold.release_later(),
        Request::List(Progress::Done(Ok(pieces))) => pieces.release_later(),
        _ => {}
    }
}

/// Like pincache_register_with(), but never runs the register or deregister callback, nor waits for one.
///
/// A hit gives 0 and `*reg`. A miss is left to a thread of the cache's own, and gives -EINPROGRESS and
/// `*pending`. To prefetch, pass NULL for both. With single_thread=on a miss gives -EINVAL. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_begin(
    cache: *mut pincache_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    flags: u32,
    argument: *mut c_void,
    reg: *mut *mut pincache_reg_t,
    pending: *mut *mut pincache_pending_t,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let cache = unsafe { borrow(cache, "cache") }?;
        let (region, options) = (requested(addr, len)?, options(access, flags, argument)?);
        let to_c = |hold: Hold| Ok(hold.into_raw().cast().as_ptr());
        let begin = || match cache.begin_unless_miss(region, options) {
            Some(ready) => Ok(ready),
            None => if_memory_allows(|| cache.begin(region, options)),
        };
        // SAFETY: the header's rules.
        unsafe { hand_over(begin, (reg, to_c), (pending, Request::One)) }
    })
}

/// Is to pincache_register_pieces() what pincache_begin() is to pincache_register_with(). The array is not
/// needed after the call. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_begin_pieces(
    buffers: *const pincache_buffer_t,
    count: usize,
    access: u32,
    flags: u32,
    argument: *mut c_void,
    pieces: *mut *mut pincache_pieces_t,
    pending: *mut *mut pincache_pending_t,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let (buffers, options) =
            (unsafe { buffers_of(buffers, count) }?, options(access, flags, argument)?);
        let begin = || if_memory_allows(|| Pieces::begin(buffers, options));
        // SAFETY: the header's rules.
        unsafe { hand_over(begin, (pieces, pincache_pieces::boxed), (pending, Request::List)) }
    })
}

/// Gives 0 once the request has ended, well or not, and -ETIMEDOUT until then.
///
/// A `timeout_ms` of 0 polls, and a negative one waits without limit. Inside a callback it only polls.
/// Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pending_wait(
    pending: *const pincache_pending_t,
    timeout_ms: c_int,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let is_ready = match &unsafe { borrow(pending, "pending") }?.request {
            Request::One(progress) => progress.is_ready_within(timeout_ms),
            Request::List(progress) => progress.is_ready_within(timeout_ms),
        };
        is_ready.then_some(()).ok_or(Failure::NOT_READY)
    })
}

/// Adds 1 to the eventfd `fd` when the request has ended, or at once if it has.
///
/// Many requests may share one descriptor. Keep it open until `pending` has been taken or freed. A second
/// call replaces the first. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pending_notify(
    pending: *mut pincache_pending_t,
    fd: c_int,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules, and no other thread uses it.
        let pending = unsafe { non_null(pending, "pending")?.as_mut() };
        pending.notifier = Some(match &mut pending.request {
            Request::One(progress) => progress.notify(fd)?,
            Request::List(progress) => progress.notify(fd)?,
        });
        Ok(())
    })
}

/// Takes the request out of `pending`, if it is of a list just when `is_list` says so.
///
/// # Safety
/// `pending` is null, or came from `hand_over` and has not been freed.
unsafe fn unbox(pending: *mut pincache_pending_t, is_list: bool) -> Result<Request, Failure> {
    // SAFETY: the caller's promise.
    unsafe {
        if matches!(borrow(pending, "pending")?.request, Request::List(_)) != is_list {
            return Err(Failure::new(libc::EINVAL, "`pending` is for the other take function"));
        }
        Ok(Box::from_raw(pending).request)
    }
}

/// Gives the result of a pincache_begin(), as pincache_register() would, and waits for it if need be.
///
/// It frees `pending` whether or not the request succeeded, unless an argument is invalid. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pending_take(
    pending: *mut pincache_pending_t,
    reg: *mut *mut pincache_reg_t,
) -> c_int {
    status(|| {
        let out = non_null(reg, "reg")?;
        // SAFETY: the header's rules.
        unsafe {
            if let Request::One(progress) = unbox(pending, false)? {
                out.write(progress.wait()?.into_raw().cast().as_ptr());
            }
        }
        Ok(())
    })
}

/// The same for a pincache_begin_pieces(). Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pending_take_pieces(
    pending: *mut pincache_pending_t,
    pieces: *mut *mut pincache_pieces_t,
) -> c_int {
    status(|| {
        let out = non_null(pieces, "pieces")?;
        // SAFETY: the header's rules.
        unsafe {
            if let Request::List(progress) = unbox(pending, true)? {
                out.write(pincache_pieces::boxed(progress.wait()?)?);
            }
        }
        Ok(())
    })
}

/// Gives a request up, without waiting or running a callback. Only its waiting for room ends: it goes on
/// as a prefetch, so the register callback may still get its `argument`. The buffer may be freed.
/// Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_pending_free(pending: *mut pincache_pending_t) {
    or_else((), || {
        // SAFETY: by the header's rules it came from `hand_over` and is freed once.
        (!pending.is_null()).then(|| discard(unsafe { Box::from_raw(pending) }.request))
    });
}
