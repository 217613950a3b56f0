//! Checks one remote access, and carries it out.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, ptr};

use super::key::{ActiveUse, Record};
use crate::{Access, Region};

/// What a peer wants to do to the owner's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A get. Needs [`Access::REMOTE_READ`].
    Read,
    /// A put. Needs [`Access::REMOTE_WRITE`].
    Write,
    /// Needs [`Access::REMOTE_ATOMIC`]. The caller checks the alignment and performs it.
    Atomic,
}

/// Why a remote access was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The key was never issued, or has been removed or deregistered, or a page of the range is gone.
    #[error("the key is unknown or has been retired")]
    UnknownKey,
    /// The key lacks the right that the operation needs.
    #[error("the key does not allow this operation")]
    Denied,
    /// Some of the range is not under the key.
    #[error("the range is not within the key's memory")]
    OutOfBounds,
}

/// Permission for one remote access, and the local memory that it touches.
///
/// The key stays alive while this exists: a cache counts its entry as held, and neither a
/// [`Revocation`](crate::Revocation) nor a [`Removal`](super::Removal) completes.
pub struct Grant {
    active: ActiveUse,
    span: Range<usize>,
    operation: Operation,
}

impl Grant {
    pub(super) fn check(
        record: Arc<Record>,
        address: u64,
        len: u64,
        operation: Operation,
    ) -> Result<Self, Refusal> {
        if record.has_ended() {
            return Err(Refusal::UnknownKey);
        }
        let right = match operation {
            Operation::Read => Access::REMOTE_READ,
            Operation::Write => Access::REMOTE_WRITE,
            Operation::Atomic => Access::REMOTE_ATOMIC,
        };
        if !record.access.contains(right) {
            return Err(Refusal::Denied);
        }
        let span = record.layout.span(address, len).ok_or(Refusal::OutOfBounds)?;
        // Last, so that a request which is refused anyway never delays an eviction or a removal.
        let active = record.start_use(span.clone()).ok_or(Refusal::UnknownKey)?;
        Ok(Self { active, span, operation })
    }

    /// The local memory in order, for `readv`, `writev` and the like. No segment is empty.
    pub fn segments(&self) -> impl Iterator<Item = Region> {
        self.active.record.layout.segments(self.span.clone())
    }

    /// Copies the granted bytes into `reply`.
    ///
    /// # Errors
    /// If this is not a grant to read exactly `reply.len()` bytes. Nothing is copied then.
    ///
    /// # Safety
    /// A software key pins nothing. The owner must not unmap or write the memory during the call.
    pub unsafe fn read(&self, reply: &mut [u8]) -> Result<(), Refusal> {
        self.allows(Operation::Read, reply.len())?;
        let mut copied = 0;
        for segment in self.segments() {
            let to = reply[copied..][..segment.len()].as_mut_ptr();
            // SAFETY: `to` has the segment's length, and the caller vouches for the segment.
            unsafe { ptr::copy(ptr::with_exposed_provenance(segment.addr()), to, segment.len()) };
            copied += segment.len();
        }
        Ok(())
    }

    /// Copies `payload` over the granted bytes.
    ///
    /// # Errors
    /// If this is not a grant to write exactly `payload.len()` bytes. Nothing is copied then.
    ///
    /// # Safety
    /// A software key pins nothing. The memory must be writable, and the owner must not unmap, read
    /// or write it during the call.
    pub unsafe fn write(&self, payload: &[u8]) -> Result<(), Refusal> {
        self.allows(Operation::Write, payload.len())?;
        let mut copied = 0;
        for segment in self.segments() {
            let from = payload[copied..][..segment.len()].as_ptr();
            // SAFETY: `from` has the segment's length, and the caller vouches for the segment.
            unsafe {
                ptr::copy(from, ptr::with_exposed_provenance_mut(segment.addr()), segment.len())
            };
            copied += segment.len();
        }
        Ok(())
    }

    fn allows(&self, operation: Operation, len: usize) -> Result<(), Refusal> {
        if operation != self.operation {
            Err(Refusal::Denied)
        } else if len != self.span.len() {
            Err(Refusal::OutOfBounds)
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant")
            .field("operation", &self.operation)
            .field("span", &self.span)
            .finish_non_exhaustive()
    }
}
