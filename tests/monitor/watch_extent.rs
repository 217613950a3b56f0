//! Watching costs in proportion to what is cached.

use pincache::{Cache, Region};

use crate::descriptors::close_the_librarys_descriptors;
use crate::operations::Route;
use crate::support::rungs::{WITH_USERFAULTFD, on_rungs, on_top_rung, watch_with_own_userfaultfd};
use crate::support::*;

const MIB: usize = 1 << 20;

/// How many bytes of `region` any userfaultfd watches.
pub fn watched_bytes(region: Region) -> usize {
    let (mut area, mut total) = (0..0, 0);
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let bounds = line.split(' ').next().and_then(|range| range.split_once('-'));
        let hex = |text| usize::from_str_radix(text, 16).ok();
        if let Some((start, end)) = bounds.and_then(|(start, end)| hex(start).zip(hex(end))) {
            area = start.max(region.addr())..end.min(region.end());
        } else if line.starts_with("VmFlags:") && line.contains(" uw") {
            total += area.len();
        }
    }
    total
}

#[test]
fn a_large_mapping_is_watched_only_around_its_entries() {
    on_top_rung(|stage| {
        let (cache, block) = (stage.cache(), Block::new(Source::Mmap, 256 * MIB));
        let buffer = block.part(100 * MIB, 64);
        let old = cache.prime(buffer);
        assert!((1..=4 * MIB).contains(&watched_bytes(block.all())));
        assert!(watch_with_own_userfaultfd(block.part(200 * MIB, MIB)).is_ok());
        let discard = [buffer.addr(), pages(1), libc::MADV_DONTNEED as usize];
        Route::Inline.call(libc::SYS_madvise, &discard).unwrap();
        assert!(cache.is_fresh(buffer, old));
    });
}

fn discard_often(region: Region) {
    let discard = [region.addr(), region.len(), libc::MADV_DONTNEED as usize];
    (0..40).for_each(|_| _ = Route::Wrapper.call(libc::SYS_madvise, &discard).unwrap());
}

#[test]
fn discards_end_a_watch_that_has_no_entry_left_and_a_miss_brings_it_back() {
    on_top_rung(|stage| {
        let cache = stage.cache();
        for len in [MIB, 64 * MIB] {
            let memory = Mapping::new(len / page_size());
            let buffer = memory.span(len / page_size() / 2, 4);
            let neighbour = Region::new(buffer.end(), pages(1));
            let key = cache.prime(neighbour);
            discard_often(buffer);
            assert_eq!(cache.use_once(neighbour), key);
            assert_eq!(watched_bytes(neighbour), neighbour.len());

            cache.flush();
            discard_often(buffer);
            assert_eq!(watched_bytes(buffer), 0);

            let old = cache.prime(buffer);
            let discard = [buffer.addr(), pages(1), libc::MADV_DONTNEED as usize];
            Route::Inline.call(libc::SYS_madvise, &discard).unwrap();
            assert!(cache.is_fresh(buffer, old));
        }
    });
}

#[test]
fn the_whole_watch_that_a_fork_leaves_shrinks_again_and_the_mapping_can_move() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let block = Block::new(Source::Mmap, 64 * MIB);
        let held = cache.hold(block.part(10 * MIB, 64));
        process::forked(|| ());
        assert_eq!(watched_bytes(block.all()), 64 * MIB);
        let purged = block.part(30 * MIB, pages(16));
        discard_often(purged);
        assert_eq!((watched_bytes(purged), watched_bytes(held.region())), (0, pages(1)));
        drop(held);
        fill(purged, 1);
        move_away(block.all());
        // Its addresses may have a new owner.
        std::mem::forget(block);
    });
}

/// A new block that is written to before it is watched never merges with its watched neighbours.
#[test]
fn refills_that_cannot_merge_do_not_use_up_the_mappings() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let limit = process::mapping_limit();
        if limit > scaled(100_000) {
            return skip("it would take too long to reach vm.max_map_count");
        }
        let cache = stage.build(Cache::builder().reaper(false), Backend::counting());
        let memory = Mapping::new(limit + 2000);
        (0..limit + 2000).step_by(256).for_each(|page| _ = cache.use_once(memory.span(page, 1)));
        for page in (1..limit + 2000).step_by(2).map(|page| memory.span(page, 1)) {
            Route::Wrapper
                .map_anonymous(page, libc::MAP_FIXED | libc::MAP_POPULATE | libc::MAP_NORESERVE)
                .unwrap();
        }
        let count = process::mapping_count();
        assert!(count < limit - limit / 20, "{count} mappings");
    });
}

