//! Joining a request with the entries that it overlaps, within bounds.

use pincache::Access;

use crate::support::*;
use crate::{counting, covers, os_error, quiet, unlimited};

#[test]
fn sliding_windows_cost_linear_work_and_then_only_hit() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1001));
    let slide = || (0..1000).for_each(|first| drop(cache.hold(memory.span(first, 2))));
    slide();
    let registered = cache.ledger().books().registered_bytes / page_size();
    assert!(registered <= 8000, "{registered} pages");
    let calls = cache.ledger().calls();
    slide();
    assert_eq!(cache.ledger().calls(), calls);
    cache.finish();
}

#[test]
fn a_growing_buffer_does_not_pile_up_entries() {
    for merge in [true, false] {
        let (cache, memory) = (counting(unlimited().merge(merge)), Mapping::new(256));
        for length in 1..=256 {
            cache.use_once(memory.span(0, length));
        }
        let pinned = cache.ledger().books().live_bytes / page_size();
        assert!(pinned <= 512, "{pinned} pages with merge: {merge}");
        cache.finish();
    }
}

#[test]
fn a_request_that_bridges_two_entries_leaves_one() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(6));
    cache.use_once(memory.span(0, 2));
    cache.use_once(memory.span(4, 2));
    assert_eq!(cache.hold(memory.span(1, 4)).region(), memory.all());
    cache.collect();
    assert_eq!(cache.ledger().live_count(), 1);
    assert_eq!(cache.stats().merges, 1);
    cache.finish();
}

#[test]
fn a_held_source_of_a_merge_stays_registered() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(3));
    let source = cache.hold(memory.span(0, 2));
    assert_eq!(cache.hold(memory.span(1, 2)).region(), memory.all());
    cache.flush();
    assert!(cache.ledger().is_live(source.handle().serial));
    drop(source);
    cache.finish();
}

#[test]
fn when_the_merged_range_is_refused_the_exact_one_succeeds() {
    for errno in [libc::EFAULT, libc::EINVAL, libc::ENOMEM] {
        let backend = Backend::counting().on_register(move |request| {
            if request.region().len() > pages(2) { os_error(errno) } else { Ok(()) }
        });
        let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::new(3));
        cache.use_once(memory.span(0, 2));
        assert_eq!(cache.hold(memory.span(1, 2)).region(), memory.span(1, 2));
        assert!(cache.ledger().calls() > 2, "no merge was tried");
        assert!(cache.ledger().is_live(1) || errno == libc::ENOMEM);
        cache.finish();
    }
}

#[test]
fn a_merge_never_exceeds_a_hard_limit_that_the_exact_range_fits() {
    let (cache, memory) = (counting(quiet().hard_max_bytes(pages(4))), Mapping::new(3));
    let held = cache.hold(memory.span(0, 2));
    assert_eq!(cache.hold(memory.span(1, 2)).region(), memory.span(1, 2));
    drop(held);
    cache.finish();
}

#[test]
fn a_small_request_does_not_drag_in_a_large_entry() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(101));
    let large = cache.use_once(memory.span(0, 100));
    assert!(cache.hold(memory.span(99, 2)).region().len() <= pages(8));
    assert!(cache.hold_with(memory.span(5, 1), Access::LOCAL_WRITE).region().len() <= pages(4));
    assert_eq!(cache.use_once(memory.span(0, 100)), large);
}

#[test]
fn dead_entries_and_gaps_are_not_merged() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(8));
    let dead = cache.hold(memory.span(0, 3));
    cache.invalidate(memory.span(0, 1));
    cache.use_once(memory.span(6, 2));
    assert_eq!(cache.hold(memory.span(2, 3)).region(), memory.span(2, 3));
    drop(dead);
}

#[test]
fn no_page_gains_a_remote_right_that_nobody_asked_for() {
    for remote_first in [true, false] {
        let (cache, memory) = (counting(unlimited()), Mapping::new(3));
        let exposed = memory.span(0, 2);
        let mut requests =
            [(exposed, Access::REMOTE_READ), (memory.span(1, 2), Access::LOCAL_WRITE)];
        if !remote_first {
            requests.reverse();
        }
        let _held = requests.map(|(region, access)| cache.hold_with(region, access));
        for record in cache.ledger().live() {
            assert!(!record.access.contains(Access::REMOTE_READ) || covers(exposed, record.region));
        }
    }
}

#[test]
fn with_merging_off_each_miss_registers_its_own_pages() {
    let (cache, memory) = (counting(unlimited().merge(false)), Mapping::new(3));
    let first = cache.use_once(memory.span(0, 2));
    assert_eq!(cache.hold(memory.span(1, 2)).region(), memory.span(1, 2));
    assert_eq!(cache.use_once(memory.span(0, 2)), first);
    assert_eq!(cache.stats().merges, 0);
}

#[test]
fn a_source_invalidated_during_the_merge_takes_the_merged_entry_with_it() {
    isolated(|| {
        let gate = Gate::closed();
        let stall = gate.clone();
        let backend = Backend::counting().on_register(move |request| {
            if request.region().len() == pages(3) {
                stall.pass();
            }
            Ok(())
        });
        let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::new(3));
        cache.use_once(memory.span(0, 2));
        std::thread::scope(|scope| {
            scope.spawn(|| cache.use_once(memory.span(1, 2)));
            gate.await_arrivals(1);
            cache.invalidate(memory.span(0, 1));
            gate.open();
        });
        assert!(cache.find(memory.span(0, 1), Access::LOCAL_READ).is_none());
        cache.finish();
    });
}

#[test]
fn a_merged_range_that_could_not_be_cached_is_not_pinned() {
    let cache = counting(quiet().max_bytes(pages(8)).hard_max_bytes(pages(12)));
    let memory = Mapping::new(7);
    let _held = cache.hold(memory.span(0, 5));
    cache.warm(memory.span(4, 3));
    assert_eq!(cache.ledger().books().registered_bytes, pages(5 + 3));
}
