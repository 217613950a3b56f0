//! Why requests miss: what `explain` foretells, and what the counters then say.

use std::time::Duration;

use pincache::MissReason::*;
use pincache::{Access, ErrorKind, Mode, Monitor, Options, Region};

use crate::support::*;
use crate::{counting, expect_error, quiet, unlimited};

#[test]
fn a_first_use_is_followed_by_hits_on_any_part() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(8));
    cache.expect(memory.span(0, 4), READ, Some(FirstUse), "no registration has covered");
    cache.expect(memory.span(1, 2), READ, None, "would hit");
    cache.expect(memory.span(3, 2), READ, Some(FirstUse), "all of it");
    cache.expect(memory.span(1, 2), READ.exact(), Some(FirstUse), "very bounds");
    cache.expect(memory.span(1, 2), READ.exact(), None, "");
}

#[test]
fn an_eviction_names_the_limit_that_it_was_for() {
    let bytes = pages(3).to_string();
    for (name, value) in [
        ("max_bytes", &*bytes),
        ("hard_max_bytes", &*bytes),
        ("max_regions", "1"),
        ("hard_max_regions", "1"),
        ("max_idle_regions", "1"),
    ] {
        let mut builder = unlimited();
        builder.set(name, value).unwrap();
        let (cache, memory) = (counting(builder), Mapping::new(6));
        [0, 3].iter().for_each(|first| _ = cache.use_once(memory.span(*first, 2)));
        cache.expect(memory.span(1, 1), READ, Some(Evicted), &format!(" {name}={value}"));
    }
}

#[test]
fn other_evictions_name_their_causes_too() {
    let memory = Mapping::for_buffers(2);
    let cache = unlimited().build(Backend::counting().with_keys(1)).unwrap();
    [0, 1].iter().for_each(|index| _ = cache.use_once(memory.buffer(*index)));
    cache.expect(memory.buffer(0), READ, Some(Evicted), "the registrar was exhausted");
    cache.flush();
    cache.expect(memory.buffer(0), READ, Some(Evicted), "flush");

    let cache = counting(unlimited().reaper(true).idle_timeout(Some(Duration::from_millis(8))));
    cache.use_once(memory.buffer(0));
    eventually("it has expired", || cache.ledger().live_count() == 0);
    cache.expect(memory.buffer(0), READ, Some(Evicted), "idle_timeout=8ms");

    let cache = counting(unlimited().max_regions(1));
    let _held = cache.hold(memory.buffer(0));
    cache.expect(memory.buffer(1), READ, Some(FirstUse), "");
    cache.expect(
        memory.buffer(1),
        READ,
        Some(Evicted),
        "held registrations had all the room. The budget is full at max_regions=1",
    );
}

#[test]
fn replaced_pages_are_known_whether_or_not_their_entry_has_gone() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let mut held = Vec::new();
    cache.use_once(memory.all());
    for step in 0..4 {
        held.extend((step == 2).then(|| cache.hold(memory.all())));
        match step {
            3 => drop(cache.hold(memory.all()).revoke()),
            _ => cache.invalidate(memory.all()),
        }
        (step == 1).then(|| cache.collect());
        cache.expect(memory.all(), READ, Some(Replaced), "lost its pages");
    }
    // The latest fate counts.
    drop(held);
    cache.flush();
    cache.expect(memory.all(), READ, Some(Evicted), "");
}

#[test]
fn the_latest_fate_counts_whatever_the_sizes() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(64));
    cache.use_once(memory.span(0, 1));
    cache.flush();
    cache.use_once(memory.all());
    cache.invalidate(memory.all());
    cache.collect();
    cache.expect(memory.span(0, 1), READ, Some(Replaced), "");
}

