//! Calls that must not be misled by another thread's lookup or invalidation. The loom models have the
//! same races step by step.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use pincache::{Access, Cache, Monitor, Region};

use crate::support::*;

#[test]
fn a_find_that_finds_nothing_takes_no_room() {
    let builder = Cache::builder().monitor(Monitor::External).reaper(false).hard_max_regions(1);
    let cache = builder.build(Backend::counting()).unwrap();
    let [dead, other] = [1, 2].map(|gib| Region::new(gib << 30, page_size()));
    let finds = AtomicU64::new(0);
    let find = |_| {
        drop(cache.find(dead, Access::LOCAL_READ));
        finds.fetch_add(1, SeqCst);
    };
    // The second count is of a call that began after this one did.
    let await_a_whole_find = || {
        let before = finds.load(SeqCst);
        while finds.load(SeqCst) < before + 2 {
            std::thread::yield_now();
        }
    };
    under_load(1, find, || {
        for round in 0..scaled(3000) {
            cache.use_once(dead);
            await_a_whole_find();
            cache.invalidate(dead);
            await_a_whole_find();
            assert!(cache.try_hold(other).is_ok(), "round {round}: nothing is held");
        }
    });
}
