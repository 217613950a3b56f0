//! The verbs backend against a stand-in libibverbs, which checks the binary interface and injects
//! faults. `make test-system` runs the backend on real verbs.
#![cfg(feature = "verbs")]

#[path = "verbs/stand_in.rs"]
mod stand_in;
mod support;

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use libc::{EBUSY, EFAULT, EOPNOTSUPP, EPERM};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pincache::backend::verbs::Verbs;
use pincache::{Access, Cache, ErrorKind, Mode, Monitor, Region};
use stand_in::{Domain, describe, registered_as};

fn cache_with_keys(capacity: i32) -> Option<(Cache<Verbs>, &'static Domain)> {
    let (verbs, domain) = stand_in::backend()?;
    domain.capacity.store(capacity, SeqCst);
    Some((cache_of(verbs), domain))
}

fn cache_of(verbs: Verbs) -> Cache<Verbs> {
    Cache::builder().monitor(Monitor::External).max_bytes(usize::MAX).build(verbs).unwrap()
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
        assert_eq!(describe(region), format!("0x100000+65536{flags}"));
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

#[test]
fn the_options_add_their_flags_to_every_registration() {
    for (on_demand, windows, flags) in [
        (false, false, ""),
        (true, false, " ON_DEMAND"),
        (false, true, " MW_BIND"),
        (true, true, " MW_BIND ON_DEMAND"),
    ] {
        let Some((verbs, _)) = stand_in::backend() else { return };
        let cache = cache_of(verbs.on_demand_paging(on_demand).memory_windows(windows));
        for (access, rights) in [(Access::LOCAL_READ, ""), (Access::REMOTE_READ, " REMOTE_READ")] {
            let text = registered_as(&cache, range(0), access, Mode::Bypass).unwrap();
            assert_eq!(text, format!("0x100000+65536{rights}{flags}"));
        }
    }
}

#[test]
fn a_refusal_of_on_demand_paging_is_explained() {
    let Some((verbs, domain)) = stand_in::backend() else { return };
    domain.register_errno.store(EOPNOTSUPP, SeqCst);
    let error = use_range(&cache_of(verbs.on_demand_paging(true)), 0).unwrap_err();
    assert!(error.to_string().contains("may lack on-demand paging"), "{error}");
    assert_eq!(error.raw_os_error(), Some(EOPNOTSUPP));
}

/// When dropped, it reports its name and how many regions the domain still has.
struct Owner(&'static str, &'static Domain, Sender<(&'static str, i32)>);

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.2.send((self.0, self.1.live.load(SeqCst)));
    }
}

#[test]
fn owners_outlive_the_last_region_and_no_more() {
    let Some((verbs, domain)) = stand_in::backend() else { return };
    let (sender, drops) = mpsc::channel();
    let [first, second] = ["domain", "context"].map(|name| Owner(name, domain, sender.clone()));
    let cache = cache_of(verbs.owner(first).owner(second));
    use_range(&cache, 0).unwrap();
    // SAFETY: the stand-in's keys reach no memory.
    let held = unsafe { cache.register_raw(range(1), Access::LOCAL_READ, Mode::Cached) }.unwrap();

    drop(cache);
    assert!(drops.try_recv().is_err(), "dropped under a held registration");
    drop(held);
    for name in ["domain", "context"] {
        assert_eq!(drops.recv_timeout(Duration::from_secs(60)), Ok((name, 0)));
    }
}
