//! The counters, the listing of entries, and the line printed at close.

use std::thread::sleep;
use std::time::{Duration, Instant};

use pincache::{Access, EntryStatus, Memory, Mode, Usage};

use crate::support::*;
use crate::{counting, os_error, quiet, unlimited};

#[test]
fn each_event_moves_its_own_counter() {
    let cache = unlimited().build(Backend::counting().with_keys(2)).unwrap();
    let memory = Mapping::for_buffers(3);
    let [a, b, c] = [0, 1, 2].map(|index| memory.buffer(index));
    (0..5).for_each(|_| drop(cache.hold(a)));
    for region in [a, a, b, c, c] {
        cache.find(region, Access::LOCAL_READ);
    }
    let stats = cache.stats();
    assert_eq!([stats.hits, stats.misses, stats.found, stats.not_found], [4, 1, 2, 3]);

    let held = [cache.hold(b), cache.hold(c)];
    let stats = cache.stats();
    assert_eq!([stats.misses, stats.evictions, stats.retries, stats.failures], [3, 1, 1, 0]);
    assert!(cache.try_hold(a).is_err());
    assert_eq!(cache.stats().failures, 1);

    cache.invalidate(b);
    drop(held);
    cache.invalidate(c);
    cache.invalidate(memory.all());
    cache.collect();
    let stats = cache.stats();
    assert_eq!([stats.invalidations, stats.held_unmaps, stats.evictions], [2, 1, 1]);
    assert_eq!([stats.merges, stats.failed_deregistrations], [0, 0]);
}

/// A statistic that is declared, and that nothing counts, fails here.
#[test]
fn every_statistic_can_move() {
    let backend = Backend::counting().with_keys(4).on_deregister(|| os_error(libc::EIO));
    let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::new(16));
    for (first, count) in [(0, 2), (1, 2), (1, 2)] {
        cache.use_once(memory.span(first, count));
    }
    for page in [0, 15] {
        cache.find(memory.span(page, 1), Access::LOCAL_READ);
    }
    let [held, dead, idle] = [4, 6, 8].map(|page| cache.hold(memory.span(page, 1)));
    let uncached = cache.hold_as(memory.span(10, 1), Mode::Bypass);
    assert!(cache.try_hold(memory.span(12, 1)).is_err());
    cache.invalidate(dead.region());
    drop(idle);

    let stats = cache.stats();
    // The tests of `reasons` move each of those.
    let is_unmoved = |(name, value): &(&str, u64)| *value == 0 && !name.starts_with("misses_");
    let unmoved: Vec<_> = stats.iter().filter(is_unmoved).collect();
    assert_eq!(unmoved, []);
    let pairs: Vec<_> = stats.iter().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(stats.to_string(), pairs.join(" "));
    drop((held, dead, uncached));
}

#[test]
fn the_counters_are_the_statistics_that_need_no_walk() {
    let (cache, memory) = (counting(unlimited().max_regions(2)), Mapping::new(16));
    for (first, count) in [(0, 1), (2, 2), (5, 3), (5, 3)] {
        cache.use_once(memory.span(first, count));
    }
    let (counters, stats) = (cache.counters(), cache.stats());
    assert_eq!([counters.registrations, counters.pinned_regions, counters.hits], [3, 2, 1]);
    assert_eq!([counters.bytes_registered, counters.pinned_bytes], [6, 5].map(|n| pages(n) as u64));
    assert!(counters.iter().all(|counter| stats.iter().any(|it| it == counter)));
    assert_eq!(stats.iter().count() - counters.iter().count(), 8);
}

/// A sleep lasts at least as long as asked, so these bounds hold at any speed.
#[test]
fn the_registrars_time_is_counted_for_each_direction() {
    let nap = |milliseconds| {
        sleep(Duration::from_millis(milliseconds));
        Ok(())
    };
    let backend = Backend::counting().on_register(move |_| nap(3)).on_deregister(move || nap(2));
    let (cache, memory, began) =
        (unlimited().build(backend).unwrap(), Mapping::new(1), Instant::now());
    (0..3).for_each(|_| _ = cache.use_once(memory.all()));
    let before = cache.counters();
    assert!(before.register_nanoseconds >= 3_000_000 && before.deregister_nanoseconds == 0);
    cache.flush();
    let after = cache.counters();
    assert_eq!(after.register_nanoseconds, before.register_nanoseconds);
    assert!(after.deregister_nanoseconds >= 2_000_000);
    let both = after.register_nanoseconds + after.deregister_nanoseconds;
    assert!(u128::from(both) <= began.elapsed().as_nanos());
}

