//! io_uring fixed buffers, on a ring that the caller owns.
//!
//! Each registration takes one slot of the ring's buffer table. Its index goes in the `buf_index`
//! field of `READ_FIXED`, `WRITE_FIXED` and the other operations that take a fixed buffer.

mod calls;
mod late_unpins;
mod probe;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::{io, process, ptr};

use crossbeam_queue::ArrayQueue;
use linux_raw_sys::io_uring::io_uring_register_op::{
    IORING_REGISTER_BUFFERS, IORING_UNREGISTER_BUFFERS,
};

use self::calls::{EMPTY_SLOT, io_uring_register, set_slot};
use self::late_unpins::LateUnpins;
use super::explained::explained;
use crate::{Memory, RegisterError, Registrar, Request};

/// Registers memory in the buffer table of an io_uring. Needs Linux 5.13.
///
/// The kernel always pins for writing, so read-only memory cannot be registered, whatever rights
/// are asked for. Dropping this value removes the table, and the ring can then be given another.
///
/// ```no_run
/// use std::os::fd::AsFd;
/// use pincache::{Access, Cache, backend::io_uring::FixedBuffers};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let ring = io_uring::IoUring::new(8)?;
/// let cache = Cache::builder().build(FixedBuffers::new(ring.as_fd(), 1024)?)?;
///
/// let buffer = vec![0u8; 65536];
/// let registration = cache.register(&buffer, Access::LOCAL_READ)?;
/// let buf_index: u16 = registration.handle().index();
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct FixedBuffers {
    ring: OwnedFd,
    free_slots: ArrayQueue<u16>,
    /// A forked child shares the table, so only this process may change it.
    owner: u32,
    late_unpins: Option<LateUnpins>,
}

/// One slot of a ring's buffer table.
#[derive(Debug)]
pub struct FixedBuffer {
    slot: u16,
    /// Saturated, so that the handle fits the one word that the cache stores inline.
    len: u32,
}

impl FixedBuffer {
    /// The value for a submission's `buf_index`.
    pub fn index(&self) -> u16 {
        self.slot
    }
}

impl FixedBuffers {
    /// The largest table that the kernel allows.
    pub const MAX_SLOTS: u16 = 16_384;

    /// Gives `ring` an empty buffer table of `slots` entries, and manages it from now on.
    ///
    /// The descriptor is duplicated, so the ring may be closed before or after the cache.
    ///
    /// # Errors
    /// If `slots` is 0 or above [`MAX_SLOTS`](Self::MAX_SLOTS), if `ring` is not an io_uring, or if
    /// it already has a buffer table.
    pub fn new(ring: BorrowedFd<'_>, slots: u16) -> io::Result<Self> {
        if !(1..=Self::MAX_SLOTS).contains(&slots) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("an io_uring buffer table has 1 to {} slots, not {slots}", Self::MAX_SLOTS),
            ));
        }
        let ring = ring.try_clone_to_owned()?;
        // Empty entries do what IORING_RSRC_REGISTER_SPARSE does, and on older kernels too.
        let table = vec![EMPTY_SLOT; slots.into()];
        // SAFETY: this opcode reads `slots` iovecs, which is what `table` holds.
        unsafe {
            io_uring_register(&ring, IORING_REGISTER_BUFFERS, table.as_ptr().cast(), slots.into())
        }
        .map_err(explain_setup)?;

        let free_slots = ArrayQueue::new(slots.into());
        for slot in 0..slots {
            free_slots.force_push(slot);
        }
        Ok(Self {
            ring,
            free_slots,
            owner: process::id(),
            late_unpins: (!probe::unpins_at_once()).then(LateUnpins::new),
        })
    }

    fn check_owner(&self) -> io::Result<()> {
        if process::id() == self.owner {
            Ok(())
        } else {
            Err(io::Error::other("this io_uring buffer table belongs to the parent process"))
        }
    }
}

impl Registrar for FixedBuffers {
    type Handle = FixedBuffer;

    fn register(&self, request: &Request<'_>) -> Result<FixedBuffer, RegisterError> {
        if request.memory() != Memory::Host {
            let error =
                io::Error::new(io::ErrorKind::Unsupported, "io_uring cannot pin device memory");
            return Err(RegisterError::Failed(error));
        }
        self.check_owner()?;
        let slot = self.free_slots.pop().ok_or_else(|| {
            let full = io::Error::from_raw_os_error(libc::ENOSPC);
            RegisterError::Exhausted(explained(
                full,
                "every slot of the io_uring buffer table is in use",
            ))
        })?;
        let region = request.region();
        let buffer = libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(region.addr()),
            iov_len: region.len(),
        };
        let pinned = match &self.late_unpins {
            Some(late_unpins) => {
                late_unpins.pin_patiently(region.len(), || set_slot(&self.ring, slot, buffer, 0))
            }
            None => set_slot(&self.ring, slot, buffer, 0),
        };
        if let Err(error) = pinned {
            self.free_slots.force_push(slot);
            return Err(explain_update(error).into());
        }
        Ok(FixedBuffer { slot, len: region.len().try_into().unwrap_or(u32::MAX) })
    }

    fn deregister(&self, FixedBuffer { slot, len }: FixedBuffer) -> io::Result<()> {
        self.check_owner()?;
        let cleared = set_slot(&self.ring, slot, EMPTY_SLOT, 0);
        if let Some(late_unpins) = &self.late_unpins {
            late_unpins.note_unpin(len);
        }
        // Even a slot that could not be cleared is usable: its next registration replaces it.
        self.free_slots.force_push(slot);
        cleared.map_err(explain_update)
    }
}

impl Drop for FixedBuffers {
    fn drop(&mut self) {
        if self.check_owner().is_ok() {
            // SAFETY: this opcode takes no argument.
            // If it fails, the table goes when the ring is closed.
            let _ =
                unsafe { io_uring_register(&self.ring, IORING_UNREGISTER_BUFFERS, ptr::null(), 0) };
        }
    }
}

const SINGLE_ISSUER: &str = "the ring was set up with IORING_SETUP_SINGLE_ISSUER and refuses other threads; \
    drop that flag, or use the cache on the ring's thread alone, with reaper=off and no shared budget";

fn explain_setup(error: io::Error) -> io::Error {
    let explanation = match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => "the descriptor is not an io_uring",
        Some(libc::EBUSY) => "the ring already has a buffer table",
        Some(libc::EEXIST) => SINGLE_ISSUER,
        Some(libc::EFAULT | libc::EINVAL) => {
            "an io_uring buffer table with empty slots needs Linux 5.13"
        }
        _ => "cannot give the ring a buffer table",
    };
    explained(error, explanation)
}

/// Leaves ENOMEM bare, so that it converts to [`RegisterError::Exhausted`].
fn explain_update(error: io::Error) -> io::Error {
    let explanation = match error.raw_os_error() {
        Some(libc::EFAULT) => {
            "io_uring pins only memory that is mapped, writable, not backed by a file on disk \
             and, on older kernels, at most 1 GiB long"
        }
        Some(libc::EOPNOTSUPP) => "io_uring cannot pin memory that is backed by a file",
        Some(libc::EEXIST) => SINGLE_ISSUER,
        Some(libc::ENXIO) => "the ring's buffer table was unregistered by its owner",
        _ => return error,
    };
    explained(error, explanation)
}
