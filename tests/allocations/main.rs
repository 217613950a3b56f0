//! Tests that need a global allocator of their own.
//!
//! This one counts calls, and gives each allocation a mapping, so that everything the library
//! allocates or frees comes back to it through the hooks.
#![cfg(feature = "io-uring")]

#[path = "../support/mod.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use pincache::{Access, Cache, Region, Rung};
use support::rungs::{Stage, WATCHING, WITH_HOOKS, WITH_USERFAULTFD, on_rungs};
use support::*;

struct MappingPerAllocation;

#[global_allocator]
static ALLOCATOR: MappingPerAllocation = MappingPerAllocation;
static CALLS_BY_ALL_THREADS: AtomicU64 = AtomicU64::new(0);
thread_local!(static CALLS_BY_THIS_THREAD: Cell<u64> = const { Cell::new(0) });

/// Blocks that are aligned to pages, as the process's state is.
static PAGES_MADE: AtomicU64 = AtomicU64::new(0);
static LIVE_PAGES: AtomicU64 = AtomicU64::new(0);
static RACERS: AtomicU64 = AtomicU64::new(0);
thread_local!(static IS_RACING: Cell<bool> = const { Cell::new(false) });

fn count_call() {
    CALLS_BY_ALL_THREADS.fetch_add(1, SeqCst);
    CALLS_BY_THIS_THREAD.set(CALLS_BY_THIS_THREAD.get() + 1);
}

// SAFETY: each block is an aligned part of a new mapping.
unsafe impl GlobalAlloc for MappingPerAllocation {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count_call();
        if layout.align() >= page_size() && IS_RACING.get() {
            LIVE_PAGES.fetch_add(1, SeqCst);
            PAGES_MADE.fetch_add(1, SeqCst);
            // Each thread has found that the process has no state yet, and is making it.
            while PAGES_MADE.load(SeqCst) < RACERS.load(SeqCst) {
                std::thread::yield_now();
            }
        }
        // What is left of this stays mapped, and is never touched.
        let slack = layout.align().saturating_sub(page_size());
        let (len, protection, flags) = (
            layout.size() + slack,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: this only makes new memory.
        match unsafe { libc::mmap(std::ptr::null_mut(), len, protection, flags, -1, 0) } {
            libc::MAP_FAILED => std::ptr::null_mut(),
            block => block.map_addr(|addr| addr.next_multiple_of(layout.align())).cast(),
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count_call();
        LIVE_PAGES.fetch_sub((layout.align() >= page_size() && IS_RACING.get()).into(), SeqCst);
        // SAFETY: `alloc` made this mapping.
        unsafe { libc::munmap(block.cast(), layout.size()) };
    }
}

/// More than any batch or buffer of fixed size is likely to hold.
const BUFFERS: usize = 600;

/// Invalidates idle, held and overlapping entries, one by one and then all at once.
///
/// That happens on a thread which has never used the cache, and so has no thread-local state.
fn check_invalidation(stage: Stage, invalidate: impl Fn(&TestCache, &Mapping, Region) + Sync) {
    for reaper in [false, true] {
        let cache = stage.build(
            Cache::builder().max_bytes(usize::MAX).reaper(reaper).merge(false),
            Backend::counting(),
        );
        let (memory, sentinel) = (Mapping::for_buffers(BUFFERS), Mapping::new(1));
        let mut held = Vec::new();
        for index in 0..BUFFERS {
            cache.use_once(memory.buffer(index));
            let overlapping = cache.hold_with(memory.span(2 * index, 2), Access::RELAXED_ORDERING);
            held.extend((index % 5 == 0).then_some(overlapping));
        }
        cache.warm(sentinel.all());

        in_parallel(1, |_| {
            // The reaper may allocate. Without it, no thread may, the userfaultfd reader included.
            let calls = || {
                if reaper { CALLS_BY_THIS_THREAD.get() } else { CALLS_BY_ALL_THREADS.load(SeqCst) }
            };
            eventually("the test harness is done allocating", process::other_threads_sleep);
            let before = (calls(), bytes_in_use_by_malloc());
            for index in 0..BUFFERS / 2 {
                invalidate(&cache, &memory, memory.buffer(index));
            }
            invalidate(&cache, &memory, memory.span(BUFFERS, BUFFERS));
            // The reader takes this event only when it has dealt with those above.
            invalidate(&cache, &sentinel, sentinel.all());
            assert_eq!(calls(), before.0, "reaper: {reaper}");
            if !reaper {
                assert_eq!(bytes_in_use_by_malloc(), before.1);
                assert_eq!(cache.ledger().live_count(), 2 * BUFFERS + 1, "the backend was called");
            }

            drop(std::hint::black_box(Box::new(0)));
            assert_eq!(calls(), before.0 + 2, "the control: calls are not being counted");
        });
        drop(held);
        eventually("every entry was invalidated", || {
            cache.collect();
            cache.ledger().live_count() == 0
        });
        cache.finish();
    }
}

/// libc allocates too, for instance to register a thread-local destructor.
fn bytes_in_use_by_malloc() -> usize {
    // SAFETY: `mallinfo2` has no preconditions.
    unsafe { libc::mallinfo2() }.uordblks
}

#[test]
fn invalidate_neither_allocates_nor_frees() {
    on_rungs(&[Rung::External], |stage| {
        check_invalidation(stage, |cache, _, region| cache.invalidate(region))
    });
}

#[test]
fn a_hook_neither_allocates_nor_frees() {
    on_rungs(&WITH_HOOKS, |stage| {
        check_invalidation(stage, |_, memory, region| memory.unmap(region));
        check_invalidation(stage, |_, memory, region| memory.discard(region));
    });
}

#[test]
fn the_userfaultfd_reader_neither_allocates_nor_frees() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        check_invalidation(stage, |_, memory, region| memory.unmap_inline(region))
    });
}

