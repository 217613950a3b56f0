//! What the library asks of the operating system outside the monitors.

pub(crate) mod cancel;
mod cgroup;
pub(crate) mod checked_fd;
pub(crate) mod exit;
pub(crate) mod futex;
pub(crate) mod huge_pages;
pub(crate) mod loader;
pub(crate) mod mappings;
pub(crate) mod parallel;
pub(crate) mod raw;
#[cfg_attr(pincache_loom, path = "modelled_thread.rs")]
pub(crate) mod thread;
pub(crate) mod thread_exit;
pub(crate) mod thread_word;

use std::fs;

use linux_raw_sys::general::CAP_IPC_LOCK;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::Region;

/// The usual size of a huge page. Larger ones are multiples of it.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// For a static that a forked child reads. If it shared a page with one of the program's buffers, a
/// registrar's `MADV_DONTFORK` would take it away.
#[cfg_attr(target_arch = "x86_64", repr(align(4096)))]
#[cfg_attr(not(target_arch = "x86_64"), repr(align(65536)))]
pub(crate) struct OwnPage<T>(pub(crate) T);

/// Only a wish, for memory that has not been touched yet.
pub(crate) fn prefer_huge_pages(region: Region) {
    advise(region, libc::MADV_HUGEPAGE);
}

/// False if it could not, as on every kernel before 5.14.
pub(crate) fn populate(region: Region) -> bool {
    advise(region, libc::MADV_POPULATE_WRITE)
}

/// As [`populate`], for memory that may be read-only, or whose pages must stay clean.
pub(crate) fn populate_for_reading(region: Region) -> bool {
    advise(region, libc::MADV_POPULATE_READ)
}

/// False if `region` has a hole or, from Linux 5.14 on, a page that cannot be read.
pub(crate) fn is_readable(region: Region) -> bool {
    let knows_advice = || advise(Region::new(0, 0), libc::MADV_POPULATE_READ);
    advise(region, libc::MADV_POPULATE_READ) || !knows_advice() && !has_hole(region)
}

/// Async-signal-safe.
pub(crate) fn has_hole(pages: Region) -> bool {
    let args = [pages.addr(), pages.len(), libc::MS_ASYNC as usize];
    // SAFETY: an asynchronous msync only checks that the range is mapped.
    unsafe { raw::call(libc::SYS_msync, args) == Err(libc::ENOMEM) }
}

/// Gives back the pages that lie wholly in `region`, unless they are locked.
///
/// # Safety
/// The memory is the caller's, and any of it may turn into zeros.
#[cfg(not(pincache_loom))]
pub(crate) unsafe fn discard(region: Region) {
    let page_size = page_size();
    let pages = Region::between(
        region.addr().next_multiple_of(page_size),
        region.end() / page_size * page_size,
    );
    // SAFETY: the caller's promise. It goes through libc, so that it need not wait for the reader.
    unsafe { libc::madvise(pages.addr() as *mut libc::c_void, pages.len(), libc::MADV_DONTNEED) };
}

/// For advice that leaves the contents as they are. Tells whether it was taken.
fn advise(region: Region, advice: i32) -> bool {
    region.whole_pages(page_size()).is_some_and(|pages| {
        // SAFETY: it changes nothing that the program can see.
        unsafe { libc::madvise(pages.addr() as *mut libc::c_void, pages.len(), advice) == 0 }
    })
}

/// Async-signal-safe: libc only reads a variable. The wrapper in `nix` would clear `errno`.
pub(crate) fn page_size() -> usize {
    if cfg!(pincache_loom) {
        return 4096;
    }
    // SAFETY: it has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// `RLIMIT_MEMLOCK` in bytes, unless it is unlimited.
pub(crate) fn memlock_limit() -> Option<usize> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (soft != RLIM_INFINITY).then_some(soft as usize)
}

/// Whether the kernel would refuse to pin this much even with nothing else pinned.
pub(crate) fn exceeds_memlock_limit(bytes: usize) -> bool {
    memlock_limit().is_some_and(|limit| bytes > limit) && !exempt_from_memlock()
}

/// Whether anything is charged to the memlock limit.
pub(crate) fn has_pinned_pages() -> bool {
    ["VmPin:", "VmLck:"]
        .iter()
        .any(|name| field("/proc/self/status", name).is_some_and(|kib| kib != "0"))
}

/// What drivers have charged to the memlock limit, unless the process is exempt from it.
pub(crate) fn pinned_bytes() -> Option<usize> {
    let kib: usize = field("/proc/self/status", "VmPin:")?.parse().ok()?;
    (!exempt_from_memlock()).then_some(kib * 1024)
}

/// Leaves an eighth of the memlock limit to rings and queues, which are charged to it too, and
/// half of the available memory to everything else.
pub(crate) fn default_max_bytes() -> usize {
    let memlock = memlock_limit().filter(|_| !exempt_from_memlock());
    [
        memlock.map(|limit| limit - limit / 8),
        available_memory().map(|bytes| bytes / 2),
        cgroup::memory_limit().map(|bytes| bytes / 2),
    ]
    .into_iter()
    .flatten()
    .min()
    .unwrap_or(usize::MAX)
}

/// The capability counts only in the first user namespace, which maps every id to itself.
fn exempt_from_memlock() -> bool {
    let first_namespace = fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    first_namespace
        && field("/proc/self/status", "CapEff:")
            .and_then(|hex| u64::from_str_radix(&hex, 16).ok())
            .is_some_and(|capabilities| capabilities & (1 << CAP_IPC_LOCK) != 0)
}

fn available_memory() -> Option<usize> {
    Some(field("/proc/meminfo", "MemAvailable:")?.parse::<usize>().ok()? * 1024)
}

/// The first word after `prefix`, on the first line of the file that starts with it.
fn field(path: &str, prefix: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(prefix))?;
    rest.split_whitespace().next().map(str::to_owned)
}

/// Runs `work` with all signals blocked. A thread that it starts inherits the mask, and so never
/// runs one of the program's handlers.
///
/// It bypasses libc, where MemorySanitizer would take our mask for uninitialised.
pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let swap_mask = |mut mask: u64| {
        let mut before = 0u64;
        let [new, old] = [&mut mask, &mut before].map(raw::address_of);
        let args = [libc::SIG_SETMASK as usize, new, old, size_of::<u64>()];
        // SAFETY: the kernel reads one mask and writes the other.
        unsafe { raw::call(libc::SYS_rt_sigprocmask, args) }.map(|_| before)
    };
    // Every thread must take those with which libc cancels threads and changes their credentials.
    let libcs_own = (32..libc::SIGRTMIN()).fold(0u64, |mask, signal| mask | 1 << (signal - 1));
    let before = swap_mask(!libcs_own);
    let result = work();
    let _ = before.and_then(swap_mask);
    result
}
