//! Limits that change while their budget is in use.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pincache::{Budget, ErrorKind};

use crate::support::*;
use crate::{counting, expect_error, quiet, unlimited};

/// The buffers of `memory` that are registered.
fn registered(cache: &TestCache, memory: &Mapping) -> Vec<usize> {
    let index = |region: pincache::Region| (region.addr() - memory.all().addr()) / pages(2);
    cache.ledger().live().iter().map(|record| index(record.region)).collect()
}

fn limits_for_two() -> [(&'static str, String); 5] {
    let (bytes, two) = (pages(2).to_string(), String::from("2"));
    [
        ("max_bytes", bytes.clone()),
        ("hard_max_bytes", bytes),
        ("max_regions", two.clone()),
        ("hard_max_regions", two.clone()),
        ("max_idle_regions", two),
    ]
}

#[test]
fn a_lower_limit_evicts_the_oldest_at_once_and_a_higher_one_lets_the_cache_grow() {
    for (name, value) in limits_for_two() {
        let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(6));
        (0..5).for_each(|index| _ = cache.use_once(memory.buffer(index)));
        cache.budget().set(name, &value).unwrap();
        assert_eq!(registered(&cache, &memory), [3, 4], "{name}");
        cache.use_once(memory.buffer(5));
        assert_eq!(registered(&cache, &memory), [4, 5], "{name}");
        cache.budget().set(name, "unlimited").unwrap();
        cache.use_once(memory.buffer(0));
        assert_eq!(registered(&cache, &memory), [4, 5, 0], "{name}");
        cache.finish();
    }
}

#[test]
fn what_is_held_beyond_a_lower_limit_stays_until_its_release() {
    for (name, value) in limits_for_two() {
        let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(4));
        (0..4).for_each(|index| _ = cache.warm(memory.buffer(index)));
        let held: Vec<_> = (0..4).map(|index| cache.hold(memory.buffer(index))).collect();
        cache.budget().set(name, &value).unwrap();
        assert_eq!(registered(&cache, &memory), [0, 1, 2, 3], "{name}");
        drop(held);
        assert_eq!(cache.ledger().live_count(), 2, "{name}");
        cache.finish();
    }
}

#[test]
fn what_is_only_waiting_for_its_deregistration_is_no_reason_to_evict_more() {
    let (cache, memory) = (counting(unlimited().single_thread(true)), Mapping::for_buffers(1000));
    (0..1000).for_each(|index| _ = cache.use_once(memory.buffer(index)));
    in_parallel(1, |_| cache.budget().set("max_regions", "800").unwrap());
    cache.collect();
    assert_eq!(cache.ledger().live_count(), 800);

    let cache = counting(unlimited());
    let held: Vec<_> = (0..100).map(|index| cache.hold(memory.buffer(index))).collect();
    cache.budget().set("max_regions", "90").unwrap();
    held.into_iter().for_each(Held::release_later);
    cache.collect();
    assert_eq!(cache.ledger().live_count(), 90);
}

#[test]
fn what_was_left_for_later_goes_before_a_change_returns() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let held = [(); 8].map(|()| cache.hold_as(memory.all(), pincache::Mode::Bypass));
    held.into_iter().for_each(Held::release_later);
    cache.budget().set("hard_max_regions", "1").unwrap();
    assert_eq!(cache.ledger().live_count(), 0);
}

#[test]
fn a_change_keeps_no_registrar_past_the_drop_of_its_cache() {
    let (gate, memory) = (Gate::closed(), Mapping::for_buffers(200));
    let slow = unlimited().build(Backend::counting().stalling_deregister(&gate)).unwrap();
    let registrar = Arc::new(Backend::counting());
    let other = quiet().budget(&slow.budget()).build(registrar.clone()).unwrap();
    (0..200).for_each(|index| _ = slow.use_once(memory.buffer(index)));
    std::thread::scope(|scope| {
        scope.spawn(|| slow.budget().set("max_entry_bytes", "1").unwrap());
        gate.await_arrivals(1);
        scope.spawn(|| gate.open_after_a_pause());
        drop(other);
        assert_eq!(Arc::strong_count(&registrar), 1);
    });
}

/// An entry must give back what it was charged, and not what it would be charged now.
#[test]
fn the_accounts_stay_right_when_the_largest_entry_changes() {
    let (cache, memory) = (counting(quiet().max_bytes(pages(8))), Mapping::new(16));
    let [small, idle, held] =
        [(0, 1), (2, 3), (6, 3)].map(|(first, count)| memory.span(first, count));
    [small, idle].iter().for_each(|region| _ = cache.use_once(*region));
    let was_cached = cache.hold(held);
    cache.budget().set("max_entry_bytes", &pages(2).to_string()).unwrap();
    assert_eq!(cache.ledger().live_count(), 2);
    drop(was_cached);
    assert_eq!(cache.ledger().live_count(), 1);

    let was_oversize = cache.hold(held);
    cache.budget().set("max_entry_bytes", "unlimited").unwrap();
    drop(was_oversize);
    cache.warm(memory.span(2, 7));
    assert_eq!(cache.ledger().live_count(), 2, "eight pages fit");
    cache.warm(memory.span(12, 1));
    assert_eq!(cache.ledger().live_count(), 2, "nine do not");
    cache.finish();
}

