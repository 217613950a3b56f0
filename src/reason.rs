//! Why a request misses, and why an entry was evicted.

use std::fmt;

/// Why a request needed a registration of its own. Where several apply, what would also keep the new
/// registration out of the cache comes first.
// The numbers are those of C and of the trace format, which has room for 15.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MissReason {
    /// No registration has covered the range, as far as the cache remembers: a budget knows of the last
    /// ten to thirty thousand that have gone.
    FirstUse = 1,
    /// One that covered it was evicted, or found no room because all others were held. Its pages may have
    /// been replaced since, which the cache then does not hear of.
    Evicted = 2,
    /// One that covered it lost its pages, or was invalidated or revoked.
    Replaced = 3,
    /// One covers it, but with other rights or attributes.
    MoreRights = 4,
    /// The memory is shared or backed by a file, and nobody has vouched for it.
    SharedMapping = 5,
    /// No monitor can tell when its pages are replaced.
    Unwatchable = 6,
    /// It would exceed a limit all by itself.
    TooLarge = 7,
    /// Its [`Mode`](crate::Mode), or `leave_pinned=off`, asks for that.
    Bypass = 8,
}

impl MissReason {
    /// As `Display` prints it, and as its counter is called after `misses_`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::FirstUse => "first_use",
            Self::Evicted => "evicted",
            Self::Replaced => "replaced",
            Self::MoreRights => "more_rights",
            Self::SharedMapping => "shared_mapping",
            Self::Unwatchable => "unwatchable",
            Self::TooLarge => "too_large",
            Self::Bypass => "bypass",
        }
    }
}

impl fmt::Display for MissReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What an idle entry was given up for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Eviction {
    Bytes,
    DeviceBytes,
    Regions,
    IdleRegions,
    IdleTimeout,
    /// The registrar had no room for a new entry.
    Exhaustion,
    /// The process was near `vm.max_map_count`.
    Mappings,
    /// It overlapped a new entry, which the registrar does not allow.
    Overlap,
    /// A call of the program's, or a fork.
    Request,
}

/// How a cached entry ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Evicted(Eviction),
    /// It was meant to be cached, but this limit was all taken by held entries.
    CrowdedOut(Eviction),
    Replaced,
}

impl Fate {
    pub(crate) fn reason(self) -> MissReason {
        if self == Self::Replaced { MissReason::Replaced } else { MissReason::Evicted }
    }
}
