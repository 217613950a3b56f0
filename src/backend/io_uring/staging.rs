//! Keeps long pins and unpins out of a table that other rings copy from.
//!
//! The kernel holds a ring's lock while it pins or unpins, and a copy needs that lock, so a large buffer
//! would stall the thread of every ring. Such a buffer enters and leaves through a ring of one slot.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use super::calls::{EMPTY_SLOT, copy_slot, ring_with_slots, set_slot};

/// Up to here the detour would cost a good part of what the pin does.
const LARGEST_DIRECT: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Staging {
    entrance: Mutex<OwnedFd>,
    exit: Mutex<OwnedFd>,
}

impl Staging {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { entrance: ring_with_slots(1)?.into(), exit: ring_with_slots(1)?.into() })
    }

    pub(super) fn pin(&self, ring: &OwnedFd, slot: u16, buffer: libc::iovec) -> io::Result<()> {
        if buffer.iov_len > LARGEST_DIRECT {
            let entrance = self.entrance.lock().unwrap_or_else(PoisonError::into_inner);
            set_slot(&entrance, 0, buffer, 0)?;
            let copied = copy_slot((&entrance, 0), (ring, slot));
            set_slot(&entrance, 0, EMPTY_SLOT, 0)?;
            // A kernel that charges huge pages to each ring may have room for only one of the two.
            if copied.is_ok() {
                return Ok(());
            }
        }
        set_slot(ring, slot, buffer, 0)
    }

    pub(super) fn unpin(&self, ring: &OwnedFd, slot: u16, len: usize) -> io::Result<()> {
        if len <= LARGEST_DIRECT {
            return set_slot(ring, slot, EMPTY_SLOT, 0);
        }
        let exit = self.exit.lock().unwrap_or_else(PoisonError::into_inner);
        // Without this copy the unpin only happens a step earlier.
        let _ = copy_slot((ring, slot), (&exit, 0));
        set_slot(ring, slot, EMPTY_SLOT, 0).and(set_slot(&exit, 0, EMPTY_SLOT, 0))
    }
}