#[test]
fn an_explanation_tells_whether_there_is_room_now() {
    let (cache, memory) =
        (counting(unlimited().max_regions(1).hard_max_regions(1)), Mapping::for_buffers(2));
    let explain = || cache.explain(memory.buffer(1), READ).unwrap().to_string();
    let _held = cache.hold(memory.buffer(0));
    assert!(
        explain().contains("full at max_regions=1 and hard_max_regions=1,")
            && explain().contains("fail"),
        "{}",
        explain()
    );
    assert!(cache.try_hold(memory.buffer(1)).is_err());
    ["hard_max_regions", "max_regions"]
        .iter()
        .for_each(|name| cache.budget().set(name, "9").unwrap());
    assert!(
        explain().contains("There is room now") && !explain().contains("Raise"),
        "{}",
        explain()
    );
}

#[test]
fn advice_on_room_is_about_the_limit_that_is_in_the_way() {
    let memory = Mapping::new(16);
    let explain = |cache: &TestCache| cache.explain(memory.span(0, 1), READ).unwrap().to_string();
    let cache = counting(unlimited().max_regions(1));
    cache.use_once(memory.span(0, 1));
    cache.invalidate(memory.span(0, 1));
    assert!(
        !explain(&cache).contains("full"),
        "the dead entry's room is free: {}",
        explain(&cache)
    );
    let _has_taken_it = cache.hold(memory.span(2, 1));
    assert!(explain(&cache).contains("full at max_regions=1"), "{}", explain(&cache));

    let cache =
        counting(quiet().max_bytes(pages(4)).hard_max_bytes(pages(8)).max_entry_bytes(pages(1)));
    let _oversize = cache.hold(memory.span(8, 8));
    assert!(
        explain(&cache).contains(&format!("full at hard_max_bytes={}", pages(8))),
        "{}",
        explain(&cache)
    );

    let cache = counting(unlimited().max_idle_regions(0));
    cache.use_once(memory.span(0, 1));
    cache.budget().set("max_idle_regions", "unlimited").unwrap();
    assert!(explain(&cache).ends_with("lifted since."), "{}", explain(&cache));
}

#[test]
fn every_limit_is_named_where_raising_one_may_not_help() {
    let memory = Mapping::new(16);
    let limited = || quiet().max_bytes(pages(8)).hard_max_bytes(pages(10));
    let [soft, hard] = [format!("max_bytes={}", pages(8)), format!("hard_max_bytes={}", pages(10))];
    let explain = |cache: &TestCache| cache.explain(memory.span(0, 4), READ).unwrap().to_string();

    let cache = counting(limited().max_entry_bytes(pages(8)));
    [0, 4, 8].iter().for_each(|at| _ = cache.use_once(memory.span(*at, 4)));
    assert!(
        explain(&cache).contains(&format!("full at {soft} and {hard},")),
        "{}",
        explain(&cache)
    );

    cache.budget().set("max_regions", "2").unwrap();
    let all = format!("full at {soft} and {hard} and max_regions=2,");
    assert!(explain(&cache).contains(&all), "{}", explain(&cache));

    // An oversize entry counts only against the hard limit.
    let cache = counting(limited().max_entry_bytes(pages(4)));
    cache.use_once(memory.span(0, 4));
    let _oversize = cache.hold(memory.span(6, 10));
    assert!(explain(&cache).contains(&format!("now {soft} or {hard}.")), "{}", explain(&cache));
}

#[test]
fn a_dead_entry_keeps_its_room_while_it_is_held() {
    let (cache, memory) = (counting(unlimited().max_regions(1)), Mapping::new(1));
    let _held = cache.hold(memory.all());
    cache.invalidate(memory.all());
    let explanation = cache.explain(memory.all(), READ).unwrap().to_string();
    assert!(explanation.contains("full at max_regions=1"), "{explanation}");
}

#[test]
fn a_request_that_would_fail_says_so() {
    let (cache, memory) =
        (counting(quiet().max_bytes(1).hard_max_bytes(pages(1))), Mapping::new(2));
    let text = cache.explain(memory.all(), READ).unwrap().to_string();
    assert!(
        text.contains(&format!("fail, since it alone exceeds hard_max_bytes={}", pages(1))),
        "{text}"
    );
}

