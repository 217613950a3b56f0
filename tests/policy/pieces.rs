//! Lists of buffers, buffers that are too large for one registration, and several devices.

use std::sync::Arc;

use pincache::{Access, Error, ErrorKind, Options, Pieces, Region};

use crate::support::*;
use crate::{counting, covers, expect_error, os_error, unlimited};

const MIB: usize = 1 << 20;

type Request = fn(&[(&TestCache, Region)], Options) -> Result<Pieces<Backend>, Error>;

/// Each test makes its request both ways.
const WAYS: [Request; 2] = [
    |buffers, options| Pieces::acquire(buffers.iter().copied(), options),
    |buffers, options| Pieces::begin(buffers.iter().copied(), options).wait(),
];

/// Each piece's buffer and range, having checked that its registration covers that.
fn layout(pieces: &Pieces<Backend>) -> Vec<(usize, Region)> {
    assert!(pieces.iter().all(|piece| covers(piece.registration().region(), piece.region())));
    pieces.iter().map(|piece| (piece.buffer(), piece.region())).collect()
}

#[test]
fn a_list_is_served_in_order_from_hits_and_misses() {
    for request in WAYS {
        let (cache, memory) = (counting(unlimited()), Mapping::for_buffers(3));
        let cached = cache.use_once(memory.buffer(1));
        let regions = [2, 1, 0, 2].map(|index| Region::new(memory.buffer(index).addr() + 8, 100));
        let pieces = request(&regions.map(|region| (&cache, region)), READ).unwrap();
        assert_eq!(layout(&pieces), regions.into_iter().enumerate().collect::<Vec<_>>());
        assert_eq!((pieces[1].registration().handle().serial, cache.ledger().calls()), (cached, 3));
        assert!(request(&[], READ).unwrap().is_empty());
        let with_a_gap = [(&cache, Region::new(0, 0)), (&cache, regions[1])];
        assert_eq!(layout(&request(&with_a_gap, READ).unwrap()), [(1, regions[1])]);
        drop(pieces);
        cache.finish();
    }
}

#[test]
fn a_large_buffer_is_cut_into_as_few_pieces_as_the_registrar_allows() {
    for request in WAYS {
        let (cache, memory) =
            (counting(unlimited().max_registration(pages(4) + 10)), Mapping::new(12));
        let whole = request(&[(&cache, memory.all())], READ).unwrap();
        assert_eq!(layout(&whole), [0, 4, 8].map(|first| (0, memory.span(first, 4))));

        let ragged = Region::new(memory.span(1, 1).addr() + 5, pages(8));
        let cuts =
            [ragged.addr(), memory.span(5, 1).addr(), memory.span(9, 1).addr(), ragged.end()];
        let expected: Vec<_> =
            cuts.windows(2).map(|at| (0, Region::new(at[0], at[1] - at[0]))).collect();
        assert_eq!(layout(&request(&[(&cache, ragged)], READ).unwrap()), expected);
        let calls = cache.ledger().calls();
        drop(request(&[(&cache, ragged)], READ).unwrap());
        assert_eq!(cache.ledger().calls(), calls, "the same request hits");

        let tiny = counting(unlimited().max_registration(100));
        assert_eq!(request(&[(&tiny, Region::new(ragged.addr(), 250))], READ).unwrap().len(), 3);
    }
}

#[test]
fn one_buffer_goes_to_every_device_or_is_held_on_none() {
    for request in WAYS {
        let (first, memory) = (counting(unlimited()), Mapping::new(1));
        let sibling = |backend| crate::quiet().budget(&first.budget()).build(backend).unwrap();
        let second = sibling(Backend::counting());
        let broken = sibling(Backend::counting().on_register(|_| os_error(libc::EIO)));
        let on = |caches: &[&TestCache]| {
            request(&caches.iter().map(|cache| (*cache, memory.all())).collect::<Vec<_>>(), READ)
        };
        expect_error(on(&[&first, &broken, &second]), ErrorKind::Backend, &[]);
        assert_eq!(first.stats().held.entries + second.stats().held.entries, 0);
        let pieces = on(&[&first, &second]).unwrap();
        assert_eq!([&first, &second].map(|cache| cache.stats().held.entries), [1, 1]);
        drop(pieces);
        [first, second, broken].into_iter().for_each(TestCache::finish);
    }
}

#[test]
fn a_bad_buffer_fails_the_list_before_anything_is_registered() {
    for request in WAYS {
        let (cache, memory) = (counting(unlimited()), Mapping::new(1));
        let buffers = [(&cache, memory.all()), (&cache, Region::new(usize::MAX - 1, 2))];
        expect_error(request(&buffers, READ), ErrorKind::InvalidRequest, &["wraps"]);
        assert_eq!(cache.ledger().calls(), 0);
    }
}

