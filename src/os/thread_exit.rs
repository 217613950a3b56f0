//! Runs a function when a thread ends, through a POSIX key. A `thread_local!` destructor would take the
//! loader's lock, and abort if there is no memory.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::*};

const NO_KEY: libc::pthread_key_t = libc::pthread_key_t::MAX;

/// The library must [stay loaded](super::loader::keep_this_library_loaded) once one is armed.
pub(crate) struct ThreadExit {
    key: AtomicU32,
    function: extern "C" fn(*mut c_void),
}

impl ThreadExit {
    pub(crate) const fn new(function: extern "C" fn(*mut c_void)) -> Self {
        Self { key: AtomicU32::new(NO_KEY), function }
    }

    /// Tells whether the function will run when the calling thread ends.
    pub(crate) fn arm(&self) -> bool {
        // SAFETY: the key exists. Any value but null has its destructor run.
        self.key()
            .is_some_and(|key| unsafe { libc::pthread_setspecific(key, ptr::dangling()) } == 0)
    }

    /// It takes no lock, so a fork at any moment leaves it usable.
    fn key(&self) -> Option<libc::pthread_key_t> {
        let mut key = self.key.load(Acquire);
        if key != NO_KEY {
            return Some(key);
        }
        // SAFETY: it writes only `key`, and no thread has used a key that loses the race.
        unsafe {
            if libc::pthread_key_create(&mut key, Some(self.function)) != 0 {
                return None;
            }
            let first = self.key.compare_exchange(NO_KEY, key, AcqRel, Acquire).err();
            if first.is_some() {
                libc::pthread_key_delete(key);
            }
            first.or(Some(key))
        }
    }
}
