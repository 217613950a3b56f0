//! The hooks, the userfaultfd reader, and what is known about mappings.

use pincache::Rung;
use pincache::model::Kernel;
use pincache_loom_tests::{Pages, World, check, check_huge, check_large, region};

const WITH_USERFAULTFD: [Rung; 2] = [Rung::HooksAndUserfaultfd, Rung::Userfaultfd];

fn hooked_unmap(world: &World, pages: Pages) {
    world.hooked_unmap(pages.clone(), || world.memory.unmap(pages));
}

/// Maps `pages` by a raw system call, if they are free.
fn raw_map(world: &World, pages: Pages) -> bool {
    world.try_map(pages, false)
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
                if world.try_map(0..1, rung == Rung::HooksAndUserfaultfd) {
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
                world.observer().discarding(region(0..1), || {
                    world.memory.swap(0..1);
                    true
                });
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
        world.race(reuse, |world| hooked_unmap(world, 0..1));
        raw_map(&world, 0..1);
        world.finish(0..1);
    });
}

#[test]
fn a_mapping_queried_during_an_unmap_is_not_believed_to_cover_the_hole() {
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
fn a_mapping_queried_while_a_hook_unwatches_is_not_believed_to_be_watched() {
    check_large(|| {
        let world = World::on(Rung::Userfaultfd);
        world.touch(2..3);
        // Leaves only a hint, so that the next miss queries the mapping again.
        hooked_unmap(&world, 7..8);
        world.with_reader(|world| {
            let querier = world.spawn(|world| world.touch(0..1));
            world.hooked_unmap(1..2, || {
                world.memory.unmap(1..2);
                querier.join().unwrap();
                assert_page_gets_watched(world);
            });
        });
        world.finish(0..1);
    });
}

/// A raw unmap and a raw map, whose event is handled during the miss that follows them.
#[test]
fn a_miss_that_trusted_a_stale_vma_is_invalidated_by_the_late_event() {
    check_large(|| {
        let world = World::on(Rung::HooksAndUserfaultfd);
        world.touch(0..1);
        let reuse = |world: &World| world.memory.try_map(1..2).then(|| world.touch(1..2));
        world.with_reader(|world| _ = world.race(reuse, |world| world.memory.unmap(1..2)));
        let cached = world.finds(1..2);
        assert!(!cached || world.memory.is_watched(1), "an unwatched page was cached");
        world.finish(0..1);
    });
}

/// Without hooks nothing sees `SHM_REMAP`, so the program reports it: before, or after.
#[test]
fn a_page_that_was_remapped_unseen_and_invalidated_is_watched_again() {
    for reported_first in [true, false] {
        check(move || {
            let world = World::on(Rung::Userfaultfd);
            let remap = move |world: &World| {
                let report = || world.cache.invalidate(region(1..2));
                reported_first.then(report);
                world.memory.remap_unseen(1..2);
                (!reported_first).then(report);
            };
            world.race(|world| world.touch(0..1), remap);
            world.touch(1..2);
            assert!(world.memory.is_watched(1), "an unwatched page was cached");
        });
    }
}

#[test]
fn a_miss_during_a_step_down_leaves_nothing_cached() {
    check_huge(|| {
        let world = World::on(Rung::Hooks);
        world.touch(2..3);
        let step_down = |world: &World| pincache::model::lose_hooks(world.observer());
        world.race(step_down, |world| world.touch(0..1));
        assert_eq!(world.cache.stats().idle.entries, 0, "an entry survived the step down");
    });
}

#[test]
fn two_lookups_that_notice_a_patch_at_once_both_find_nothing() {
    for rung in [Rung::Hooks, Rung::HooksAndUserfaultfd] {
        check_huge(move || {
            let world = World::on(rung);
            world.memory.load_peer();
            world.touch(0..1);
            world.memory.patch();
            world.memory.swap(0..1);
            let finds_nothing = |world: &World| assert!(!world.finds(0..1), "stale key");
            world.race(finds_nothing, finds_nothing);
        });
    }
}

/// On an older kernel the first write after a fork goes to a copy of the pinned page.
#[test]
fn a_thread_that_writes_during_a_fork_gets_no_key_of_the_old_page() {
    check_large(|| {
        let world = World::on(Rung::Hooks);
        world.warm(0..1);
        let fork = |world: &World| {
            world.observer().begin_fork();
            world.memory.swap(0..1);
            world.note_replaced(0..1);
            world.observer().end_fork();
        };
        world.race(|world| world.touch(0..1), fork);
        world.finish(0..1);
    });
}

/// The child can remove the pages unseen, if the fork comes after the mapping is made.
#[test]
fn shared_memory_that_is_mapped_or_cached_during_a_fork_is_not_trusted_afterwards() {
    check_large(|| {
        let world = World::on(Rung::Hooks);
        world.memory.make_shared();
        world.memory.unmap(0..1);
        let fork = world.spawn(|world| {
            world.observer().begin_sharing();
            let child_has_it = !world.memory.has_hole(region(0..1));
            world.observer().end_sharing();
            child_has_it
        });
        world.observer().mapping_shared(|| world.memory.try_map(0..1).then(|| region(0..1)));
        world.touch(0..1);
        let child_has_it = fork.join().unwrap();
        let was_cached = world.finds(0..1);
        world.touch(0..1);
        assert!(!child_has_it || !(was_cached || world.finds(0..1)), "a child's memory is cached");
    });
}
