//! The mlock backend, judged by what the kernel says is locked.
#![cfg(feature = "mlock")]

mod support;

use nix::sys::resource::{Resource, setrlimit};
use pincache::backend::mlock::Mlock;
use pincache::{Access, Cache, Error, ErrorKind, Mode, Monitor, Region, Registration};
use support::process::forked;
use support::{Mapping, in_parallel, isolated, page_size, pages};

fn cache() -> Cache<Mlock> {
    Cache::builder().monitor(Monitor::External).max_bytes(usize::MAX).build(Mlock::new()).unwrap()
}

fn lock(
    cache: &Cache<Mlock>,
    region: Region,
    mode: Mode,
) -> Result<Registration<'static, Mlock>, Error> {
    // SAFETY: mlock gives nobody access to the memory.
    unsafe { cache.register_raw(region, Access::LOCAL_READ, mode) }
}

/// One character for each page of `region`: `L` if it is locked, and `.` if not.
fn locked(region: Region) -> String {
    let page = |addr: usize| {
        // SAFETY: MS_INVALIDATE does nothing but fail with EBUSY on locked memory.
        let failed = unsafe { libc::msync(addr as _, page_size(), libc::MS_INVALIDATE) } != 0;
        if failed && std::io::Error::last_os_error().raw_os_error() == Some(libc::EBUSY) {
            'L'
        } else {
            '.'
        }
    };
    (region.addr()..region.end()).step_by(page_size()).map(page).collect()
}

#[test]
fn a_page_stays_locked_until_its_last_registration_goes_in_any_cache() {
    let (first, second, memory) = (cache(), cache(), Mapping::new(8));
    let left = lock(&first, memory.span(0, 4), Mode::Bypass).unwrap();
    let middle = lock(&first, memory.span(3, 2), Mode::Bypass).unwrap();
    let right = lock(&second, memory.span(2, 5), Mode::Bypass).unwrap();
    assert_eq!(locked(memory.all()), "LLLLLLL.");
    drop(left);
    assert_eq!(locked(memory.all()), "..LLLLL.");
    drop(right);
    assert_eq!(locked(memory.all()), "...LL...");
    drop(middle);
    assert_eq!(locked(memory.all()), "........");
}

#[test]
fn new_pages_under_an_old_registration_are_locked_afresh() {
    let (cache, memory) = (cache(), Mapping::new(2));
    let old = lock(&cache, memory.all(), Mode::Bypass).unwrap();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the pages are the mapping's.
    unsafe { libc::mmap(memory.all().addr() as _, pages(2), libc::PROT_READ, flags, -1, 0) };
    assert_eq!(locked(memory.all()), "..");

    let _new = lock(&cache, memory.all(), Mode::Bypass).unwrap();
    drop(old);
    assert_eq!(locked(memory.all()), "LL");
}

#[test]
fn pages_beyond_a_hole_are_unlocked_too() {
    let (cache, memory) = (cache(), Mapping::new(7));
    let registration = lock(&cache, memory.all(), Mode::Bypass).unwrap();
    for hole in [0, 2, 5] {
        memory.unmap(memory.span(hole, 1));
    }
    assert_eq!(locked(memory.all()), ".L.LL.L");
    drop(registration);
    assert_eq!(locked(memory.all()), ".......");
    cache.close().unwrap();
}

#[test]
fn a_bad_range_evicts_nothing_and_leaves_nothing_locked() {
    let (cache, good, holed, inaccessible) =
        (cache(), Mapping::new(1), Mapping::new(3), Mapping::new(2));
    drop(lock(&cache, good.all(), Mode::Cached).unwrap());
    holed.unmap(holed.span(1, 1));
    inaccessible.protect(libc::PROT_NONE);

    for (memory, cause) in [(&holed, "mapped"), (&inaccessible, "readable")] {
        let error = lock(&cache, memory.all(), Mode::Cached).unwrap_err();
        assert!(
            error.kind() != ErrorKind::Exhausted && error.to_string().contains(cause),
            "{error}"
        );
        assert!(!locked(memory.all()).contains('L'));
    }
    assert_eq!(locked(good.all()), "L");
}

#[test]
fn threads_never_unlock_each_others_pages() {
    let (cache, memory) = (cache(), Mapping::new(6));
    in_parallel(4, |thread| {
        for round in 0..2000 {
            let region = memory.span((thread + round) % 4, 3);
            let _held = lock(&cache, region, Mode::Bypass).unwrap();
            assert_eq!(locked(region), "LLL");
        }
    });
    assert_eq!(locked(memory.all()), "......");
}

#[test]
fn a_forked_child_counts_from_zero() {
    isolated(|| {
        let (parents, memory) = (cache(), Mapping::new(1));
        let _held = lock(&parents, memory.all(), Mode::Bypass).unwrap();
        forked(|| {
            let registration = lock(&cache(), memory.all(), Mode::Bypass).unwrap();
            assert_eq!(locked(memory.all()), "L");
            drop(registration);
            assert_eq!(locked(memory.all()), ".");
        });
        assert_eq!(locked(memory.all()), "L");
    });
}

#[test]
fn the_memlock_limit_is_exhaustion() {
    isolated(|| {
        let limit = pages(4) as u64;
        setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit).unwrap();
        // SAFETY: neither call takes a pointer. Root is not charged, and any other user will do.
        assert!(unsafe { libc::geteuid() != 0 || libc::setuid(65534) == 0 });
        let (cache, memory) = (cache(), Mapping::for_buffers(16));
        for index in 0..16 {
            drop(lock(&cache, memory.buffer(index), Mode::Cached).unwrap());
        }
        assert_eq!(cache.stats().evictions, 12);

        let error = lock(&cache, memory.span(0, 5), Mode::Cached).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    });
}
