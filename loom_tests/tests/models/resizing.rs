//! Limits that change, against hits, releases and misses. And `explain`, against closing.

use std::sync::Arc;

use pincache::{Access, ErrorKind, Options};
use pincache_loom_tests::{World, check, check_large, region};

fn set(world: &World, name: &str, value: &str) {
    world.cache.budget().set(name, value).unwrap();
}

#[test]
fn an_entry_that_is_used_while_its_limit_is_lowered_goes_after_that_use() {
    for (name, value) in [("max_regions", "0"), ("max_entry_bytes", "1")] {
        check(move || {
            let world = World::plain();
            world.warm(0..1);
            world.race(|world| world.touch(0..1), move |world| set(world, name, value));
            assert_eq!(world.device.live(), 0);
            world.finish(0..1);
        });
    }
}

#[test]
fn a_miss_that_is_under_way_obeys_a_lower_limit_and_gives_back_what_it_was_charged() {
    for (name, value) in [("max_bytes", "0"), ("max_entry_bytes", "1")] {
        check_large(move || {
            let world = World::plain();
            world.race(|world| world.touch(0..1), move |world| set(world, name, value));
            assert_eq!(world.device.live(), 0);
            set(&world, "max_entry_bytes", "unlimited");
            set(&world, "max_bytes", "4096");
            world.warm(2..3);
            world.finish(0..1);
        });
    }
}

#[test]
fn an_explanation_beside_a_close_leaves_nothing_behind() {
    check(|| {
        let world = World::plain();
        let explain = |world: &World| {
            let result = world.cache.explain(region(0..1), Options::new(Access::LOCAL_READ));
            assert!(result.is_ok() || result.is_err_and(|it| it.kind() == ErrorKind::Closed));
        };
        let closed = world.race(|world| world.cache.close(), explain);
        assert!(closed.is_ok() || closed.is_err_and(|it| it.kind() == ErrorKind::Busy));
        world.cache.close().unwrap();
        assert_eq!(world.device.registrations(), 0);
    });
}

#[test]
fn a_change_beside_the_drop_of_a_sibling_does_not_keep_its_registrar() {
    check_large(|| {
        let world = World::plain();
        let World { cache, device, .. } = world.sibling_on_its_own_device();
        for page in [0, 2] {
            drop(cache.acquire(region(page..page + 1), Options::new(Access::LOCAL_READ)).unwrap());
        }
        let drop_it = |_: &World| {
            drop(cache);
            assert_eq!(Arc::strong_count(&device), 1);
        };
        world.race(drop_it, |world| set(world, "max_entry_bytes", "1"));
    });
}
