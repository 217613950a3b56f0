//! Deregistrations that the thread at hand must not make: `release_later`, and single-threaded registrars.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use pincache::{Constraints, ErrorKind, Mode};

use crate::support::*;
use crate::{counting, expect_error, quiet, unlimited};

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn a_later_release_leaves_the_registrar_to_the_reaper() {
    let (backend, threads) = Backend::counting().noting_threads();
    let cache = unlimited().reaper(true).max_idle_regions(0).build(backend).unwrap();
    let memory = Mapping::for_buffers(3);
    let held = [
        cache.hold(memory.buffer(0)),
        cache.hold(memory.buffer(1)),
        cache.hold_as(memory.buffer(2), Mode::Bypass),
    ];
    cache.invalidate(memory.buffer(0));
    held.into_iter().for_each(Held::release_later);
    eventually("they are reaped", || cache.ledger().live_count() == 0);
    assert_eq!(threads.elsewhere(), 3);
}

#[test]
fn with_no_reaper_the_next_call_that_may_deregister_does() {
    let memory = Mapping::for_buffers(2);
    let calls: [&dyn Fn(&TestCache); 4] = [
        &|cache| assert_eq!(cache.collect(), 1),
        &|cache| assert_eq!(cache.flush(), 1),
        &|cache| _ = cache.use_once(memory.buffer(1)),
        &|cache| cache.close().unwrap(),
    ];
    for call in calls {
        let cache = counting(unlimited());
        cache.hold_as(memory.buffer(0), Mode::Bypass).release_later();
        assert_eq!((cache.ledger().is_live(1), cache.stats().dead.entries), (true, 1));
        call(&cache);
        assert!(!cache.ledger().is_live(1));
        cache.finish();
    }
}

#[test]
fn another_cache_takes_the_room_of_what_was_postponed() {
    let (cache, memory) = (counting(unlimited().hard_max_regions(1)), Mapping::new(1));
    let sibling = counting(quiet().budget(&cache.budget()));
    cache.hold_as(memory.all(), Mode::Bypass).release_later();
    sibling.use_once(memory.all());
    cache.ledger().assert_balanced();
}

#[test]
fn a_hold_that_outlives_its_cache_has_nobody_to_leave_its_key_to() {
    let (cache, memory) = (counting(unlimited().reaper(true)), Mapping::new(1));
    let (held, ledger) = (cache.hold(memory.all()), cache.ledger());
    drop(cache);
    held.release_later();
    ledger.assert_balanced();
}

#[test]
fn whoever_waits_for_a_revocation_makes_the_deregistration_that_was_left() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let held = cache.hold(memory.all());
    let revocation = held.clone().revoke();
    held.release_later();
    assert!(revocation.wait_timeout(Default::default()).is_none());
    revocation.wait().unwrap();
    cache.ledger().assert_balanced();
}

#[test]
fn a_revocation_can_be_awaited() {
    let (cache, memory) = (counting(unlimited().reaper(true)), Mapping::new(1));
    let held = cache.hold(memory.all());
    block_on(held.clone().revoke(), || held.release_later()).unwrap();
    cache.ledger().assert_balanced();
}

#[test]
fn a_single_threaded_registrar_is_called_by_no_other_thread() {
    for is_stated in [true, false] {
        let (backend, threads) = Backend::counting().noting_threads();
        let stated =
            if is_stated { Constraints::new().single_thread() } else { Constraints::new() };
        let builder = unlimited().reaper(true).single_thread(!is_stated);
        let (cache, memory) =
            (builder.build(backend.stating(stated)).unwrap(), Mapping::for_buffers(4));
        (0..2).for_each(|index| _ = cache.use_once(memory.buffer(index)));
        let private = cache.hold_as(memory.buffer(2), Mode::Bypass);
        elsewhere(|| {
            cache.use_once(memory.buffer(0));
            expect_error(cache.try_hold(memory.buffer(3)), ErrorKind::InvalidRequest, &["single"]);
            drop(private);
            cache.invalidate(memory.buffer(1));
            cache.flush();
        });
        expect_error(
            cache.begin(memory.buffer(3), READ).wait(),
            ErrorKind::InvalidRequest,
            &["single"],
        );
        assert_eq!((cache.ledger().live_count(), cache.stats().dead.entries), (3, 3));
        cache.use_once(memory.buffer(3));
        assert_eq!(cache.ledger().live_count(), 1);
        cache.finish();
        assert_eq!(threads.elsewhere(), 0);
    }
}

