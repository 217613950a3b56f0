//! Ordinary requests, `find`, guards, and bad ranges.

use pincache::{Access, Cache, ErrorKind, Memory, Mode, Region, Registration};

use crate::support::*;
use crate::{counting, covers, expect_error, os_error, unlimited};

#[test]
fn a_repeated_use_and_any_part_of_it_are_hits() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(8));
    let serial = cache.warm(memory.all());
    let last_byte = Region::new(memory.all().end() - 1, 1);
    for part in [memory.span(0, 1), memory.span(3, 2), memory.span(7, 1), last_byte] {
        assert_eq!(cache.use_once(part), serial);
    }
    assert_eq!(cache.ledger().calls(), 1);
    cache.finish();
}

#[test]
fn one_byte_beyond_an_entry_is_a_miss() {
    let memory = Mapping::new(4);
    let middle = memory.span(1, 2);
    for addr in [middle.addr() - 1, middle.addr() + 1] {
        let cache = counting(unlimited());
        let serial = cache.warm(middle);
        let shifted = Region::new(addr, middle.len());
        let held = cache.hold(shifted);
        assert_ne!(held.handle().serial, serial);
        assert!(covers(held.region(), shifted));
    }
}

#[test]
fn the_backend_is_asked_for_whole_pages_of_host_memory() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(4));
    let across_a_boundary = Region::new(memory.span(2, 1).addr() - 1, 2);
    let held = cache.hold(across_a_boundary);
    let record = cache.ledger().live()[0];
    assert_eq!((record.region, record.memory), (memory.span(1, 2), Memory::Host));
    assert_eq!(held.region(), record.region);
}

#[test]
fn two_small_buffers_on_one_page_share_a_registration() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let buffers = [16, 2000].map(|offset| Region::new(memory.all().addr() + offset, 100));
    let held = buffers.map(|buffer| cache.hold(buffer));
    assert!(covers(held[0].region(), buffers[0]) && covers(held[1].region(), buffers[1]));
    assert_eq!(cache.ledger().calls(), 1);
}

#[test]
fn regions_of_every_size_and_alignment_are_found_at_both_ends() {
    let memory = Mapping::new(1 << 20);
    let cache = counting(unlimited());
    for order in 0..19 {
        for first in [0, 1, (1 << order) - 1, 511] {
            let region = memory.span(first, (1 << order) + order % 2);
            let serial = cache.warm(region);
            assert_eq!(cache.use_once(Region::new(region.addr(), 1)), serial);
            assert_eq!(cache.use_once(Region::new(region.end() - 1, 1)), serial);
            cache.invalidate(Region::new(region.end() - 1, 1));
            assert!(cache.find(Region::new(region.addr(), 1), Access::LOCAL_READ).is_none());
        }
    }
    cache.finish();
}

#[test]
fn borrowing_requests_cover_every_element() {
    let cache = counting(unlimited());
    let mut words = vec![0_u64; 3000];
    let whole = Region::of(&words);
    assert_eq!(whole.len(), 24_000);
    assert!(covers(cache.register(&words, Access::LOCAL_READ).unwrap().region(), whole));

    let mut writable = cache.register_mut(&mut words, Access::LOCAL_WRITE).unwrap();
    writable[2999] = 7;
    assert!(covers(writable.registration().region(), whole));
    assert!(writable.registration().access().contains(Access::LOCAL_WRITE));
    drop(writable);
    assert_eq!(words[2999], 7);
    cache.finish();
}

#[test]
fn a_borrowing_request_takes_any_mode_but_no_remote_right() {
    let (cache, buffer) = (counting(unlimited()), [0_u8; 64]);
    for (mode, shared, kept) in
        [(Mode::Bypass, false, 0), (Mode::Persistent, true, 0), (Mode::Cached, true, 1)]
    {
        let remote = cache.register_with(&buffer, Access::REMOTE_READ, mode);
        expect_error(remote, ErrorKind::InvalidRequest, &["remote"]);
        let held = cache.register_with(&buffer, Access::LOCAL_READ, mode).unwrap();
        assert_eq!(cache.find(Region::of(&buffer), Access::LOCAL_READ).is_some(), shared);
        drop(held);
        assert_eq!(cache.ledger().live_count(), kept);
    }
}

