//! Pages that a request brings into the cache on its own word, or for the sake of alignment.

use pincache::{Cache, Mode};

use crate::support::rungs::{WATCHING, WITH_USERFAULTFD, on_rungs, watch_with_own_userfaultfd};
use crate::support::*;

fn shared(page_count: usize) -> Mapping {
    Mapping::of_file(&memfd(page_count), page_count, libc::MAP_SHARED)
}

#[test]
fn a_pool_that_is_vouched_for_serves_its_slices_until_it_is_unmapped() {
    on_rungs(&WATCHING, |stage| {
        if !stage.has_hooks() && watch_with_own_userfaultfd(shared(1).all()).is_err() {
            return skip("this kernel's userfaultfd cannot watch shared memory");
        }
        let cache = stage.cache();
        for mode in [Mode::Cached, Mode::Persistent] {
            let (pool, other) = (shared(8), shared(1));
            assert_ne!(cache.use_once(pool.span(1, 1)), cache.use_once(pool.span(1, 1)));
            let held = cache.acquire(pool.all(), READ.vouch().mode(mode)).unwrap();
            let key = held.handle().serial;
            assert_eq!(cache.use_once(pool.span(3, 2)), key);
            assert_ne!(
                cache.use_once(other.all()),
                cache.use_once(other.all()),
                "nobody vouched for it"
            );

            pool.map_over(pool.span(3, 2));
            assert!(cache.is_fresh(pool.span(3, 2), key) && held.has_lost_pages());
        }
    });
}

#[test]
fn an_aligned_entry_serves_its_neighbours_and_dies_with_any_of_them() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(
            Cache::builder().reaper(false).alignment(pages(8)),
            Backend::pinning_if_possible(),
        );
        let memory = Mapping::aligned(8);
        let key = cache.prime(memory.span(1, 1));
        assert_eq!(cache.prime(memory.span(6, 1)), key);
        memory.map_over(memory.span(6, 1));
        assert!(cache.is_fresh(memory.span(6, 1), key));
    });
}

#[test]
fn alignment_does_not_serve_a_neighbour_that_cannot_be_watched() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(Cache::builder().alignment(pages(8)), Backend::counting());
        let (memory, file) = (Mapping::aligned(8), memfd(1));
        memory.map_file_over(memory.span(6, 1), &file);
        let held = cache.acquire(memory.span(1, 1), READ.vouch()).unwrap();
        assert_eq!(held.region(), memory.all());
        assert_eq!(cache.use_once(memory.span(1, 1)), held.handle().serial);
        assert_ne!(cache.use_once(memory.span(6, 1)), held.handle().serial);
    });
}

/// Such a report comes before its pages go, and nothing tells when they have.
#[test]
fn alignment_does_not_serve_a_neighbour_whose_loss_was_announced() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let Some(backend) = Backend::pinning() else { return };
        let cache = stage.build(Cache::builder().reaper(false).alignment(pages(8)), backend);
        let memory = Mapping::aligned(8);
        fill(memory.all(), 1);
        cache.invalidate(memory.span(6, 1));
        let key = cache.warm(memory.span(1, 1));
        assert_ne!(cache.use_once(memory.span(6, 1)), key);
        assert!(cache.transfers(memory.span(6, 1), 2));
    });
}
