//! Finds out which thread a ring belongs to. The kernel does not report `IORING_SETUP_SINGLE_ISSUER`, so
//! this looks at whom it refuses.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, ptr};

use linux_raw_sys::io_uring::io_uring_register_op::IORING_REGISTER_BUFFERS_UPDATE;

use super::calls::io_uring_register;
use crate::Constraints;
use crate::os::thread::BareThread;

#[derive(Debug)]
pub(super) struct Issuer {
    /// Names the thread that gave the ring its table, if only the ring's own could have.
    maker: Option<Constraints>,
}

impl Issuer {
    /// For a ring that has just obeyed this thread. A disabled one obeys any.
    pub(super) fn of(ring: &OwnedFd) -> Self {
        Self { maker: (!is_disabled(ring)).then(|| Constraints::new().single_thread()) }
    }

    /// A ring whose thread is unknown gets no constraint. What it then refuses to clear counts as leaked.
    pub(super) fn constraints(&self, ring: &OwnedFd) -> Constraints {
        if refuses_this_thread(ring) {
            self.maker.unwrap_or_default()
        } else if refuses_other_threads(ring).unwrap_or(false) {
            Constraints::new().single_thread()
        } else {
            Constraints::new()
        }
    }
}

fn is_disabled(ring: &OwnedFd) -> bool {
    let none = 0usize;
    // SAFETY: it submits nothing, waits for nothing and passes no pointer.
    let result = unsafe {
        libc::syscall(libc::SYS_io_uring_enter, ring.as_raw_fd(), none, none, none, none, none)
    };
    result < 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EBADFD)
}

fn refuses_this_thread(ring: &OwnedFd) -> bool {
    // SAFETY: with a size of 0 the kernel reads nothing. It checks the thread first.
    unsafe { io_uring_register(ring, IORING_REGISTER_BUFFERS_UPDATE, ptr::null(), 0) }
        .is_err_and(|error| error.raw_os_error() == Some(libc::EEXIST))
}

fn refuses_other_threads(ring: &OwnedFd) -> io::Result<bool> {
    let question = Arc::new((ring.try_clone()?, AtomicBool::new(false)));
    let asked = question.clone();
    let ask = move || asked.1.store(refuses_this_thread(&asked.0), Relaxed);
    BareThread::spawn(c"pincache-probe", ask)?.join();
    Ok(question.1.load(Relaxed))
}
