//! Misses against unmaps, against each other, and against the limits.

use pincache::{ErrorKind, Mode};
use pincache_loom_tests::{World, check, check_large, region};

#[test]
fn an_unmap_at_any_step_of_a_miss_is_not_lost() {
    check(|| {
        let world = World::plain();
        world.race(|world| world.touch(0..1), |world| world.replace(0..1));
        world.finish(0..1);
    });
}

#[test]
fn a_waiter_never_gets_a_registration_that_was_invalidated_before_it_asked() {
    check(|| {
        let world = World::plain();
        world.race(
            |world| world.touch(0..1),
            |world| {
                world.replace(0..1);
                world.touch(0..1);
            },
        );
        world.finish(0..1);
    });
}

#[test]
fn two_misses_on_one_range_pin_it_once() {
    check(|| {
        let world = World::plain();
        world.race(|world| world.touch(0..1), |world| world.touch(0..1));
        assert_eq!(world.device.registrations(), 1);
        world.finish(0..1);
    });
}

#[test]
fn a_waiter_tries_for_itself_when_the_registration_fails() {
    check(|| {
        let world = World::plain();
        world.device.fail_once();
        let request = |world: &World| world.request(0..1, Mode::Cached).is_ok();
        let other = world.spawn(request);
        assert_ne!(request(&world), other.join().unwrap(), "exactly one of them fails");
        world.finish(0..1);
    });
}

#[test]
fn a_retry_finds_the_last_idle_entry_on_its_way_through_the_gc_stack() {
    check_large(|| {
        let world = World::with_keys(1);
        world.touch(0..1);
        let hook = world.spawn(|world| world.replace(0..1));
        world.race(|world| world.touch(2..3), |world| _ = world.cache.collect());
        hook.join().unwrap();
        world.finish(0..1);
    });
}

#[test]
fn exhaustion_waits_for_a_deregistration_in_progress() {
    for world in [|| World::with_keys(1), || World::with(|cache| cache.hard_max_regions(1))] {
        check(move || {
            let world = world();
            world.touch(0..1);
            world.race(|world| world.touch(2..3), |world| _ = world.cache.evict_one());
            world.finish(0..1);
        });
    }
}

#[test]
fn two_misses_that_fight_over_the_room_both_succeed() {
    for world in [|| World::with_keys(2), || World::with(|cache| cache.hard_max_regions(2))] {
        check_large(move || {
            let world = world();
            world.touch(0..1);
            world.touch(1..2);
            let twice = |world: &World| (4..6).for_each(|page| world.touch(page..page + 1));
            world.race(|world| world.touch(2..3), twice);
            assert_eq!(world.device.peak(), 2);
            world.finish(0..1);
        });
    }
}

#[test]
fn concurrent_misses_never_exceed_a_hard_limit() {
    check(|| {
        let world = World::with(|cache| cache.hard_max_regions(1));
        let other = world.spawn(|world| world.request(0..1, Mode::Cached));
        let results = [world.request(2..3, Mode::Cached), other.join().unwrap()];
        let errors: Vec<_> =
            results.into_iter().filter_map(|result| Some(result.err()?.kind())).collect();
        assert_eq!((errors, world.device.peak()), (vec![ErrorKind::Exhausted], 1));
        world.finish(0..1);
    });
}

/// The report comes *before* the pages go, and there is none after.
#[test]
fn a_merge_never_outlives_the_pages_of_a_source() {
    check(|| {
        let world = World::plain();
        world.touch(0..2);
        world.race(
            |world| world.touch(1..3),
            |world| {
                world.cache.invalidate(region(0..1));
                world.memory.swap(0..1);
                world.note_replaced(0..1);
            },
        );
        world.finish(0..3);
    });
}
