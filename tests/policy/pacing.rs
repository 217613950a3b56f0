//! No request pays without bound for the work of others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::support::*;
use crate::{counting, unlimited};

/// A cache with a reaper, and how often the calling thread has run its `deregister`.
fn with_reaper(builder: pincache::Builder) -> (TestCache, Arc<AtomicUsize>) {
    let (here, count) = (thread::current().id(), Arc::new(AtomicUsize::new(0)));
    let counted = count.clone();
    let backend = Backend::counting().on_deregister(move || {
        counted.fetch_add((thread::current().id() == here).into(), SeqCst);
        Ok(())
    });
    (builder.reaper(true).build(backend).unwrap(), count)
}

#[test]
fn beside_a_reaper_a_miss_deregisters_only_what_it_overlaps() {
    let (cache, here) = with_reaper(unlimited());
    let memory = Mapping::for_buffers(200);
    let old: Vec<_> = (0..100).map(|index| cache.use_once(memory.buffer(index))).collect();
    cache.invalidate(memory.all());
    (100..200).for_each(|index| _ = cache.use_once(memory.buffer(index)));
    assert_eq!(here.load(SeqCst), 0);
    cache.use_once(memory.buffer(50));
    assert!(here.load(SeqCst) <= 1);
    eventually("the rest is reaped", || old.iter().all(|key| !cache.ledger().is_live(*key)));
    cache.finish();
}

#[test]
fn beside_a_reaper_a_miss_deregisters_only_what_it_needs_the_room_of() {
    let (cache, here) = with_reaper(unlimited().hard_max_regions(101));
    let memory = Mapping::for_buffers(102);
    let idle = cache.use_once(memory.buffer(100));
    (0..100).for_each(|index| _ = cache.use_once(memory.buffer(index)));
    cache.invalidate(memory.span(0, 200));
    cache.use_once(memory.buffer(101));
    assert!(here.load(SeqCst) <= 1 && cache.ledger().is_live(idle));
    cache.finish();
}

#[test]
fn a_flush_or_a_collection_lets_go_of_the_lock_as_it_goes() {
    for invalidates in [false, true] {
        let (gate, memory) = (Gate::closed(), Mapping::for_buffers(5001));
        let cache = unlimited().build(Backend::counting().stalling_deregister(&gate)).unwrap();
        (0..5000).for_each(|index| _ = cache.use_once(memory.buffer(index)));
        invalidates.then(|| cache.invalidate(memory.all()));
        thread::scope(|scope| {
            let first = scope.spawn(|| if invalidates { cache.collect() } else { cache.flush() });
            gate.await_arrivals(1);
            let second = scope.spawn(|| cache.flush());
            // It would find nothing to do if the first had taken everything at once.
            gate.await_arrivals(2);
            gate.open();
            assert_eq!(first.join().unwrap() + second.join().unwrap(), 5000);
        });
        cache.finish();
    }
}

#[test]
fn an_eviction_after_every_entry_was_used_again_still_finds_one() {
    let (cache, memory) = (counting(unlimited().max_regions(20_000)), Mapping::for_buffers(20_100));
    for _pass in 0..2 {
        (0..20_000).for_each(|index| _ = cache.use_once(memory.buffer(index)));
    }
    (20_000..20_100).for_each(|index| _ = cache.warm(memory.buffer(index)));
    assert_eq!((cache.stats().evictions, cache.ledger().live_count()), (100, 20_000));
}

#[test]
fn a_large_request_is_not_starved_by_small_ones_that_take_its_room() {
    let backend = Backend::counting().on_deregister(|| {
        thread::sleep(Duration::from_micros(20));
        Ok(())
    });
    let cache = unlimited().max_bytes(pages(1024)).build(backend).unwrap();
    let (small, large, is_served) =
        (Mapping::for_buffers(30_000), Mapping::new(768), AtomicBool::new(false));
    (0..1024).for_each(|index| _ = cache.use_once(small.buffer(index)));
    thread::scope(|scope| {
        scope.spawn(|| {
            cache.use_once(large.all());
            is_served.store(true, SeqCst);
        });
        eventually("it begins", || cache.stats().evictions > 0);
        let mut misses = (1024..30_000).inspect(|index| _ = cache.use_once(small.buffer(*index)));
        assert!(misses.any(|_| is_served.load(SeqCst)), "it waited for all of them");
    });
}
