//! The system call that changes a ring's buffer table.

use std::ffi::{c_uint, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use linux_raw_sys::io_uring::io_uring_register_op::{self, IORING_REGISTER_BUFFERS_UPDATE};
use linux_raw_sys::io_uring::io_uring_rsrc_update2;

pub(super) const EMPTY_SLOT: libc::iovec = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };

/// Pins `buffer` into `slot`, and unpins what was there. A `tag` other than 0 comes back as a
/// completion when `buffer` is unpinned in its turn.
pub(super) fn set_slot(ring: &OwnedFd, slot: u16, buffer: libc::iovec, tag: u64) -> io::Result<()> {
    let update = io_uring_rsrc_update2 {
        offset: slot.into(),
        data: (&raw const buffer).expose_provenance() as u64,
        nr: 1,
        tags: if tag == 0 { 0 } else { (&raw const tag).expose_provenance() as u64 },
        resv: 0,
        resv2: 0,
    };
    let size = size_of_val(&update) as c_uint;
    // SAFETY: this opcode reads `update`, and the one iovec and tag that it points to.
    unsafe {
        io_uring_register(ring, IORING_REGISTER_BUFFERS_UPDATE, (&raw const update).cast(), size)
    }
}

/// # Safety
/// `argument` and `count` must be what `opcode` expects.
pub(super) unsafe fn io_uring_register(
    ring: &OwnedFd,
    opcode: io_uring_register_op,
    argument: *const c_void,
    count: c_uint,
) -> io::Result<()> {
    let opcode = opcode as c_uint;
    loop {
        // SAFETY: the caller's promise.
        if unsafe {
            libc::syscall(libc::SYS_io_uring_register, ring.as_raw_fd(), opcode, argument, count)
        } >= 0
        {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
}
