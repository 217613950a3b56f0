//! Pages that go without the program naming them: the break, segments, libraries and stacks.

use pincache::{Cache, Region, Rung};

use crate::load_library;
use crate::operations::{ROUTES, Route, attach_segment, refill};
use crate::replaced_pages::claims;
use crate::support::rungs::{Stage, WATCHING, WITH_HOOKS, WITH_USERFAULTFD, on_rungs};
use crate::support::*;

/// Runs `body` on `rungs`, and as a control with no monitor. It gets the outcome to expect.
fn with_control(rungs: &[Rung], body: impl Fn(Stage, bool)) {
    on_rungs(&[rungs, &[Rung::External]].concat(), |stage| {
        body(stage, stage.rung != Rung::External)
    });
}

#[test]
fn lowering_the_break() {
    with_control(&WATCHING, |stage, noticed| {
        let cache = stage.cache();
        // SAFETY: this only moves the break up. Test threads do not allocate from that heap.
        let start = (unsafe { libc::sbrk(pages(10) as _) } as usize).next_multiple_of(page_size());
        let (buffer, top) = (Region::new(start, pages(8)), start + pages(9));
        for &route in ROUTES.iter().filter(|&&route| !noticed || claims(stage, route, true)) {
            for kept_pages in [0, 4, 7] {
                let old = cache.prime(buffer);
                route.call(libc::SYS_brk, &[buffer.end()]).unwrap();
                assert_eq!(cache.use_once(buffer), old, "only a neighbour went, by {route:?}");
                route.call(libc::SYS_brk, &[start + pages(kept_pages)]).unwrap();
                assert_eq!(Route::Inline.call(libc::SYS_brk, &[top]).unwrap(), top);
                assert_eq!(cache.is_fresh(buffer, old), noticed, "{route:?}, keeping {kept_pages}");
                // Lets libc's own idea of the break catch up.
                Route::Wrapper.call(libc::SYS_brk, &[top]).unwrap();
            }
        }
    });
}

/// With no descriptor to be had, a hook that needed `/proc` would fail.
fn without_proc(body: impl FnOnce()) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call takes an `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 1, ..limit });
        body();
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
    }
}

#[test]
fn detaching_a_segment() {
    with_control(&WITH_HOOKS, |stage, noticed| {
        let cache = stage
            .build(Cache::builder().cache_shared_mappings(true), Backend::pinning_if_possible());
        let _ = seccomp::block_mapping_queries();
        for route in [Route::Wrapper, Route::Syscall] {
            let memory = Mapping::new(8);
            attach_segment(route, memory.all()).unwrap();
            // `shmdt` names only the start, and also takes the part beyond other mappings.
            route.map_anonymous(memory.span(2, 1), libc::MAP_FIXED).unwrap();
            let buffer = memory.span(5, 2);
            let old = cache.use_once(buffer);
            if cache.use_once(buffer) != old {
                assert!(stage.has_userfaultfd());
                return skip("this kernel's userfaultfd cannot watch System V memory");
            }
            without_proc(|| _ = route.call(libc::SYS_shmdt, &[memory.all().addr()]).unwrap());
            refill(buffer).unwrap();
            assert_eq!(cache.is_fresh(buffer, old), noticed, "{route:?}");
        }
    });
}

#[test]
fn without_hooks_invalidate_makes_up_for_an_unseen_segment() {
    on_rungs(&[Rung::Userfaultfd], |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(4));
        cache.prime(memory.all());
        attach_segment(Route::Wrapper, memory.all()).unwrap();
        cache.invalidate(memory.all());
        // The segment is not watched, so this sends no event.
        memory.unmap(memory.all());
        refill(memory.all()).unwrap();

        let old = cache.prime(memory.all());
        memory.discard(memory.all());
        assert!(cache.is_fresh(memory.all(), old));
    });
}

/// The first page of zeroed data that follows a library's file mappings.
fn zeroed_data_of(library: &str) -> Region {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let last = maps.lines().rfind(|line| line.contains(library)).unwrap();
    let end = last.split(['-', ' ']).nth(1).unwrap();
    Region::new(usize::from_str_radix(end, 16).unwrap(), page_size())
}

#[test]
fn unloading_a_library() {
    with_control(&WITH_USERFAULTFD, |stage, noticed| {
        // The loader maps inline.
        if stage.has_userfaultfd() && rungs::userfaultfd_suffices().is_none() {
            return;
        }
        let cache = stage.cache();
        // Part of glibc, with more than a page of zeroed data.
        let Some(library) = required("libresolv", load_library(c"libresolv.so.2")) else {
            return;
        };
        let buffer = zeroed_data_of("libresolv");
        let old = cache.warm(buffer);
        // SAFETY: nothing else uses the library.
        assert_eq!(unsafe { libc::dlclose(library) }, 0);
        refill(buffer).unwrap();
        assert_eq!(cache.is_fresh(buffer, old), noticed);
    });
}

#[test]
fn the_stack_of_a_thread_that_ended() {
    // glibc keeps the stack for the next thread, but discards its pages.
    with_control(&WATCHING, |stage, noticed| {
        let cache = stage.cache();
        let on_a_new_stack = |old: Option<u64>| {
            let visit = |_| {
                // Deeper than the part that glibc keeps, which is 128 KiB on aarch64.
                let mut frame = [0_u64; 48 << 10];
                let deepest = Region::of(&std::hint::black_box(&mut frame)[..512]);
                let fresh = old.map(|old| cache.is_fresh(deepest, old));
                (deepest, cache.prime(deepest), fresh)
            };
            in_parallel(1, visit)[0]
        };
        let (first, old, _) = on_a_new_stack(None);
        let (second, _, fresh) = on_a_new_stack(Some(old));
        assert_eq!((second, fresh), (first, Some(noticed)));
    });
}