#[test]
fn refills_that_do_merge_cost_no_entry_however_many_they_are() {
    on_top_rung(|stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(3));
        let key = cache.warm(memory.span(0, 1));
        for round in 0..scaled(60_000) {
            let placement = libc::MAP_FIXED | libc::MAP_NORESERVE;
            Route::Wrapper.map_anonymous(memory.span(1, 1), placement).unwrap();
            // The reaper does this too, but at a time of its own.
            (round % 10_000 == 0).then(|| cache.collect());
        }
        assert_eq!(cache.use_once(memory.span(0, 1)), key);
    });
}

#[test]
fn a_cache_that_lives_on_gives_back_the_memory_of_its_dead_entries() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder().max_bytes(usize::MAX), Backend::counting());
        // Far apart they take tree nodes, and close together entries.
        for (count, stride) in [(scaled(10_000), 2 * MIB), (scaled(400_000), pages(2))] {
            for _round in 0..2 {
                let memory = Mapping::new(count * stride / page_size() + 1);
                let buffer = |index: usize| Region::new(memory.all().addr() + index * stride, 1);
                (0..count).for_each(|index| _ = cache.warm(buffer(index)));
                let full = process::resident_kib();
                drop(memory);
                cache.collect();
                let freed = full.saturating_sub(process::resident_kib());
                let expected = count * if stride == 2 * MIB { 4096 } else { 100 } / 1024;
                assert!(freed as usize + 4096 >= expected * 9 / 10, "{freed} of {expected} KiB");
            }
        }
    });
}

/// No hook would join the pieces for its owner's `mremap`.
#[test]
fn a_mapping_that_was_made_inline_is_not_split() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let Some(()) = rungs::userfaultfd_suffices() else { return };
        let (cache, block) = (stage.cache(), Block::new(Source::InlineBoth, 64 * MIB));
        cache.prime(block.part(30 * MIB, 64));
        assert_eq!(watched_bytes(block.all()), 64 * MIB);
    });
}

#[test]
fn a_split_mapping_grows_in_place_with_its_watch_and_its_keys() {
    on_top_rung(|stage| {
        let (cache, mut block) = (stage.cache(), Block::new(Source::Mmap, 128 * MIB));
        block.resize(64 * MIB);
        let start = block.all().addr();
        for len in (64..70).map(|mib| mib * MIB) {
            let tail = block.part(len - 64, 64);
            let key = cache.prime(tail);
            block.resize(len + MIB);
            assert_eq!((block.all().addr(), cache.use_once(tail)), (start, key));
        }
        assert!(watched_bytes(block.all()) <= 10 * MIB);
    });
}

/// Pieces that are first written to after the split would never merge again.
#[test]
fn a_mapping_that_was_split_before_its_first_write_can_still_move() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let memory = Mapping::new(64 * MIB / page_size());
        let at = |mib: usize| Region::new(memory.all().addr() + mib * MIB, 64);
        [20, 40].into_iter().for_each(|mib| _ = cache.warm(at(mib)));
        [0, 20, 30, 40, 60].into_iter().for_each(|mib| fill(at(mib), 7));
        let args = [memory.all().addr(), 64 * MIB, 128 * MIB, libc::MREMAP_MAYMOVE as usize];
        let moved = Route::Wrapper.call(libc::SYS_mremap, &args).unwrap();
        // SAFETY: the mapping is there now, and this word was filled.
        assert_eq!(unsafe { *((moved + 60 * MIB) as *const u64) }, 7);
    });
}

/// Doubles `memory` by `mremap`, although its next page is taken.
fn move_away(memory: Region) {
    let _ =
        Route::Inline.map_anonymous(Region::new(memory.end(), pages(1)), libc::MAP_FIXED_NOREPLACE);
    let args = [memory.addr(), memory.len(), 2 * memory.len(), libc::MREMAP_MAYMOVE as usize];
    Route::Wrapper.call(libc::SYS_mremap, &args).unwrap();
}

/// The child has no hook that could join the pieces.
#[test]
fn a_split_mapping_can_move_in_a_forked_child() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        for grown_by in [0, 16 * MIB] {
            let mut block = Block::new(Source::Mmap, 128 * MIB);
            block.resize(64 * MIB);
            cache.warm(block.part(30 * MIB, 64));
            block.resize(64 * MIB + grown_by);
            assert!(watched_bytes(block.all()) <= 4 * MIB);
            process::forked(|| move_away(block.all()));
        }
    });
}

#[test]
fn a_new_mapping_inherits_no_watch_from_one_that_was_unmapped_inline() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let memory = Mapping::new(64 * MIB / page_size());
        cache.warm(Region::new(memory.all().addr() + 30 * MIB, 64));
        memory.unmap_inline(memory.all());
        Route::Wrapper.map_anonymous(memory.all(), libc::MAP_FIXED_NOREPLACE).unwrap();
        memory.discard(memory.all());
        assert_eq!(watched_bytes(memory.all()), 0);
    });
}

