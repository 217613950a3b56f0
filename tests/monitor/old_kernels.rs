//! Calls that keep a pinned page in place on recent kernels, but not on Linux 5.10.
//!
//! There, the first write to a write-protected page copies it if anything else refers to it, a pin
//! included. `mprotect` leaves pages write-protected, and so does `fork` with huge pages.

use std::ffi::{c_int, c_void};
use std::io::{self, Read};
use std::os::fd::AsRawFd;

use libc::{PROT_READ, PROT_WRITE};
use pincache::{Cache, Region, Rung};

use crate::operations::Route;
use crate::support::rungs::{Stage, WATCHING, on_rungs};
use crate::support::*;

unsafe extern "C" {
    fn pkey_mprotect(addr: *mut c_void, len: usize, protection: c_int, key: c_int) -> c_int;
}

type Protect = fn(Region, c_int) -> io::Result<usize>;

const PROTECTORS: [(&str, Protect); 4] = [
    ("mprotect", |part, protection| {
        Route::Wrapper.call(libc::SYS_mprotect, &[part.addr(), part.len(), protection as _])
    }),
    ("mprotect through syscall()", |part, protection| {
        Route::Syscall.call(libc::SYS_mprotect, &[part.addr(), part.len(), protection as _])
    }),
    // With the default key, since libc turns a call with no key into `mprotect`.
    ("pkey_mprotect", |part, protection| {
        // SAFETY: the pages are the test's.
        match unsafe { pkey_mprotect(part.addr() as _, part.len(), protection, 0) } {
            0 => Ok(0),
            _ => Err(io::Error::last_os_error()),
        }
    }),
    ("pkey_mprotect through syscall()", |part, protection| {
        let args = [part.addr(), part.len(), protection as _, usize::MAX];
        Route::Syscall.call(libc::SYS_pkey_mprotect, &args)
    }),
];

fn cache(stage: Stage) -> Option<TestCache> {
    Some(stage.build(Cache::builder().flush_before_fork(false), Backend::pinning()?))
}

/// The cases in which a request after making a page read-only and writable again moves old bytes,
/// and how many were tried.
fn stale_after_mprotect(cache: &TestCache) -> (Vec<String>, usize) {
    let (mut stale, mut trials) = (Vec::new(), 0);
    for (name, protect) in PROTECTORS {
        if let Err(error) = protect(Mapping::new(1).all(), PROT_READ) {
            assert!(name.starts_with("pkey"), "{name}: {error}");
            skip(format_args!("this machine lacks {name}: {error}"));
            continue;
        }
        for (held, (first, len)) in [(false, (0, 4)), (false, (2, 1)), (true, (0, 4))] {
            let memory = Mapping::new(4);
            cache.prime(memory.all());
            let _holder = held.then(|| cache.hold(memory.all()));
            for protection in [PROT_READ, PROT_READ | PROT_WRITE] {
                protect(memory.span(first, len), protection).unwrap();
            }
            trials += 1;
            if !cache.transfers(memory.all(), 2) {
                stale.push(format!("{name} of {len} pages, held: {held}"));
            }
        }
    }
    (stale, trials)
}

/// Asks the kernel, with a pin that no monitor knows of. If so, `mprotect` and `fork` cost the keys.
pub fn copies_pinned_pages() -> bool {
    let (cache, memory) = (Stage::EXTERNAL.cache(), Mapping::new(1));
    cache.prime(memory.all());
    memory.protect(PROT_READ);
    memory.protect(PROT_READ | PROT_WRITE);
    let copies = cache.pins(memory.all()) && !cache.transfers(memory.all(), 2);
    cache.finish();
    copies
}

/// Runs `body` in the parent, while a forked child shares its pages.
fn beside_a_child<T>(body: impl FnOnce() -> T) -> T {
    let (mut reader, writer) = io::pipe().unwrap();
    let child = process::fork(|| {
        // SAFETY: the child ends without dropping its copy.
        unsafe { libc::close(writer.as_raw_fd()) };
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    });
    let result = body();
    drop(writer);
    assert_eq!(process::wait_for(child), 0);
    result
}

/// Whether a request moves the bytes that the parent wrote after a fork.
fn transfers_after_fork(cache: &TestCache, buffer: Region, held: bool) -> bool {
    assert!(cache.transfers(buffer, 1));
    let _holder = held.then(|| cache.hold(buffer));
    beside_a_child(|| cache.transfers(buffer, 2))
}

/// A small buffer in a huge page, which stays mapped. `None` means that the test is skipped.
fn in_a_huge_page() -> Option<Region> {
    match Route::Wrapper.map_anonymous(Region::new(0, 2 << 20), libc::MAP_HUGETLB) {
        Ok(addr) => Some(Region::new(addr + page_size(), pages(2))),
        Err(error) => {
            skip(format_args!("no huge page is reserved: {error}"));
            None
        }
    }
}

#[test]
fn mprotect_leaves_no_stale_key() {
    on_rungs(&WATCHING, |stage| {
        let Some(cache) = cache(stage) else { return };
        assert_eq!(stale_after_mprotect(&cache).0, [""; 0]);
        cache.finish();
    });
}

#[test]
fn fork_leaves_no_stale_key_of_ordinary_pages() {
    on_rungs(&WATCHING, |stage| {
        let Some(cache) = cache(stage) else { return };
        for held in [false, true] {
            let memory = Mapping::new(4);
            cache.prime(memory.all());
            assert!(transfers_after_fork(&cache, memory.all(), held), "held: {held}");
        }
        cache.finish();
    });
}

fn check_fork_with_a_huge_page(held: bool) {
    on_rungs(&WATCHING, |stage| {
        let Some((cache, buffer)) = cache(stage).zip(in_a_huge_page()) else { return };
        assert!(transfers_after_fork(&cache, buffer, held), "old bytes moved");
        cache.finish();
    });
}

#[test]
fn fork_leaves_no_stale_key_of_an_idle_huge_page() {
    check_fork_with_a_huge_page(false);
}

#[test]
fn fork_leaves_no_stale_key_of_a_held_huge_page() {
    check_fork_with_a_huge_page(true);
}

#[test]
fn control_with_no_monitor_mprotect_leaves_a_stale_key() {
    on_rungs(&[Rung::External], |stage| {
        let Some(cache) = cache(stage) else { return };
        if !copies_pinned_pages() {
            return skip("this kernel keeps pinned pages across mprotect");
        }
        let (stale, trials) = stale_after_mprotect(&cache);
        assert_eq!(stale.len(), trials, "{stale:?}");
    });
}

/// It judges the holder's own key, which nothing that a cache does at a fork can replace.
#[test]
fn control_with_no_monitor_fork_leaves_a_stale_key_of_a_huge_page() {
    on_rungs(&[Rung::External], |stage| {
        let Some((cache, buffer)) = cache(stage).zip(in_a_huge_page()) else { return };
        fill(buffer, 1);
        let holder = cache.hold(buffer);
        beside_a_child(|| fill(buffer, 2));
        if cache.backend().sends(holder.handle(), buffer, 2) {
            return skip("this kernel keeps pinned huge pages across fork");
        }
        assert!(cache.backend().sends(holder.handle(), buffer, 1));
    });
}
