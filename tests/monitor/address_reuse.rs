//! Threads that allocate, use and free, so that addresses pass from one to another.
//!
//! The kernel frees an address before it reports the unmap. Another thread can map that address
//! and ask for it in between.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pincache::{Cache, Monitor, Rung};

use crate::support::rungs::{WATCHING, WITH_USERFAULTFD, on_rungs, on_top_rung};
use crate::support::*;

const THREADS: usize = 4;
const BLOCK: usize = 256 << 10;

/// Whether any of the transfers moved a wrong byte. Stops at the first that does.
pub fn moves_wrong_bytes(cache: &TestCache, source: Source, transfers: usize) -> bool {
    // SAFETY: this only tunes glibc's malloc, so that it maps each block by itself.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
    let found = AtomicBool::new(false);
    in_parallel(THREADS, |thread| {
        for stamp in (thread..transfers).step_by(THREADS).take_while(|_| !found.load(Relaxed)) {
            let block = Block::new(source, BLOCK);
            // A few bytes tell a stale key as well as many.
            let buffer = block.part(0, 64);
            if !cache.transfers(buffer, stamp as u64 + 1) {
                found.store(true, Relaxed);
            }
            if stamp % 5 == 0 {
                cache.use_once(buffer);
            }
        }
    });
    found.into_inner()
}

#[track_caller]
pub fn assert_sound(cache: &TestCache, source: Source, transfers: usize) {
    let hits = cache.stats().hits;
    assert!(
        !moves_wrong_bytes(cache, source, scaled(transfers).max(400)),
        "wrong bytes with {source:?}"
    );
    assert!(cache.stats().hits > hits, "nothing was cached");
}

fn userfaultfd_alone() -> Option<TestCache> {
    rungs::userfaultfd_suffices()?;
    Some(Cache::builder().monitor(Monitor::Userfaultfd).build(Backend::pinning()?).unwrap())
}

#[test]
fn a_million_transfers_with_default_settings() {
    on_top_rung(|stage| {
        let Some(cache) = stage.pinning_cache() else {
            return;
        };
        assert_sound(&cache, Source::Malloc, 1_000_000);
        cache.finish();
    });
}

#[test]
fn through_libc_on_every_rung() {
    on_rungs(&WATCHING, |stage| {
        let Some(cache) = stage.pinning_cache() else {
            return;
        };
        assert_sound(&cache, Source::Malloc, 30_000);
        assert_sound(&cache, Source::Mmap, 10_000);
        cache.finish();
    });
}

#[test]
fn with_an_inline_munmap() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let Some(cache) = stage.pinning_cache() else {
            return;
        };
        assert_sound(&cache, Source::InlineMunmap, 30_000);
        cache.finish();
    });
}

#[test]
fn with_both_calls_inline_when_userfaultfd_is_asked_for() {
    on_top_rung(|_| {
        let Some(cache) = userfaultfd_alone() else {
            return;
        };
        assert_sound(&cache, Source::InlineBoth, 30_000);
        cache.finish();
    });
}

#[test]
fn control_without_asking_the_kernel_for_outstanding_events_bytes_are_wrong() {
    on_top_rung(|_| {
        let Some(cache) = userfaultfd_alone() else {
            return;
        };
        let Some(()) = seccomp::hide_outstanding_events() else {
            return;
        };
        assert!(moves_wrong_bytes(&cache, Source::Malloc, 1_000_000));
    });
}

#[test]
fn control_with_no_monitor_bytes_are_wrong() {
    on_rungs(&[Rung::External], |stage| {
        let Some(cache) = stage.pinning_cache() else {
            return;
        };
        assert!(moves_wrong_bytes(&cache, Source::Malloc, 1000));
    });
}

/// A discard is reported before the pages go, so a merge must not pick them up in between.
#[test]
fn a_merge_does_not_pin_pages_that_are_about_to_be_discarded() {
    on_rungs(&WATCHING, |stage| {
        let Some(cache) = stage.pinning_cache() else {
            return;
        };
        let memory = Mapping::new(4);
        in_parallel(2, |thread| {
            for stamp in 1..=scaled(10_000) as u64 {
                if thread == 0 {
                    memory.discard(memory.span(0, 1));
                    assert!(cache.transfers(memory.span(0, 1), stamp));
                    cache.use_once(memory.span(0, 2));
                } else {
                    cache.use_once(memory.span(1, 3));
                    memory.discard(memory.span(3, 1));
                }
            }
        });
        cache.finish();
    });
}
