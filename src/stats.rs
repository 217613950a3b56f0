//! What a cache reports about itself.

use std::fmt;

use crate::sync::Counter;
use crate::{Access, Memory, Region};

/// Declares each statistic once. [`Stats`], its `iter` and its `Display`, and the counter that the
/// engine writes all follow from that.
macro_rules! statistics {
    ($($(#[$doc:meta])* $name:ident: $kind:tt,)*) => {
        /// The counters of one cache, and what it has registered now. `Display` gives `name=N` pairs.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: $kind,)*
        }

        /// Most are written under the budget's lock. Use `bump_shared` for any that is not.
        #[derive(Default)]
        pub(crate) struct Counters {
            $(pub(crate) $name: statistics!(@counter $kind),)*
        }

        impl Counters {
            pub(crate) fn read(&self) -> Stats {
                Stats { $($name: statistics!(@read $kind self.$name),)* }
            }
        }

        impl Stats {
            /// Each number, with the name that `Display` gives it. A [`Usage`] such as `idle` gives two:
            /// `idle` and `idle_bytes`. Later versions add new ones at the end.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                std::iter::empty()$(.chain(statistics!(@numbers $kind $name self.$name)))*
            }
        }
    };
    (@counter u64) => { Counter };
    (@read u64 $counter:expr) => { $counter.get() };
    (@numbers u64 $name:ident $value:expr) => { [(stringify!($name), $value)] };
    // A usage has no counter: it is added up from the entries.
    (@counter Usage) => { () };
    (@read Usage $counter:expr) => {{
        let () = $counter;
        Usage::default()
    }};
    (@numbers Usage $name:ident $value:expr) => {
        [(stringify!($name), $value.entries), (concat!(stringify!($name), "_bytes"), $value.bytes)]
    };
}

// The order is that of `pincache_stats_t`, so a new one goes last.
statistics! {
    /// Requests answered without a registration of their own.
    hits: u64,
    /// Requests that needed a registration, bypass and persistent ones included.
    misses: u64,
    /// Calls of `find` that found a registration.
    found: u64,
    /// Calls of `find` that found none.
    not_found: u64,
    /// Idle registrations given up for a limit, exhaustion, the idle timeout or on request.
    evictions: u64,
    /// Entries retired because their pages were replaced, invalidated or revoked.
    invalidations: u64,
    /// Registrations whose pages were replaced while they were held: often a bug in the program.
    held_unmaps: u64,
    /// Registrations that were widened, in range or in rights, to take in older ones.
    merges: u64,
    /// Calls of the registrar that were repeated after exhaustion.
    retries: u64,
    /// Misses that ended in an error.
    failures: u64,
    /// Deregistrations that the registrar failed.
    failed_deregistrations: u64,
    /// The most bytes that were registered at one time.
    peak_bytes: u64,
    /// See [`EntryStatus::Held`].
    held: Usage,
    /// See [`EntryStatus::Idle`].
    idle: Usage,
    /// See [`EntryStatus::Dead`].
    dead: Usage,
    /// See [`EntryStatus::Uncached`].
    uncached: Usage,
    /// The size of the registrations that the registrar failed to deregister. They count against the limits.
    leaked_bytes: u64,
}

/// A number of registrations, and their size. Overlapping ones each count in full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// How many registrations.
    pub entries: u64,
    /// Their lengths, added up.
    pub bytes: u64,
}

/// One registration in the listing of [`Cache::entries`](crate::Cache::entries).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EntryInfo {
    /// The registered range.
    pub region: Region,
    /// Its rights and attributes.
    pub access: Access,
    /// The kind of memory.
    pub memory: Memory,
    /// What it is doing.
    pub status: EntryStatus,
}

/// What a registration is doing. Each has exactly one status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EntryStatus {
    /// In use, and kept afterwards.
    Held,
    /// Kept for a later request, unless it is evicted first.
    Idle,
    /// Retired, and waiting for its last holder or for collection.
    Dead,
    /// In use, and deregistered at its last release.
    Uncached,
}

impl Stats {
    pub(crate) fn add_entry(&mut self, entry: EntryInfo) {
        let usage = match entry.status {
            EntryStatus::Held => &mut self.held,
            EntryStatus::Idle => &mut self.idle,
            EntryStatus::Dead => &mut self.dead,
            EntryStatus::Uncached => &mut self.uncached,
        };
        usage.entries += 1;
        usage.bytes = usage.bytes.saturating_add(entry.region.len() as u64);
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().enumerate().try_for_each(|(index, (name, value))| {
            write!(f, "{}{name}={value}", if index == 0 { "" } else { " " })
        })
    }
}
