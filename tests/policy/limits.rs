//! Soft limits evict or stop caching; hard limits refuse.

use pincache::{Access, Builder, EntryStatus, ErrorKind, Mode};

use crate::support::*;
use crate::{counting, expect_error, quiet, statuses, unlimited};

fn soft_limits(buffers: usize) -> [Builder; 2] {
    [unlimited().max_regions(buffers), quiet().max_bytes(pages(buffers))]
}

fn hard_limits(buffers: usize) -> [(Builder, &'static str); 2] {
    [
        (quiet().hard_max_regions(buffers), "hard_max_regions"),
        (quiet().hard_max_bytes(pages(buffers)), "hard_max_bytes"),
    ]
}

#[test]
fn every_limit_evicts_the_oldest_to_make_room() {
    for builder in soft_limits(4).into_iter().chain(hard_limits(4).map(|(builder, _)| builder)) {
        let (cache, memory) = (counting(builder), Mapping::for_buffers(32));
        for index in 0..32 {
            cache.warm(memory.buffer(index));
            assert_eq!(cache.ledger().live_count(), 4.min(index + 1));
        }
        let live: Vec<_> = cache.ledger().live().iter().map(|record| record.serial).collect();
        assert_eq!(live, [29, 30, 31, 32]);
        cache.finish();
    }
}

#[test]
fn past_a_soft_limit_that_is_all_held_requests_are_uncached() {
    for builder in soft_limits(1) {
        let (cache, memory) = (counting(builder), Mapping::for_buffers(2));
        let (a, b) = (cache.hold(memory.buffer(0)), cache.hold(memory.buffer(1)));
        assert_eq!(statuses(&cache, memory.buffer(1)), [EntryStatus::Uncached]);
        drop(b);
        assert_eq!([1, 2].map(|serial| cache.ledger().is_live(serial)), [true, false]);
        drop(a);
        assert_eq!(cache.use_once(memory.buffer(0)), 1);
        cache.finish();
    }
}

#[test]
fn past_a_hard_limit_that_is_all_held_requests_are_refused() {
    for (builder, name) in hard_limits(1) {
        let (cache, memory) = (counting(builder), Mapping::for_buffers(2));
        let held = cache.hold(memory.buffer(0));
        for mode in [Mode::Cached, Mode::Bypass, Mode::Persistent] {
            let refused = cache.request(memory.buffer(1), Access::LOCAL_READ, mode);
            expect_error(refused, ErrorKind::Exhausted, &[name]);
        }
        assert_eq!(cache.use_once(memory.buffer(0)), 1, "a hit needs no room");
        assert_eq!(cache.ledger().calls(), 1);
        drop(held);
        cache.warm(memory.buffer(1));
        cache.finish();
    }
}

#[test]
fn a_request_larger_than_the_limit_does_not_empty_the_cache() {
    let (small, large) = (Mapping::new(1), Mapping::new(5));
    let soft = counting(quiet().max_bytes(pages(4)));
    soft.warm(small.all());
    assert_ne!(soft.use_once(large.all()), soft.use_once(large.all()));
    assert_eq!(soft.use_once(small.all()), 1);

    let hard = counting(quiet().hard_max_bytes(pages(4)));
    hard.warm(small.all());
    expect_error(hard.try_hold(large.all()), ErrorKind::Exhausted, &["hard_max_bytes"]);
    assert_eq!(hard.use_once(small.all()), 1);
}

#[test]
fn a_large_request_evicts_as_many_as_it_needs() {
    let cache = counting(quiet().max_bytes(pages(8)));
    let (small, large) = (Mapping::for_buffers(8), Mapping::new(5));
    (0..8).for_each(|index| drop(cache.hold(small.buffer(index))));
    cache.warm(large.all());
    assert_eq!(cache.ledger().books().live_bytes, pages(8));
}

#[test]
fn dead_entries_count_until_they_are_deregistered() {
    for (builder, _) in hard_limits(1) {
        let (cache, memory) = (counting(builder), Mapping::new(1));
        let dead = cache.hold(memory.all());
        cache.invalidate(memory.all());
        expect_error(cache.try_hold(memory.all()), ErrorKind::Exhausted, &[]);
        drop(dead);
        cache.warm(memory.all());
        cache.invalidate(memory.all());
        cache.warm(memory.all());
        assert_eq!(cache.ledger().books().peak_keys, 1);
    }
}

#[test]
fn hard_limits_hold_against_concurrent_misses() {
    isolated(|| {
        for (builder, _) in hard_limits(3) {
            let gate = Gate::closed();
            let backend = Backend::counting().stalling_register(&gate);
            let (cache, memory) = (builder.build(backend).unwrap(), Mapping::for_buffers(8));
            let results = std::thread::scope(|scope| {
                scope.spawn(|| {
                    gate.await_arrivals(3);
                    gate.open_after_a_pause();
                });
                in_parallel(8, |index| cache.try_hold(memory.buffer(index)))
            });
            assert_eq!(results.iter().flatten().count(), 3);
            assert_eq!(cache.ledger().calls(), 3);
            drop(results);
            cache.finish();
        }
    });
}

#[test]
fn max_idle_regions_bounds_idle_entries_and_not_held_ones() {
    let (cache, memory) = (counting(unlimited().max_idle_regions(3)), Mapping::for_buffers(20));
    for index in 0..10 {
        cache.warm(memory.buffer(index));
        assert_eq!(cache.ledger().live_count(), 3.min(index + 1));
    }
    let held: Vec<_> = (10..20).map(|index| cache.hold(memory.buffer(index))).collect();
    assert_eq!(cache.stats().held.entries, 10);
    drop(held);
    assert_eq!(cache.stats().idle.entries, 3);
    assert_eq!(cache.ledger().live_count(), 3);
    cache.finish();
}

#[test]
fn a_soft_limit_of_zero_caches_nothing() {
    for builder in soft_limits(0).into_iter().chain([unlimited().max_idle_regions(0)]) {
        let (cache, memory) = (counting(builder), Mapping::new(1));
        cache.use_once(memory.all());
        cache.ledger().assert_balanced();
    }
}

#[test]
fn an_error_tells_full_for_now_from_can_never_fit() {
    use std::io::ErrorKind::{InvalidInput, OutOfMemory, WouldBlock};
    let (cache, memory) = (counting(quiet().hard_max_bytes(pages(4))), Mapping::new(8));
    let _held = cache.hold(memory.span(0, 3));
    for (region, kind) in [
        (memory.span(3, 2), WouldBlock),
        (memory.span(3, 5), OutOfMemory),
        (memory.span(3, 0), InvalidInput),
    ] {
        let error = cache.try_hold(region).unwrap_err();
        assert_eq!(error.is_transient(), kind == WouldBlock, "{error}");
        let (message, converted) = (error.to_string(), std::io::Error::from(error));
        assert_eq!((converted.kind(), converted.to_string()), (kind, message));
        assert!(converted.downcast::<pincache::Error>().is_ok());
    }
    let keyless = crate::unlimited().build(Backend::counting().with_keys(0)).unwrap();
    assert!(!keyless.try_hold(memory.all()).unwrap_err().is_transient());
}

#[test]
fn a_large_message_is_not_cached_and_pushes_nothing_out() {
    let cache = counting(unlimited().max_bytes(pages(4)).max_entry_bytes(pages(2)));
    let (small, large) = (Mapping::for_buffers(4), Mapping::new(4));
    let first = cache.use_once(small.buffer(0));
    let held = cache.hold(large.all());
    assert_eq!(cache.use_once(large.span(1, 1)), held.handle().serial, "it is shared while held");
    (1..4).for_each(|index| _ = cache.warm(small.buffer(index)));
    drop(held);
    assert_eq!((cache.use_once(small.buffer(0)), cache.ledger().live_count()), (first, 4));

    cache.use_once(large.span(0, 2));
    assert_eq!(
        cache.hold(large.span(1, 2)).region(),
        large.span(1, 2),
        "a merge would be too large"
    );
}

#[test]
fn a_pin_that_failed_to_deregister_counts_until_its_cache_has_gone() {
    let backend = Backend::counting().on_deregister(|| crate::os_error(libc::EEXIST));
    let (leaky, memory) =
        (unlimited().hard_max_bytes(pages(4)).build(backend).unwrap(), Mapping::new(16));
    let sibling = counting(crate::quiet().budget(&leaky.budget()));
    leaky.use_once(memory.span(0, 3));
    leaky.flush();
    assert_eq!(leaky.stats().leaked_bytes, pages(3) as u64);
    let idle = sibling.use_once(memory.span(4, 1));
    let error = expect_error(
        sibling.try_hold(memory.span(8, 2)),
        ErrorKind::Exhausted,
        &["failed to deregister 1"],
    );
    assert!(!error.is_transient() && sibling.ledger().is_live(idle));
    drop(leaky);
    sibling.use_once(memory.span(8, 4));
}
