//! Revoking one registration, and learning when its key is really gone.

use std::time::Duration;

use pincache::{Access, ErrorKind, Mode, Revocation};

use crate::support::*;
use crate::{counting, expect_error, os_error, unlimited};

fn is_pending(revocation: &Revocation) -> bool {
    revocation.wait_timeout(Duration::ZERO).is_none()
}

#[test]
fn the_only_holder_is_told_that_the_key_is_gone() {
    isolated(|| {
        for mode in [Mode::Cached, Mode::Bypass, Mode::Persistent] {
            let (cache, memory) = (counting(unlimited()), Mapping::new(1));
            let revocation = cache.hold_as(memory.all(), mode).revoke();
            revocation.wait().unwrap();
            cache.ledger().assert_balanced();
            assert_eq!(cache.warm(memory.all()), 2);
            assert!(!is_pending(&revocation), "the answer changed");
        }
    });
}

#[test]
fn a_revoked_key_gets_no_new_holder_and_lasts_until_the_last_old_one() {
    isolated(|| {
        let (cache, memory) = (counting(unlimited()), Mapping::new(1));
        let other = cache.hold(memory.all());
        let revocations = [(); 2].map(|()| cache.hold(memory.all())).map(Held::revoke);
        assert!(cache.find(memory.all(), Access::LOCAL_READ).is_none());
        cache.collect();
        assert!(revocations.iter().all(is_pending));
        assert!(revocations[0].wait_timeout(Duration::from_millis(20)).is_none());
        assert!(cache.ledger().is_live(1));

        std::thread::scope(|scope| {
            for revocation in &revocations {
                scope.spawn(|| {
                    revocation.wait().unwrap();
                    cache.ledger().assert_balanced();
                });
            }
            std::thread::sleep(Duration::from_millis(20));
            drop(other);
        });
    });
}

#[test]
fn other_registrations_of_the_same_pages_are_untouched() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let bystander = cache.warm(memory.all());
    let revocation = cache.hold_with(memory.all(), Access::RELAXED_ORDERING).revoke();
    assert!(!is_pending(&revocation));
    assert_eq!(cache.use_once(memory.all()), bystander);
}

#[test]
fn the_key_is_not_reported_gone_before_the_backend_is_done() {
    isolated(|| {
        let gate = Gate::closed();
        let backend = Backend::counting().stalling_deregister(&gate);
        let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::new(1));
        let other = cache.hold(memory.all());
        let revocation = cache.hold(memory.all()).revoke();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                drop(other);
                cache.collect();
            });
            gate.await_arrivals(1);
            assert!(is_pending(&revocation));
            gate.open();
        });
        revocation.wait().unwrap();
    });
}

#[test]
fn a_failed_deregistration_reaches_the_waiter() {
    isolated(|| {
        let backend = Backend::counting().on_deregister(|| os_error(libc::EBUSY));
        let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::new(1));
        expect_error(
            cache.hold(memory.all()).revoke().wait(),
            ErrorKind::Deregistration,
            &["busy"],
        );
    });
}

#[test]
fn revocation_works_after_invalidation_and_after_the_cache_is_gone() {
    isolated(|| {
        let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(2));
        let ledger = cache.ledger();
        let [invalidated, orphan] = [0, 1].map(|index| cache.hold(memory.buffer(index)));
        cache.invalidate(memory.buffer(0));
        invalidated.revoke().wait().unwrap();
        assert!(!ledger.is_live(1));
        drop(cache);
        orphan.revoke().wait_timeout(Duration::MAX).unwrap().unwrap();
        ledger.assert_balanced();
    });
}
