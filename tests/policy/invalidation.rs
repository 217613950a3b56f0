//! `invalidate`, and the calls that give registrations back.

use pincache::{Access, EntryStatus, Region};

use crate::support::*;
use crate::{counting, statuses, unlimited};

#[test]
fn one_shared_byte_invalidates_and_a_touching_range_does_not() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(6));
    let buffer = memory.span(1, 4);
    let serial = cache.warm(buffer);
    for harmless in [memory.span(0, 1), memory.span(5, 1), Region::new(buffer.addr() + 1, 0)] {
        cache.invalidate(harmless);
        assert_eq!(cache.use_once(buffer), serial, "{harmless}");
    }
    for addr in [buffer.addr(), buffer.addr() + pages(2), buffer.end() - 1] {
        let serial = cache.warm(buffer);
        cache.invalidate(Region::new(addr, 1));
        assert_ne!(cache.use_once(buffer), serial);
    }
    cache.finish();
}

#[test]
fn a_range_up_to_or_past_the_end_of_memory_invalidates_all_that_it_covers() {
    let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(50));
    for start in [0, memory.all().addr()] {
        (0..50).for_each(|index| drop(cache.hold(memory.buffer(index))));
        cache.invalidate(Region::new(start, usize::MAX));
        assert_eq!(cache.collect(), 50);
    }
}

#[test]
fn every_overlapping_entry_is_invalidated() {
    let (cache, memory) = (counting(unlimited().merge(false)), Mapping::new(64));
    (0..32).for_each(|first| drop(cache.hold(memory.span(first, 32))));
    cache.invalidate(memory.span(31, 1));
    assert_eq!(cache.collect(), 32);
}

#[test]
fn invalidation_leaves_the_backend_call_to_collect_or_the_next_miss() {
    let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(2));
    cache.use_once(memory.buffer(0));
    cache.invalidate(memory.buffer(0));
    cache.invalidate(memory.buffer(0));
    assert!(cache.ledger().is_live(1));
    assert_eq!(statuses(&cache, memory.buffer(0)), [EntryStatus::Dead]);
    assert_eq!([cache.collect(), cache.collect()], [1, 0]);

    cache.use_once(memory.buffer(0));
    cache.invalidate(memory.buffer(0));
    cache.use_once(memory.buffer(1));
    assert!(!cache.ledger().is_live(2));
    cache.finish();
}

#[test]
fn an_invalidated_entry_stays_registered_until_its_last_holder_lets_go() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let mut holders: Vec<_> = (0..100).map(|_| cache.hold(memory.all())).collect();
    cache.invalidate(memory.all());
    assert_eq!(cache.use_once(memory.all()), 2);
    while let Some(holder) = holders.pop() {
        cache.collect();
        cache.flush();
        assert!(cache.ledger().is_live(holder.handle().serial));
    }
    cache.collect();
    cache.ledger().assert_balanced();
}

#[test]
fn evict_one_and_flush_take_only_idle_entries() {
    let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(5));
    assert!(!cache.evict_one());
    let held = cache.hold(memory.buffer(0));
    (1..5).for_each(|index| drop(cache.hold(memory.buffer(index))));
    assert!(cache.evict_one());
    assert!(!cache.ledger().is_live(2), "the oldest idle entry goes first");
    assert_eq!(cache.flush(), 3);
    assert!(!cache.evict_one());
    assert!(cache.find(memory.buffer(0), Access::LOCAL_READ).is_some());
    drop(held);
    assert!(cache.evict_one());
    cache.ledger().assert_balanced();
}