#[test]
fn find_holds_what_is_there_and_never_registers() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(4));
    assert!(cache.find(memory.span(0, 2), Access::LOCAL_READ).is_none());
    let serial = cache.use_once(memory.span(0, 2));
    assert!(cache.find(memory.span(1, 2), Access::LOCAL_READ).is_none());
    assert!(cache.find(memory.span(0, 2), Access::LOCAL_WRITE).is_none());

    let found = cache.find(memory.span(1, 1), Access::LOCAL_READ).unwrap();
    assert_eq!(found.handle().serial, serial);
    assert_eq!(cache.flush(), 0);
    assert_eq!(cache.ledger().calls(), 1);
    drop(found);
    cache.finish();
}

#[test]
fn empty_and_wrapping_ranges_are_refused_and_change_nothing() {
    let (cache, memory) = (counting(unlimited().max_regions(1)), Mapping::new(1));
    let serial = cache.warm(memory.all());
    let addr = memory.all().addr();
    let cases = [
        (Region::new(addr, 0), "zero"),
        (Region::new(addr + 1, 0), "zero"),
        (Region::new(addr, usize::MAX), "wraps"),
        (Region::new(usize::MAX - 10, 100), "wraps"),
        // This one wraps only when it is rounded up to a page.
        (Region::new(usize::MAX - 10, 5), "wraps"),
    ];
    for (region, cause) in cases {
        for mode in [Mode::Cached, Mode::Bypass, Mode::Persistent] {
            let result = cache.request(region, Access::LOCAL_READ, mode);
            expect_error(result, ErrorKind::InvalidRequest, &[cause]);
        }
        assert!(cache.find(region, Access::LOCAL_READ).is_none());
    }
    expect_error(cache.register::<u8>(&[], Access::LOCAL_READ), ErrorKind::InvalidRequest, &[]);
    expect_error(cache.register(&[(); 9], Access::LOCAL_READ), ErrorKind::InvalidRequest, &[]);
    assert_eq!(cache.use_once(memory.all()), serial);
    assert_eq!(cache.ledger().calls(), 1);
}

#[test]
fn a_rejected_range_costs_a_full_cache_at_most_the_room_that_it_asked_for() {
    let memory = Mapping::for_buffers(3);
    let bad = memory.buffer(2);
    let backend = Backend::counting().on_register(move |request| {
        if request.region() == bad { os_error(libc::EINVAL) } else { Ok(()) }
    });
    let cache = unlimited().max_regions(2).build(backend).unwrap();
    let serials = [0, 1].map(|index| cache.warm(memory.buffer(index)));

    // Limits hold at every instant, so room is made before the backend is asked.
    for calls in 3..6 {
        let error = expect_error(cache.try_hold(bad), ErrorKind::Backend, &["Invalid argument"]);
        assert_eq!(error.raw_os_error(), Some(libc::EINVAL));
        assert_eq!(cache.ledger().calls(), calls, "only exhaustion is retried");
        assert!(cache.ledger().is_live(serials[1]));
    }
    cache.finish();
}

#[test]
fn guards_can_be_released_on_another_thread_in_any_number() {
    let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(100));
    let take_all = || (0..1000).map(|index| cache.hold(memory.buffer(index % 100))).collect();
    // The thread that took the holds is gone by the time they are released.
    let mut held: Vec<Held> = in_parallel(1, |_| take_all()).remove(0);
    assert_eq!(cache.ledger().calls(), 100);
    held.truncate(100);
    assert_eq!(cache.flush(), 0);
    std::thread::spawn(move || drop(held)).join().unwrap();
    assert_eq!(cache.flush(), 100);
    cache.finish();
}

#[test]
fn a_guard_survives_as_a_raw_pointer() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let raw: Vec<_> = (0..200).map(|_| cache.hold(memory.all()).into_raw()).collect();
    for pointer in raw {
        assert_eq!(cache.flush(), 0);
        // SAFETY: the pointer came from `into_raw` and is used once.
        let held: Held = unsafe { Registration::from_raw(pointer) };
        assert_eq!((held.handle().serial, held.region()), (1, memory.all()));
    }
    assert_eq!(cache.flush(), 1);
}

#[test]
fn clones_are_one_cache_and_everything_crosses_threads() {
    fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(
        Cache<Backend>,
        Held,
        pincache::Error,
        pincache::Budget,
        pincache::Revocation,
    )>();

    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let serial = cache.clone().use_once(memory.all());
    assert_eq!(cache.use_once(memory.all()), serial);
}
