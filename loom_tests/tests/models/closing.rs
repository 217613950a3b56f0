//! Closing a cache while others are still at work in it.

use std::sync::Arc;

use loom::thread;
use pincache::{ErrorKind, Mode, Rung};
use pincache_loom_tests::{World, check, region};

#[test]
fn a_cache_is_freed_only_after_a_hook_has_left_it() {
    check(|| {
        let world = World::on(Rung::Hooks);
        world.warm(0..1);
        let (observer, device) = (world.observer(), world.device.clone());
        let hook = thread::spawn(move || observer.discarding(region(0..1), || true));
        drop(world);
        // The cache is gone, with its registrar. Loom reports a hook that could still be inside it.
        assert_eq!((Arc::strong_count(&device), device.live()), (1, 0));
        hook.join().unwrap();
    });
}

#[test]
fn close_refuses_or_else_the_request_fails() {
    for cached in [false, true] {
        check(move || {
            let world = World::plain();
            if cached {
                world.warm(0..1);
            }
            let closer = world.spawn(|world| world.cache.close());
            let request = world.request(0..1, Mode::Cached);
            match (closer.join().unwrap(), request) {
                (Ok(()), Err(error)) => assert_eq!(error.kind(), ErrorKind::Closed),
                (Err(error), Ok(_)) => assert_eq!(error.kind(), ErrorKind::Busy),
                (closed, request) => panic!("close: {closed:?}, request: {:?}", request.err()),
            }
            world.cache.close().unwrap();
            assert_eq!(world.device.live(), 0);
        });
    }
}

#[test]
fn a_guard_that_outlives_its_cache_deregisters_and_frees_it() {
    check(|| {
        let world = World::plain();
        world.warm(0..1);
        let (held, device) = (world.hold(0..1), world.device.clone());
        let holder = thread::spawn(move || drop(held));
        drop(world);
        holder.join().unwrap();
        assert_eq!((Arc::strong_count(&device), device.live()), (1, 0));
    });
}

#[test]
fn a_cache_closes_while_a_sibling_evicts_from_it() {
    check(|| {
        let world = World::with_keys(1);
        let sibling = world.sibling();
        sibling.touch(0..1);
        world.race(
            |world| world.touch(2..3),
            move |world| {
                sibling.cache.close().unwrap();
                assert!(!world.device.is_live(0));
            },
        );
        world.finish(2..3);
    });
}

#[test]
fn a_registrar_goes_with_its_cache_although_a_sibling_is_deregistering() {
    for of_its_own in [true, false] {
        check(move || {
            // With a monitor, leaving the budget has steps at which the sibling can be held up.
            let sibling = World::on(Rung::Hooks);
            let world = sibling.sibling_on_its_own_device();
            (if of_its_own { &sibling } else { &world }).touch(0..1);
            let evictor = sibling.spawn(|sibling| sibling.cache.evict_one());
            let device = world.device.clone();
            drop(world);
            assert_eq!((Arc::strong_count(&device), device.live()), (1, 0));
            // Loom tries holding a thread up only at a step that conflicts with another thread's.
            sibling.observer().discarding(region(2..3), || true);
            evictor.join().unwrap();
        });
    }
}
