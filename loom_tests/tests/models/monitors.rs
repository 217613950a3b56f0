//! The hooks, the userfaultfd reader, and what is known about mappings.

use pincache::Rung;
use pincache::model::{Fresh, Placement};
use pincache_loom_tests::{Pages, World, check, check_large, region};

const WITH_USERFAULTFD: [Rung; 2] = [Rung::HooksAndUserfaultfd, Rung::Userfaultfd];

fn hooked_unmap(world: &World, pages: Pages) {
    world.observer().unmapping(region(pages.clone()), || world.memory.unmap(pages));
}

/// Maps `pages` by a raw system call, if they are free.
fn raw_map(world: &World, pages: Pages) -> bool {
    let mapped = world.memory.try_map(pages.clone());
    if mapped {
        world.note_replaced(pages);
    }
    mapped
}

/// Checks that page 1, which is mapped afresh, gets watched when it is cached.
fn assert_page_gets_watched(world: &World) {
    assert!(world.memory.try_map(1..2));
    world.touch(1..2);
    assert!(world.memory.is_watched(1), "an unwatched page was cached");
}

/// `munmap` returns when its event has been read, which is before it has been handled.
#[test]
fn a_request_waits_for_the_event_that_the_reader_has_in_hand() {
    for rung in WITH_USERFAULTFD {
        check(move || {
            let world = World::on(rung);
            world.warm(0..1);
            world.with_reader(|world| {
                world.memory.unmap(0..1);
                assert!(raw_map(world, 0..1));
                world.touch(0..1);
            });
            world.finish(0..1);
        });
    }
}

/// The address is free before the event is even sent.
#[test]
fn an_address_that_passes_to_another_thread_is_never_stale() {
    for rung in WITH_USERFAULTFD {
        check_large(move || {
            let world = World::on(rung);
            world.warm(0..1);
            let reuse = |world: &World| {
                if raw_map(world, 0..1) {
                    if rung == Rung::HooksAndUserfaultfd {
                        let placement = Placement::Anywhere;
                        world.observer().mapped(Fresh {
                            pages: region(0..1),
                            private: true,
                            readable: true,
                            placement,
                        });
                    }
                    world.touch(0..1);
                }
            };
            world.with_reader(|world| world.race(reuse, |world| world.memory.unmap(0..1)));
            raw_map(&world, 0..1);
            world.finish(0..1);
        });
    }
}

/// The event comes before the pages go.
#[test]
fn a_merge_does_not_pin_pages_that_are_about_to_be_discarded() {
    check_large(|| {
        let world = World::on(Rung::HooksAndUserfaultfd);
        world.touch(0..2);
        world.with_reader(|world| {
            world.race(|world| world.touch(1..3), |world| world.memory.discard(0..1))
        });
        world.note_replaced(0..1);
        world.finish(0..1);
    });
}

#[test]
fn a_request_during_a_hooked_discard_leaves_nothing_stale() {
    check(|| {
        let world = World::on(Rung::Hooks);
        world.warm(0..1);
        world.race(
            |world| world.touch(0..1),
            |world| {
                world.observer().discarding(region(0..1), || world.memory.swap(0..1));
                world.note_replaced(0..1);
            },
        );
        world.finish(0..1);
    });
}

#[test]
fn a_raw_map_after_a_hooked_unmap_is_never_stale() {
    check(|| {
        let world = World::on(Rung::Hooks);
        world.warm(0..1);
        let reuse = |world: &World| raw_map(world, 0..1).then(|| world.touch(0..1));
        world.race(reuse, |world| {
            world.observer().unmapping(region(0..1), || world.memory.unmap(0..1))
        });
        raw_map(&world, 0..1);
        world.finish(0..1);
    });
}

#[test]
fn a_mapping_learned_during_an_unmap_is_not_believed_to_cover_the_hole() {
    let unmaps: [fn(&World); 2] =
        [|world| world.memory.unmap(1..2), |world| hooked_unmap(world, 1..2)];
    for unmap in unmaps {
        check_large(move || {
            let world = World::on(Rung::HooksAndUserfaultfd);
            world.with_reader(|world| world.race(|world| world.touch(0..1), unmap));
            assert_page_gets_watched(&world);
            world.finish(0..2);
        });
    }
}

/// The hook ends the watch before it unmaps, and is then held up for as long as it takes.
#[test]
fn a_mapping_learned_while_a_hook_unwatches_is_not_believed_to_be_watched() {
    check_large(|| {
        let world = World::on(Rung::Userfaultfd);
        world.touch(2..3);
        // Leaves only a hint, so that the next miss learns the mapping again.
        world.observer().unmapping(region(7..8), || world.memory.unmap(7..8));
        world.with_reader(|world| {
            let learner = world.spawn(|world| world.touch(0..1));
            world.observer().unmapping(region(1..2), || {
                world.memory.unmap(1..2);
                learner.join().unwrap();
                assert_page_gets_watched(world);
            });
        });
        world.finish(0..1);
    });
}

/// A raw unmap and a raw map, whose event is handled during the miss that follows them.
#[test]
fn a_miss_that_trusted_stale_knowledge_is_invalidated_by_the_late_event() {
    check_large(|| {
        let world = World::on(Rung::HooksAndUserfaultfd);
        world.touch(0..1);
        let reuse = |world: &World| world.memory.try_map(1..2).then(|| world.touch(1..2));
        world.with_reader(|world| _ = world.race(reuse, |world| world.memory.unmap(1..2)));
        let cached = world.cache.find(region(1..2), pincache::Access::LOCAL_READ).is_some();
        assert!(!cached || world.memory.is_watched(1), "an unwatched page was cached");
        world.finish(0..1);
    });
}
