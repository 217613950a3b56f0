//! Backends that fail, panic or call back into the cache.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use pincache::{ErrorKind, Region};

use crate::support::*;
use crate::{counting, expect_error, os_error, quiet, unlimited};

#[test]
fn a_register_that_panics_is_a_failure_and_leaks_no_room() {
    let broken = Arc::new(AtomicBool::new(true));
    let flag = broken.clone();
    let backend = Backend::counting()
        .on_register(move |_| if flag.load(SeqCst) { panic!("injected") } else { Ok(()) });
    let (cache, memory) = (quiet().hard_max_regions(1).build(backend).unwrap(), Mapping::new(1));
    for _ in 0..3 {
        expect_error(cache.try_hold(memory.all()), ErrorKind::Backend, &["panic"]);
    }
    assert!(cache.entries().is_empty());
    assert_eq!(cache.stats().failures, 3);
    broken.store(false, SeqCst);
    cache.warm(memory.all());
    cache.finish();
}

#[test]
fn a_failed_deregister_is_counted_never_retried_and_reported_by_close() {
    for fault in [|| os_error(libc::EBUSY), || panic!("injected")] {
        let backend = Backend::counting().on_deregister(fault);
        let (cache, memory) =
            (unlimited().max_regions(1).build(backend).unwrap(), Mapping::for_buffers(3));
        for index in 0..3 {
            cache.warm(memory.buffer(index));
        }
        assert_eq!(cache.stats().failed_deregistrations, 2);
        expect_error(cache.close(), ErrorKind::Deregistration, &["3"]);
        expect_error(cache.try_hold(memory.buffer(0)), ErrorKind::Closed, &[]);
        cache.ledger().assert_balanced();
    }
}

/// Lets a backend reach the cache that owns it.
type Slot = Arc<Mutex<Option<TestCache>>>;

/// A cache whose backend runs `action` on it in every call, until the slot is emptied.
fn reentering(action: impl Fn(&TestCache) + Clone + Send + Sync + 'static) -> (TestCache, Slot) {
    let slot = Slot::default();
    let reenter = {
        let slot = slot.clone();
        move || {
            let cache = slot.lock().unwrap().clone();
            cache.iter().for_each(&action);
            Ok(())
        }
    };
    let backend =
        Backend::counting().on_deregister(reenter.clone()).on_register(move |_| reenter());
    let cache = unlimited().build(backend).unwrap();
    *slot.lock().unwrap() = Some(cache.clone());
    (cache, slot)
}

#[test]
fn a_request_from_inside_the_backend_is_an_error() {
    isolated(|| {
        let memory = Mapping::for_buffers(2);
        let regions = [memory.buffer(0), memory.buffer(1)];
        let outcomes = Arc::new(Mutex::new(Vec::new()));
        let log = outcomes.clone();
        let (cache, slot) = reentering(move |cache| {
            let kinds =
                regions.map(|region| cache.try_hold(region).err().map(|error| error.kind()));
            log.lock().unwrap().extend(kinds);
        });
        cache.warm(regions[0]);
        cache.flush();
        assert_eq!(*outcomes.lock().unwrap(), [Some(ErrorKind::Reentrant); 4]);
        slot.lock().unwrap().take();
        cache.finish();
    });
}

#[test]
fn no_call_from_inside_the_backend_deadlocks() {
    isolated(|| {
        let memory = Mapping::for_buffers(8);
        let everything: Region = memory.all();
        let (cache, slot) = reentering(move |cache| {
            cache.find(Region::new(everything.addr(), 1), pincache::Access::LOCAL_READ);
            cache.evict_one();
            cache.invalidate(everything);
            cache.collect();
            cache.flush();
            cache.entries();
            cache.stats();
            assert!(cache.close().is_err());
        });
        for index in 0..8 {
            cache.use_once(memory.buffer(index));
        }
        cache.flush();
        slot.lock().unwrap().take();
        cache.finish();
    });
}

#[test]
fn a_backend_may_release_a_guard() {
    isolated(|| {
        let parked = Arc::new(Mutex::new(None));
        let to_release = parked.clone();
        let (cache, slot) = reentering(move |_| {
            let guard: Option<Held> = to_release.lock().unwrap().take();
            drop(guard);
        });
        let memory = Mapping::for_buffers(2);
        let guard = cache.hold_as(memory.buffer(0), pincache::Mode::Bypass);
        *parked.lock().unwrap() = Some(guard);
        cache.warm(memory.buffer(1));
        cache.collect();
        assert!(!cache.ledger().is_live(1));
        slot.lock().unwrap().take();
        cache.finish();
    });
}

#[test]
fn a_backends_error_may_release_a_guard_when_it_is_dropped() {
    #[derive(Debug, thiserror::Error)]
    #[error("out of keys")]
    struct Owning {
        _guard: Held,
    }

    isolated(|| {
        let parked = Arc::new(Mutex::new(None));
        let to_wrap = parked.clone();
        let backend =
            Backend::counting().on_register(move |_| match to_wrap.lock().unwrap().take() {
                Some(_guard) => {
                    Err(std::io::Error::new(std::io::ErrorKind::OutOfMemory, Owning { _guard }))
                }
                None => Ok(()),
            });
        let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::for_buffers(3));
        cache.use_once(memory.buffer(0));
        let guard = cache.hold_as(memory.buffer(1), pincache::Mode::Bypass);
        *parked.lock().unwrap() = Some(guard);
        // The cache evicts and retries, so it is the one that drops the error.
        cache.use_once(memory.buffer(2));
        assert!(!cache.ledger().is_live(2));
        cache.finish();
    });
}

#[test]
fn a_backend_may_use_a_cache_of_another_budget() {
    isolated(|| {
        for shares_budget in [false, true] {
            let (lower, memory) = (counting(unlimited()), Mapping::for_buffers(4));
            let transport = lower.clone();
            let backend = Backend::counting()
                .on_register(move |request| Ok(transport.try_hold(request.region()).map(drop)?));
            let builder = if shares_budget { quiet().budget(&lower.budget()) } else { unlimited() };
            let upper = builder.build(backend).unwrap();
            if shares_budget {
                expect_error(upper.try_hold(memory.buffer(0)), ErrorKind::Backend, &["deadlock"]);
                continue;
            }
            in_parallel(4, |thread| {
                for _ in 0..200 {
                    upper.use_once(memory.buffer(thread));
                    upper.flush();
                }
            });
            assert_eq!((lower.stats().misses, lower.ledger().live_count()), (4, 4));
            upper.finish();
            lower.finish();
        }
    });
}

#[test]
fn caches_whose_backends_use_each_other_get_an_error_and_no_endless_call() {
    isolated(|| {
        let (slots, memory) = ([Slot::default(), Slot::default()], Mapping::new(1));
        let caches = slots.clone().map(|other| {
            let backend = Backend::counting().on_register(move |request| {
                let other = other.lock().unwrap().clone().unwrap();
                Ok(other.try_hold(request.region()).map(drop)?)
            });
            unlimited().build(backend).unwrap()
        });
        *slots[0].lock().unwrap() = Some(caches[1].clone());
        *slots[1].lock().unwrap() = Some(caches[0].clone());
        expect_error(caches[0].try_hold(memory.all()), ErrorKind::Backend, &["deadlock"]);
        slots.iter().for_each(|slot| _ = slot.lock().unwrap().take());
    });
}
