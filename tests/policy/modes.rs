//! Bypass and persistent requests, and a cache that leaves nothing pinned.

use pincache::{Access, EntryStatus, Mode};

use crate::support::*;
use crate::{counting, statuses, unlimited};

#[test]
fn bypass_registers_just_these_pages_and_rights() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(4));
    let cached = cache.hold_with(memory.all(), Access::LOCAL_WRITE).handle().serial;
    let bypass = cache.hold_as(memory.span(1, 2), Mode::Bypass);
    assert_ne!(bypass.handle().serial, cached);
    assert_eq!((bypass.region(), bypass.access()), (memory.span(1, 2), Access::LOCAL_READ));
    drop(bypass);
    assert_eq!(cache.ledger().live_count(), 1);
    assert_eq!(cache.use_once(memory.all()), cached);
}

#[test]
fn bypass_is_never_shared_and_ends_at_release() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let first = cache.hold_as(memory.all(), Mode::Bypass);
    assert_eq!(statuses(&cache, memory.all()), [EntryStatus::Uncached]);
    assert!(cache.find(memory.all(), Access::LOCAL_READ).is_none());
    let second = cache.hold_as(memory.all(), Mode::Bypass);
    assert_eq!([second.handle().serial, cache.use_once(memory.all())], [2, 3]);
    drop(first);
    assert_eq!([1, 2, 3].map(|serial| cache.ledger().is_live(serial)), [false, true, true]);
    drop(second);
    cache.finish();
}

#[test]
fn persistent_always_registers_anew_and_leaves_the_cached_entry() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let cached = cache.warm(memory.all());
    let held = [(); 2].map(|()| cache.hold_as(memory.all(), Mode::Persistent));
    assert_eq!(held.each_ref().map(|held| held.handle().serial), [2, 3]);
    drop(held);
    assert_eq!(cache.ledger().live_count(), 1);
    assert_eq!(cache.use_once(memory.all()), cached);
}

#[test]
fn persistent_is_shared_while_held_and_ends_at_the_last_release() {
    for leave_pinned in [true, false] {
        let (cache, memory) = (counting(unlimited().leave_pinned(leave_pinned)), Mapping::new(4));
        let owner = cache.hold_as(memory.all(), Mode::Persistent);
        let sharer = cache.hold(memory.span(1, 1));
        let finder = cache.find(memory.span(2, 2), Access::LOCAL_READ).unwrap();
        assert_eq!(cache.ledger().calls(), 1);
        drop((owner, sharer));
        assert!(cache.ledger().is_live(finder.handle().serial));
        drop(finder);
        cache.ledger().assert_balanced();
    }
}

#[test]
fn an_invalidated_persistent_entry_is_no_longer_shared() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let owner = cache.hold_as(memory.all(), Mode::Persistent);
    cache.invalidate(memory.all());
    assert_ne!(cache.use_once(memory.all()), owner.handle().serial);
    assert!(cache.ledger().is_live(owner.handle().serial));
    drop(owner);
    cache.finish();
}

#[test]
fn without_leave_pinned_only_requests_that_overlap_in_time_share() {
    let (cache, memory) = (counting(unlimited().leave_pinned(false)), Mapping::new(1));
    let first = cache.hold(memory.all());
    assert_eq!(cache.use_once(memory.all()), first.handle().serial);
    assert!(cache.ledger().is_live(first.handle().serial));
    drop(first);
    cache.ledger().assert_balanced();
    assert_eq!(cache.use_once(memory.all()), 2);
    cache.ledger().assert_balanced();
}