#[test]
fn a_split_mapping_can_move_after_our_descriptor_was_closed() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let block = Block::new(Source::Mmap, 64 * MIB);
        [30, 32].into_iter().for_each(|mib| _ = cache.warm(block.part(mib * MIB, 64)));
        close_the_librarys_descriptors();
        move_away(block.all());
        // Its addresses may have a new owner.
        std::mem::forget(block);
    });
}

#[test]
fn a_watched_mapping_that_was_extended_in_place_can_still_move() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let whole = Mapping::new(24 * MIB / page_size());
        let at = |mib: usize, len: usize| Region::new(whole.all().addr() + mib * MIB, len * MIB);
        [at(0, 1), at(5, 19)].into_iter().for_each(|part| whole.unmap(part));
        Route::Wrapper.map_anonymous(at(1, 4), libc::MAP_FIXED).unwrap();
        fill(at(1, 1), 1);
        cache.warm(at(1, 1));
        Route::Wrapper.map_anonymous(at(5, 16), libc::MAP_FIXED).unwrap();
        fill(at(5, 1), 2);
        move_away(at(1, 20));
        // Its addresses may have a new owner.
        std::mem::forget(whole);
    });
}

#[test]
fn blocks_that_are_freed_and_mapped_again_among_entries_add_few_mappings() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let count = scaled(20_000).max(1000);
        let new_block = || Some(Block::new(Source::Mmap, pages(4)));
        let mut blocks: Vec<_> = (0..count).map(|_| new_block()).collect();
        blocks.iter().flatten().step_by(50).for_each(|block| _ = cache.use_once(block.all()));
        let (before, mut random) = (process::mapping_count(), fastrand::Rng::with_seed(seed()));
        for _ in 0..count / 2 {
            // Several neighbours at once, so that a new block may have no neighbour on one side.
            let some = &mut blocks[random.usize(..count - 3)..][..3];
            some.fill_with(|| None);
            some.fill_with(new_block);
            some.iter().flatten().for_each(|block| fill(block.part(0, 8), 1));
        }
        let gained = process::mapping_count().saturating_sub(before);
        assert!(gained < count / 20, "{gained} more mappings");
    });
}

#[test]
fn a_process_with_forty_thousand_mappings_still_gets_hits() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let memory = Mapping::new(2 * scaled(40_000).max(2000));
        let count = memory.all().len() / pages(2);
        (0..count).for_each(|index| memory.unmap(memory.span(2 * index, 1)));
        let cache = stage.build(Cache::builder(), Backend::counting());
        // Before Linux 6.11 each of these misses reads the list of mappings.
        (0..scaled(1500).max(20)).for_each(|index| _ = cache.warm(memory.span(2 * index + 1, 1)));
    });
}

/// The loader unmaps a library inline, so hooks alone would miss its `dlclose`.
#[test]
fn a_private_file_that_is_older_than_the_hooks_is_not_cached_without_a_watch() {
    on_top_rung(|stage| {
        let memory = Mapping::of_file(&memfd(1), 1, libc::MAP_PRIVATE);
        let cache = stage.build(Cache::builder().cache_shared_mappings(true), Backend::counting());
        let Some(()) = seccomp::block_watching() else { return };
        assert_ne!(cache.use_once(memory.all()), cache.use_once(memory.all()));
    });
}

#[test]
fn a_file_that_another_userfaultfd_owns_is_not_cached_by_the_hooks() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder().cache_shared_mappings(true), Backend::counting());
        let memory = Mapping::of_file(&memfd(1), 1, libc::MAP_SHARED);
        let Ok(_owner) = watch_with_own_userfaultfd(memory.all()) else {
            return skip("this kernel's userfaultfd cannot watch shared memory");
        };
        assert_ne!(cache.use_once(memory.all()), cache.use_once(memory.all()));
    });
}

#[test]
fn a_file_that_userfaultfd_refuses_is_cached_by_the_hooks_if_that_was_asked_for() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder().cache_shared_mappings(true), Backend::counting());
        let file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
        let map = |at: usize, flags: i32| {
            let fd = std::os::fd::AsRawFd::as_raw_fd(&file) as usize;
            let args =
                [at, pages(1), libc::PROT_READ as usize, (libc::MAP_SHARED | flags) as usize, fd];
            Region::new(Route::Wrapper.call(libc::SYS_mmap, &args).unwrap(), pages(1))
        };
        let page = map(0, 0);
        let old = cache.warm(page);
        assert_ne!(cache.use_once(map(page.addr(), libc::MAP_FIXED)), old);
    });
}
