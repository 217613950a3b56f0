//! The end of a cache, and guards that are still around then.

use std::sync::Arc;

use pincache::{Access, ErrorKind, Mode};

use crate::support::*;
use crate::{counting, expect_error, unlimited};

#[test]
fn close_deregisters_everything_and_then_refuses_requests() {
    let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(2));
    let clone = cache.clone();
    cache.warm(memory.buffer(0));
    cache.warm(memory.buffer(1));
    cache.invalidate(memory.buffer(1));
    cache.finish();

    for mode in [Mode::Cached, Mode::Bypass, Mode::Persistent] {
        expect_error(
            clone.request(memory.buffer(0), Access::LOCAL_READ, mode),
            ErrorKind::Closed,
            &["closed"],
        );
    }
    assert!(clone.find(memory.buffer(0), Access::LOCAL_READ).is_none());
    clone.invalidate(memory.all());
    assert_eq!((clone.flush(), clone.collect(), clone.evict_one()), (0, 0, false));
    assert_eq!(clone.stats().misses, 2);
    clone.finish();
}

#[test]
fn close_refuses_while_anything_is_held_and_changes_nothing() {
    for mode in [Mode::Cached, Mode::Bypass, Mode::Persistent] {
        for invalidated in [false, true] {
            let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(2));
            let idle = cache.warm(memory.buffer(0));
            let held = cache.hold_as(memory.buffer(1), mode);
            if invalidated {
                cache.invalidate(memory.buffer(1));
            }
            expect_error(cache.close(), ErrorKind::Busy, &["held"]);
            assert!(cache.ledger().is_live(held.handle().serial));
            assert_eq!(cache.use_once(memory.buffer(0)), idle);
            drop(held);
            cache.finish();
        }
    }
}

/// A cache, and a token whose count falls to 1 when its backend is dropped.
fn with_token(reaper: bool) -> (TestCache, Arc<()>) {
    let token = Arc::new(());
    let owned = token.clone();
    let backend = Backend::counting().on_deregister(move || {
        let _kept_by_the_backend = &owned;
        Ok(())
    });
    (unlimited().reaper(reaper).build(backend).unwrap(), token)
}

#[test]
fn dropping_the_last_clone_closes_and_drops_the_backend() {
    for reaper in [false, true] {
        let ((cache, token), memory) = (with_token(reaper), Mapping::new(1));
        let (ledger, clone) = (cache.ledger(), cache.clone());
        cache.warm(memory.all());
        drop(cache);
        assert!(ledger.is_live(1));
        drop(clone);
        ledger.assert_balanced();
        assert_eq!(Arc::strong_count(&token), 1);
    }
}

#[test]
fn guards_outlive_their_cache() {
    for reaper in [false, true] {
        let ((cache, token), memory) = (with_token(reaper), Mapping::for_buffers(4));
        let ledger = cache.ledger();
        let idle = cache.use_once(memory.buffer(3));
        let modes = [Mode::Cached, Mode::Bypass, Mode::Persistent];
        let mut held: Vec<_> =
            (0..120).map(|i| cache.hold_as(memory.buffer(i % 3), modes[i % 3])).collect();
        drop(cache);
        assert!(!ledger.is_live(idle));
        while let Some(guard) = held.pop() {
            assert_eq!(Arc::strong_count(&token), 2, "the backend went before a guard");
            assert!(ledger.is_live(guard.handle().serial));
            std::thread::spawn(move || drop(guard)).join().unwrap();
        }
        ledger.assert_balanced();
        assert_eq!(Arc::strong_count(&token), 1);
    }
}

#[test]
fn a_forgotten_guard_leaks_only_its_own_registration() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let ledger = cache.ledger();
    let buffer = vec![0_u8; 64];
    let region = pincache::Region::of(&buffer);
    std::mem::forget(cache.register(&buffer, Access::LOCAL_READ).unwrap());
    drop(buffer);
    cache.invalidate(region);
    assert!(cache.find(region, Access::LOCAL_READ).is_none());
    cache.warm(memory.all());
    expect_error(cache.close(), ErrorKind::Busy, &[]);
    drop(cache);
    assert_eq!((ledger.live_count(), ledger.is_live(1)), (1, true));
}

#[test]
fn a_close_that_races_with_requests_succeeds_only_when_nothing_is_held() {
    isolated(|| {
        let memory = Mapping::for_buffers(4);
        for _ in 0..scaled(200) {
            let cache = counting(unlimited().max_regions(2));
            let ledger = cache.ledger();
            in_parallel(3, |thread| {
                for round in 0.. {
                    std::thread::yield_now();
                    if thread == 0 {
                        if cache.close().is_ok() {
                            return ledger.assert_balanced();
                        }
                        continue;
                    }
                    match cache.try_hold(memory.buffer(round / 2 % 4)) {
                        Ok(held) => assert!(ledger.is_live(held.handle().serial)),
                        Err(error) => return assert_eq!(error.kind(), ErrorKind::Closed),
                    }
                }
            });
            ledger.assert_balanced();
        }
    });
}

#[test]
fn a_cache_works_in_a_thread_local_destructor() {
    struct UseAtExit(TestCache, Held);
    impl Drop for UseAtExit {
        fn drop(&mut self) {
            assert_eq!(self.0.use_once(self.1.region()), self.1.handle().serial);
            self.0.invalidate(self.1.region());
            self.0.warm(self.1.region());
        }
    }
    thread_local!(static LATE: std::cell::OnceCell<UseAtExit> = const { std::cell::OnceCell::new() });

    isolated(|| {
        let (cache, memory) = (counting(unlimited()), Mapping::new(1));
        // Touching ours first makes it the last to be destroyed.
        in_parallel(1, |_| {
            LATE.with(|late| {
                late.get_or_init(|| UseAtExit(cache.clone(), cache.hold(memory.all())));
            });
        });
        assert_eq!(cache.ledger().calls(), 2);
        cache.finish();
    });
}