#[test]
fn a_budgets_totals_take_in_caches_that_have_gone() {
    let budget = unlimited().build_budget().unwrap();
    let [one, other] = [(); 2].map(|()| counting(quiet().budget(&budget)));
    let memory = Mapping::new(4);
    one.warm(memory.span(0, 3));
    other.warm(memory.span(0, 2));
    one.finish();
    other.warm(memory.span(3, 1));
    let totals = budget.counters();
    assert_eq!(
        [totals.hits, totals.misses, totals.misses_first_use, totals.pinned_regions],
        [3, 3, 3, 2]
    );
    let bytes = [totals.bytes_registered, totals.peak_bytes, totals.pinned_bytes];
    assert_eq!(bytes, [6, 5, 3].map(|count| pages(count) as u64));
}

#[test]
fn usage_and_the_listing_sort_entries_into_four_classes() {
    let cache = counting(unlimited());
    let [held, idle, dead, uncached] = [1, 2, 3, 4].map(Mapping::new);
    let guards = [cache.hold(held.all()), cache.hold_as(uncached.all(), Mode::Bypass)];
    drop(cache.hold_with(idle.all(), Access::LOCAL_WRITE));
    cache.use_once(dead.all());
    cache.invalidate(dead.all());

    let stats = cache.stats();
    let in_pages = |usage: Usage| (usage.entries, usage.bytes as usize / page_size());
    let classes = [stats.held, stats.idle, stats.dead, stats.uncached];
    assert_eq!(classes.map(in_pages), [(1, 1), (1, 2), (1, 3), (1, 4)]);

    let mut entries = cache.entries();
    entries.sort_by_key(|entry| entry.region.len());
    let listed: Vec<_> =
        entries.iter().map(|entry| (entry.region, entry.access, entry.status)).collect();
    let expected = [
        (held.all(), Access::LOCAL_READ, EntryStatus::Held),
        (idle.all(), Access::LOCAL_WRITE, EntryStatus::Idle),
        (dead.all(), Access::LOCAL_READ, EntryStatus::Dead),
        (uncached.all(), Access::LOCAL_READ, EntryStatus::Uncached),
    ];
    assert_eq!(listed, expected);
    assert!(entries.iter().all(|entry| entry.memory == Memory::Host));

    drop(guards);
    cache.flush();
    assert!(cache.entries().is_empty());
    assert_eq!(cache.stats().peak_bytes, pages(10) as u64);
}

#[test]
fn hits_are_counted_exactly_across_threads_and_caches() {
    let (caches, memory) = ([(); 3].map(|()| counting(unlimited())), Mapping::new(1));
    for _ in 0..5 {
        in_parallel(8, |_| (0..3000).for_each(|round| drop(caches[round % 3].hold(memory.all()))));
    }
    for stats in caches.map(|cache| cache.stats()) {
        assert_eq!(stats.hits + stats.misses, 40_000);
        assert!((1..=8).contains(&stats.misses), "{stats}");
    }
}

#[test]
fn one_line_is_printed_at_close_and_only_when_asked() {
    for (setting, lines) in [("off", 0), ("on", 1)] {
        let stderr = Child::new(setting).env("PINCACHE_PRINT_STATS", setting).run(|| {
            let (cache, memory) = (counting(unlimited()), Mapping::new(1));
            (0..3).for_each(|_| drop(cache.hold(memory.all())));
            cache.finish();
        });
        if let Some(stderr) = stderr {
            assert_eq!(stderr.lines().count(), lines, "{stderr}");
            assert!(
                stderr.lines().all(|line| line.starts_with("pincache: hits=2 misses=1 ")),
                "{stderr}"
            );
        }
    }
}
