//! The reaper's start, its sleep and its end. Loom reports a lost wake-up as a deadlock.

use pincache::model;
use pincache_loom_tests::{World, check, check_large};

/// The list of caches to flush is the real process's, so the models stay out of it.
fn with_reaper() -> World {
    World::with(|cache| cache.reaper(true).flush_before_fork(false))
}

/// The reaper's thread may be anywhere, from not yet started to asleep.
#[test]
fn an_invalidation_reaches_a_reaper_that_is_just_starting() {
    check(|| {
        let world = with_reaper();
        world.touch(0..1);
        world.replace(0..1);
        world.device.await_deregistrations(1);
    });
}

#[test]
fn an_invalidation_reaches_a_reaper_that_is_collecting() {
    check_large(|| {
        let world = with_reaper();
        world.touch(0..1);
        world.touch(2..3);
        world.replace(0..1);
        world.replace(2..3);
        world.device.await_deregistrations(2);
    });
}

#[test]
fn closing_ends_the_reaper_wherever_it_is() {
    check(|| {
        let world = with_reaper();
        world.touch(0..1);
        world.replace(0..1);
        world.cache.close().unwrap();
        assert_eq!(world.device.live(), 0);
    });
}

/// A small ring has woken the reaper, or is about to. Only the large one can end its lingering.
#[test]
fn an_urgent_ring_reaches_a_reaper_that_sleeps_or_lingers() {
    check(|| {
        let bell = std::sync::Arc::new(model::Bell::default());
        let reapers = bell.clone();
        let reaper = loom::thread::spawn(move || reapers.await_work());
        bell.ring(4096);
        bell.ring(1 << 30);
        reaper.join().unwrap();
    });
}

/// What the reaper leaves undone is left to an exit handler that closes the cache.
#[test]
fn the_reaper_calls_no_registrar_once_exit_has_begun() {
    check_large(|| {
        let world = with_reaper();
        world.touch(0..1);
        world.touch(2..3);
        world.replace(0..3);
        model::begin_exit();
        world.device.serve_only_this_thread();
        world.cache.close().unwrap();
        assert_eq!(world.device.live(), 0);
    });
}

#[test]
fn a_fork_goes_ahead_only_when_the_idle_entries_are_gone() {
    check_large(|| {
        let world = with_reaper();
        for _fork in 0..2 {
            world.touch(0..1);
            model::flush_before_fork(&world.cache);
            assert_eq!(world.device.live(), 0, "the child would lack a buffer");
        }
    });
}

/// The miss deregisters the entry that it overlaps, whether or not that is still on the GC stack.
#[test]
fn a_miss_and_the_reaper_share_the_dead_between_them() {
    check_large(|| {
        let world = with_reaper();
        world.touch(0..1);
        world.touch(2..3);
        world.replace(0..3);
        world.touch(0..1);
        world.device.await_deregistrations(2);
        world.finish(0..1);
    });
}
