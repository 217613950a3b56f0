//! The background thread: what it gives back, and that it otherwise sleeps.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::*;
use crate::{counting, unlimited};

const TIMEOUT: Duration = Duration::from_millis(200);

#[test]
fn dead_entries_are_deregistered_with_no_further_call() {
    let (cache, memory) = (counting(unlimited().reaper(true)), Mapping::for_buffers(2));
    let idle = cache.use_once(memory.buffer(1));
    for _ in 0..3 {
        let serial = cache.use_once(memory.buffer(0));
        cache.invalidate(memory.buffer(0));
        eventually("the reaper deregisters", || !cache.ledger().is_live(serial));
    }
    assert!(cache.ledger().is_live(idle));
}

#[test]
fn idle_timeout_unpins_idle_entries_no_sooner_and_spares_held_ones() {
    let cache = counting(unlimited().reaper(true).idle_timeout(Some(TIMEOUT)));
    let memory = Mapping::for_buffers(2);
    let held = cache.hold(memory.buffer(0));
    let before_use = Instant::now();
    let idle = cache.use_once(memory.buffer(1));
    eventually("the idle entry expires", || !cache.ledger().is_live(idle));
    assert!(before_use.elapsed() >= TIMEOUT);

    sleep(2 * TIMEOUT);
    assert!(cache.ledger().is_live(held.handle().serial));
    let before_release = Instant::now();
    drop(held);
    eventually("the released entry expires", || cache.ledger().live_count() == 0);
    assert!(before_release.elapsed() >= TIMEOUT, "time spent held was counted as idle");
}

#[test]
fn a_hit_restarts_the_idle_time() {
    let cache = counting(unlimited().reaper(true).idle_timeout(Some(TIMEOUT)));
    let memory = Mapping::new(1);
    let mut before_last_use = Instant::now();
    let mut serial = cache.use_once(memory.all());
    for _ in 0..40 {
        sleep(TIMEOUT / 10);
        let now = Instant::now();
        let next = cache.use_once(memory.all());
        // A busy machine may really keep this thread away for that long.
        assert!(next == serial || before_last_use.elapsed() >= TIMEOUT);
        (before_last_use, serial) = (now, next);
    }
}

#[test]
fn the_reaper_sleeps_while_there_is_nothing_to_do_and_ends_with_its_cache() {
    isolated(|| {
        for idle_timeout in [None, Some(TIMEOUT / 10)] {
            let others = process::thread_ids();
            let cache = counting(unlimited().reaper(true).idle_timeout(idle_timeout));
            let memory = Mapping::for_buffers(2);
            cache.use_once(memory.buffer(0));
            cache.use_once(memory.buffer(1));
            cache.invalidate(memory.buffer(1));
            let remaining = usize::from(idle_timeout.is_none());
            eventually("the reaper is done", || cache.ledger().live_count() == remaining);

            let reaper = (&process::thread_ids() - &others).pop_first().expect("a reaper thread");
            eventually("the reaper sleeps for longer than it may delay work", || {
                let before = process::sleep_count(&reaper);
                sleep(Duration::from_millis(1100));
                process::sleep_count(&reaper) == before
            });
            drop(cache);
            eventually("the reaper ends", || process::thread_ids() == others);
        }
    });
}

#[test]
fn without_the_reaper_there_is_no_other_thread() {
    isolated(|| {
        let before = process::thread_ids();
        let (cache, memory) = (counting(unlimited()), Mapping::new(1));
        cache.use_once(memory.all());
        cache.invalidate(memory.all());
        assert_eq!(process::thread_ids(), before);
        assert!(cache.ledger().is_live(1));
    });
}

#[test]
fn the_reaper_survives_a_backend_that_panics() {
    let backend = Backend::counting().on_deregister(|| panic!("injected"));
    let (cache, memory) = (unlimited().reaper(true).build(backend).unwrap(), Mapping::new(1));
    for round in 1..=2 {
        cache.use_once(memory.all());
        cache.invalidate(memory.all());
        eventually("the failure is counted", || cache.stats().failed_deregistrations == round);
    }
}

#[test]
fn the_caches_of_a_budget_share_one_reaper_for_as_long_as_any_has_it() {
    isolated(|| {
        let (before, memory) = (process::thread_ids().len(), Mapping::new(1));
        let first = unlimited().reaper(true).build(Backend::counting()).unwrap();
        let budget = first.budget();
        let sibling =
            || crate::quiet().reaper(true).budget(&budget).build(Backend::counting()).unwrap();
        let is_reaped = |cache: &TestCache| {
            cache.use_once(memory.all());
            cache.invalidate(memory.all());
            eventually("it is reaped", || cache.ledger().live_count() == 0);
            assert_eq!(process::thread_ids().len(), before + 1);
        };
        let others = [sibling(), sibling()];
        others.iter().chain([&first]).for_each(is_reaped);
        drop(first);
        is_reaped(&others[1]);
        drop(others);
        eventually("it has ended", || process::thread_ids().len() == before);
        is_reaped(&sibling());
    });
}
