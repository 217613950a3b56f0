//! Several caches under one set of limits.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use pincache::{Access, Builder, ErrorKind};

use crate::support::*;
use crate::{counting, expect_error, quiet, unlimited};

fn pair(first: Builder) -> (TestCache, TestCache) {
    let first = counting(first);
    let second = counting(quiet().budget(&first.budget()));
    (first, second)
}

#[test]
fn a_shared_limit_evicts_the_oldest_entry_of_any_cache() {
    let ((first, second), memory) = (pair(unlimited().max_regions(3)), Mapping::for_buffers(4));
    first.use_once(memory.buffer(0));
    second.use_once(memory.buffer(1));
    first.use_once(memory.buffer(2));
    second.use_once(memory.buffer(3));
    assert_eq!([1, 2].map(|serial| first.ledger().is_live(serial)), [false, true]);
    first.use_once(memory.buffer(0));
    assert_eq!([1, 2].map(|serial| second.ledger().is_live(serial)), [false, true]);
    first.finish();
    second.finish();
}

#[test]
fn exhaustion_in_one_cache_takes_idle_and_dead_entries_from_the_other() {
    for dead in [false, true] {
        let first = unlimited().build(Backend::counting().with_keys(1)).unwrap();
        let same_pool = Backend::counting().with_keys(1).with_ledger(&first.ledger());
        let second = quiet().budget(&first.budget()).build(same_pool).unwrap();
        let memory = Mapping::new(1);
        first.use_once(memory.all());
        if dead {
            first.invalidate(memory.all());
        }
        assert_eq!(second.warm(memory.all()), 2);
    }
}

#[test]
fn a_hard_limit_counts_what_every_cache_holds() {
    let ((first, second), memory) = (pair(quiet().hard_max_regions(1)), Mapping::new(1));
    let held = first.hold(memory.all());
    expect_error(second.try_hold(memory.all()), ErrorKind::Exhausted, &[]);
    drop(held);
    second.warm(memory.all());
}

#[test]
fn caches_share_no_keys_and_flush_and_close_only_their_own() {
    let ((first, second), memory) = (pair(unlimited().max_regions(2)), Mapping::for_buffers(3));
    first.use_once(memory.buffer(0));
    assert!(second.find(memory.buffer(0), Access::LOCAL_READ).is_none());
    let held = second.hold(memory.buffer(0));
    assert_eq!(second.flush(), 0);
    assert_eq!(first.use_once(memory.buffer(0)), 1);
    first.finish();

    // The budget outlives the cache that made it, and has that cache's room back.
    drop(held);
    second.warm(memory.buffer(1));
    assert!(second.ledger().is_live(1));
    second.warm(memory.buffer(2));
    assert!(!second.ledger().is_live(1));
    second.finish();
}

#[test]
fn separate_budgets_do_not_interfere() {
    let caches = [(); 2].map(|()| counting(unlimited().max_regions(1)));
    let memory = Mapping::new(1);
    for cache in caches.iter().chain(&caches) {
        assert_eq!(cache.use_once(memory.all()), 1);
    }
}

#[test]
fn a_cache_that_joins_a_budget_cannot_set_limits() {
    let budget = counting(unlimited()).budget();
    for builder in [
        quiet().max_bytes(1 << 20),
        quiet().hard_max_regions(5),
        quiet().reaper(true).idle_timeout(Some(Duration::from_secs(1))),
    ] {
        expect_error(
            builder.budget(&budget).build(Backend::counting()),
            ErrorKind::InvalidSetting,
            &["budget"],
        );
    }
}

#[test]
fn caches_come_and_go_while_others_evict_from_them() {
    isolated(|| {
        let budget = counting(quiet().hard_max_regions(8)).budget();
        let memory = Mapping::for_buffers(16);
        in_parallel(4, |_| {
            for _ in 0..scaled(300) {
                let cache = counting(quiet().budget(&budget));
                (0..16).for_each(|index| drop(cache.hold(memory.buffer(index))));
                cache.finish();
            }
        });
    });
}

#[test]
fn a_budget_with_an_idle_timeout_needs_a_reaper_in_every_cache() {
    let budget =
        counting(unlimited().reaper(true).idle_timeout(Some(Duration::from_millis(20)))).budget();
    let without_reaper = quiet().budget(&budget).build(Backend::counting());
    expect_error(without_reaper, ErrorKind::InvalidSetting, &["idle_timeout", "reaper"]);

    let (cache, memory) = (counting(quiet().reaper(true).budget(&budget)), Mapping::new(1));
    cache.use_once(memory.all());
    eventually("the entry expires", || cache.ledger().live_count() == 0);
}

/// Reports the thread that drops it.
struct Witness(mpsc::Sender<thread::ThreadId>);

impl Drop for Witness {
    fn drop(&mut self) {
        self.0.send(thread::current().id()).unwrap();
    }
}

#[test]
fn a_registrar_goes_with_its_cache_although_a_sibling_is_deregistering() {
    // The sibling's thread is giving back an entry of its own, or the last of the other cache.
    let (memory, moment) = (Mapping::new(1), Duration::from_micros(300));
    for of_its_own in (0..scaled(400)).map(|round| round % 2 == 0) {
        let ((began, deregistering), (sender, dropped_on)) = (mpsc::channel(), mpsc::channel());
        let slow = |began: mpsc::Sender<()>| {
            Backend::counting().on_deregister(move || {
                began.send(()).unwrap();
                thread::sleep(moment);
                Ok(())
            })
        };
        let sibling = unlimited().build(slow(began.clone())).unwrap();
        let witness = Witness(sender);
        let backend = slow(began).on_register(move |_| {
            let _owned_by_the_registrar = &witness;
            Ok(())
        });
        let cache = quiet().budget(&sibling.budget()).build(backend).unwrap();
        (if of_its_own { &sibling } else { &cache }).use_once(memory.all());
        thread::scope(|scope| {
            scope.spawn(|| assert!(sibling.evict_one()));
            deregistering.recv().unwrap();
            drop(cache);
            assert_eq!(dropped_on.try_recv(), Ok(thread::current().id()));
        });
    }
}

#[test]
fn the_environment_can_put_all_caches_on_one_budget_unless_their_code_has_limits() {
    let child =
        Child::new("process").env("PINCACHE_PROCESS_BUDGET", "on").env("PINCACHE_MAX_REGIONS", "1");
    child.run(|| {
        let memory = Mapping::new(1);
        let evicts = |builder: pincache::Builder| {
            let (first, second) = (counting(quiet()), counting(builder));
            [&first, &second].iter().for_each(|cache| _ = cache.use_once(memory.all()));
            first.ledger().live_count() == 0
        };
        assert!(evicts(quiet()) && evicts(quiet().merge(false)));
        assert!(!evicts(quiet().max_regions(1)) && !evicts(quiet().process_budget(false)));
        let contradiction = quiet().process_budget(true).max_bytes(1).build(Backend::counting());
        expect_error(contradiction, ErrorKind::InvalidSetting, &["max_bytes", "process_budget"]);

        let _parents = counting(quiet());
        process::forked(|| assert!(evicts(quiet())));
    });
}
