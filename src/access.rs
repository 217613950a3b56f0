//! Access rights and attributes.

use std::fmt;
use std::ops::{BitOr, BitOrAssign};

/// What a registration may be used for: *rights*, of which a cached registration needs a superset
/// to serve a request, and *attributes*, which must match exactly.
///
/// The bits have the values of libibverbs' `IBV_ACCESS_*` flags.
///
/// ```
/// use pincache::Access;
///
/// let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
/// assert!(access.contains(Access::LOCAL_WRITE));
/// assert_eq!(Access::from_bits(3), Some(access));
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Access(u32);

impl Access {
    /// The device may read the memory for local operations. Every registration has this right.
    pub const LOCAL_READ: Self = Self(0);
    /// The device may write the memory for local operations.
    pub const LOCAL_WRITE: Self = Self(1);
    /// A peer that has the key may write the memory.
    pub const REMOTE_WRITE: Self = Self(2);
    /// A peer that has the key may read the memory.
    pub const REMOTE_READ: Self = Self(4);
    /// A peer that has the key may run atomic operations on the memory.
    pub const REMOTE_ATOMIC: Self = Self(8);
    /// An attribute: the device may reorder its writes.
    pub const RELAXED_ORDERING: Self = Self(1 << 20);

    /// An attribute that no request has, so that an entry with it serves none.
    const WITNESS: u32 = 1 << 31;
    const REMOTE: u32 = Self::REMOTE_WRITE.0 | Self::REMOTE_READ.0 | Self::REMOTE_ATOMIC.0;
    const ATTRIBUTES: u32 = Self::RELAXED_ORDERING.0;
    const RIGHTS: u32 = Self::LOCAL_WRITE.0 | Self::REMOTE;
    /// The bits that no access has, and in which an entry can keep something else.
    pub(crate) const SPARE_BITS: u32 = !(Self::RIGHTS | Self::ATTRIBUTES | 0b111 << 29);

    /// The set with these bits, or `None` if one of them is unknown.
    #[inline]
    pub const fn from_bits(bits: u32) -> Option<Self> {
        if bits & !(Self::RIGHTS | Self::ATTRIBUTES) == 0 { Some(Self(bits)) } else { None }
    }

    /// The bits of this set.
    #[inline]
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// Whether all of `other` is in this set.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Both sets together: `|` for constants.
    #[inline]
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline(always)]
    pub(crate) const fn from_stored(stored: u32) -> Self {
        Self(stored)
    }

    /// Whether a registration with this access can answer a request for `wanted`.
    #[inline(always)]
    pub(crate) const fn serves(self, wanted: Self) -> bool {
        self.0 & (wanted.0 | Self::ATTRIBUTES | Self::WITNESS) == wanted.0
    }

    pub(crate) const fn same_attributes(self, other: Self) -> bool {
        (self.0 ^ other.0) & Self::ATTRIBUTES == 0
    }

    /// For an entry that stands for a queued request, and is never registered. `options` tell it from others.
    pub(crate) const fn as_witness(self, options: [bool; 2]) -> Self {
        Self(self.0 | Self::WITNESS | (options[0] as u32) << 30 | (options[1] as u32) << 29)
    }

    pub(crate) const fn is_witness(self) -> bool {
        self.0 & Self::WITNESS != 0
    }

    #[inline]
    pub(crate) const fn is_remote(self) -> bool {
        self.0 & Self::REMOTE != 0
    }
}

impl BitOr for Access {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl BitOrAssign for Access {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        *self = self.union(other);
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LOCAL_READ")?;
        [
            (Self::LOCAL_WRITE, "LOCAL_WRITE"),
            (Self::REMOTE_WRITE, "REMOTE_WRITE"),
            (Self::REMOTE_READ, "REMOTE_READ"),
            (Self::REMOTE_ATOMIC, "REMOTE_ATOMIC"),
            (Self::RELAXED_ORDERING, "RELAXED_ORDERING"),
        ]
        .iter()
        .filter(|(flag, _)| self.contains(*flag))
        .try_for_each(|(_, name)| write!(f, " | {name}"))
    }
}
