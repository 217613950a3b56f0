//! The last release against whoever else might think that the entry is theirs.

use pincache::Mode;
use pincache_loom_tests::{Held, World, check, check_large, region};

/// A hold on page 0 of each kind that can be the last.
const LAST_HOLDS: [fn(&World) -> Held; 4] = [
    // The reference of the miss.
    |world| world.hold(0..1),
    // A slot.
    |world| {
        world.warm(0..1);
        world.hold(0..1)
    },
    // A slot that an evictor has promoted, on an entry that it took off the LRU.
    |world| {
        world.warm(0..1);
        let held = world.hold(0..1);
        assert!(!world.cache.evict_one());
        held
    },
    // The hold on an entry that dies with it.
    |world| world.request(0..1, Mode::Persistent).unwrap(),
];

#[test]
fn either_the_last_release_or_the_invalidation_hands_the_entry_on() {
    for hold in LAST_HOLDS {
        check(move || {
            let world = World::plain();
            let held = hold(&world);
            world.race(|_| drop(held), |world| world.replace(0..1));
            world.finish(0..1);
        });
    }
}

#[test]
fn either_the_holder_or_the_retirer_deregisters() {
    for hold in LAST_HOLDS {
        check(move || {
            let world = World::plain();
            let held = hold(&world);
            let retire = |world: &World| {
                world.cache.invalidate(region(0..1));
                world.cache.collect();
            };
            world.race(retire, |_| drop(held));
            assert_eq!(world.device.live(), 0, "neither of them did");
            world.finish(0..1);
        });
    }
}

#[test]
fn an_entry_released_under_an_evictor_can_still_be_evicted() {
    for hold in LAST_HOLDS {
        check(move || {
            let world = World::plain();
            let held = hold(&world);
            world.race(|world| world.cache.evict_one(), |_| drop(held));
            world.cache.evict_one();
            assert_eq!(world.device.live(), 0, "it is on no list");
            world.finish(0..1);
        });
    }
}

#[test]
fn an_invalidation_and_an_evictor_unlink_an_entry_once() {
    check_large(|| {
        let world = World::plain();
        world.warm(0..1);
        let hook = world.spawn(|world| world.replace(0..1));
        let evict_and_reuse = |world: &World| {
            world.cache.evict_one();
            world.touch(2..3);
        };
        world.race(evict_and_reuse, |world| _ = world.cache.collect());
        hook.join().unwrap();
        world.finish(0..1);
    });
}

#[test]
fn a_hit_on_a_transient_entry_races_with_its_last_release() {
    check(|| {
        let world = World::with(|cache| cache.leave_pinned(false));
        let held = world.hold(0..1);
        world.race(|world| world.touch(0..1), |_| drop(held));
        assert_eq!(world.device.live(), 0);
        world.finish(0..1);
    });
}

#[test]
fn a_revocation_ends_exactly_when_the_key_is_gone() {
    for hold in LAST_HOLDS {
        check(move || {
            let world = World::plain();
            let (other, mine) = (hold(&world), world.hold(0..1));
            let key = mine.key();
            let revoke = |world: &World| {
                mine.revoke().wait().unwrap();
                assert!(!world.device.is_live(key));
            };
            world.race(revoke, |_| drop(other));
            assert_ne!(world.hold(0..1).key(), key);
            world.finish(0..1);
        });
    }
}

#[test]
fn a_hit_that_races_with_a_revocation_delays_it() {
    check(|| {
        let world = World::plain();
        let mine = world.hold(0..1);
        world.touch(0..1);
        let key = mine.key();
        world.race(
            |world| world.touch(0..1),
            move |world| {
                mine.revoke().wait().unwrap();
                assert!(!world.device.is_live(key));
            },
        );
        world.finish(0..1);
    });
}

#[test]
fn invalidate_and_collect_end_an_idle_key_although_another_thread_marked_it_first() {
    check(|| {
        let world = World::plain();
        world.touch(0..1);
        let end_it = |world: &World| {
            world.cache.invalidate(region(0..1));
            world.cache.collect();
            assert!(!world.device.is_live(0), "an idle key survived");
        };
        world.race(end_it, |world| world.cache.invalidate(region(0..1)));
        world.finish(0..1);
    });
}

/// The original is in a slot and its clone is counted, so the rival must see one or the other.
#[test]
fn a_clone_keeps_the_key_when_its_original_goes() {
    let rivals: [fn(&World); 2] = [
        |world| _ = world.cache.evict_one(),
        |world| {
            world.replace(0..1);
            world.cache.collect();
        },
    ];
    for rival in rivals {
        check(move || {
            let world = World::plain();
            world.warm(0..1);
            let original = world.hold(0..1);
            let pass_on = |_: &World| {
                let clone = original.clone();
                drop(original);
                clone
            };
            drop(world.race(pass_on, rival));
            world.finish(0..1);
        });
    }
}
