//! What crosses between C and Rust: pointers, error codes, messages, and never a panic.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::time::Duration;
use std::{iter, slice};

use pincache::{Access, Error, ErrorKind, NoCancel, Region};

use crate::{message, reserve};

/// The message of the latest call that failed on this thread, or "" if none has.
///
/// It stays valid until another call fails on this thread. -ENOENT from pincache_find() and
/// pincache_evict_one(), -EINPROGRESS, and -ETIMEDOUT from pincache_pending_wait() are answers, not
/// failures, and leave the message as it was.
#[unsafe(no_mangle)]
pub extern "C" fn pincache_last_error() -> *const c_char {
    message::get()
}

/// 1 if the latest call that failed on this thread was a request that may succeed once other holds of its
/// budget have been released. 0 if it can never fit or there are none, and for any other failure. Since 0.2.0.
#[unsafe(no_mangle)]
pub extern "C" fn pincache_last_error_is_transient() -> u32 {
    IS_TRANSIENT.get().into()
}

thread_local!(static IS_TRANSIENT: Cell<bool> = const { Cell::new(false) });

/// The negative errno that a call returns. Its message is already recorded, so that it is one
/// word and the paths that succeed carry nothing to drop.
pub(crate) struct Failure(c_int);

impl Failure {
    /// Programs meet these three in ordinary running, so they record no message.
    pub(crate) const NOT_FOUND: Self = Self(-libc::ENOENT);
    pub(crate) const IN_PROGRESS: Self = Self(-libc::EINPROGRESS);
    pub(crate) const NOT_READY: Self = Self(-libc::ETIMEDOUT);

    /// For a callback's code, which must not be taken for that answer.
    pub(crate) fn unless_in_progress(self) -> Self {
        if self.0 == Self::IN_PROGRESS.0 { Self(-libc::EIO) } else { self }
    }

    pub(crate) fn out_of_memory() -> Self {
        Self::new(libc::ENOMEM, "out of memory")
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn new(errno: c_int, message: impl Display) -> Self {
        message::set(message);
        IS_TRANSIENT.set(false);
        Self(-errno)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn null(name: &str) -> Self {
        Self::new(libc::EINVAL, format_args!("`{name}` is a null pointer"))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn bad_bits(name: &str, bits: u32) -> Self {
        Self::new(libc::EINVAL, format_args!("{bits:#x} is not a valid `{name}`"))
    }
}

impl From<Error> for Failure {
    #[cold]
    #[inline(never)]
    fn from(error: Error) -> Self {
        let cause_or = |fallback| error.raw_os_error().unwrap_or(fallback);
        let errno = match error.kind() {
            ErrorKind::InvalidRequest | ErrorKind::InvalidSetting => libc::EINVAL,
            ErrorKind::Unmapped => cause_or(libc::EFAULT),
            ErrorKind::Exhausted => cause_or(libc::ENOMEM),
            ErrorKind::MonitorUnavailable => libc::ENOTSUP,
            ErrorKind::TooLarge => libc::E2BIG,
            ErrorKind::Busy => libc::EBUSY,
            ErrorKind::Closed => libc::EBADF,
            ErrorKind::Forked => libc::ECHILD,
            ErrorKind::Reentrant => libc::EDEADLK,
            // Not the callback's own code: its EBUSY would tell the caller that the cache lives on.
            ErrorKind::Deregistration => libc::EIO,
            _ => cause_or(libc::EIO),
        };
        let failure = Self::new(errno, &error);
        IS_TRANSIENT.set(error.is_transient());
        failure
    }
}

/// Runs the body of a call that returns an `int`.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result<(), Failure>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(failure)) => failure.0,
        Err(_) => Failure::new(libc::ENOTRECOVERABLE, "internal error in pincache").0,
    }
}

/// Runs the body of a call that has no way to report a failure.
#[inline(always)]
pub(crate) fn or_else<T>(fallback: T, body: impl FnOnce() -> Option<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Some(value)) => value,
        _ => fallback,
    }
}

