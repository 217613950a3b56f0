//! What a cache tells about itself: statistics, entries and the monitor in force.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use pincache::{EntryInfo, EntryStatus};

use crate::boundary::{
    Failure, allocating, borrow, non_null, or_else, start_of, status, uncancelled,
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

/// Fills `size` bytes at `out` with as much of `bytes` as fits in `limit`, and zeroes after it.
///
/// # Safety
/// `size` bytes at `out` are writable, and `limit <= size`.
unsafe fn copy_padded(bytes: &[u8], limit: usize, out: *mut u8, size: usize) {
    // SAFETY: this function's contract.
    unsafe {
        out.write_bytes(0, size);
        out.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len().min(limit));
    }
}

/// Reads the statistics. It walks every entry, so keep it off fast paths.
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
        let out = non_null(stats, "stats")?.cast().as_ptr();
        // SAFETY: the header's rules.
        let stats = unsafe { borrow(cache, "cache") }?.stats();
        // The structure is these numbers in this order, which `tests/header.rs` checks.
        let bytes: Vec<u8> = stats.iter().flat_map(|(_, value)| value.to_ne_bytes()).collect();
        // SAFETY: the caller gave the size of its structure.
        unsafe { copy_padded(&bytes, size, out, size) };
        Ok(())
    })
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
    const NAMES: [&CStr; 5] =
        [c"hooks+userfaultfd", c"userfaultfd", c"hooks", c"external", c"none"];
    or_else(ptr::null(), || {
        // SAFETY: the header's rules.
        let rung = unsafe { cache.as_ref() }?.rung();
        let name = NAMES.into_iter().find(|name| name.to_bytes() == rung.name().as_bytes());
        Some(name.unwrap_or(c"unknown").as_ptr())
    })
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
        if !buffer.is_null() && size > 0 {
            // SAFETY: the caller gave the size of its buffer.
            unsafe { copy_padded(reason.as_bytes(), size - 1, buffer.cast(), size) };
        }
        Some(reason.len())
    })
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn pincache_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