#[test]
fn the_past_of_one_cache_is_not_that_of_another() {
    let (budget, memory) = (unlimited().build_budget().unwrap(), Mapping::new(1));
    for _ in 0..3 {
        let cache = counting(quiet().budget(&budget));
        cache.expect(memory.all(), READ, Some(FirstUse), "");
        cache.flush();
        cache.finish();
    }
}

#[test]
fn more_rights_are_told_from_a_first_use() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(4));
    let write = Options::new(Access::LOCAL_WRITE);
    cache.use_once(memory.span(0, 2));
    cache.expect(memory.span(0, 1), write, Some(MoreRights), "other rights");
    cache.expect(memory.span(0, 1), Options::new(Access::RELAXED_ORDERING), Some(MoreRights), "");
    cache.expect(memory.span(1, 2), write, Some(FirstUse), "");

    let bytes = Region::new(memory.span(3, 1).addr(), 10);
    cache.expect(bytes, write.exact(), Some(FirstUse), "");
    cache.expect(bytes, READ.exact(), Some(MoreRights), "");
    let remote = cache.explain(memory.span(0, 1), Options::new(Access::REMOTE_READ));
    assert_eq!(remote.unwrap().miss(), Some(MoreRights));
}

#[test]
fn what_is_never_cached_says_so_from_the_first_request_on() {
    let (memory, limit) = (Mapping::new(2), pages(1));
    for (builder, options, reason, words) in [
        (unlimited().max_entry_bytes(limit), READ, TooLarge, &*format!("max_entry_bytes={limit}")),
        (quiet().max_bytes(limit), READ, TooLarge, &*format!("max_bytes={limit}")),
        (unlimited().max_regions(0), READ, TooLarge, "max_regions=0 lets nothing"),
        (unlimited(), READ.mode(Mode::Bypass), Bypass, "Bypass"),
        (unlimited(), READ.mode(Mode::Persistent), Bypass, "Persistent"),
        (quiet().max_bytes(limit).leave_pinned(false), READ, Bypass, "leave_pinned"),
        (unlimited().monitor(Monitor::Unwatched), READ, Unwatchable, "monitor=none"),
    ] {
        let cache = counting(builder);
        (0..2).for_each(|_| cache.expect(memory.all(), options, Some(reason), words));
        cache.finish();
    }
}

#[test]
fn explaining_leaves_the_order_of_eviction_alone_and_refuses_what_a_request_would() {
    let (cache, memory) = (counting(unlimited().max_regions(2)), Mapping::for_buffers(3));
    [0, 1].iter().for_each(|index| _ = cache.use_once(memory.buffer(*index)));
    assert_eq!(cache.explain(memory.buffer(0), READ).unwrap().miss(), None);
    cache.use_once(memory.buffer(2));
    assert_eq!(cache.explain(memory.buffer(0), READ).unwrap().miss(), Some(Evicted));

    expect_error(cache.explain(Region::new(1, 0), READ), ErrorKind::InvalidRequest, &[]);
    cache.close().unwrap();
    expect_error(cache.explain(memory.all(), READ), ErrorKind::Closed, &[]);
}

#[test]
fn the_reasons_add_up_to_the_misses_under_concurrent_use() {
    let (cache, memory) = (counting(unlimited().max_regions(8)), Mapping::for_buffers(32));
    in_parallel(4, |thread| {
        let mut random = fastrand::Rng::with_seed(thread as u64);
        for _ in 0..5000 {
            let buffer = memory.buffer(random.usize(..32));
            match random.u8(..8) {
                0 => cache.invalidate(buffer),
                1 => _ = cache.explain(buffer, READ).unwrap(),
                2 => drop(cache.hold_with(buffer, Access::LOCAL_WRITE)),
                _ => _ = cache.use_once(buffer),
            }
        }
    });
    let it = cache.counters();
    let reasons =
        [it.misses_first_use, it.misses_evicted, it.misses_replaced, it.misses_more_rights];
    assert!(reasons.iter().sum::<u64>() == it.misses && !reasons.contains(&0), "{it}");
    cache.finish();
}
