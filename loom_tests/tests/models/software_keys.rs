//! Remote accesses through a key table's key, against whatever ends that key.

use pincache::{Mode, Rung};
use pincache_loom_tests::{World, check, check_large, region};

fn in_software(world: World) -> World {
    world.device.serve_in_software();
    world
}

/// An access to `page` through key 0 is refused, or keeps that key registered.
fn access(world: &World, page: usize) -> bool {
    let access = world.device.access(0, page..page + 1);
    assert!(access.is_none() || world.device.is_live(0), "a key in use was deregistered");
    access.is_some()
}

#[test]
fn a_remote_access_is_refused_or_keeps_its_key_registered() {
    let retirers: [fn(&World); 4] = [
        |world| _ = world.cache.evict_one(),
        |world| {
            world.replace(0..1);
            assert!(!access(world, 0), "its page is gone");
            world.cache.collect();
        },
        |world| world.hold(0..1).revoke().wait().unwrap(),
        |world| _ = world.cache.flush(),
    ];
    for retire in retirers {
        check(move || {
            let world = in_software(World::plain());
            world.warm(0..1);
            assert!(access(&world, 0));
            world.race(retire, |world| _ = access(world, 0));
            world.cache.flush();
            assert_eq!(world.device.live(), 0, "it is on no list");
            world.finish(0..1);
        });
    }
}

#[test]
fn close_refuses_or_else_the_access_is_over() {
    check(|| {
        let world = in_software(World::plain());
        world.touch(0..1);
        let close =
            |world: &World| assert!(world.cache.close().is_err() || world.device.live() == 0);
        world.race(close, |world| _ = access(world, 0));
        world.cache.close().unwrap();
    });
}

#[test]
fn a_held_key_keeps_the_pages_that_stay() {
    for uses_before in 0..2 {
        check(move || {
            let world = in_software(World::plain());
            (0..uses_before).for_each(|_| world.touch(0..2));
            let held = world.hold(0..2);
            let lose_page = |world: &World| {
                world.replace(1..2);
                world.cache.collect();
            };
            world.race(
                |world| assert!(access(world, 0), "a page that stays was refused"),
                lose_page,
            );
            assert!(!access(&world, 1));
            drop(held);
            world.finish(0..2);
        });
    }
}

#[test]
fn an_access_under_way_admits_no_other_after_the_release() {
    check(|| {
        let world = in_software(World::plain());
        let held = world.request(0..1, Mode::Bypass).unwrap();
        let under_way = world.device.access(0, 0..1).unwrap();
        let release = |world: &World| {
            drop(held);
            assert!(!access(world, 0), "a released key admitted an access");
        };
        world.race(release, move |world| {
            let next = world.device.access(0, 0..1);
            drop(under_way);
            assert!(next.is_none() || world.device.is_live(0), "a key in use was deregistered");
        });
        assert_eq!(world.device.live(), 0, "nobody deregistered it");
    });
}

#[test]
fn the_last_owners_late_event_spares_the_next_owners_key() {
    for rung in [Rung::HooksAndUserfaultfd, Rung::Userfaultfd] {
        check_large(move || {
            let world = in_software(World::on(rung));
            world.touch(0..1);
            let hooked = rung == Rung::HooksAndUserfaultfd;
            let reuse = |world: &World| world.try_map(0..1, hooked).then(|| world.hold(0..1));
            let mut held = None;
            world.with_reader(|world| held = world.race(reuse, |world| world.memory.unmap(0..1)));
            assert!(!access(&world, 0));
            let works = held.is_none_or(|held| world.device.access(held.key(), 0..1).is_some());
            assert!(works, "a held key of live pages was refused");
        });
    }
}

#[test]
fn the_end_of_the_last_owners_hooked_unmap_spares_the_next_owners_key() {
    check(|| {
        let world = in_software(World::on(Rung::Hooks));
        let _last_owners = world.hold(0..1);
        let reuse = |world: &World| {
            world.try_map(0..1, false).then(|| {
                assert!(!access(world, 0), "the old key reaches the new page");
                world.hold(0..1)
            })
        };
        let held = world.race(reuse, |world| world.hooked_unmap(0..1, || world.memory.unmap(0..1)));
        assert!(held.is_none_or(|held| world.device.access(held.key(), 0..1).is_some()));
    });
}

/// The program gives the buffer up while it is being registered, which is its own mistake.
#[test]
fn a_report_during_the_registration_reaches_the_key() {
    check(|| {
        let world = in_software(World::plain());
        let reporter = world.spawn(|world| world.cache.invalidate(region(0..1)));
        let _held = world.hold(0..1);
        reporter.join().unwrap();
        assert_eq!(access(&world, 0), world.cache.stats().invalidations == 0);
    });
}

#[test]
fn a_refused_access_keeps_no_cache_busy() {
    check(|| {
        let world = in_software(World::plain());
        world.touch(0..2);
        world.replace(0..1);
        let closer = world.spawn(|world| world.cache.close().is_ok());
        let granted = access(&world, 1);
        assert!(closer.join().unwrap() || granted, "a refused access counted as a use");
    });
}

/// The hold moves from a slot to the count while the access looks for it.
#[test]
fn a_key_that_passes_to_a_clone_refuses_no_access() {
    check(|| {
        let world = in_software(World::plain());
        world.touch(0..2);
        let original = world.hold(0..2);
        world.replace(1..2);
        let pass_on = |_: &World| {
            let clone = original.clone();
            drop(original);
            clone
        };
        drop(world.race(pass_on, |world| assert!(access(world, 0), "a held key was refused")));
        world.finish(0..2);
    });
}
