//! Translates between the addresses that peers use and local memory.

use std::io;
use std::ops::Range;

use crate::Region;

/// How a peer names a byte under a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addressing {
    /// By the owner's virtual address, as libibverbs does. In a list of buffers, addresses run on
    /// from the first buffer's as if the others followed it.
    VirtualAddress,
    /// By its distance from the key's first byte.
    Offset,
}

/// Buffers joined end to end. The remote address of their end fits in a `u64`.
pub(super) struct Layout {
    buffers: Box<[Region]>,
    /// The remote address of the first byte.
    base: u64,
    len: usize,
}

impl Layout {
    pub(super) fn new(buffers: &[Region], addressing: Addressing) -> io::Result<Self> {
        let invalid = |why| io::Error::new(io::ErrorKind::InvalidInput, why);
        let first = buffers.first().ok_or_else(|| invalid("a key needs at least one buffer"))?;
        if buffers.iter().any(|buffer| buffer.is_empty()) {
            return Err(invalid("a key's buffers must not be empty"));
        }
        if buffers.iter().any(|buffer| buffer.addr().checked_add(buffer.len()).is_none()) {
            return Err(invalid("a buffer wraps around the end of the address space"));
        }
        let base = match addressing {
            Addressing::VirtualAddress => first.addr(),
            Addressing::Offset => 0,
        };
        let end = buffers
            .iter()
            .try_fold(base, |end, buffer| end.checked_add(buffer.len()))
            .ok_or_else(|| invalid("the buffers together are too long to address"))?;
        Ok(Self { buffers: buffers.into(), base: base as u64, len: end - base })
    }

    /// The offsets that a peer's range stands for, if all of it is in bounds.
    pub(super) fn span(&self, address: u64, len: u64) -> Option<Range<usize>> {
        let start = address.checked_sub(self.base)?;
        let end = start.checked_add(len)?;
        (end <= self.len as u64).then_some(start as usize..end as usize)
    }

    /// The local memory at the offsets `span`, in order.
    pub(super) fn segments(&self, span: Range<usize>) -> impl Iterator<Item = Region> {
        self.with_offsets().filter_map(move |(offset, buffer)| {
            let (start, end) = (span.start.max(offset), span.end.min(offset + buffer.len()));
            (start < end).then(|| Region::new(buffer.addr() + (start - offset), end - start))
        })
    }

    pub(super) fn remote_address(&self, local: usize) -> Option<u64> {
        let (offset, buffer) = self
            .with_offsets()
            .find(|(_, buffer)| (buffer.addr()..buffer.end()).contains(&local))?;
        Some(self.base + (offset + (local - buffer.addr())) as u64)
    }

    fn with_offsets(&self) -> impl Iterator<Item = (usize, Region)> {
        self.buffers.iter().scan(0, |end, &buffer| {
            *end += buffer.len();
            Some((*end - buffer.len(), buffer))
        })
    }
}
