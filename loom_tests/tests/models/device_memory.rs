//! Device memory, which is freed with no report. Pages 0 and 1 are one allocation.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::sync::atomic::AtomicU64;
use pincache::{Allocation, DeviceMemory};
use pincache_loom_tests::{World, check_huge, check_large, region};

/// The id of the allocation that is there now.
struct Driver(AtomicU64);

impl DeviceMemory for Driver {
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>> {
        let whole = region(0..2);
        Ok((addr < whole.end()).then(|| Allocation::new(whole, self.0.load(Acquire), 0)))
    }
}

fn on_device() -> (World, impl Fn(&World)) {
    let driver = Arc::new(Driver(AtomicU64::new(1)));
    let world = World::with(|cache| cache.device_memory(driver.clone()));
    let reallocate = move |world: &World| {
        world.memory.swap(0..2);
        driver.0.store(2, Release);
        world.note_replaced(0..2);
    };
    (world, reallocate)
}

#[test]
fn two_requests_after_a_reallocation_share_one_new_key() {
    check_huge(|| {
        let (world, reallocate) = on_device();
        world.warm(0..1);
        reallocate(&world);
        world.race(|world| world.touch(0..1), |world| world.touch(1..2));
        assert_eq!(world.device.registrations(), 2);
        world.finish(0..2);
    });
}

#[test]
fn a_request_that_races_with_a_reallocation_leaves_nothing_stale() {
    let race = |cached: bool| {
        let (world, reallocate) = on_device();
        cached.then(|| world.warm(0..1));
        let reallocate_and_use = move |world: &World| {
            reallocate(world);
            world.touch(1..2);
        };
        world.race(|world| world.touch(0..1), reallocate_and_use);
        world.finish(0..2);
    };
    check_large(move || race(false));
    check_huge(move || race(true));
}

#[test]
fn a_device_hit_neither_waits_for_an_evictor_nor_gets_the_host_entry_that_comes_next() {
    check_large(|| {
        let (world, _) = on_device();
        world.warm(0..1);
        let evict_and_reuse = |world: &World| {
            world.cache.evict_one();
            world.touch(4..5);
        };
        world.race(|world| world.touch(0..1), evict_and_reuse);
        world.finish(0..2);
    });
}
