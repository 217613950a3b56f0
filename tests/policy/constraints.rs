//! A registrar's largest registration, its alignment, and its refusal of overlaps.

use std::io;

use pincache::{Access, Builder, Constraints, ErrorKind, Mode, Region};

use crate::support::*;
use crate::{counting, covers, expect_error, os_error, unlimited};

/// Each constraint as the registrar states it, and as a setting.
fn both_ways(stated: Constraints, set: Builder) -> [TestCache; 2] {
    [unlimited().build(Backend::counting().stating(stated)).unwrap(), counting(set)]
}

fn exclusive(builder: Builder) -> TestCache {
    builder.build(Backend::counting().refusing_overlaps()).unwrap()
}

#[test]
fn the_registrar_is_never_asked_for_more_than_it_takes() {
    let most = pages(4);
    for cache in
        both_ways(Constraints::new().max_registration(most), unlimited().max_registration(most))
    {
        let memory = Mapping::new(16);
        let error =
            expect_error(cache.try_hold(memory.span(0, 5)), ErrorKind::TooLarge, &["pieces"]);
        assert!(!error.is_transient() && cache.ledger().calls() == 0);
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::FileTooLarge);

        // Whole pages would be too many, and so would a merge.
        let unaligned = Region::new(memory.all().addr() + 1, most);
        assert_eq!(cache.hold(unaligned).region(), unaligned);
        cache.warm(unaligned);
        cache.use_once(memory.span(8, 4));
        assert_eq!(cache.hold(memory.span(9, 4)).region(), memory.span(9, 4));
        cache.finish();
    }
}

#[test]
fn the_stricter_of_a_statement_and_a_setting_counts() {
    let memory = Mapping::aligned(8);
    for (stated, set) in [(2, 4), (4, 2)] {
        let backend = Backend::counting().stating(
            Constraints::new().alignment(pages(stated)).max_registration(pages(2 * stated)),
        );
        let builder = unlimited().alignment(pages(set)).max_registration(pages(2 * set));
        let cache = builder.build(backend).unwrap();
        assert_eq!(cache.hold(memory.span(0, 1)).region(), memory.span(0, 4));
        expect_error(cache.try_hold(memory.span(0, 5)), ErrorKind::TooLarge, &[]);
    }
}

#[test]
fn senseless_constraints_are_refused() {
    let build = |builder: Builder, stated| builder.build(Backend::counting().stating(stated));
    let (none, bad) = (Constraints::new(), ErrorKind::InvalidSetting);
    expect_error(build(unlimited(), none.alignment(3000)), bad, &["3000", "power of two"]);
    expect_error(build(unlimited().alignment(0), none), bad, &["power of two"]);
    expect_error(build(unlimited(), none.max_registration(0)), bad, &["max_registration=0"]);
    expect_error(unlimited().set("alignment", "3k"), bad, &["power of two"]);
}

/// The program reports only what it frees of its own buffers.
#[test]
fn with_no_monitor_alignment_pads_a_registration_but_serves_only_what_was_asked() {
    for cache in both_ways(Constraints::new().alignment(pages(8)), unlimited().alignment(pages(8)))
    {
        let memory = Mapping::aligned(8);
        let first = cache.warm(memory.span(2, 1));
        assert_eq!(cache.ledger().live()[0].region, memory.all());
        assert_eq!(cache.entries()[0].region, memory.all());
        assert_eq!(cache.stats().idle.bytes, pages(8) as u64);
        assert_ne!(cache.use_once(memory.span(5, 1)), first);
        assert_eq!(cache.hold_as(memory.span(7, 1), Mode::Bypass).region(), memory.all());
        cache.finish();
    }
}

#[test]
fn alignment_gives_way_where_it_would_fail_a_request() {
    let memory = Mapping::aligned(16);
    let aligning = || unlimited().alignment(pages(8));
    let picky =
        Backend::counting().on_register(|request| match request.region().len() > pages(2) {
            true => os_error(libc::EACCES),
            false => Ok(()),
        });
    for cache in [
        counting(aligning().hard_max_bytes(pages(4))),
        counting(aligning().max_registration(pages(8))),
        aligning().build(picky).unwrap(),
    ] {
        assert_eq!(cache.hold(memory.span(7, 2)).region(), memory.span(7, 2));
        cache.finish();
    }
    let cache = counting(aligning());
    memory.unmap(memory.span(15, 1));
    assert_eq!(cache.hold(memory.span(9, 1)).region(), memory.span(9, 1));
    assert_eq!(cache.ledger().calls(), 1, "the registrar was shown the hole");
}

