//! A waker that signals a descriptor of the caller's.

use std::ffi::c_int;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use crate::boundary::{Failure, allocating, uncancelled};

/// The descriptor, until it has been signalled or is no longer the library's to use.
struct Signal(Mutex<Option<c_int>>);

impl Signal {
    fn take(&self, then: impl FnMut(c_int)) {
        // The lock lasts until `then` has returned.
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take().into_iter().for_each(then);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        // SAFETY: it takes no pointer. If it fails, the descriptor is full and so readable anyway.
        self.take(|fd| _ = uncancelled(|| unsafe { libc::eventfd_write(fd, 1) }));
    }
}

/// Once it is dropped, the descriptor is not touched any more.
pub(crate) struct Notifier {
    signal: Arc<Signal>,
    process: u32,
}

impl Notifier {
    /// Has `fd` signalled when `future` is ready. If it is by now, that gives its output.
    pub(crate) fn watch<F: Future + Unpin>(
        future: &mut F,
        fd: c_int,
    ) -> Result<(Self, Option<F::Output>), Failure> {
        // SAFETY: it takes no pointer.
        match unsafe { libc::fcntl(fd, libc::F_GETFL) } {
            -1 => return Err(Failure::new(libc::EBADF, io::Error::last_os_error())),
            flags if flags & libc::O_ACCMODE == libc::O_RDONLY => {
                return Err(Failure::new(libc::EBADF, "`fd` is not open for writing"));
            }
            _ => {}
        }
        let signal = allocating(|| Arc::new(Signal(Mutex::new(Some(fd)))))?;
        let waker = Waker::from(signal.clone());
        let output = match Pin::new(future).poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        };
        if output.is_some() {
            waker.wake();
        }
        Ok((Self { signal, process: std::process::id() }, output))
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        // A forked child may have inherited the lock held.
        if std::process::id() == self.process {
            self.signal.take(drop);
        }
    }
}
