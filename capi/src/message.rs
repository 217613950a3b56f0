//! Each thread's latest error message. It is kept under a POSIX key, because a `thread_local!` with a
//! destructor takes the loader's lock, and aborts if there is no memory.

use std::cell::Cell;
use std::ffi::c_char;
use std::fmt::{self, Display};
use std::io::Write;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::*};

const NO_KEY: libc::pthread_key_t = libc::pthread_key_t::MAX;

thread_local! {
    /// Whether a call has failed on this thread, even if its message could not be kept.
    static HAS_FAILED: Cell<bool> = const { Cell::new(false) };
}

/// Its values are null, or C strings from `malloc`.
fn key() -> Option<libc::pthread_key_t> {
    static KEY: AtomicU32 = AtomicU32::new(NO_KEY);
    let mut new = NO_KEY;
    // SAFETY: it writes only `new`, and no thread has used a key that loses the race.
    unsafe {
        if KEY.load(Acquire) == NO_KEY
            && libc::pthread_key_create(&mut new, Some(libc::free)) == 0
            && KEY.compare_exchange(NO_KEY, new, Release, Relaxed).is_err()
        {
            libc::pthread_key_delete(new);
        }
    }
    Some(KEY.load(Acquire)).filter(|key| *key != NO_KEY)
}

pub(crate) fn get() -> *const c_char {
    if !HAS_FAILED.get() {
        return c"".as_ptr();
    }
    // SAFETY: the key exists.
    let kept = key().map_or(ptr::null_mut(), |key| unsafe { libc::pthread_getspecific(key) });
    if kept.is_null() { c"there was no memory for the message".as_ptr() } else { kept.cast() }
}

pub(crate) fn set(message: impl Display) {
    HAS_FAILED.set(true);
    let Some(key) = key() else { return };
    let length = length_of(&message);
    // SAFETY: the text leaves the last of the zeroed bytes alone, and the key owns its old value.
    unsafe {
        let (old, new) = (libc::pthread_getspecific(key), libc::calloc(length + 1, 1));
        if !new.is_null() {
            let _ = write!(std::slice::from_raw_parts_mut(new.cast::<u8>(), length), "{message}");
        }
        libc::free(if libc::pthread_setspecific(key, new) == 0 { old } else { new });
    }
}

pub(crate) fn length_of(text: &impl Display) -> usize {
    let mut length = Length(0);
    let _ = fmt::write(&mut length, format_args!("{text}"));
    length.0
}

/// Counts what is written to it.
struct Length(usize);

impl fmt::Write for Length {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text.len();
        Ok(())
    }
}