#[test]
fn a_registrar_that_insists_on_alignment_still_gets_evictions_and_transient_errors() {
    let backend = Backend::counting().with_keys(1).on_register(|request| {
        if request.region().len() == pages(4) { Ok(()) } else { os_error(libc::EINVAL) }
    });
    let (cache, memory) =
        (unlimited().alignment(pages(4)).build(backend).unwrap(), Mapping::aligned(8));
    cache.use_once(memory.span(1, 1));
    let _held = cache.hold(memory.span(5, 1));
    assert!(cache.try_hold(memory.span(1, 1)).unwrap_err().is_transient());
}

#[test]
fn what_is_in_the_way_is_deregistered_first() {
    let memory = Mapping::new(64);
    for has_reaper in [false, true] {
        let cache = exclusive(unlimited().reaper(has_reaper));
        cache.use_once(memory.span(0, 20));
        // Too small to take that one in, and then with other rights, dead, and postponed.
        cache.use_once(memory.span(19, 2));
        drop(cache.hold_with(memory.span(20, 2), Access::LOCAL_WRITE));
        cache.invalidate(memory.span(21, 1));
        cache.hold_as(memory.span(18, 3), Mode::Bypass).release_later();
        drop(cache.hold_as(memory.span(20, 1), Mode::Persistent));
        assert_eq!(cache.ledger().calls(), 5, "the registrar refused one");
        cache.finish();
    }
}

#[test]
fn buffers_that_share_a_page_are_merged_where_they_cannot_overlap() {
    let (cache, memory) = (exclusive(unlimited()), Mapping::new(39));
    cache.use_once(memory.span(0, 20));
    let both = cache.use_once(memory.span(19, 20));
    assert_eq!((cache.use_once(memory.span(0, 20)), cache.ledger().calls()), (both, 2));
}

#[test]
fn a_held_registration_in_the_way_is_a_transient_error_that_evicts_nothing() {
    for cache in [exclusive(unlimited()), counting(unlimited().allow_overlaps(false))] {
        let memory = Mapping::new(8);
        let (held, idle) = (cache.hold(memory.span(0, 2)), cache.use_once(memory.span(3, 1)));
        let error =
            expect_error(cache.try_hold(memory.span(1, 4)), ErrorKind::Exhausted, &["overlap"]);
        assert!(error.is_transient() && cache.ledger().is_live(idle));
        let waiting = cache.begin(memory.span(1, 4), READ.wait_for_room());
        drop(held);
        assert!(covers(waiting.wait().unwrap().region(), memory.span(1, 4)));
        cache.finish();
    }
}

#[test]
fn padding_counts_as_an_overlap() {
    let (cache, memory) = (exclusive(unlimited().alignment(pages(4))), Mapping::aligned(4));
    let first = cache.use_once(memory.span(0, 1));
    assert_eq!(cache.hold(memory.span(3, 1)).region(), memory.all());
    assert!(!cache.ledger().is_live(first) && cache.ledger().calls() == 2);
}

#[test]
fn concurrent_misses_never_show_the_registrar_an_overlap() {
    let (cache, memory) = (exclusive(unlimited().reaper(true)), Mapping::new(24));
    in_parallel(4, |thread| {
        let mut rng = fastrand::Rng::with_seed(seed() + thread as u64);
        for _ in 0..scaled(3000) {
            let region = memory.span(rng.usize(..20), rng.usize(1..=4));
            let access = [Access::LOCAL_READ, Access::LOCAL_WRITE][rng.usize(..2)];
            drop(cache.acquire(region, pincache::Options::new(access).wait_for_room()).unwrap());
            (rng.u8(..4) == 0).then(|| cache.invalidate(region));
        }
    });
    cache.finish();
}
