//! The reasons and the notices that depend on what the monitors see.

use std::sync::{Arc, Mutex};

use pincache::MissReason::*;
use pincache::{Builder, Cache, ErrorKind, Notice, Region, Rung};

use crate::descriptors::close_the_librarys_descriptors;
use crate::operations::refill;
use crate::support::rungs::{
    WATCHING, WITH_USERFAULTFD, on_rungs, on_top_rung, watch_with_own_userfaultfd,
};
use crate::support::*;

#[test]
fn an_unmap_is_told_from_an_eviction_on_every_rung() {
    on_rungs(&WATCHING, |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(2));
        cache.expect(memory.all(), READ, Some(FirstUse), "");
        cache.expect(memory.all(), READ, None, "");
        memory.unmap(memory.all());
        assert_eq!(cache.explain(memory.all(), READ).unwrap_err().kind(), ErrorKind::Unmapped);
        memory.map_over(memory.all());
        cache.expect(memory.all(), READ, Some(Replaced), "");
        cache.flush();
        cache.expect(memory.all(), READ, Some(Evicted), "");
        cache.finish();
    });
}

/// The watch that `explain` begins must be as good as a miss's.
#[test]
fn pages_that_are_replaced_after_an_explanation_are_never_stale() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(1));
        for _ in 0..3 {
            cache.explain(memory.all(), READ).unwrap();
            memory.map_over(memory.all());
            let old = cache.prime(memory.all());
            memory.unmap_inline(memory.all());
            refill(memory.all()).unwrap();
            assert!(cache.is_fresh(memory.all(), old));
        }
    });
}

#[test]
fn a_shared_mapping_is_told_from_what_no_promise_would_help() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        let shared = Mapping::of_file(&memfd(1), 1, libc::MAP_SHARED);
        (0..2).for_each(|_| cache.expect(shared.all(), READ, Some(SharedMapping), "vouch"));
        if stage.has_hooks() {
            cache.expect(shared.all(), READ.vouch(), Some(FirstUse), "");
            cache.expect(shared.all(), READ, None, "");
        }

        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: this only makes new memory.
        let reserved =
            unsafe { libc::mmap(std::ptr::null_mut(), 1, libc::PROT_NONE, flags, -1, 0) };
        for options in [READ, READ.vouch()] {
            cache.expect(
                Region::new(reserved.addr(), 1),
                options,
                Some(Unwatchable),
                stage.rung.name(),
            );
        }
    });
}

#[test]
fn memory_of_another_userfaultfd_is_unwatchable() {
    on_rungs(&WITH_USERFAULTFD, |stage| {
        let (cache, memory) = (stage.build(Cache::builder(), Backend::counting()), Mapping::new(1));
        let _theirs = watch_with_own_userfaultfd(memory.all()).unwrap();
        cache.expect(memory.all(), READ, Some(Unwatchable), "another userfaultfd");
    });
}

type Changes = Arc<Mutex<Vec<(Rung, Rung, String)>>>;

fn noting_changes() -> (Builder, Changes) {
    let changes = Changes::default();
    let its = changes.clone();
    let builder = Cache::builder().on_notice(move |notice| {
        if let Notice::RungChanged { from, to, reason, .. } = *notice {
            its.lock().unwrap().push((from, to, reason.into()));
        }
    });
    (builder, changes)
}

#[test]
fn a_step_down_is_told_once_by_a_miss_and_not_by_the_hook_that_finds_it() {
    on_top_rung(|stage| {
        let (builder, changes) = noting_changes();
        let (cache, memory) =
            (stage.build(builder.reaper(false), Backend::counting()), Mapping::new(2));
        cache.warm(memory.all());
        close_the_librarys_descriptors();
        memory.unmap(memory.span(1, 1));
        assert_eq!((cache.rung(), changes.lock().unwrap().len()), (Rung::Hooks, 0));

        (0..3).for_each(|_| _ = cache.use_once(Mapping::new(1).all()));
        cache.finish();
        let [(from, to, reason)] = &changes.lock().unwrap()[..] else { panic!("{changes:?}") };
        assert_eq!((*from, *to), (Rung::HooksAndUserfaultfd, Rung::Hooks));
        assert!(reason.contains("descriptor was closed"), "{reason}");
    });
}

#[test]
fn the_reaper_tells_of_a_step_down_that_no_miss_follows() {
    on_top_rung(|stage| {
        let (builder, changes) = noting_changes();
        let (cache, memory) = (stage.build(builder, Backend::counting()), Mapping::new(1));
        cache.warm(memory.all());
        close_the_librarys_descriptors();
        memory.discard(memory.all());
        eventually("it is told", || changes.lock().unwrap().len() == 1);
    });
}
