//! What a request can say: an argument, exactness, and that it waits for room.

use std::sync::{Arc, Mutex};
use std::thread;

use pincache::{Access, ErrorKind, Mode, Options, Region};

use crate::support::*;
use crate::{counting, expect_error, unlimited};

#[test]
fn the_argument_reaches_the_registrar_and_does_not_keep_a_request_from_hitting() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let backend = Backend::counting().on_register(move |request| {
        noted.lock().unwrap().push(request.argument());
        Ok(())
    });
    let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::for_buffers(3));
    drop(cache.acquire(memory.buffer(0), READ.argument(7)).unwrap());
    drop(cache.acquire(memory.buffer(0), READ.argument(8)).unwrap());
    drop(cache.begin(memory.buffer(1), READ.argument(9)).wait().unwrap());
    cache.use_once(memory.buffer(2));
    assert_eq!(*seen.lock().unwrap(), [7, 9, 0]);
}

#[test]
fn remote_rights_need_the_unsafe_option_even_for_a_hit() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let remote = Options::new(Access::REMOTE_READ);
    // SAFETY: no peer ever learns a key.
    let allowed = unsafe { remote.allow_remote() };
    (0..2).for_each(|_| drop(cache.acquire(memory.all(), allowed).unwrap()));
    expect_error(cache.acquire(memory.all(), remote), ErrorKind::InvalidRequest, &["allow_remote"]);
    expect_error(cache.begin(memory.all(), remote).wait(), ErrorKind::InvalidRequest, &[]);
}

#[test]
fn an_exact_request_gets_a_key_to_its_own_bytes_and_rights_alone() {
    let (cache, memory) = (counting(unlimited().alignment(pages(4))), Mapping::new(8));
    let (bytes, page) = (Region::new(memory.all().addr() + 100, 5000), memory.span(2, 1));
    drop(cache.hold_with(memory.all(), Access::LOCAL_WRITE));
    for (region, access) in [
        (bytes, Access::LOCAL_WRITE),
        (bytes, Access::LOCAL_READ),
        (Region::new(bytes.addr(), 4999), Access::LOCAL_READ),
        (page, Access::LOCAL_READ),
        (memory.all(), Access::LOCAL_READ),
    ] {
        let serials = [(); 2].map(|()| {
            let held = cache.acquire(region, Options::new(access).exact()).unwrap();
            let pinned = *cache.ledger().live().last().unwrap();
            assert_eq!((held.region(), held.access()), (region, access));
            assert_eq!((pinned.region, pinned.access), (region, access));
            held.handle().serial
        });
        assert_eq!(serials[0], serials[1], "the same request hits");
    }
    cache.finish();
}

#[test]
fn an_exact_entry_dies_with_any_byte_of_its_pages_and_counts_them_whole() {
    let (cache, memory) = (counting(unlimited().hard_max_bytes(pages(1))), Mapping::new(2));
    let at = |offset| Region::new(memory.all().addr() + offset, 10);
    let held = cache.acquire(at(0), READ.exact()).unwrap();
    assert!(cache.acquire(at(pages(1)), READ.exact()).unwrap_err().is_transient());
    cache.invalidate(at(100));
    assert!(held.has_lost_pages());
}

#[test]
fn a_request_that_waits_for_room_gets_it_from_a_release() {
    let full = [
        (unlimited().hard_max_regions(1), Backend::counting()),
        (unlimited(), Backend::counting().with_keys(1)),
    ];
    for (builder, backend) in full {
        let (cache, memory) = (builder.build(backend).unwrap(), Mapping::for_buffers(2));
        for mode in [Mode::Cached, Mode::Bypass] {
            let (held, failures) = (cache.hold_as(memory.buffer(0), mode), cache.stats().failures);
            thread::scope(|scope| {
                let waiter = scope.spawn(|| cache.acquire(memory.buffer(1), READ.wait_for_room()));
                eventually("it has tried twice", || cache.stats().failures >= failures + 2);
                assert!(!waiter.is_finished());
                drop(held);
                drop(waiter.join().unwrap().unwrap());
            });
        }
        cache.finish();
    }
}

#[test]
fn a_request_does_not_wait_for_room_that_cannot_come() {
    let (cache, memory) = (counting(unlimited().hard_max_bytes(pages(2))), Mapping::new(4));
    let _held = cache.hold(memory.span(3, 1));
    let too_much = memory.span(0, 3);
    expect_error(cache.acquire(too_much, READ.wait_for_room()), ErrorKind::Exhausted, &["never"]);
    expect_error(
        cache.begin(too_much, READ.wait_for_room()).wait(),
        ErrorKind::Exhausted,
        &["never"],
    );
    let no_keys = unlimited().build(Backend::counting().with_keys(0)).unwrap();
    expect_error(no_keys.acquire(too_much, READ.wait_for_room()), ErrorKind::Exhausted, &[]);
}
