//! A thread's id, and with it its hazard record, passing to another thread.

use pincache::model::exit_thread;
use pincache_loom_tests::{World, check};

/// The record has one slot, which the exiting thread leaves full.
#[test]
fn the_next_owner_of_an_id_leaves_the_last_owners_hold_alone() {
    check(|| {
        let world = World::plain();
        world.touch(0..1);
        world.touch(2..3);
        let last_owner = world.spawn(|world| {
            let held = world.hold(0..1);
            exit_thread();
            held
        });
        world.touch(2..3);
        let held = last_owner.join().unwrap();
        assert_eq!(world.cache.flush(), 1, "only page 2 is idle");
        drop(held);
        world.finish(0..1);
    });
}

#[test]
fn two_threads_never_get_one_id() {
    check(|| {
        let world = World::plain();
        world.touch(0..1);
        world.touch(2..3);
        let other = world.spawn(|world| world.hold(0..1));
        let _held = [world.hold(2..3), other.join().unwrap()];
        assert_eq!((world.cache.flush(), world.cache.stats().hits), (0, 2));
    });
}
