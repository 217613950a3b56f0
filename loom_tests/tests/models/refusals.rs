//! A `find` that finds nothing must leave no trace: it takes no room, keeps no cache busy, and runs
//! no registrar.

use pincache::{ErrorKind, Mode};
use pincache_loom_tests::{World, check, check_large, region};

/// Races a `find` of page 0, which is cached, with `rival`. That tells whether it met a holder.
fn assert_only_a_finder_holds(world: &World, rival: fn(&World) -> bool) {
    let rival = world.spawn(rival);
    let found = world.finds(0..1);
    let met_a_holder = rival.join().unwrap();
    assert!(found || !met_a_holder, "a refused hit counted as a hold");
}

fn is_exhausted(world: &World, page: usize) -> bool {
    let result = world.request(page..page + 1, Mode::Cached);
    result.is_err_and(|error| error.kind() == ErrorKind::Exhausted)
}

#[test]
fn a_find_of_a_dying_entry_takes_no_room() {
    check(|| {
        let world = World::with(|cache| cache.hard_max_regions(1));
        world.warm(0..1);
        assert_only_a_finder_holds(&world, |world| {
            world.replace(0..1);
            is_exhausted(world, 2)
        });
    });
}

#[test]
fn a_find_of_a_dying_entry_keeps_no_cache_busy() {
    check(|| {
        let world = World::plain();
        world.warm(0..1);
        assert_only_a_finder_holds(&world, |world| {
            world.replace(0..1);
            world.cache.close().is_err()
        });
    });
}

#[test]
fn a_find_of_a_dying_entry_is_not_left_to_deregister_it() {
    check(|| {
        let world = World::plain();
        world.warm(0..1);
        assert_only_a_finder_holds(&world, |world| {
            world.cache.invalidate(region(0..1));
            world.cache.collect();
            world.device.is_live(0)
        });
    });
}

/// The entry's memory comes to stand for page 2, which the rival hits so that a scan looks at the
/// finder's group too.
#[test]
fn a_find_never_holds_the_entry_that_took_the_place_of_its_own() {
    for slot_is_taken in [false, true] {
        check(move || {
            let world = World::plain();
            // It keeps the tree's nodes in place, which spares many runs.
            let _neighbour = world.hold(1..2);
            world.warm(0..1);
            // Takes the id in between, so that the rival is in this thread's group.
            world.spawn(|world| assert!(world.finds(0..1))).join().unwrap();
            let _occupant = slot_is_taken.then(|| {
                world.warm(6..7);
                world.hold(6..7)
            });
            let rival = world.spawn(|world| {
                world.cache.evict_one() && {
                    world.warm(2..3);
                    !world.cache.evict_one()
                }
            });
            world.finds(0..1);
            assert!(!rival.join().unwrap(), "nobody asked for page 2, and it was held");
        });
    }
}

/// Freeing the second entry wipes the first one's memory, and the two misses use it again. The first
/// round of evictions leaves its generation at zero, like that of a wiped word.
#[test]
fn a_find_holds_nothing_in_memory_that_was_wiped() {
    check_large(|| {
        let world = World::with(|cache| cache.hard_max_regions(3));
        let _occupant = (world.warm(6..7), world.hold(6..7));
        world.touch(0..1);
        assert!(world.cache.evict_one());
        world.warm(0..1);
        world.touch(2..3);
        let rival = world.spawn(|world| {
            (0..2).for_each(|_| _ = world.cache.evict_one());
            let both = [3, 4].map(|page| world.request(page..page + 1, Mode::Cached));
            both.iter().flatten().for_each(|held| _ = held.key());
        });
        world.finds(0..1);
        rival.join().unwrap();
        drop(_occupant);
        world.finish(0..1);
    });
}
