//! What a cache reports about itself.

use std::fmt;

use crate::{Access, Memory, Region};

/// The counters of one cache, and what it has registered now. `Display` gives `name=N` pairs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests answered without a registration of their own.
    pub hits: u64,
    /// Requests that needed a registration, bypass and persistent ones included.
    pub misses: u64,
    /// Calls of `find` that found a registration.
    pub found: u64,
    /// Calls of `find` that found none.
    pub not_found: u64,
    /// Idle registrations given up for a limit, exhaustion, the idle timeout or on request.
    pub evictions: u64,
    /// Entries retired because their pages were replaced, invalidated or revoked.
    pub invalidations: u64,
    /// Registrations whose pages were replaced while they were held: often a bug in the program.
    pub held_unmaps: u64,
    /// Registrations that were widened, in range or in rights, to take in older ones.
    pub merges: u64,
    /// Calls of the registrar that were repeated after exhaustion.
    pub retries: u64,
    /// Misses that ended in an error.
    pub failures: u64,
    /// Deregistrations that the registrar failed.
    pub failed_deregistrations: u64,
    /// The most bytes that were registered at one time.
    pub peak_bytes: u64,
    /// See [`EntryStatus::Held`].
    pub held: Usage,
    /// See [`EntryStatus::Idle`].
    pub idle: Usage,
    /// See [`EntryStatus::Dead`].
    pub dead: Usage,
    /// See [`EntryStatus::Uncached`].
    pub uncached: Usage,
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
        write!(f, "hits={}", self.hits)?;
        for (name, value) in [
            ("misses", self.misses),
            ("found", self.found),
            ("not_found", self.not_found),
            ("evictions", self.evictions),
            ("invalidations", self.invalidations),
            ("held_unmaps", self.held_unmaps),
            ("merges", self.merges),
            ("retries", self.retries),
            ("failures", self.failures),
            ("failed_deregistrations", self.failed_deregistrations),
            ("peak_bytes", self.peak_bytes),
        ] {
            write!(f, " {name}={value}")?;
        }
        for (name, usage) in [
            ("held", self.held),
            ("idle", self.idle),
            ("dead", self.dead),
            ("uncached", self.uncached),
        ] {
            write!(f, " {name}={} {name}_bytes={}", usage.entries, usage.bytes)?;
        }
        Ok(())
    }
}
