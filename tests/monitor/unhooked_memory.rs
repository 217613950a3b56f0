//! Memory that an allocator maps and unmaps by inline system calls, as sanitizers and Go do.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use pincache::{Cache, Region, Rung};

use crate::address_reuse::{assert_sound, moves_wrong_bytes};
use crate::support::rungs::{WITH_HOOKS, on_rungs, on_top_rung};
use crate::support::*;

#[test]
fn its_hits_ask_the_kernel_and_are_never_stale() {
    on_top_rung(|stage| {
        let Some(()) = rungs::userfaultfd_suffices() else { return };
        let Some(cache) = stage.pinning_cache() else { return };
        assert_sound(&cache, Source::InlineBoth, 30_000);
        cache.finish();
    });
}

#[test]
fn control_if_the_kernel_does_not_tell_bytes_are_wrong() {
    on_top_rung(|stage| {
        let Some(()) = rungs::userfaultfd_suffices() else { return };
        let Some(cache) = stage.pinning_cache() else { return };
        let Some(()) = seccomp::hide_outstanding_events() else { return };
        assert!(moves_wrong_bytes(&cache, Source::InlineBoth, 1_000_000));
    });
}

#[test]
fn without_userfaultfd_it_is_not_cached() {
    on_rungs(&[Rung::Hooks], |stage| {
        let Some(cache) = stage.pinning_cache() else { return };
        // The same address as libc's own block had a moment ago.
        cache.warm(Block::new(Source::Mmap, 256 << 10).all());
        let hits = cache.stats().hits;
        assert!(!moves_wrong_bytes(&cache, Source::InlineBoth, 1000));
        assert_eq!(cache.stats().hits, hits);
    });
}

/// Whether a hit on `buffer` works on a thread that dies of any system call.
fn hits_without_a_system_call(cache: &TestCache, buffer: Region) -> bool {
    static DONE: AtomicU64 = AtomicU64::new(0);
    let (cache, before, threads) = (cache.clone(), DONE.load(SeqCst), process::thread_ids());
    thread::spawn(move || {
        cache.warm(buffer);
        seccomp::forbid_system_calls();
        cache.use_once(buffer);
        DONE.fetch_add(1, SeqCst);
        thread::yield_now();
    });
    eventually("the thread dies", || process::thread_ids().is_subset(&threads));
    DONE.load(SeqCst) > before
}

#[test]
fn ordinary_memory_beside_it_keeps_its_fast_hits() {
    on_rungs(&WITH_HOOKS, |stage| {
        let Some(()) = seccomp::available() else { return };
        let older = [Source::Mmap, Source::Malloc].map(|source| Block::new(source, 1 << 20));
        // An ordinary user's default limit is below the grown block's size.
        let cache = stage.build(Cache::builder().max_bytes(usize::MAX), Backend::counting());
        for _ in 0..10 {
            cache.use_once(Block::new(Source::InlineBoth, 1 << 20).all());
        }
        // A later report of these unmaps would cast doubt on the next owner of their addresses.
        cache.stats();
        let mut grown = Block::new(Source::Mmap, 1 << 20);
        grown.resize(64 << 20);
        let newer = [grown, Block::new(Source::Malloc, 64), Block::new(Source::Malloc, 1 << 20)];
        for block in older.iter().chain(&newer) {
            assert!(hits_without_a_system_call(&cache, block.all()));
        }
        if stage.has_userfaultfd() {
            let inline = Block::new(Source::InlineBoth, 1 << 20);
            assert!(!hits_without_a_system_call(&cache, inline.all()), "the control");
        }
    });
}
