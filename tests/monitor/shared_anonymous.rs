//! Shared anonymous memory is cached for as long as it has no second mapping.

use pincache::{Cache, Region, Rung};

use crate::operations::Route;
use crate::support::rungs::{Stage, WITH_HOOKS, on_rungs, watch_with_own_userfaultfd};
use crate::support::*;

fn pool(route: Route) -> Region {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    let args = [0, pages(4), access as usize, flags as usize, usize::MAX];
    Region::new(route.call(libc::SYS_mmap, &args).unwrap(), pages(4))
}

fn remove(pages: Region) {
    Route::Wrapper
        .call(libc::SYS_madvise, &[pages.addr(), pages.len(), libc::MADV_REMOVE as usize])
        .unwrap();
}

/// It keeps its idle entries across a fork, so that only the monitor can be what drops them.
fn cache_on(stage: Stage) -> Option<TestCache> {
    if stage.has_userfaultfd() && watch_with_own_userfaultfd(pool(Route::Inline)).is_err() {
        skip("this kernel's userfaultfd cannot watch shared memory");
        return None;
    }
    Some(stage.build(Cache::builder().flush_before_fork(false), Backend::pinning()?))
}

#[test]
fn no_way_of_removing_its_pages_leaves_a_stale_key() {
    let ways: [fn(Region); 3] = [
        remove,
        |pool| process::forked(|| remove(pool)),
        |pool| {
            let args = [pool.addr(), 0, pool.len(), libc::MREMAP_MAYMOVE as usize];
            remove(Region::new(Route::Wrapper.call(libc::SYS_mremap, &args).unwrap(), pool.len()));
        },
    ];
    on_rungs(&[&WITH_HOOKS[..], &[Rung::External]].concat(), |stage| {
        let Some(cache) = cache_on(stage) else { return };
        for (index, way) in ways.into_iter().enumerate() {
            let pool = pool(Route::Wrapper);
            cache.prime(pool);
            way(pool);
            assert_eq!(cache.transfers(pool, 2), stage.rung != Rung::External, "way {index}");
        }
    });
}

#[test]
fn one_that_may_have_a_second_mapping_is_not_cached() {
    on_rungs(&WITH_HOOKS, |stage| {
        let older = pool(Route::Wrapper);
        let Some(cache) = cache_on(stage) else { return };
        let forked = pool(Route::Wrapper);
        process::forked(|| ());
        for pool in [older, forked, pool(Route::Inline)] {
            assert_ne!(cache.use_once(pool), cache.use_once(pool));
        }
        cache.warm(pool(Route::Wrapper));
    });
}
