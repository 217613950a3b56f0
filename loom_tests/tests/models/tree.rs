//! Readers of the range tree against its writer. In the models' tree, pages 0 and 4 share a chain,
//! pages 0 and 1 share a leaf, and whatever is unlinked is recycled at the first chance.

use pincache::Mode;
use pincache_loom_tests::{Pages, World, check, region};

/// Caches `neighbour` so that it comes before page 0, then has it evicted and its memory reused.
fn race_with_restructuring(neighbour: Pages, reader: fn(&World)) {
    check(move || {
        let world = World::plain();
        let target = world.hold(0..1);
        world.touch(neighbour.clone());
        let restructure = |world: &World| {
            assert!(world.cache.evict_one());
            world.touch(3..4);
        };
        world.race(restructure, reader);
        drop(target);
        world.finish(0..1);
    });
}

#[test]
fn restructuring_hides_no_entry_from_an_invalidation() {
    for neighbour in [4..5, 1..2, 2..3] {
        race_with_restructuring(neighbour, |world| world.replace(0..1));
    }
}

#[test]
fn restructuring_hides_no_entry_from_find() {
    race_with_restructuring(4..5, |world| {
        assert!(world.finds(0..1));
    });
}

#[test]
fn two_hooks_push_at_once_and_each_entry_is_collected_once() {
    check(|| {
        let world = World::plain();
        world.touch(0..1);
        world.touch(1..2);
        world.race(|world| world.replace(0..2), |world| world.cache.invalidate(region(0..2)));
        assert_eq!((world.cache.collect(), world.cache.stats().invalidations), (2, 2));
        world.finish(0..2);
    });
}

#[test]
fn a_new_head_of_a_chain_hides_no_entry_from_an_invalidation() {
    check(|| {
        let world = World::plain();
        world.touch(0..1);
        world.race(|world| world.touch(4..5), |world| world.replace(0..1));
        world.finish(0..1);
    });
}

/// A failed merge is the way to publish a second entry without collecting in between.
#[test]
fn an_entry_is_not_reused_while_it_is_on_the_gc_stack() {
    check(|| {
        let world = World::plain();
        world.touch(6..7);
        world.touch(0..2);
        world.device.fail_once();
        let held = world.race(
            |world| world.request(1..3, Mode::Cached),
            |world| {
                world.cache.invalidate(region(6..7));
                world.cache.evict_one();
            },
        );
        world.cache.collect();
        // Without its source there was no merge, and the one attempt failed.
        if let Ok(held) = held {
            assert_eq!(world.hold(1..3).key(), held.key(), "the new entry was collected");
        }
        world.finish(0..1);
    });
}

/// The writer sees no moment without a reader, so the two counts of readers matter.
#[test]
fn a_walk_that_outlasts_two_recyclings_misses_nothing() {
    check(|| {
        let world = World::plain();
        let target = world.hold(0..1);
        world.touch(4..5);
        let restructure = |world: &World| {
            for page in [3, 2, 3] {
                assert!(world.cache.evict_one());
                world.touch(page..page + 1);
            }
        };
        world.race(restructure, |world| world.replace(0..1));
        drop(target);
        world.finish(0..1);
    });
}
