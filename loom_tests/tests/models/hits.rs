//! A hit against whatever takes its entry away.

use pincache::{Access, Options, model};
use pincache_loom_tests::{World, check, check_huge, check_large, explore, region};

/// Races a hit on page 0 with `rival`, once for each way in which a hit takes its hold.
fn race_each_kind_of_hit(preemptions: usize, world: fn() -> World, rival: fn(&World)) {
    // In a slot, on the fast path.
    explore(preemptions, move || {
        let world = world();
        world.warm(0..1);
        world.race(|world| world.touch(0..1), rival);
        world.finish(0..1);
    });
    // In a slot, by a thread that the entry has yet to hear of.
    explore(preemptions, move || {
        let world = world();
        world.touch(0..1);
        world.race(rival, |world| world.touch(0..1));
        world.finish(0..1);
    });
    // By reference, because the thread's slot is taken.
    explore(preemptions, move || {
        let world = world();
        world.warm(0..1);
        world.warm(2..3);
        let occupant = world.hold(2..3);
        world.race(|world| world.touch(0..1), rival);
        drop(occupant);
        world.finish(0..1);
    });
}

#[test]
fn a_hit_neither_waits_for_an_evictor_nor_loses_its_entry_to_it() {
    race_each_kind_of_hit(3, World::plain, |world| _ = world.cache.evict_one());
}

#[test]
fn a_miss_that_needs_room_never_deregisters_what_a_hit_has_just_taken() {
    race_each_kind_of_hit(
        3,
        || World::with(|cache| cache.max_regions(2)),
        |world| {
            let _first = world.hold(4..5);
            world.touch(6..7);
        },
    );
}

#[test]
fn an_entry_that_a_hit_has_just_taken_is_not_collected() {
    race_each_kind_of_hit(3, World::plain, |world| {
        world.replace(0..1);
        world.cache.collect();
    });
}

#[test]
fn a_hit_never_erases_an_invalidation() {
    race_each_kind_of_hit(3, World::plain, |world| world.replace(0..1));
}

#[test]
fn a_hit_notices_that_its_entry_was_recycled_for_another_range() {
    race_each_kind_of_hit(2, World::plain, |world| {
        world.cache.evict_one();
        world.touch(4..5);
    });
}

/// In the models the generation is one bit, so two recyclings bring it round.
#[test]
fn a_hit_notices_that_its_entry_was_recycled_although_the_generation_has_wrapped() {
    #[derive(Clone, Copy, PartialEq)]
    enum Path {
        /// The thread's first lookup.
        General,
        /// A request by a thread that has a record, but has yet to hit this entry.
        Search,
        Fast,
    }
    const WRITE: Access = Access::LOCAL_WRITE;
    fn touch(world: &World, page: usize, access: Access) {
        let got = world.cache.acquire(region(page..page + 1), Options::new(access)).unwrap();
        assert_eq!(got.region(), region(page..page + 1), "another range");
        assert!(got.access().contains(access), "too few rights");
    }
    fn find(world: &World) {
        if let Some(found) = world.cache.find(region(0..1), WRITE) {
            assert_eq!(found.region(), region(0..1), "another range");
            assert!(found.access().contains(WRITE), "too few rights");
        }
    }
    let (fewer_rights, other_range) = ((0, Access::LOCAL_READ), (4, WRITE));
    for (path, (page, access)) in [
        (Path::General, fewer_rights),
        (Path::General, other_range),
        (Path::Search, other_range),
        (Path::Fast, fewer_rights),
        (Path::Fast, other_range),
    ] {
        check_huge(move || {
            let world = World::plain();
            // It keeps the tree's nodes in place, which spares many runs.
            let neighbour = world.hold(1..2);
            touch(&world, 0, WRITE);
            match path {
                Path::General => {}
                Path::Search => assert!(world.finds(1..2)),
                Path::Fast => {
                    find(&world);
                    // Takes the id in between, so that the rival is in this thread's group.
                    world.spawn(|world| assert!(world.finds(1..2))).join().unwrap();
                }
            }
            let look = |world: &World| match path {
                Path::Search => touch(world, 0, WRITE),
                Path::General | Path::Fast => find(world),
            };
            world.race(look, move |world| {
                for _ in 0..2 {
                    world.cache.evict_one();
                    touch(world, page, access);
                }
                // A fast hit insists on the very state that it saw, and so on its group's bit.
                if path == Path::Fast {
                    world.cache.find(region(page..page + 1), access);
                }
            });
            drop(neighbour);
            world.cache.close().expect("no hold is left behind");
        });
    }
}

#[test]
fn an_evictor_that_finds_its_victim_held_leaves_it_cached() {
    check(|| {
        let world = World::plain();
        world.warm(0..1);
        let (held, evictor) = (world.spawn(|world| world.hold(0..1)), world.cache.evict_one());
        let held = held.join().unwrap();
        assert_eq!(held.key() != 0, evictor, "it was evicted, or else it was hit");
        assert_eq!(world.hold(0..1).key(), held.key(), "a held entry is still found");
        drop(held);
        assert!(world.cache.evict_one(), "its release made it idle again");
        world.finish(0..1);
    });
}

/// In the models every second thread is in the same group.
#[test]
fn a_hit_that_relies_on_the_bit_of_another_thread_in_its_group_is_seen() {
    check_large(|| {
        let world = World::plain();
        world.warm(0..1);
        world.spawn(|world| world.warm(2..3)).join().unwrap();
        let retire = |world: &World| {
            world.cache.invalidate(region(0..1));
            world.cache.collect();
        };
        world.race(retire, |world| world.touch(0..1));
        world.finish(0..1);
    });
}

/// The hitters are in different groups, and the entry knows of both.
#[test]
fn two_hitters_on_one_entry_both_keep_it() {
    let rivals: [fn(&World); 2] = [
        |world| _ = world.cache.evict_one(),
        |world| {
            world.cache.invalidate(region(0..1));
            world.cache.collect();
        },
    ];
    for rival in rivals {
        check_huge(move || {
            let world = World::plain();
            world.warm(0..1);
            // It keeps the tree's nodes in place, which spares many runs.
            let neighbour = world.hold(1..2);
            let leave_a_record = |world: &World| {
                world.touch(0..1);
                model::exit_thread();
            };
            world.spawn(leave_a_record).join().unwrap();
            let second = world.spawn(|world| world.touch(0..1));
            world.race(|world| world.touch(0..1), rival);
            second.join().unwrap();
            drop(neighbour);
            world.finish(0..1);
        });
    }
}
