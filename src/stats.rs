//! What a cache reports about itself.

use std::fmt;

use crate::sync::Counter;
use crate::{Access, Memory, MissReason, Region};

/// How a number behaves over time, and so how those of several caches add up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Measure {
    /// It only grows.
    Count,
    /// It says how things are now.
    Level,
    Peak,
}

/// Declares each statistic once. [`Stats`], [`Counters`], their `iter` and `Display`, the cells that the
/// engine writes and the metrics all follow from that.
macro_rules! statistics {
    (
        $(#[doc = $first_doc:literal] $first:ident: $first_measure:ident,)*
        walked { $(#[doc = $class_doc:literal] $class:ident,)* }
        $(#[doc = $later_doc:literal] $later:ident: $later_measure:ident,)*
    ) => {
        /// The [`Counters`] of one cache, and what its registrations are doing. `Display` gives `name=N` pairs.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $(#[doc = $first_doc] pub $first: u64,)*
            $(#[doc = $class_doc] pub $class: Usage,)*
            $(#[doc = $later_doc] pub $later: u64,)*
        }

        impl Stats {
            /// Each number, with the name that `Display` gives it. A [`Usage`] such as `idle` gives two:
            /// `idle` and `idle_bytes`. Later versions add new ones at the end.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [
                    $((stringify!($first), self.$first),)*
                    $(
                        (stringify!($class), self.$class.entries),
                        (concat!(stringify!($class), "_bytes"), self.$class.bytes),
                    )*
                    $((stringify!($later), self.$later),)*
                ]
                .into_iter()
            }

            pub(crate) fn classes(&self) -> impl Iterator<Item = (&'static str, Usage)> + use<> {
                [$((stringify!($class), self.$class)),*].into_iter()
            }
        }

        statistics!(@counters $($first_doc $first $first_measure)* $($later_doc $later $later_measure)*);
    };
    (@counters $($doc:literal $name:ident $measure:ident)*) => {
        /// Those [`Stats`] that take no walk over the entries, of a cache or of a whole budget. `Display`
        /// gives `name=N` pairs.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $doc] pub $name: u64,)*
        }

        impl Counters {
            /// The measure and the meaning of each, in the order of [`Self::iter`].
            pub(crate) const DESCRIPTIONS: &[(Measure, &str)] = &[$((Measure::$measure, $doc)),*];

            /// Each number, with its field's name. Later versions add new ones at the end.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }

            fn fields(&mut self) -> impl Iterator<Item = &mut u64> {
                [$(&mut self.$name),*].into_iter()
            }
        }

        impl Stats {
            pub(crate) fn counters(&self) -> Counters {
                Counters { $($name: self.$name,)* }
            }

            pub(crate) fn set_counters(&mut self, counters: Counters) {
                $(self.$name = counters.$name;)*
            }
        }

        /// Most are written under the budget's lock. Use `bump_shared` for any that is not.
        #[derive(Default)]
        pub(crate) struct CounterCells {
            $(pub(crate) $name: Counter,)*
        }

        impl CounterCells {
            pub(crate) fn read(&self) -> Counters {
                Counters { $($name: self.$name.get(),)* }
            }
        }
    };
}

// The order is that of `pincache_stats_t`, so a new one goes last.
statistics! {
    /// Requests answered without a registration of their own.
    hits: Count,
    /// Requests that needed a registration, bypass and persistent ones included.
    misses: Count,
    /// Calls of `find` that found a registration.
    found: Count,
    /// Calls of `find` that found none.
    not_found: Count,
    /// Idle registrations given up for a limit, exhaustion, the idle timeout or on request.
    evictions: Count,
    /// Entries retired because their pages were replaced, invalidated or revoked.
    invalidations: Count,
    /// Registrations whose pages were replaced while they were held: often a bug in the program.
    held_unmaps: Count,
    /// Registrations that were widened, in range or in rights, to take in older ones.
    merges: Count,
    /// Calls of the registrar that were repeated after exhaustion.
    retries: Count,
    /// Misses that ended in an error.
    failures: Count,
    /// Deregistrations that the registrar failed.
    failed_deregistrations: Count,
    /// The most bytes that were registered at one time.
    peak_bytes: Peak,
    walked {
        /// See [`EntryStatus::Held`].
        held,
        /// See [`EntryStatus::Idle`].
        idle,
        /// See [`EntryStatus::Dead`].
        dead,
        /// See [`EntryStatus::Uncached`].
        uncached,
    }
    /// The size of the registrations that the registrar failed to deregister. They count against the limits.
    leaked_bytes: Level,
    /// The registrations that exist now, leaked ones included.
    pinned_regions: Level,
    /// The size of the registrations that exist now, leaked ones included.
    pinned_bytes: Level,
    /// The registrations that the registrar has made.
    registrations: Count,
    /// The size of all the registrations that the registrar has made.
    bytes_registered: Count,
    /// The time that the registrar has taken to register or to refuse.
    register_nanoseconds: Count,
    /// The time that the registrar has taken to deregister.
    deregister_nanoseconds: Count,
    /// Misses for [`MissReason::FirstUse`].
    misses_first_use: Count,
    /// Misses for [`MissReason::Evicted`].
    misses_evicted: Count,
    /// Misses for [`MissReason::Replaced`].
    misses_replaced: Count,
    /// Misses for [`MissReason::MoreRights`].
    misses_more_rights: Count,
    /// Misses for [`MissReason::SharedMapping`].
    misses_shared_mapping: Count,
    /// Misses for [`MissReason::Unwatchable`].
    misses_unwatchable: Count,
    /// Misses for [`MissReason::TooLarge`].
    misses_too_large: Count,
    /// Misses for [`MissReason::Bypass`].
    misses_bypass: Count,
}

impl CounterCells {
    pub(crate) fn misses_for(&self, reason: MissReason) -> &Counter {
        match reason {
            MissReason::FirstUse => &self.misses_first_use,
            MissReason::Evicted => &self.misses_evicted,
            MissReason::Replaced => &self.misses_replaced,
            MissReason::MoreRights => &self.misses_more_rights,
            MissReason::SharedMapping => &self.misses_shared_mapping,
            MissReason::Unwatchable => &self.misses_unwatchable,
            MissReason::TooLarge => &self.misses_too_large,
            MissReason::Bypass => &self.misses_bypass,
        }
    }
}

impl Counters {
    /// Takes in another cache's. Of two peaks it keeps the higher.
    pub(crate) fn add(&mut self, more: Self) {
        let more = more.iter().zip(Self::DESCRIPTIONS);
        for (sum, ((_, more), (measure, _))) in self.fields().zip(more) {
            *sum = if *measure == Measure::Peak { more.max(*sum) } else { sum.wrapping_add(more) };
        }
    }

    /// What still counts of a cache that has gone.
    pub(crate) fn in_the_past(mut self) -> Self {
        let fields = self.fields().zip(Self::DESCRIPTIONS);
        fields.filter(|(_, (measure, _))| *measure == Measure::Level).for_each(|(it, _)| *it = 0);
        self
    }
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

fn write_pairs(
    f: &mut fmt::Formatter<'_>,
    numbers: impl Iterator<Item = (&'static str, u64)>,
) -> fmt::Result {
    numbers.enumerate().try_for_each(|(index, (name, value))| {
        write!(f, "{}{name}={value}", if index == 0 { "" } else { " " })
    })
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_pairs(f, self.iter())
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_pairs(f, self.iter())
    }
}
