//! The verbs backend against a stand-in libibverbs, which checks the binary interface and injects
//! faults. `make test-system` runs the backend on real verbs.
#![cfg(feature = "verbs")]

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::process::Command;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use libc::{EBUSY, EFAULT, EPERM};
use libloading::Library;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pincache::backend::verbs::{MemoryRegion, Verbs};
use pincache::{Access, Cache, ErrorKind, Mode, Monitor, Region};

/// Loaded first, under the real library's soname, so that the backend finds it instead.
fn stand_in() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    let build = || {
        if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "CI must install libibverbs-dev");
            // Unlike `eprintln!`, this is not swallowed by the test harness.
            let notice = b"skipped: infiniband/verbs.h is not installed\n";
            std::io::stderr().write_all(notice).unwrap();
            return None;
        }
        let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/verbs_stand_in.so");
        let compiled = Command::new("cc")
            .args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"])
            .args(["-Wl,-soname,libibverbs.so.1", "-o", path])
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/verbs_stand_in.c"))
            .status();
        assert!(compiled.unwrap().success());
        // SAFETY: the stand-in has no initialisers.
        Some(unsafe { Library::new(path) }.unwrap())
    };
    LIBRARY.get_or_init(build).as_ref()
}

fn describe(region: &MemoryRegion) -> String {
    type Describe = unsafe extern "C" fn(*mut c_void) -> *const c_char;
    // SAFETY: that is the function's type, the region is live, and the text is copied at once.
    unsafe {
        let describe = stand_in().unwrap().get::<Describe>(b"stand_in_describe\0").unwrap();
        CStr::from_ptr(describe(region.as_ptr())).to_str().unwrap().to_owned()
    }
}

/// The stand-in's `struct domain`.
#[repr(C)]
#[derive(Default)]
struct Domain {
    capacity: AtomicI32,
    live: AtomicI32,
    register_errno: AtomicI32,
    deregister_errno: AtomicI32,
}

fn cache_with_keys(capacity: i32) -> Option<(Cache<Verbs>, &'static Domain)> {
    stand_in()?;
    let domain: &Domain = Box::leak(Box::default());
    domain.capacity.store(capacity, SeqCst);
    // SAFETY: this is a protection domain of the stand-in, and is never freed.
    let verbs = unsafe { Verbs::new(ptr::from_ref(domain).cast_mut().cast()) }.unwrap();
    let builder = Cache::builder().monitor(Monitor::External).max_bytes(usize::MAX);
    Some((builder.build(verbs).unwrap(), domain))
}

/// Separate ranges that are whole pages at any page size. The stand-in never touches them.
fn range(index: usize) -> Region {
    Region::new((index + 1) << 20, 1 << 16)
}

fn use_range(cache: &Cache<Verbs>, index: usize) -> Result<u32, pincache::Error> {
    // SAFETY: the stand-in's keys reach no memory.
    let registration =
        unsafe { cache.register_raw(range(index), Access::LOCAL_READ, Mode::Cached) }?;
    Ok(registration.handle().lkey())
}

#[test]
fn range_rights_and_keys_agree_with_the_header() {
    let Some((cache, _)) = cache_with_keys(8) else {
        return;
    };
    for (access, flags) in [
        (Access::LOCAL_READ, ""),
        (Access::LOCAL_WRITE, " LOCAL_WRITE"),
        (Access::REMOTE_READ, " REMOTE_READ"),
        (Access::REMOTE_WRITE, " LOCAL_WRITE REMOTE_WRITE"),
        (Access::REMOTE_ATOMIC, " LOCAL_WRITE REMOTE_ATOMIC"),
        (Access::REMOTE_READ | Access::RELAXED_ORDERING, " REMOTE_READ RELAXED_ORDERING"),
    ] {
        // SAFETY: the stand-in's keys reach no memory.
        let registration = unsafe { cache.register_raw(range(0), access, Mode::Bypass) }.unwrap();
        let region = registration.handle();
        let (lkey, rkey) = (region.lkey(), region.rkey());
        assert_eq!(describe(region), format!("0x100000+65536 lkey={lkey} rkey={rkey}{flags}"));
    }
}

#[test]
fn running_out_of_keys_evicts_and_retries() {
    let Some((cache, domain)) = cache_with_keys(4) else {
        return;
    };
    for index in 0..32 {
        assert_eq!(use_range(&cache, index).unwrap(), use_range(&cache, index).unwrap());
    }
    assert!(cache.stats().retries > 0);
    cache.close().unwrap();
    assert_eq!(domain.live.load(SeqCst), 0);
}

#[test]
fn a_bad_range_evicts_nothing() {
    let Some((cache, domain)) = cache_with_keys(4) else {
        return;
    };
    let key = use_range(&cache, 0).unwrap();
    domain.register_errno.store(EFAULT, SeqCst);
    let error = use_range(&cache, 1).unwrap_err();
    assert_ne!(error.kind(), ErrorKind::Exhausted);
    assert_eq!(error.raw_os_error(), Some(EFAULT));
    assert_eq!(use_range(&cache, 0).unwrap(), key);
}

#[test]
fn eperm_is_exhaustion_only_under_a_memlock_limit_of_zero() {
    let Some((cache, domain)) = cache_with_keys(4) else {
        return;
    };
    domain.register_errno.store(EPERM, SeqCst);
    // No other test here depends on the limit.
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap();
    setrlimit(Resource::RLIMIT_MEMLOCK, 0, hard).unwrap();
    assert_eq!(use_range(&cache, 0).unwrap_err().kind(), ErrorKind::Exhausted);
    if hard > 0 {
        setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard).unwrap();
        assert_eq!(use_range(&cache, 0).unwrap_err().kind(), ErrorKind::Backend);
    }
}

#[test]
fn close_reports_a_failed_deregistration() {
    let Some((cache, domain)) = cache_with_keys(4) else {
        return;
    };
    use_range(&cache, 0).unwrap();
    domain.deregister_errno.store(EBUSY, SeqCst);
    assert_eq!(cache.close().unwrap_err().kind(), ErrorKind::Deregistration);
}

#[test]
fn a_null_domain_is_refused() {
    // SAFETY: null is allowed.
    let error = unsafe { Verbs::new(ptr::null_mut()) }.unwrap_err();
    assert_eq!(error.to_string(), "the protection domain is null");
}
