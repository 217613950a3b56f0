//! Watching does not harm the program: same results, few mappings, flat memory, no stall.

use pincache::{Cache, Region, Rung};

use crate::operations::Route;
use crate::support::rungs::{Stage, WATCHING, WITH_HOOKS, on_rungs};
use crate::support::*;

/// The result and `errno` of a series of memory calls, good and bad, aimed at a buffer.
fn outcomes_of_memory_calls(before_each: impl Fn(Region)) -> Vec<(Option<bool>, Option<i32>)> {
    use libc::{SYS_madvise, SYS_mmap, SYS_mremap, SYS_munmap, SYS_shmat, SYS_shmdt};
    let (len, huge, dontneed) = (pages(2), usize::MAX - 9, libc::MADV_DONTNEED as usize);
    let fixed = (libc::MAP_PRIVATE | libc::MAP_FIXED) as usize;
    let anonymous = fixed | libc::MAP_ANONYMOUS as usize;
    let mut outcomes = Vec::new();
    for route in [Route::Wrapper, Route::Syscall] {
        for index in 0.. {
            let memory = Mapping::new(4);
            let addr = memory.all().addr();
            let calls: &[(_, &[usize])] = &[
                (SYS_munmap, &[addr, len]),
                (SYS_munmap, &[addr + 1, len]),
                (SYS_munmap, &[addr, 0]),
                (SYS_munmap, &[addr, huge]),
                (SYS_madvise, &[addr, len, dontneed]),
                (SYS_madvise, &[addr, 0, dontneed]),
                (SYS_madvise, &[addr + 1, len, dontneed]),
                (SYS_madvise, &[addr, len, 12345]),
                (SYS_madvise, &[addr, len, libc::MADV_REMOVE as _]),
                (SYS_mmap, &[addr, len, 3, anonymous, usize::MAX]),
                (SYS_mmap, &[addr, 0, 3, anonymous, usize::MAX]),
                (SYS_mmap, &[addr, len, 3, fixed, usize::MAX]),
                (SYS_mremap, &[addr, pages(4), len]),
                (SYS_mremap, &[addr, len, pages(64)]),
                (SYS_mremap, &[addr, len, 0]),
                (SYS_shmat, &[usize::MAX, addr, libc::SHM_REMAP as _]),
                (SYS_shmdt, &[addr]),
            ];
            let Some(&(number, args)) = calls.get(index) else {
                break;
            };
            before_each(memory.all());
            // SAFETY: this is the calling thread's own `errno`.
            unsafe { *libc::__errno_location() = libc::EDOM };
            let result = route.call(number, args).ok();
            let errno = std::io::Error::last_os_error().raw_os_error();
            assert!(
                result.is_none_or(|value| value == 0 || value == addr),
                "call {index}: {result:?}"
            );
            outcomes.push((result.map(|value| value == addr), errno));
        }
    }
    outcomes
}

#[test]
fn memory_calls_give_the_same_results_and_errno() {
    on_rungs(&WATCHING, |stage| {
        let unwatched = outcomes_of_memory_calls(|_| {});
        let cache = stage.cache();
        assert_eq!(outcomes_of_memory_calls(|buffer| _ = cache.warm(buffer)), unwatched);
        assert_eq!(
            Route::Syscall.call(libc::SYS_getpid, &[]).unwrap(),
            std::process::id() as usize
        );
    });
}

#[test]
fn a_buffer_that_was_registered_in_part_can_be_resized() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.cache();
        for source in [Source::Mmap, Source::Malloc] {
            let mut block = Block::new(source, 1 << 20);
            fill(block.part(0, 512 << 10), 7);
            for len in [2 << 20, 64 << 20, 600 << 10, 8 << 20] {
                cache.warm(block.part(100 << 10, 8 << 10));
                let old = cache.prime(block.part(block.all().len() - 64, 64));
                block.resize(len);
                // SAFETY: the block is at least this long, and was filled.
                let kept = unsafe {
                    std::slice::from_raw_parts(block.all().addr() as *const u64, 64 << 10)
                };
                assert!(kept.iter().all(|&word| word == 7));
                assert!(cache.is_fresh(block.part(len - 64, 64), old));
            }
        }
    });
}

#[test]
fn many_entries_in_one_mapping_do_not_split_it() {
    on_rungs(&WATCHING, |stage| {
        let (cache, memory) =
            (stage.build(Cache::builder(), Backend::counting()), Mapping::for_buffers(1000));
        let before = process::mapping_count();
        (0..1000).for_each(|index| _ = cache.warm(memory.buffer(index)));
        assert!(process::mapping_count() <= before + 10);
    });
}

fn check_growth(stage: Stage, source: Source, block_len: usize) {
    let cache = stage.build(Cache::builder(), Backend::counting());
    let mut blocks = Vec::with_capacity(5000);
    let before = process::mapping_count();
    for _ in 0..scaled(5000).max(200) {
        let block = Block::new(source, block_len);
        fill(block.part(0, 64), 1);
        cache.use_once(block.part(0, 64));
        blocks.push(block);
    }
    let gained = process::mapping_count().saturating_sub(before);
    eprintln!("{source:?}: {gained} more mappings");
    assert!(gained <= 50);
    cache.warm(blocks.last().unwrap().part(0, 64));
}

#[test]
fn a_growing_heap_gains_few_mappings() {
    for rung in WITH_HOOKS {
        // With one arena the heap grows by `brk`, and otherwise by `mprotect`.
        for arenas in ["1", "8"] {
            Child::new(format!("{rung}, {arenas} arenas")).env("MALLOC_ARENA_MAX", arenas).run(
                || {
                    Stage::reach(rung)
                        .into_iter()
                        .for_each(|stage| check_growth(stage, Source::Malloc, 64 << 10));
                },
            );
        }
    }
}