#[test]
fn a_higher_hard_limit_ends_a_wait_for_room() {
    let (cache, memory) = (counting(unlimited().hard_max_regions(1)), Mapping::for_buffers(2));
    let _held = cache.hold(memory.buffer(0));
    let pending = cache.begin(memory.buffer(1), READ.wait_for_room());
    assert!(!pending.is_ready_within(Duration::from_millis(20)));
    cache.budget().set("hard_max_regions", "2").unwrap();
    assert!(pending.wait().unwrap().is_cached());
}

#[test]
fn an_idle_timeout_can_be_turned_on_and_off() {
    let (cache, memory) = (counting(unlimited().reaper(true)), Mapping::new(1));
    cache.use_once(memory.all());
    cache.budget().set("idle_timeout", "5ms").unwrap();
    eventually("it has expired", || cache.ledger().live_count() == 0);
    cache.budget().set("idle_timeout", "off").unwrap();
    cache.use_once(memory.all());
    std::thread::sleep(Duration::from_millis(60));
    assert_eq!(cache.ledger().live_count(), 1);
}

#[test]
fn a_bad_change_is_refused_and_changes_nothing() {
    let cache = counting(quiet().hard_max_regions(4));
    let (budget, before) = (cache.budget(), cache.budget().limits().unwrap());
    for (name, value, words) in [
        ("max_regions", "5", "contradicts hard_max_regions=4"),
        ("hard_max_bytes", "0", "every request"),
        ("idle_timeout", "1s", "reaper=off"),
        ("merge", "off", "belongs to a cache"),
        ("max_bytes", "much", "bad value"),
        ("max_bites", "1", "unknown setting"),
    ] {
        expect_error(budget.set(name, value), ErrorKind::InvalidSetting, &[words]);
        assert_eq!(budget.limits().unwrap(), before);
    }
    let mut limits = before;
    (limits.max_regions, limits.hard_max_regions, limits.hard_max_bytes) = (5, 6, 7);
    budget.set_limits(limits).unwrap();
    assert_eq!(budget.limits().unwrap(), limits);
}

#[test]
fn a_registrar_can_read_its_budget_but_not_change_it() {
    let (budget, kinds) = (unlimited().build_budget().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (its, seen): (Budget, _) = (budget.clone(), kinds.clone());
    let backend = Backend::counting().on_register(move |_| {
        assert_eq!(its.counters().misses, 1);
        seen.lock().unwrap().push(its.set_limits(its.limits().unwrap()).unwrap_err().kind());
        Ok(())
    });
    quiet().budget(&budget).build(backend).unwrap().use_once(Mapping::new(1).all());
    assert_eq!(*kinds.lock().unwrap(), [ErrorKind::Reentrant]);
}

#[test]
fn an_inherited_budget_refuses() {
    isolated(|| {
        let budget = unlimited().build_budget().unwrap();
        process::forked(|| {
            expect_error(budget.limits(), ErrorKind::Forked, &[]);
            expect_error(budget.set("max_regions", "1"), ErrorKind::Forked, &[]);
        });
    });
}

#[test]
fn limits_that_keep_changing_under_load_lose_no_room() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(512));
    let load = |_| {
        let held = cache.try_hold(memory.span(fastrand::usize(..100) * 5, fastrand::usize(1..5)));
        assert!(held.is_ok_and(|it| cache.ledger().is_live(it.handle().serial)));
    };
    let budget = cache.budget();
    let unlimited = budget.limits().unwrap();
    let change = |_| {
        for _ in 0..scaled(1000) {
            let mut limits = unlimited;
            limits.max_bytes = pages(fastrand::usize(..200));
            limits.max_entry_bytes = pages(fastrand::usize(..6));
            limits.max_idle_regions = *fastrand::choice(&[3, usize::MAX]).unwrap();
            budget.set_limits(limits).unwrap();
        }
    };
    under_load(3, load, || in_parallel(2, change));

    budget.set_limits(unlimited).unwrap();
    cache.flush();
    budget.set("max_bytes", &pages(10).to_string()).unwrap();
    (0..20).for_each(|index| _ = cache.use_once(memory.span(2 * index, 1)));
    assert_eq!(cache.ledger().live_count(), 10);
    cache.finish();
}
