//! What a cache tells about itself: statistics, entries and the monitor in force.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use pincache::{Counters, EntryInfo, EntryStatus, Rung, Stats};

use crate::boundary::{
    Failure, allocating, borrow, or_else, start_of, status, uncancelled, write_numbers, write_text,
};
use crate::cache::pincache_t;
use crate::device::kind_and_device;

/// Held, and kept afterwards.
pub const PINCACHE_ENTRY_HELD: u32 = 0;
/// Cached, and free to be evicted.
pub const PINCACHE_ENTRY_IDLE: u32 = 1;
/// Retired, and waiting for its last holder or for collection.
pub const PINCACHE_ENTRY_DEAD: u32 = 2;
/// Held, and deregistered at its last release.
pub const PINCACHE_ENTRY_UNCACHED: u32 = 3;

/// How much is registered in one state.
#[repr(C)]
pub struct pincache_usage {
    pub entries: u64,
    pub bytes: u64,
}

pub type pincache_usage_t = pincache_usage;

/// Counters since the cache was created, and what it holds now. Later versions may add fields at the
/// end.
#[repr(C)]
pub struct pincache_stats {
    /// Requests served from the cache, and requests that were not.
    pub hits: u64,
    pub misses: u64,
    /// The answers of pincache_find().
    pub found: u64,
    pub not_found: u64,
    /// Idle entries given up for a limit, exhaustion, the idle timeout or on request.
    pub evictions: u64,
    /// Entries retired because their pages went or they were revoked, and unmaps of held ranges.
    pub invalidations: u64,
    pub held_unmaps: u64,
    /// Registrations that were widened, in range or in rights, to take in older ones.
    pub merges: u64,
    /// Calls of the register callback that were repeated after exhaustion.
    pub retries: u64,
    /// Misses that failed, and calls of the deregister callback that did.
    pub failures: u64,
    pub failed_deregistrations: u64,
    /// The most bytes that were registered at once.
    pub peak_bytes: u64,
    /// Each registration is in one of these four: see PINCACHE_ENTRY_*.
    pub held: pincache_usage_t,
    pub idle: pincache_usage_t,
    pub dead: pincache_usage_t,
    pub uncached: pincache_usage_t,
    /// What the deregister callback failed to give back. It counts against the limits. Since 0.2.0.
    pub leaked_bytes: u64,
    /// The registrations that exist now, leaked ones included. This and all below are since 0.2.0.
    pub pinned_regions: u64,
    pub pinned_bytes: u64,
    /// All that the register callback has made.
    pub registrations: u64,
    pub bytes_registered: u64,
    /// The time spent in the two callbacks.
    pub register_nanoseconds: u64,
    pub deregister_nanoseconds: u64,
    /// `misses`, by their reasons: see PINCACHE_MISS_*.
    pub misses_first_use: u64,
    pub misses_evicted: u64,
    pub misses_replaced: u64,
    pub misses_more_rights: u64,
    pub misses_shared_mapping: u64,
    pub misses_unwatchable: u64,
    pub misses_too_large: u64,
    pub misses_bypass: u64,
}

pub type pincache_stats_t = pincache_stats;

/// One registration. Only the library fills one in, so later versions may add fields at the end.
#[repr(C)]
pub struct pincache_entry {
    /// These five are as in pincache_request_t.
    pub addr: *mut c_void,
    pub len: usize,
    pub access: u32,
    pub memory: u32,
    pub device: u32,
    /// One of PINCACHE_ENTRY_*.
    pub status: u32,
}

pub type pincache_entry_t = pincache_entry;

/// Receives one entry from pincache_list_entries(). It may call the cache.
pub type pincache_entry_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, entry: *const pincache_entry_t)>;

impl From<EntryInfo> for pincache_entry {
    fn from(entry: EntryInfo) -> Self {
        let (memory, device) = kind_and_device(entry.memory);
        Self {
            addr: start_of(entry.region),
            len: entry.region.len(),
            access: entry.access.bits(),
            memory,
            device,
            status: match entry.status {
                EntryStatus::Idle => PINCACHE_ENTRY_IDLE,
                EntryStatus::Dead => PINCACHE_ENTRY_DEAD,
                EntryStatus::Uncached => PINCACHE_ENTRY_UNCACHED,
                _ => PINCACHE_ENTRY_HELD,
            },
        }
    }
}

