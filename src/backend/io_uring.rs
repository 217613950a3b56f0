//! io_uring fixed buffers, on a ring that the caller owns.
//!
//! Each registration takes one slot of the ring's buffer table. Its index goes in the `buf_index`
//! field of `READ_FIXED`, `WRITE_FIXED` and the other operations that take a fixed buffer.
//!
//! [`FixedBuffers`] is the registrar for one ring. [`Rings`] serves a ring for each thread.

mod bell;
mod calls;
mod copies;
mod issuer;
mod late_unpins;
mod probe;
mod request;
mod ring_buffers;
mod rings;
mod roster;
mod staging;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, process, ptr};

use crossbeam_queue::ArrayQueue;
use linux_raw_sys::io_uring::io_uring_register_op::IORING_UNREGISTER_BUFFERS;

use self::calls::{EMPTY_SLOT, give_table, io_uring_register, new_ring, set_slot};
use self::issuer::Issuer;
use self::late_unpins::LateUnpins;
pub use self::request::RingRequest;
pub use self::ring_buffers::{RingBuffer, RingBuffers};
pub use self::rings::Rings;
use self::staging::Staging;
use super::explained::explained;
use crate::{Constraints, Memory, RegisterError, Registrar, Request};

/// Registers memory in the buffer table of an io_uring. Needs Linux 5.13.
///
/// The kernel always pins for writing, so read-only memory cannot be registered, whatever rights
/// are asked for. Dropping this value removes the table, and the ring can then be given another.
///
/// The cache of a ring with `IORING_SETUP_SINGLE_ISSUER` stays on that ring's
/// [single thread](Constraints::single_thread). If the ring starts disabled, it has no thread yet: enable
/// it first, and then build the cache on that thread.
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
    issuer: Issuer,
    largest_buffer: usize,
    /// For a table that other rings copy from.
    staging: Option<Staging>,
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
        give_table(&ring, slots).map_err(explain_setup)?;

        let free_slots = ArrayQueue::new(slots.into());
        for slot in 0..slots {
            free_slots.force_push(slot);
        }
        Ok(Self {
            issuer: Issuer::of(&ring),
            largest_buffer: probe::largest_buffer(&ring),
            staging: None,
            ring,
            free_slots,
            owner: process::id(),
            late_unpins: (!probe::unpins_at_once()).then(LateUnpins::new),
        })
    }

    /// A table on a ring of its own, which any thread may change.
    fn on_side_ring(slots: u16) -> io::Result<Self> {
        let ring = new_ring().map_err(|error| explained(error, "cannot set up an io_uring"))?;
        let mut table = Self::new(ring.as_fd(), slots)?;
        table.staging = probe::can_copy_slots().then(Staging::new).transpose()?;
        Ok(table)
    }

    fn can_be_copied(&self) -> bool {
        self.staging.is_some()
    }

    fn is_empty(&self) -> bool {
        self.free_slots.is_full()
    }

    fn pin(&self, slot: u16, buffer: libc::iovec) -> io::Result<()> {
        match &self.staging {
            Some(staging) => staging.pin(&self.ring, slot, buffer),
            None => set_slot(&self.ring, slot, buffer, 0),
        }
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
            Some(late_unpins) => late_unpins.pin_patiently(region.len(), || self.pin(slot, buffer)),
            None => self.pin(slot, buffer),
        };
        if let Err(error) = pinned {
            self.free_slots.force_push(slot);
            return Err(explain_update(error).into());
        }
        Ok(FixedBuffer { slot, len: region.len().try_into().unwrap_or(u32::MAX) })
    }

    fn deregister(&self, FixedBuffer { slot, len }: FixedBuffer) -> io::Result<()> {
        self.check_owner()?;
        let cleared = match &self.staging {
            Some(staging) => staging.unpin(&self.ring, slot, len as usize),
            None => set_slot(&self.ring, slot, EMPTY_SLOT, 0),
        };
        if let Some(late_unpins) = &self.late_unpins {
            late_unpins.note_unpin(len);
        }
        // Even a slot that could not be cleared is usable: its next registration replaces it.
        self.free_slots.force_push(slot);
        cleared.map_err(explain_update)
    }

    fn constraints(&self) -> Constraints {
        self.issuer.constraints(&self.ring).max_registration(self.largest_buffer)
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
    enable it first, and then make and drop its table and its cache on the ring's thread";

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
            "io_uring pins only memory that is mapped, writable and not backed by a file on disk"
        }
        Some(libc::EOPNOTSUPP) => "io_uring cannot pin memory that is backed by a file",
        Some(libc::EEXIST) => SINGLE_ISSUER,
        Some(libc::ENXIO) => "the ring's buffer table was unregistered by its owner",
        _ => return error,
    };
    explained(error, explanation)
}
