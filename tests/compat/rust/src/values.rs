//! Plain values: ranges, rights, enums, errors and statistics.

use std::fmt::Display;
use std::hash::Hash;
use std::io;
use std::ops::{BitOr, BitOrAssign};
use std::str::FromStr;

use pincache::{
    Access, Allocation, EntryInfo, EntryStatus, Error, ErrorKind, Memory, Mode, Monitor, Region,
    Rung, Stats, Usage,
};

use crate::{Shareable, Value};

const fn region() {
    implements!(Region: Value + Hash + Display);
    let _: fn(usize, usize) -> Region = Region::new;
    let _: [fn(Region) -> usize; 3] = [Region::addr, Region::len, Region::end];
    let _: fn(Region) -> bool = Region::is_empty;
    let region = Region::new(0, 0);
    let _ = (region.addr(), region.len(), region.end(), region.is_empty());
}

fn region_of<T>() {
    let _: fn(&[T]) -> Region = Region::of::<T>;
}

const fn access() {
    implements!(Access: Value + Hash + Default + BitOr<Output = Access> + BitOrAssign);
    let _: fn(u32) -> Option<Access> = Access::from_bits;
    let _: fn(Access) -> u32 = Access::bits;
    let _: fn(Access, Access) -> bool = Access::contains;
    let _: fn(Access, Access) -> Access = Access::union;
    let access = Access::LOCAL_READ;
    let _ = (Access::from_bits(0), access.contains(access), access.union(access));
}

const _: () = {
    assert!(Access::LOCAL_READ.bits() == 0);
    assert!(Access::LOCAL_WRITE.bits() == 1);
    assert!(Access::REMOTE_WRITE.bits() == 2);
    assert!(Access::REMOTE_READ.bits() == 4);
    assert!(Access::REMOTE_ATOMIC.bits() == 8);
    assert!(Access::RELAXED_ORDERING.bits() == 1 << 20);
};

/// A constant is a pattern only while its type derives `PartialEq`.
fn access_is_a_pattern(access: Access) -> bool {
    matches!(access, Access::LOCAL_READ)
}

const fn allocation() {
    implements!(Allocation: Value + Hash);
    let _: fn(Region, u64, u32) -> Allocation = Allocation::new;
    let _: fn(Allocation) -> Region = Allocation::region;
    let _: fn(Allocation) -> u64 = Allocation::id;
    let _: fn(Allocation) -> u32 = Allocation::device;
    let allocation = Allocation::new(Region::new(0, 0), 0, 0);
    let _ = (allocation.region(), allocation.id(), allocation.device());

    implements!(Memory: Value + Hash);
    let _: (Memory, fn(u32) -> Memory) = (Memory::Host, Memory::Device);
}

const _: () = {
    implements!(Mode: Value + Hash + Default);
    numbered!(Mode: Cached, Bypass, Persistent);

    implements!(Monitor: Value + Hash + Default + Display + FromStr<Err = Error>);
    numbered!(Monitor: Auto, Hooks, Userfaultfd, External);

    implements!(Rung: Value + Hash + Display);
    numbered!(Rung: HooksAndUserfaultfd, Userfaultfd, Hooks, Unwatched, External);
    let _: fn(Rung) -> &'static str = Rung::name;
    let _ = Rung::Hooks.name();

    implements!(EntryStatus: Value + Hash);
    numbered!(EntryStatus: Held, Idle, Dead, Uncached);

    implements!(ErrorKind: Value + Hash);
    numbered!(ErrorKind: InvalidRequest, Unmapped, Exhausted, Backend, DeviceQuery, InvalidSetting,
        MonitorUnavailable, Busy, Closed, Forked, Reentrant, Deregistration, System);
};

fn error() {
    implements!(Error: Shareable + std::error::Error);
    let _: fn(&Error) -> ErrorKind = Error::kind;
    let _: fn(&Error) -> Option<&io::Error> = Error::io_error;
    let _: fn(&Error) -> Option<i32> = Error::raw_os_error;
}

fn statistics(stats: Stats, usage: Usage, entry: EntryInfo) {
    implements!(Stats: Value + Default + Display);
    let _: [u64; 4] = [stats.hits, stats.misses, stats.found, stats.not_found];
    let _: [u64; 4] = [stats.evictions, stats.invalidations, stats.held_unmaps, stats.merges];
    let _: [u64; 3] = [stats.retries, stats.failures, stats.failed_deregistrations];
    let _: u64 = stats.peak_bytes;
    let _: [Usage; 4] = [stats.held, stats.idle, stats.dead, stats.uncached];

    implements!(Usage: Value + Default);
    let _: [u64; 2] = [usage.entries, usage.bytes];

    implements!(EntryInfo: Value);
    let _: (Region, Access, Memory, EntryStatus) =
        (entry.region, entry.access, entry.memory, entry.status);
}
