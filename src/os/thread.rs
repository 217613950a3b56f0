//! The library's own threads: plain pthreads, with all signals blocked.
//!
//! A `std::thread` takes a process-wide lock as it starts, which a forked child can inherit locked.
//! It also maps and allocates, which the userfaultfd reader must not.

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, ptr};

/// Dropping it lets the thread run on.
pub(crate) struct BareThread(libc::pthread_t);

// SAFETY: any thread may join or detach another. Some C libraries make the id a pointer.
unsafe impl Send for BareThread {}

impl BareThread {
    /// The new thread neither allocates nor frees until `work` does, or returns.
    pub(crate) fn spawn<F: Fn() + Send + 'static>(
        name: &'static CStr,
        work: F,
    ) -> io::Result<Self> {
        extern "C" fn run<F: Fn()>(task: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` hands this thread the box, and the name is a C string.
            let task = unsafe {
                let task = Box::from_raw(task.cast::<(&CStr, F)>());
                libc::prctl(libc::PR_SET_NAME, task.0.as_ptr());
                task
            };
            // Unwinding out of here would abort the process.
            let _ = catch_unwind(AssertUnwindSafe(move || {
                (task.1)();
                drop(task);
            }));
            ptr::null_mut()
        }

        let task = Box::into_raw(Box::new((name, work)));
        let mut id = MaybeUninit::uninit();
        // SAFETY: `run` takes this argument. On success the id is written, and otherwise the box is still ours.
        unsafe {
            match super::without_signals(|| {
                libc::pthread_create(id.as_mut_ptr(), ptr::null(), run::<F>, task.cast())
            }) {
                0 => Ok(Self(id.assume_init())),
                error => {
                    drop(Box::from_raw(task));
                    Err(io::Error::from_raw_os_error(error))
                }
            }
        }
    }

    /// Waits for the thread to end, unless it is the calling one.
    pub(crate) fn join(self) {
        // SAFETY: the thread has been neither joined nor detached, and joining skips the detach.
        unsafe {
            if libc::pthread_self() != self.0 {
                libc::pthread_join(ManuallyDrop::new(self).0, ptr::null_mut());
            }
        }
    }
}

impl Drop for BareThread {
    fn drop(&mut self) {
        // SAFETY: the thread has been neither joined nor detached.
        unsafe { libc::pthread_detach(self.0) };
    }
}
