//! What an entry stands for, and what a request asks for.

use crate::{Access, Region};

/// What tells a device allocation from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) device: u16,
    pub(crate) id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor {
    pub(crate) region: Region,
    pub(crate) access: Access,
    /// `None` for host memory.
    pub(crate) identity: Option<Identity>,
}

impl Descriptor {
    /// Whether a registration of this makes one of `other` unnecessary.
    pub(crate) fn serves(self, other: Self) -> bool {
        self.region.covers(other.region)
            && self.access.serves(other.access)
            && self.identity == other.identity
    }
}
