//! Address ranges. Async-signal-safe, but for formatting.

use std::fmt;

/// A range of addresses. It borrows nothing, and need not be mapped.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Region {
    addr: usize,
    len: usize,
}

impl Region {
    pub(crate) const EVERYTHING: Self = Self::new(0, usize::MAX);

    /// The `len` bytes that start at `addr`.
    #[inline]
    pub const fn new(addr: usize, len: usize) -> Self {
        Self { addr, len }
    }

    /// The bytes that `buffer` occupies.
    #[inline]
    pub fn of<T>(buffer: &[T]) -> Self {
        Self::new(buffer.as_ptr().expose_provenance(), size_of_val(buffer))
    }

    /// The first address.
    #[inline]
    pub const fn addr(self) -> usize {
        self.addr
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address after the last byte, or `usize::MAX` if the range wraps.
    #[inline]
    pub const fn end(self) -> usize {
        self.addr.saturating_add(self.len)
    }

    #[inline]
    pub(crate) const fn between(start: usize, end: usize) -> Self {
        Self::new(start, end.saturating_sub(start))
    }

    pub(crate) const fn covers(self, other: Self) -> bool {
        self.addr <= other.addr && other.end() <= self.end()
    }

    pub(crate) const fn overlaps(self, other: Self) -> bool {
        self.addr < other.end() && other.addr < self.end()
    }

    pub(crate) fn intersection(self, other: Self) -> Self {
        Self::between(self.addr.max(other.addr), self.end().min(other.end()))
    }

    /// The smallest region that covers both.
    pub(crate) fn hull(self, other: Self) -> Self {
        Self::between(self.addr.min(other.addr), self.end().max(other.end()))
    }

    /// The pages that this region touches, or `None` if they wrap.
    pub(crate) fn whole_pages(self, page_size: usize) -> Option<Self> {
        let offset_bits = page_size - 1;
        let end = self.addr.checked_add(self.len)?.checked_add(offset_bits)?;
        Some(Self::between(self.addr & !offset_bits, end & !offset_bits))
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.len, self.addr)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({self})")
    }
}
