//! Joining a request with the entries that it overlaps, within bounds.

use pincache::{Access, Region};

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

#[test]
fn chunks_that_meet_in_one_page_are_pinned_once() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(16 * 64 + 1));
    let chunk = |index| Region::new(memory.all().addr() + 16 + index * pages(64), pages(64));
    let _in_flight: Vec<_> = (0..16).map(|index| cache.hold(chunk(index))).collect();
    assert_eq!(cache.ledger().books().registered_bytes, pages(16 * 65));
}

/// Uses each piece of an array in turn, and tells how many registrations that took.
fn pass_over(cache: &TestCache, array: Region, piece: usize, backwards: bool) -> u64 {
    let (before, count) = (cache.ledger().books().registrations, array.len() / piece);
    for index in (0..count).map(|index| if backwards { count - 1 - index } else { index }) {
        cache.use_once(Region::new(array.addr() + index * piece, piece));
    }
    cache.ledger().books().registrations - before
}

#[test]
fn when_keys_run_short_adjacent_pieces_coalesce_at_amortised_cost() {
    let memory = Mapping::new(8192);
    for (piece, backwards) in [(pages(2), false), (pages(2), true), (7000, false)] {
        for by_registrar in [true, false] {
            let cache = match by_registrar {
                true => unlimited().build(Backend::counting().with_keys(32)).unwrap(),
                false => counting(unlimited().hard_max_regions(32)),
            };
            let passes = [(); 3].map(|()| pass_over(&cache, memory.all(), piece, backwards));
            assert_eq!(passes[2], 0, "{passes:?}");
            let pinned = cache.ledger().books().registered_bytes / memory.all().len();
            assert!(pinned <= 16, "each byte was pinned {pinned} times");
            cache.finish();
        }
    }
}

#[test]
fn nothing_coalesces_with_keys_to_spare_or_with_merging_off() {
    let memory = Mapping::new(200);
    for builder in [unlimited(), unlimited().max_regions(32).merge(false)] {
        let cache = counting(builder);
        pass_over(&cache, memory.all(), pages(2), false);
        assert_eq!(cache.ledger().books().registered_bytes, memory.all().len());
    }
}

#[test]
fn a_registrar_that_refuses_coalesced_entries_is_seldom_asked_again() {
    let backend = Backend::counting().on_register(|request| {
        if request.region().len() > pages(2) { os_error(libc::EINVAL) } else { Ok(()) }
    });
    let (cache, memory) = (unlimited().max_regions(32).build(backend).unwrap(), Mapping::new(1000));
    assert_eq!(pass_over(&cache, memory.all(), pages(2), false), 500);
    assert!((501..505).contains(&cache.ledger().calls()));
}

#[test]
fn rounding_to_pages_does_not_take_a_request_past_the_devices_limit() {
    const LIMIT: usize = 4 << 20;
    let backend = Backend::counting().on_register(|request| {
        if request.region().len() > LIMIT { os_error(libc::EFAULT) } else { Ok(()) }
    });
    let (cache, memory) =
        (unlimited().build(backend).unwrap(), Mapping::new(LIMIT / page_size() + 1));
    let buffer = Region::new(memory.all().addr() + 16, LIMIT);
    let key = cache.warm(buffer);
    assert_eq!(cache.hold(buffer).region(), buffer);
    cache.invalidate(memory.span(0, 1));
    assert_ne!(cache.use_once(buffer), key);
    let calls = cache.ledger().calls();
    assert!(cache.try_hold(Region::new(buffer.addr(), LIMIT + 1)).is_err());
    assert_eq!(
        cache.ledger().calls(),
        calls + 1,
        "a range that is too long itself was tried twice"
    );
}

#[test]
fn a_coalescing_that_fails_leaves_held_entries_in_service() {
    let (cache, memory) = (counting(unlimited().hard_max_regions(8)), Mapping::new(9));
    let held: Vec<_> = (0..8).map(|page| cache.hold(memory.span(page, 1))).collect();
    assert!(cache.try_hold(memory.span(8, 1)).is_err());
    assert_eq!(cache.use_once(memory.span(0, 1)), held[0].handle().serial);
}

/// Revoking one buffer's key would have to wait for the holders of all the others.
#[test]
fn pieces_with_remote_rights_do_not_coalesce() {
    let (cache, memory) = (counting(unlimited().max_regions(8)), Mapping::new(40));
    for piece in (0..40).map(|page| memory.span(page, 1)) {
        assert_eq!(cache.hold_with(piece, Access::REMOTE_READ).region(), piece);
    }
}

#[test]
fn a_shortage_that_has_passed_coalesces_nothing() {
    let calls = std::sync::atomic::AtomicUsize::new(0);
    let backend = Backend::counting().on_register(move |_| {
        if calls.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 20 {
            os_error(libc::ENOMEM)
        } else {
            Ok(())
        }
    });
    let (cache, apart, adjacent) =
        (unlimited().build(backend).unwrap(), Mapping::for_buffers(30), Mapping::new(100));
    (0..30).for_each(|index| _ = cache.use_once(apart.buffer(index)));
    pass_over(&cache, adjacent.all(), pages(1), false);
    assert_eq!(cache.stats().merges, 0);
}
