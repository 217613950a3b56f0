//! The userfaultfd reader: who waits for it, and when it leaves.

use std::collections::BTreeSet;

use pincache::{Cache, Region};

use crate::operations::Route;
use crate::support::rungs::{
    WATCHING, WITH_USERFAULTFD, on_rungs, on_top_rung, watch_with_own_userfaultfd,
};
use crate::support::*;

/// How often the reader has woken while `work` ran.
fn wakes_during(work: impl FnOnce()) -> u64 {
    let name = |id: &String| std::fs::read_to_string(format!("/proc/self/task/{id}/comm"));
    let is_reader = |id: &String| name(id).is_ok_and(|name| name == "pincache-uffd\n");
    let reader = process::thread_ids().into_iter().find(is_reader).unwrap();
    let count = || {
        eventually("the reader sleeps", process::other_threads_sleep);
        process::sleep_count(&reader)
    };
    let before = count();
    work();
    count() - before
}

/// A call that waits for the reader can keep the process from ever stopping.
#[test]
fn no_call_through_libc_waits_for_it() {
    on_top_rung(|stage| {
        let cache = stage.build(Cache::builder().reaper(false), Backend::counting());
        let replace_much = |route: Route| {
            // More mappings than any table of recent ones holds, and each is used and then cut up.
            let all: Vec<_> = (0..300).map(|_| Mapping::new(8)).collect();
            all.iter().for_each(|memory| _ = cache.warm(memory.span(0, 1)));
            for memory in &all {
                let page = |index| memory.span(index, 1);
                let discard = |index| [page(index).addr(), pages(1), libc::MADV_DONTNEED as usize];
                let moving = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
                for (number, args) in [
                    (libc::SYS_madvise, &discard(1)[..]),
                    (libc::SYS_munmap, &[page(2).addr(), pages(1)]),
                    (libc::SYS_madvise, &discard(1)),
                    (
                        libc::SYS_mremap,
                        &[page(3).addr(), pages(1), pages(1), moving, page(4).addr()],
                    ),
                    (libc::SYS_madvise, &discard(0)),
                ] {
                    route.call(number, args).unwrap();
                }
                route.map_anonymous(page(6), libc::MAP_FIXED).unwrap();
            }
        };
        assert_eq!(wakes_during(|| replace_much(Route::Wrapper)), 0);
        assert_eq!(wakes_during(|| replace_much(Route::Syscall)), 0);
        assert!(wakes_during(|| replace_much(Route::Inline)) > 0, "the control");
    });
}

#[test]
fn pages_that_libc_has_discarded_are_still_watched() {
    on_top_rung(|stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(4));
        cache.warm(memory.span(0, 1));
        memory.discard(memory.span(1, 2));
        let old = cache.prime(memory.span(2, 1));
        let discard = [memory.span(2, 1).addr(), pages(1), libc::MADV_DONTNEED as usize];
        Route::Inline.call(libc::SYS_madvise, &discard).unwrap();
        assert!(cache.is_fresh(memory.span(2, 1), old));
    });
}

#[test]
fn it_stays_when_a_sandbox_keeps_it_from_polling() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(3));
        let Some(()) = seccomp::block_polling() else { return };
        for page in (0..3).map(|index| memory.span(index, 1)) {
            let old = cache.prime(page);
            Route::Inline.map_anonymous(page, libc::MAP_FIXED).unwrap();
            assert!(cache.is_fresh(page, old));
        }
        assert_eq!(cache.rung(), stage.rung);
    });
}

#[test]
fn it_stays_when_a_sandbox_keeps_it_from_checking_its_descriptor() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(1));
        let old = cache.prime(memory.all());
        let Some(()) = seccomp::block_fstat() else { return };
        Route::Inline.map_anonymous(memory.all(), libc::MAP_FIXED).unwrap();
        assert!(cache.is_fresh(memory.all(), old));
        assert_eq!(cache.rung(), stage.rung);
    });
}

#[test]
fn the_last_cache_leaves_no_thread_descriptor_watch_or_memory() {
    on_rungs(&WATCHING, |stage| {
        let count = scaled(5000).max(100);
        // Each is alone in its part of the address space, which is the most that a record can cost.
        let far_apart = |index: usize| pincache::Region::new((1 << 38) + (index << 22), pages(1));
        let before = (process::thread_ids(), process::descriptor_count(), process::resident_kib());
        let kept = Mapping::new(2);
        for _ in 0..2 {
            let caches = [(); 2].map(|()| stage.build(Cache::builder(), Backend::counting()));
            for page in (0..count).map(far_apart) {
                Route::Wrapper.map_anonymous(page, libc::MAP_FIXED).unwrap();
                caches[0].use_once(page);
            }
            let [first, last] = caches;
            drop(first);
            let old = last.warm(kept.all());
            kept.discard(kept.all());
            assert!(last.is_fresh(kept.all(), old), "one cache is enough to keep the monitors");
            assert!(!stage.has_userfaultfd() || watch_with_own_userfaultfd(kept.all()).is_err());
            last.close().unwrap();
            assert_eq!(last.rung(), stage.rung);
            drop(last);

            let threads: &BTreeSet<_> = &before.0;
            eventually("our threads are gone", || process::thread_ids() == *threads);
            assert_eq!(process::descriptor_count(), before.1);
            assert!(!stage.has_userfaultfd() || watch_with_own_userfaultfd(kept.all()).is_ok());
            // SAFETY: it only gives free memory back.
            unsafe { libc::malloc_trim(0) };
            assert!(
                process::resident_kib() < before.2 + 2048,
                "{} KiB",
                process::resident_kib() - before.2
            );
        }
    });
}

/// Closing the descriptor would end no watch then, and the next unmap would wait for ever.
#[test]
fn its_watches_end_with_it_although_a_child_has_the_descriptor() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.build(Cache::builder(), Backend::counting()), Mapping::new(1));
        cache.warm(memory.all());
        // SAFETY: the child only sleeps, and the parent ends it.
        unsafe {
            // No fork handler runs for this.
            let child =
                inline_syscall(libc::SYS_clone, [libc::SIGCHLD as usize, 0, 0, 0, 0, 0]).unwrap();
            if child == 0 {
                libc::sleep(600);
                libc::_exit(0);
            }
            drop(cache);
            let ended = watch_with_own_userfaultfd(memory.all()).is_ok();
            libc::kill(child as _, libc::SIGKILL);
            assert!(ended);
        }
    });
}

/// Alignment, or a prefetch of a freed buffer, can ask for any page of the process.
#[test]
fn a_request_for_the_page_that_wakes_the_reader_does_not_keep_it_from_ending() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let is_read_only = |line: &&str| line.contains(" r--p ") && line.trim_end().ends_with(" 0");
        let starts = maps.lines().filter(is_read_only).map(|line| line.split('-').next().unwrap());
        let page_at = |start| Region::new(usize::from_str_radix(start, 16).unwrap(), 1);
        assert!(starts.inspect(|start| _ = cache.use_once(page_at(*start))).count() > 0);
        cache.finish();
    });
}
