//! The library's own threads: plain pthreads, with all signals blocked.
//!
//! A `std::thread` takes a process-wide lock as it starts, which a forked child can inherit locked.
//! It also maps and allocates, which the userfaultfd reader must not.

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{io, ptr};

/// Enough for the library's own code, which does not recurse, even under a sanitizer.
const SMALL_STACK: usize = 128 << 10;
/// For a thread that calls registrars, since a driver expects more.
pub(crate) const REGISTRAR_STACK: usize = 512 << 10;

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
        Self::spawn_with_stack(name, SMALL_STACK, work)
    }

    /// `stack` is what `work` may use. The program's thread-local storage comes on top.
    pub(crate) fn spawn_with_stack<F: Fn() + Send + 'static>(
        name: &'static CStr,
        stack: usize,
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
        let stack =
            (stack + super::loader::thread_local_bytes()).next_multiple_of(super::page_size());
        let (mut id, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        let attributes = attributes.as_mut_ptr();
        // SAFETY: `run` takes this argument. On success the id is written, and otherwise the box is still ours.
        unsafe {
            let mut create = |attributes| {
                super::without_signals(|| {
                    libc::pthread_create(id.as_mut_ptr(), attributes, run::<F>, task.cast())
                })
            };
            libc::pthread_attr_init(attributes);
            libc::pthread_attr_setstacksize(attributes, stack);
            let result = match create(attributes.cast_const()) {
                // A tunable can make glibc keep more of each stack than the loader tells.
                libc::EINVAL => create(ptr::null()),
                result => result,
            };
            libc::pthread_attr_destroy(attributes);
            match result {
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

/// Tells a thread from all others, even from one that starts after it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThreadId(u64);

impl ThreadId {
    pub(crate) fn current() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        // Unlike `std::thread::current` it has no destructor, whose registration takes the loader's lock.
        thread_local!(static OWN: u64 = LAST.fetch_add(1, Relaxed));
        Self(OWN.with(|own| *own))
    }
}