#[test]
fn a_traced_hook_does_not_either() {
    let directory = std::env::temp_dir().join(format!("pincache-hooks-{}", std::process::id()));
    let child =
        Child::new("traced").env("PINCACHE_TRACE", directory.join("trace").to_str().unwrap());
    let is_parent = std::env::var_os("PINCACHE_TRACE").is_none();
    is_parent.then(|| std::fs::create_dir(&directory).unwrap());
    child.run(|| {
        let stage = Stage::reach(Rung::HooksAndUserfaultfd);
        stage
            .into_iter()
            .for_each(|it| check_invalidation(it, |_, memory, region| memory.unmap(region)));
    });
    std::fs::remove_dir_all(directory).unwrap();
}

/// A leak checker would fail the program for it.
#[test]
fn threads_that_race_to_make_the_first_budget_leak_nothing() {
    isolated(|| {
        RACERS.store(3, SeqCst);
        in_parallel(3, |_| {
            IS_RACING.set(true);
            drop(Cache::builder().process_budget(true).build_budget().unwrap());
        });
        // The monitors' state, and the place of the process's budget.
        assert_eq!(LIVE_PAGES.load(SeqCst), 2);
    });
}

#[test]
fn hits_do_not_allocate() {
    on_rungs(&WATCHING, |stage| {
        let (cache, memory) = (stage.build(Cache::builder(), Backend::counting()), Mapping::new(1));
        cache.warm(memory.all());
        let before = CALLS_BY_THIS_THREAD.get();
        for _ in 0..1000 {
            assert_eq!(cache.use_once(memory.all()), 1);
        }
        assert_eq!(CALLS_BY_THIS_THREAD.get(), before);
    });
}

#[test]
fn vectors_from_a_rust_allocator_are_never_stale() {
    on_rungs(&WATCHING, |stage| {
        let Some(cache) = stage.pinning_cache() else {
            return;
        };
        in_parallel(4, |thread| {
            for round in 0..scaled(1000) {
                let stamp = (4 * round + thread + 1) as u64;
                let mut words = vec![stamp; 512];
                for len in [512, 4096] {
                    words.resize(len, stamp);
                    cache.use_once(Region::of(&words));
                    let held = cache.register(&words, Access::LOCAL_READ).unwrap();
                    assert!(cache.backend().sends(held.handle(), Region::of(&words), stamp));
                }
            }
        });
        assert!(cache.stats().hits > 0);
        cache.finish();
    });
}