#[test]
fn what_waits_for_its_thread_still_counts_against_the_budget() {
    let (backend, threads) = Backend::counting().noting_threads();
    let bound = unlimited().hard_max_regions(2).single_thread(true).build(backend).unwrap();
    let (free, memory) = (counting(quiet().budget(&bound.budget())), Mapping::for_buffers(4));
    bound.use_once(memory.buffer(0));
    let waiting = elsewhere(|| {
        free.use_once(memory.buffer(1));
        // The oldest cannot go, so the next does.
        let held = free.hold(memory.buffer(2));
        assert!(free.try_hold(memory.buffer(3)).unwrap_err().is_transient());
        (free.begin(memory.buffer(3), READ.wait_for_room()), held)
    });
    assert_eq!(bound.collect(), 1);
    drop(waiting.0.wait().unwrap());
    assert_eq!(threads.elsewhere(), 0);
}

#[test]
fn the_reaper_has_no_part_in_the_end_of_a_single_threaded_cache() {
    let (backend, threads) = Backend::counting().noting_threads();
    let cache = unlimited().reaper(true).single_thread(true).build(backend).unwrap();
    let (sibling, memory, ledger) =
        (counting(quiet().budget(&cache.budget())), Mapping::for_buffers(20_000), cache.ledger());
    (0..20_000).for_each(|index| _ = cache.use_once(memory.buffer(index)));
    let evict_late = |_| _ = ledger.live_count() < 20_000 && sibling.evict_one();
    under_load(1, evict_late, || drop(cache));
    ledger.assert_balanced();
    assert_eq!(threads.elsewhere(), 0);
}

#[test]
fn a_miss_does_not_empty_a_single_threaded_cache_for_room_that_it_will_not_get() {
    let bound = counting(unlimited().max_regions(100).single_thread(true));
    let (free, memory) = (counting(quiet().budget(&bound.budget())), Mapping::for_buffers(101));
    (0..100).for_each(|index| _ = bound.use_once(memory.buffer(index)));
    elsewhere(|| free.use_once(memory.buffer(100)));
    assert!((1..10).contains(&bound.collect()));
}

#[test]
fn a_cache_ends_only_after_what_a_sibling_has_taken_over_from_it() {
    let (gates, memory) = ([Gate::closed(), Gate::closed()], Mapping::for_buffers(3));
    let stalling = |gate| Backend::counting().stalling_deregister(gate);
    let sibling = unlimited().hard_max_regions(2).build(stalling(&gates[0])).unwrap();
    let cache = quiet().budget(&sibling.budget()).build(stalling(&gates[1])).unwrap();
    let (held, ledger) = (cache.hold(memory.buffer(0)), cache.ledger());
    thread::scope(|scope| {
        // It keeps the closing thread waiting.
        scope.spawn(|| drop(sibling.hold_as(memory.buffer(1), Mode::Bypass)));
        gates[0].await_arrivals(1);
        let closer = scope.spawn(|| {
            drop(cache);
            ledger.live_count()
        });
        eventually("it is closing", || !held.is_cached());
        held.release_later();
        scope.spawn(|| sibling.use_once(memory.buffer(2)));
        gates[1].await_arrivals(1);
        gates[0].open();
        gates[1].open_after_a_pause();
        assert_eq!(closer.join().unwrap(), 0);
    });
}

#[test]
fn a_second_closer_waits_for_what_was_postponed_too() {
    let (gates, memory) = ([Gate::closed(), Gate::closed()], Mapping::for_buffers(2));
    let (in_turn, calls) = (gates.clone(), AtomicUsize::new(0));
    let backend = Backend::counting().on_deregister(move || {
        in_turn[calls.fetch_add(1, SeqCst)].pass();
        Ok(())
    });
    let cache = unlimited().build(backend).unwrap();
    cache.use_once(memory.buffer(0));
    cache.hold_as(memory.buffer(1), Mode::Bypass).release_later();
    let close = || cache.close().map(|()| cache.ledger().live_count()).unwrap();
    thread::scope(|scope| {
        let first = scope.spawn(close);
        gates[0].await_arrivals(1);
        let second = scope.spawn(close);
        gates.iter().for_each(|gate| gate.open_after_a_pause());
        assert_eq!([first.join().unwrap(), second.join().unwrap()], [0, 0]);
    });
}
