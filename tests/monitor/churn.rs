//! Memory that is mapped, used and unmapped all the time pays for a watch only if it gets hits.

use std::ptr;

use pincache::{Cache, Region};

use crate::support::rungs::{on_rungs, on_top_rung};
use crate::support::*;
use crate::watch_extent::watched_bytes;

fn buffer() -> Block {
    Block::new(Source::Mmap, pages(16))
}

fn use_once_each(cache: &TestCache, count: usize) {
    (0..count).for_each(|_| _ = cache.use_once(buffer().all()));
}

#[test]
fn buffers_that_are_used_once_stop_being_watched_until_one_is_used_again() {
    on_top_rung(|stage| {
        let cache = stage.cache();
        use_once_each(&cache, 1000);
        let block = buffer();
        let first = cache.use_once(block.all());
        assert_eq!((watched_bytes(block.all()), cache.stats().idle.entries), (0, 0));
        assert_ne!(cache.warm(block.all()), first);
        assert_eq!(watched_bytes(block.all()), block.all().len());
        cache.warm(buffer().all());
    });
}

#[test]
fn so_do_buffers_that_refill_a_hole_among_watched_ones() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder().max_bytes(usize::MAX), Backend::counting());
        // So many that they fill every older hole.
        let mut kept: Vec<_> = (0..200).map(|_| buffer()).collect();
        kept.iter().for_each(|block| _ = cache.warm(block.all()));
        drop(kept.remove(150));
        use_once_each(&cache, 1000);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: it maps and unmaps pages of its own.
        unsafe {
            let reserved = libc::mmap(ptr::null_mut(), pages(16), libc::PROT_NONE, flags, -1, 0);
            let watched = watched_bytes(Region::new(reserved.addr(), pages(16)));
            assert_eq!(watched, pages(16), "a reservation is no throwaway");
            libc::munmap(reserved, pages(16));
        }
        assert_eq!(watched_bytes(buffer().all()), 0);
        let unforeseen = buffer();
        assert_eq!(watched_bytes(unforeseen.all()), pages(16), "the control: it is in the hole");
    });
}

/// Each that stayed unwatched would keep its neighbours apart for good.
#[test]
fn buffers_that_are_never_requested_are_seldom_taken_for_throwaways() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder().max_bytes(usize::MAX), Backend::counting());
        let pool: Vec<_> = (0..200).map(|_| buffer()).collect();
        pool.iter().for_each(|block| _ = cache.warm(block.all()));
        let is_kept =
            |(index, block): (usize, Block)| (index < 100 || index % 2 == 1).then_some(block);
        let _pool: Vec<_> = pool.into_iter().enumerate().filter_map(is_kept).collect();
        use_once_each(&cache, 1000);
        let kept: Vec<_> =
            (0..20).inspect(|_| use_once_each(&cache, 1)).map(|_| buffer()).collect();
        assert_eq!(kept.iter().filter(|block| watched_bytes(block.all()) == 0).count(), 1);
    });
}

#[test]
fn guessing_resumes_some_time_after_a_wrong_guess() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder().max_bytes(usize::MAX), Backend::counting());
        let mut pool: Vec<_> = (0..200).map(|_| buffer()).collect();
        pool.iter().for_each(|block| _ = cache.warm(block.all()));
        drop([pool.remove(150), pool.remove(120)]);
        use_once_each(&cache, 1000);
        let _never_requested = buffer();
        let next_is_watched = || {
            let block = buffer();
            cache.use_once(block.all());
            watched_bytes(block.all()) > 0
        };
        assert!(next_is_watched() && next_is_watched());
        use_once_each(&cache, 2000);
        assert!(!next_is_watched());
    });
}

#[test]
fn so_do_buffers_whose_unmap_the_program_reports_first() {
    on_top_rung(|stage| {
        let cache = stage.cache();
        for block in (0..1000).map(|_| buffer()) {
            cache.use_once(block.all());
            cache.invalidate(block.all());
        }
        let block = buffer();
        cache.use_once(block.all());
        assert_eq!(cache.stats().idle.entries, 0);
    });
}

#[test]
fn large_buffers_and_hooks_alone_are_cached_all_the_same() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        use_once_each(&cache, 1000);
        cache.warm(Block::new(Source::Mmap, 2 << 20).all());
    });
    on_rungs(&[pincache::Rung::Hooks], |stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        use_once_each(&cache, 1000);
        cache.warm(buffer().all());
    });
}

#[test]
fn a_mixed_workload_loses_less_than_a_point_of_its_hit_rate() {
    on_top_rung(|stage| {
        let mut worst = 0;
        for once_between in [1, 20, 200, 201, 500] {
            let cache = stage.build(Cache::builder(), Backend::counting());
            let rounds = 20;
            for _ in 0..rounds {
                use_once_each(&cache, once_between);
                let block = buffer();
                (0..2).for_each(|_| _ = cache.use_once(block.all()));
            }
            let (lost, requests) =
                (rounds - cache.stats().hits, rounds * (once_between as u64 + 2));
            assert!(lost * 100 < requests, "{lost} of {requests}");
            worst = worst.max(lost);
        }
        assert!(worst > 0, "the control: the policy never set in");
    });
}

#[test]
fn buffers_that_are_kept_end_it_before_their_second_use() {
    on_top_rung(|stage| {
        for unregistered_between in [0, 20] {
            let cache = stage.build(Cache::builder(), Backend::counting());
            use_once_each(&cache, 300);
            let mut others = Vec::new();
            let mut keep = |_| {
                let block = buffer();
                cache.use_once(block.all());
                others.extend((0..unregistered_between).map(|_| buffer()));
                block
            };
            let kept: Vec<_> = (0..100).map(&mut keep).collect();
            kept.iter().for_each(|block| _ = cache.use_once(block.all()));
            assert!((98..100).contains(&cache.stats().hits), "{}", cache.stats());
        }
    });
}

#[test]
fn a_miss_in_a_new_mapping_has_only_the_next_of_that_size_watched_in_advance() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let is_watched = |block: Block| watched_bytes(block.all()) > 0;
        let block = || Block::new(Source::Mmap, pages(700));
        cache.warm(block().all());
        assert_eq!([is_watched(block()), is_watched(block())], [true, false]);
    });
}