/// What `make` gives, or -ENOMEM if memory is short. The result is then dropped.
pub(crate) fn allocating<T>(make: impl FnOnce() -> T) -> Result<T, Failure> {
    reserve::needing_memory(make).ok_or_else(Failure::out_of_memory)
}

/// Runs foreign code that the Rust library does not, such as a visitor, with `pthread_cancel` put off.
/// Its unwinding would abort the process here.
pub(crate) fn uncancelled<T>(body: impl FnOnce() -> T) -> T {
    let _no_cancel = NoCancel::new();
    body()
}

/// Reads a callback's result. The sign is forgiven, since libibverbs returns positive codes.
pub(crate) fn callback_result(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

#[inline(always)]
pub(crate) fn non_null<T>(pointer: *mut T, name: &str) -> Result<NonNull<T>, Failure> {
    NonNull::new(pointer).ok_or_else(|| Failure::null(name))
}

/// # Safety
/// `pointer` is null, or valid for `'a`.
#[inline(always)]
pub(crate) unsafe fn borrow<'a, T>(pointer: *const T, name: &str) -> Result<&'a T, Failure> {
    // SAFETY: this function's contract.
    unsafe { pointer.as_ref() }.ok_or_else(|| Failure::null(name))
}

/// # Safety
/// `pointer` is null, or a C string that lives for `'a`.
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str, Failure> {
    non_null(pointer.cast_mut(), name)?;
    // SAFETY: not null, so a C string by this function's contract.
    unsafe { CStr::from_ptr(pointer) }
        .to_str()
        .map_err(|_| Failure::new(libc::EINVAL, format_args!("`{name}` is not UTF-8")))
}

/// Fills the `size` bytes at `out` with as much of `numbers` as fits, and zeroes after them.
///
/// # Safety
/// `out` is null, or that many bytes are writable.
pub(crate) unsafe fn write_numbers<T>(
    numbers: impl Iterator<Item = u64>,
    out: *mut T,
    name: &str,
    size: usize,
) -> Result<(), Failure> {
    let out = non_null(out, name)?.cast::<u8>();
    let bytes = numbers.flat_map(u64::to_ne_bytes).chain(iter::repeat(0));
    // SAFETY: this function's contract.
    (0..size).zip(bytes).for_each(|(place, byte)| unsafe { out.add(place).write(byte) });
    Ok(())
}

/// As `snprintf`, and zeroes the rest. It makes no copy of the text.
///
/// # Safety
/// `buffer` is null, or `size` bytes there are writable.
pub(crate) unsafe fn write_text(text: impl Display, buffer: *mut c_char, size: usize) -> usize {
    if !buffer.is_null() && size > 0 {
        // SAFETY: this function's contract.
        let mut room = unsafe {
            buffer.write_bytes(0, size);
            slice::from_raw_parts_mut(buffer.cast::<u8>(), size - 1)
        };
        let _ = write!(room, "{text}");
    }
    message::length_of(&text)
}

/// A negative one has no limit.
pub(crate) fn timeout(milliseconds: c_int) -> Duration {
    u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis)
}

#[inline(always)]
pub(crate) fn rights(access: u32) -> Result<Access, Failure> {
    Access::from_bits(access).ok_or_else(|| Failure::bad_bits("access", access))
}

#[inline(always)]
pub(crate) fn region(addr: *const c_void, len: usize) -> Region {
    Region::new(addr.expose_provenance(), len)
}

/// The range of a request. A null address is refused here, since `external` checks no mapping.
#[inline(always)]
pub(crate) fn requested(addr: *mut c_void, len: usize) -> Result<Region, Failure> {
    Ok(region(non_null(addr, "addr")?.as_ptr(), len))
}

#[inline(always)]
pub(crate) fn start_of(region: Region) -> *mut c_void {
    ptr::with_exposed_provenance_mut(region.addr())
}

/// A context or handle of the caller's, which the library passes on and never follows.
#[derive(Clone, Copy)]
pub struct Foreign(pub(crate) *mut c_void);

// SAFETY: the header's rules say that callbacks run on any thread.
unsafe impl Send for Foreign {}
// SAFETY: they also say that callbacks run concurrently.
unsafe impl Sync for Foreign {}