#[test]
fn adjacent_mappings_still_merge() {
    on_rungs(&WITH_HOOKS, |stage| check_growth(stage, Source::Mmap, 64 << 10));
}

#[test]
fn pages_mapped_over_a_watched_mapping_merge_with_it() {
    on_rungs(&WITH_HOOKS, |stage| {
        let count = scaled(2000).max(200);
        let (cache, memory) = (stage.cache(), Mapping::for_buffers(count));
        cache.prime(memory.buffer(0));
        let before = process::mapping_count();
        for index in 1..count {
            // The same flags as the mapping has, or the kernel would not merge them anyway.
            let flags = libc::MAP_FIXED | libc::MAP_NORESERVE;
            Route::Wrapper.map_anonymous(memory.buffer(index), flags).unwrap();
            fill(memory.buffer(index), 1);
            if index == 1 {
                // A miss elsewhere must not make the library forget this mapping.
                cache.use_once(Mapping::new(1).all());
            }
        }
        assert!(process::mapping_count() <= before + 10);
        let (whole, moved) = (memory.all(), Mapping::for_buffers(count));
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
        let args = [whole.addr(), whole.len(), whole.len(), flags, moved.all().addr()];
        Route::Wrapper.call(libc::SYS_mremap, &args).unwrap();
    });
}

#[test]
fn a_reservation_that_is_committed_step_by_step_stays_in_one_piece() {
    on_rungs(&WITH_HOOKS, |stage| {
        let steps = scaled(5000).max(200);
        let cache = stage.build(Cache::builder(), Backend::counting());
        let memory = Mapping::new(16 * steps);
        memory.protect(libc::PROT_NONE);
        let before = process::mapping_count();
        for step in 0..steps {
            let committed = memory.span(16 * step, 16);
            // SAFETY: the pages are the mapping's.
            let result = unsafe {
                libc::mprotect(
                    committed.addr() as _,
                    committed.len(),
                    libc::PROT_READ | libc::PROT_WRITE,
                )
            };
            assert_eq!(result, 0);
            cache.prime(memory.span(16 * step, 1));
        }
        let gained = process::mapping_count().saturating_sub(before);
        assert!(gained <= 50, "{gained} more mappings");
    });
}

/// Without hooks, new memory is not watched before its first touch, so it never merges.
#[test]
fn on_userfaultfd_alone_watching_stops_well_short_of_the_kernels_limit() {
    const USUAL_LIMIT: usize = 65_530;
    on_rungs(&[Rung::Userfaultfd], |stage| {
        let cache = stage.build(Cache::builder().max_regions(16), Backend::counting());
        let used_block = |_| {
            let block = Block::new(Source::Mmap, pages(1));
            fill(block.part(0, 64), 1);
            cache.use_once(block.all());
            block
        };
        let _blocks: Vec<_> = (0..scaled(USUAL_LIMIT)).map(used_block).collect();
        assert!(process::mapping_count() < USUAL_LIMIT * 3 / 4);
    });
}

#[test]
fn memory_stays_flat_through_many_unmaps_with_no_cache_call() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(Cache::builder().reaper(false), Backend::counting());
        let count = scaled(20_000);
        let memory = Mapping::new(count + 1);
        cache.warm(memory.span(count, 1));
        let before = process::resident_kib();
        for page in 0..count {
            memory.discard(memory.span(page, 1));
            memory.unmap(memory.span(page, 1));
        }
        // Less than 8 bytes for each event.
        assert!(process::resident_kib() < before + 256);
        assert_eq!(cache.use_once(memory.span(count, 1)), 1);
    });
}

#[test]
fn a_storm_of_discards_stalls_neither_mmap_nor_requests() {
    on_rungs(&WATCHING, |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(5));
        cache.warm(memory.span(4, 1));
        // If a request waited for a lull, this would run into the watchdog.
        under_load(
            4,
            |thread| memory.discard(memory.span(thread, 1)),
            || {
                for _ in 0..scaled(500) {
                    cache.use_once(memory.span(4, 1));
                    let block = Mapping::new(1);
                    let old = cache.use_once(block.all());
                    block.discard(block.all());
                    assert!(cache.is_fresh(block.all(), old));
                }
            },
        );
    });
}

#[test]
fn a_backend_may_allocate_free_and_unmap_watched_memory() {
    on_rungs(&WATCHING, |stage| {
        let scratch = std::sync::Arc::new(Mapping::new(1));
        let (watched, heap) = (scratch.all(), Block::new(Source::Malloc, 64));
        let churn = move || {
            drop([Block::new(Source::Malloc, 1 << 20), Block::new(Source::Mmap, pages(1))]);
            Route::Wrapper.map_anonymous(scratch.all(), libc::MAP_FIXED).map(drop)
        };
        let backend =
            Backend::counting().on_deregister(churn.clone()).on_register(move |_| churn());
        let cache = stage.build(Cache::builder().max_regions(3), backend);
        in_parallel(3, |_| {
            for _ in 0..scaled(500) {
                for buffer in [watched, heap.all(), Mapping::new(1).all()] {
                    cache.use_once(buffer);
                }
            }
        });
        cache.finish();
    });
}

#[test]
fn the_library_prints_nothing() {
    let stderr = Child::new("default").run(|| {
        let cache = Cache::builder().build(Backend::counting()).unwrap();
        cache.use_once(Mapping::new(1).all());
        assert!(cache.try_hold(Region::new(0, 0)).is_err());
    });
    assert_eq!(stderr.unwrap_or_default(), "");
}
