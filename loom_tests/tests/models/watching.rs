//! Which pages the hooks can vouch for, and how hooks end and renew watches.

use std::sync::Arc;

use loom::cell::Cell;
use pincache::Rung;
use pincache_loom_tests::{Pages, UNHOOKED, World, check, check_huge, check_large, region};

fn hooked_discard(world: &World, pages: Pages) {
    world.observer().discarding(region(pages.clone()), || {
        world.memory.discard(pages.clone());
        true
    });
    world.note_replaced(pages);
}

/// As a sanitizer's allocator does it: no hook sees the unmap or the map.
#[test]
fn memory_that_no_hook_mapped_is_never_stale() {
    check_large(|| {
        let world = World::on(Rung::HooksAndUserfaultfd);
        world.warm(UNHOOKED);
        let reuse = |world: &World| world.try_map(UNHOOKED, false).then(|| world.touch(UNHOOKED));
        world.with_reader(|world| _ = world.race(reuse, |world| world.memory.unmap(UNHOOKED)));
        world.try_map(UNHOOKED, false);
        world.finish(UNHOOKED);
    });
}

#[test]
fn an_address_is_trusted_only_if_its_new_owner_went_through_libc() {
    for hooked in [true, false] {
        check(move || {
            let world = World::on(Rung::Hooks);
            let unmap = |world: &World| world.hooked_unmap(0..1, || world.memory.unmap(0..1));
            if !world.race(|world| world.try_map(0..1, hooked), unmap) {
                assert!(world.try_map(0..1, hooked));
            }
            world.touch(0..1);
            assert_eq!(world.finds(0..1), hooked, "cached for the wrong owner");
        });
    }
}

/// There is no reader, so a call that waited for it would never return.
#[test]
fn hooked_calls_on_neighbouring_pages_need_no_reader() {
    check_large(|| {
        let world = World::on(Rung::HooksAndUserfaultfd);
        world.touch(0..2);
        let unmap = |world: &World| world.hooked_unmap(1..2, || world.memory.unmap(1..2));
        world.race(|world| hooked_discard(world, 0..1), unmap);
        world.finish(0..1);
    });
}

/// The VMA cache has the page as watched all along, so the next miss will not watch it again.
#[test]
fn a_page_that_is_cached_around_a_hooked_discard_is_watched() {
    check_huge(|| {
        let world = World::on(Rung::HooksAndUserfaultfd);
        world.touch(1..2);
        world.with_reader(|world| {
            world.race(|world| world.touch(0..1), |world| hooked_discard(world, 0..1))
        });
        world.touch(0..1);
        assert!(world.memory.is_watched(0), "an unwatched page was cached");
        world.finish(0..1);
    });
}

#[test]
fn what_hooks_use_is_torn_down_only_after_the_last_has_left() {
    check(|| {
        let world = World::on(Rung::Hooks);
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads are coroutines")]
        let is_there = Arc::new(Cell::new(true));
        let seen_by_hook = is_there.clone();
        let hook = move |world: &World| {
            let inside = world.observer().enter_hook();
            assert!(inside.is_none() || seen_by_hook.get(), "a hook outlived the session");
        };
        world.race(|world| world.observer().dismiss_hooks().then(|| is_there.set(false)), hook);
    });
}

/// The discard of page 3 finds the mapping unused, and ends its watch.
#[test]
fn a_page_that_is_cached_during_a_retreat_stays_watched() {
    for is_new in [false, true] {
        check_huge(move || {
            let world = World::on(Rung::HooksAndUserfaultfd);
            world.touch(3..4);
            let miss = move |world: &World| {
                if is_new {
                    world.hooked_unmap(0..1, || world.memory.unmap(0..1));
                    assert!(world.try_map(0..1, true));
                }
                world.touch(0..1);
                let is_watched = world.memory.is_watched(0);
                assert!(is_watched || !world.finds(0..1), "an unwatched page was cached");
            };
            world.with_reader(|world| world.race(|world| hooked_discard(world, 3..4), miss));
            world.touch(0..1);
            assert!(world.memory.is_watched(0), "an unwatched page was cached");
            world.finish(0..1);
        });
    }
}