#[test]
fn a_list_that_can_never_fit_evicts_nothing_and_does_not_wait() {
    for request in WAYS {
        let cache = counting(unlimited().hard_max_bytes(pages(4)).max_registration(pages(2)));
        let memory = Mapping::new(8);
        let idle = cache.use_once(memory.span(7, 1));
        let too_much = request(&[(&cache, memory.span(0, 5))], READ.wait_for_room());
        expect_error(too_much, ErrorKind::Exhausted, &["never fit"]);
        assert!(cache.ledger().is_live(idle));
        // Counted once, these do fit.
        drop(request(&[(&cache, memory.span(0, 2)); 5], READ).unwrap());
    }
}

#[test]
fn exhaustion_is_transient_only_if_others_hold_something() {
    for request in WAYS {
        let (cache, memory) =
            (unlimited().build(Backend::counting().with_keys(2)).unwrap(), Mapping::for_buffers(4));
        let list = [0, 1, 2].map(|index| (&cache, memory.buffer(index)));
        assert!(!request(&list, READ.wait_for_room()).unwrap_err().is_transient());
        let other = cache.hold(memory.buffer(3));
        assert!(request(&list[..2], READ).unwrap_err().is_transient());
        let failures = cache.stats().failures;
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| request(&list[..2], READ.wait_for_room()));
            eventually("it has tried", || cache.stats().failures > failures + 3);
            drop(other);
            assert_eq!(waiter.join().unwrap().unwrap().len(), 2);
        });
        cache.finish();
    }
}

#[test]
fn where_overlaps_are_refused_held_registrations_become_pieces() {
    for request in WAYS {
        let cache = unlimited().build(Backend::counting().refusing_overlaps()).unwrap();
        let memory = Mapping::new(12);
        let held = cache.hold(memory.span(2, 2));
        let pieces =
            request(&[(&cache, memory.span(0, 8)), (&cache, memory.span(7, 4))], READ).unwrap();
        let expected = [(0, 0, 2), (0, 2, 2), (0, 4, 4), (1, 7, 1), (1, 8, 3)];
        assert_eq!(
            layout(&pieces),
            expected.map(|(buffer, at, len)| (buffer, memory.span(at, len)))
        );
        assert_eq!(pieces[1].registration().handle().serial, held.handle().serial);
        drop((pieces, held));
        cache.finish();
    }
}

#[test]
fn large_pieces_are_registered_at_the_same_time_but_only_beside_a_reaper() {
    let memory = Mapping::new(8 * MIB / page_size());
    for request in WAYS {
        let gate = Gate::closed();
        let backend = Backend::counting().stalling_register(&gate);
        let cache = unlimited().reaper(true).max_registration(4 * MIB).build(backend).unwrap();
        std::thread::scope(|scope| {
            let pieces = scope.spawn(|| request(&[(&cache, memory.all())], READ));
            gate.await_arrivals(2);
            gate.open();
            assert_eq!(pieces.join().unwrap().unwrap().len(), 2);
        });
    }
    let (backend, threads) = Backend::counting().noting_threads();
    let cache = unlimited().max_registration(4 * MIB).build(backend).unwrap();
    drop(WAYS[0](&[(&cache, memory.all())], READ).unwrap());
    assert_eq!(threads.elsewhere(), 0);
}

#[test]
fn large_pieces_are_faulted_in_first_unless_they_are_more_than_may_stay_pinned() {
    if std::thread::available_parallelism().unwrap().get() < 2
        || process::kernel_version() < (5, 14)
    {
        return skip("nothing is touched in advance here");
    }
    for (limit, is_touched) in [(16 * MIB, true), (8 * MIB, false)] {
        let memory = Arc::new(Mapping::new(16 * MIB / page_size()));
        let seen = memory.clone();
        let backend = Backend::counting().on_register(move |_| {
            assert_eq!(seen.resident_pages(), usize::from(is_touched) * 16 * MIB / page_size());
            Ok(())
        });
        let cache = crate::quiet().max_bytes(limit).build(backend).unwrap();
        drop(WAYS[0](&[(&cache, memory.all())], Options::new(Access::LOCAL_WRITE)).unwrap());
    }
}

#[test]
fn a_list_does_not_wait_for_a_piece_of_its_own_to_get_out_of_the_way() {
    for request in WAYS {
        let (cache, memory) =
            (counting(unlimited().allow_overlaps(false)), Mapping::for_buffers(2));
        cache.use_once(memory.buffer(1));
        let options = READ.mode(pincache::Mode::Bypass).wait_for_room();
        expect_error(
            request(&[(&cache, memory.buffer(0)); 2], options),
            ErrorKind::Exhausted,
            &["never"],
        );
    }
}

#[test]
fn a_length_that_is_garbage_is_not_cut_up() {
    let cache = counting(unlimited().max_registration(pages(1)));
    let garbage = WAYS[1](&[(&cache, Region::new(pages(1), 1 << 46))], READ);
    expect_error(garbage, ErrorKind::InvalidRequest, &["pieces"]);
}