/// Reads the statistics. It walks every entry, which pincache_get_counters() does not.
///
/// Pass `sizeof *stats` as `size`. Exactly that much is written, and fields that this library does
/// not know are zero, so a program and a library of different versions agree.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_get_stats(
    cache: *const pincache_t,
    stats: *mut pincache_stats_t,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let numbers = unsafe { borrow(cache, "cache") }?.stats().iter().map(|(_, value)| value);
        // SAFETY: the caller gave the size of its structure. That is these numbers in this order, which
        // `tests/header.rs` checks.
        unsafe { write_numbers(numbers, stats, "stats", size) }
    })
}

/// Like pincache_get_stats(), but `held`, `idle`, `dead` and `uncached` are zero. It takes no lock, and its
/// time does not depend on the number of entries. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_get_counters(
    cache: *const pincache_t,
    stats: *mut pincache_stats_t,
    size: usize,
) -> c_int {
    // SAFETY: the header's rules, and the caller gave the size of its structure.
    status(|| unsafe {
        write_numbers(as_stats(borrow(cache, "cache")?.counters()), stats, "stats", size)
    })
}

/// The numbers of a `pincache_stats_t`.
pub(crate) fn as_stats(counters: Counters) -> impl Iterator<Item = u64> {
    let mut counters = counters.iter().peekable();
    let value = move |(name, _)| counters.next_if(|it| it.0 == name).map_or(0, |(_, value)| value);
    Stats::default().iter().map(value)
}

/// Receives one statistic from pincache_list_stats(). `name` is valid during the call.
pub type pincache_stat_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, name: *const c_char, value: u64)>;

/// Reads the statistics, then calls `visit` on this thread for each, with the name and in the order that
/// print_stats gives it. Later versions may add some at the end. `context` may be NULL. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_list_stats(
    cache: *const pincache_t,
    visit: pincache_stat_fn,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let visit = visit.ok_or_else(|| Failure::null("visit"))?;
        // SAFETY: the header's rules.
        for (name, value) in unsafe { borrow(cache, "cache") }?.stats().iter() {
            let name = CString::new(name).unwrap_or_default();
            // SAFETY: the caller vouched for the callback; the name outlives the call.
            uncancelled(|| unsafe { visit(context, name.as_ptr(), value) });
        }
        Ok(())
    })
}

/// Takes a snapshot of the entries, then calls `visit` for each on this thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_list_entries(
    cache: *const pincache_t,
    visit: pincache_entry_fn,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let visit = visit.ok_or_else(|| Failure::null("visit"))?;
        // SAFETY: the header's rules.
        let cache = unsafe { borrow(cache, "cache") }?;
        for entry in allocating(|| cache.entries())? {
            // SAFETY: the caller vouched for the callback; the entry outlives the call.
            uncancelled(|| unsafe { visit(context, &entry.into()) });
        }
        Ok(())
    })
}

/// The monitor in force, as a string that is never freed: "hooks+userfaultfd", "userfaultfd",
/// "hooks", "external", or "none" when nothing can watch and so nothing is left pinned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_monitor(cache: *const pincache_t) -> *const c_char {
    // SAFETY: the header's rules.
    or_else(ptr::null(), || Some(name_of(unsafe { cache.as_ref() }?.rung())))
}

pub(crate) fn name_of(rung: Rung) -> *const c_char {
    const NAMES: [&CStr; 5] =
        [c"hooks+userfaultfd", c"userfaultfd", c"hooks", c"external", c"none"];
    let name = NAMES.into_iter().find(|name| name.to_bytes() == rung.name().as_bytes());
    name.unwrap_or(c"unknown").as_ptr()
}

/// Says why that monitor is in force. Like snprintf(), it writes at most `size` bytes, ends them with
/// a null byte, and returns the length of the whole text. `buffer` may be NULL to get just that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_monitor_reason(
    cache: *const pincache_t,
    buffer: *mut c_char,
    size: usize,
) -> usize {
    or_else(0, || {
        // SAFETY: the header's rules.
        let reason = unsafe { cache.as_ref() }?.rung_reason();
        // SAFETY: the caller gave the size of its buffer.
        Some(unsafe { write_text(reason, buffer, size) })
    })
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn pincache_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
