//! One set of monitors serves every cache in the process.

use pincache::{Cache, Monitor};

use crate::operations::{Route, refill};
use crate::support::rungs::{WATCHING, on_rungs, on_top_rung};
use crate::support::*;

#[test]
fn every_cache_that_watches_a_buffer_notices() {
    on_rungs(&WATCHING, |stage| {
        let mut caches: Vec<_> = (0..70)
            .map(|_| stage.build(Cache::builder().reaper(false), Backend::counting()))
            .collect();
        caches.extend([stage.cache(), stage.cache()]);
        let memory = Mapping::new(4);
        // Closing some caches must not blind the others.
        while caches.len() > 1 {
            let old: Vec<_> = caches.iter().map(|cache| cache.prime(memory.all())).collect();
            let closed = caches.len() / 2;
            caches.drain(..closed).for_each(Requests::finish);
            memory.discard(memory.span(1, 1));
            assert!(
                caches
                    .iter()
                    .zip(&old[closed..])
                    .all(|(cache, &old)| cache.is_fresh(memory.all(), old))
            );
        }
    });
}

#[test]
fn caches_with_different_monitors_work_side_by_side() {
    on_top_rung(|_| {
        let Some(()) = rungs::userfaultfd_suffices() else { return };
        let build = |monitor| {
            Cache::builder().monitor(monitor).build(Backend::pinning_if_possible()).unwrap()
        };
        let caches = [Monitor::Hooks, Monitor::Userfaultfd, Monitor::Auto].map(build);
        let memory = Mapping::new(4);
        for (route, first_to_notice) in
            [(Route::Wrapper, 0), (Route::Wrapper, 0), (Route::Inline, 1)]
        {
            let old = caches.each_ref().map(|cache| cache.prime(memory.all()));
            route.call(libc::SYS_munmap, &[memory.all().addr(), pages(4)]).unwrap();
            refill(memory.all()).unwrap();
            for (cache, old) in caches.iter().zip(old).skip(first_to_notice) {
                assert!(cache.is_fresh(memory.all(), old), "{route:?} on {}", cache.rung());
            }
            crate::operations::map_through_libc(memory.all());
        }
    });
}

#[test]
fn unmaps_between_one_cache_and_the_next_are_harmless_and_not_forgotten() {
    on_rungs(&WATCHING, |stage| {
        let memory = Mapping::new(4);
        let route = if stage.has_userfaultfd() { Route::Inline } else { Route::Wrapper };
        for _ in 0..3 {
            let cache = stage.cache();
            let old = cache.prime(memory.all());
            route.map_anonymous(memory.all(), libc::MAP_FIXED).unwrap();
            assert!(cache.is_fresh(memory.all(), old));
            cache.finish();
            memory.unmap(memory.all());
            refill(memory.all()).unwrap();
        }
    });
}

#[test]
fn caches_close_while_other_threads_unmap_their_buffers() {
    on_rungs(&WATCHING, |stage| {
        let memory = Mapping::for_buffers(32);
        let discard = |_| {
            memory.discard(memory.all());
            std::thread::yield_now();
        };
        under_load(2, discard, || {
            for _ in 0..scaled(100) {
                let cache = stage.build(Cache::builder(), Backend::counting());
                (0..8).for_each(|index| _ = cache.use_once(memory.buffer(4 * index)));
                cache.finish();
            }
        });
    });
}
