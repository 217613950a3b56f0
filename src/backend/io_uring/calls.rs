//! The system calls that make a ring and change its buffer table.

use std::ffi::{c_uint, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{io, mem, ptr};

use linux_raw_sys::io_uring::io_uring_register_op::{
    self, IORING_REGISTER_BUFFERS, IORING_REGISTER_BUFFERS_UPDATE, IORING_REGISTER_CLONE_BUFFERS,
};
use linux_raw_sys::io_uring::{
    IORING_REGISTER_DST_REPLACE, io_uring_clone_buffers, io_uring_params, io_uring_rsrc_update2,
};

pub(super) const EMPTY_SLOT: libc::iovec = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };

/// A ring that is only there for its buffer table.
pub(super) fn new_ring() -> io::Result<OwnedFd> {
    // SAFETY: the parameters are plain integers, and nobody else owns the new descriptor.
    unsafe {
        let mut params: io_uring_params = mem::zeroed();
        match libc::syscall(libc::SYS_io_uring_setup, 1, &raw mut params) {
            ..0 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    }
}

pub(super) fn give_table(ring: &OwnedFd, slots: u16) -> io::Result<()> {
    // Empty entries do what IORING_RSRC_REGISTER_SPARSE does, and on older kernels too.
    let table = vec![EMPTY_SLOT; slots.into()];
    // SAFETY: this opcode reads `slots` iovecs, which is what `table` holds.
    unsafe { io_uring_register(ring, IORING_REGISTER_BUFFERS, table.as_ptr().cast(), slots.into()) }
}

pub(super) fn ring_with_slots(slots: u16) -> io::Result<OwnedFd> {
    let ring = new_ring()?;
    give_table(&ring, slots).map(|()| ring)
}

/// Makes the slot `to` share the pin of the slot `from`. The pages stay pinned until both are cleared.
/// It locks both rings, and rebuilds the whole table of `to`.
pub(super) fn copy_slot(from: (&OwnedFd, u16), to: (&OwnedFd, u16)) -> io::Result<()> {
    let copy = io_uring_clone_buffers {
        src_fd: from.0.as_raw_fd() as u32,
        flags: IORING_REGISTER_DST_REPLACE as u32,
        src_off: from.1.into(),
        dst_off: to.1.into(),
        nr: 1,
        pad: [0; 3],
    };
    // SAFETY: this opcode reads one such structure.
    unsafe { io_uring_register(to.0, IORING_REGISTER_CLONE_BUFFERS, (&raw const copy).cast(), 1) }
}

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
