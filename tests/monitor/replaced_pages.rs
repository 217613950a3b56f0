//! Use a buffer, replace some of its pages, write new bytes, use it again: the new bytes move.

use pincache::{Cache, Rung};

use crate::operations::{MAPPING_PAGES, OPERATIONS, Operation, Route, Trait};
use crate::support::rungs::{Stage, WATCHING, on_rungs};
use crate::support::*;

/// First page and length within the mapping.
type Span = (usize, usize);

const BUFFER: Span = (4, 8);
const OVERLAPPING: [(&str, Span); 7] = [
    ("whole", BUFFER),
    ("first page", (4, 1)),
    ("last page", (11, 1)),
    ("middle", (7, 2)),
    ("across the start", (2, 3)),
    ("across the end", (11, 3)),
    ("all around", (2, 12)),
];
const TOUCHING: [(&str, Span); 2] = [("just below", (2, 2)), ("just above", (12, 2))];

/// Whether a rung claims to notice an operation.
pub fn claims(stage: Stage, route: Route, has_event: bool) -> bool {
    (stage.has_hooks() && route != Route::Inline) || (stage.has_userfaultfd() && has_event)
}

struct Trial<'a> {
    cache: &'a TestCache,
    operation: &'a Operation,
    route: Route,
    memory: Mapping,
}

impl Trial<'_> {
    fn buffer(&self) -> pincache::Region {
        self.memory.span(BUFFER.0, BUFFER.1)
    }

    fn replace(&self, (first, len): Span) {
        (self.operation.replace)(self.route, self.memory.span(first, len)).unwrap();
    }
}

fn mapping_for(operation: &Operation) -> Mapping {
    if operation.is(Trait::NeedsFile) {
        Mapping::of_file(&memfd(2 * MAPPING_PAGES), MAPPING_PAGES, libc::MAP_SHARED)
    } else {
        Mapping::new(MAPPING_PAGES)
    }
}

fn try_out(operation: &Operation) -> std::io::Result<usize> {
    let memory = mapping_for(operation);
    let part = memory.span(1, 1);
    (operation.replace)(Route::Inline, part)?;
    // An emulator may report success, and then treat the pages as unmapped.
    Route::Inline.call(libc::SYS_getrandom, &[part.addr(), 1])
}

/// Runs `passes` for each place, with each operation and route that `selected` picks.
fn check_table(
    stage: Stage,
    places: &[(&str, Span)],
    selected: impl Fn(&Operation, Route) -> bool,
    passes: impl Fn(&Trial<'_>, Span) -> bool,
) {
    let defaults = stage.cache();
    let caching_files =
        stage.build(Cache::builder().cache_shared_mappings(true), Backend::pinning_if_possible());
    let (mut trials, mut failures) = (0, Vec::new());
    for operation in OPERATIONS {
        let name = operation.name;
        if let Err(error) = try_out(operation) {
            assert!(operation.is(Trait::Optional), "{name}: {error}");
            skip(format_args!("this kernel lacks {name}: {error}"));
            continue;
        }
        let cache = if operation.is(Trait::NeedsFile) { &caching_files } else { &defaults };
        for &route in operation.routes.iter().filter(|&&route| selected(operation, route)) {
            for &(place, span) in places {
                trials += 1;
                if !passes(&Trial { cache, operation, route, memory: mapping_for(operation) }, span)
                {
                    failures.push(format!("{name}, {route:?}, {place}"));
                }
                cache.flush();
            }
        }
    }
    assert!(
        trials > 0 && failures.is_empty(),
        "{} of {trials} failed: {failures:#?}",
        failures.len()
    );
    defaults.finish();
    caching_files.finish();
}

/// Files that it refuses are seen by the hooks alone.
fn userfaultfd_watches_files() -> bool {
    let memory = Mapping::of_file(&memfd(1), 1, libc::MAP_SHARED);
    let watch = rungs::watch_with_own_userfaultfd(memory.all());
    let refused = watch.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL));
    if refused {
        skip("this kernel's userfaultfd cannot watch shared memory");
    }
    !refused
}

fn check_claimed_operations(stage: Stage) {
    let caches_refills = stage.trusts_userfaultfd();
    let watches_files = stage.has_userfaultfd() && userfaultfd_watches_files();
    let claimed = |operation: &Operation, route| {
        let watched = watches_files || !operation.is(Trait::NeedsFile);
        claims(stage, route, watched && !operation.is(Trait::NoEvent))
    };
    check_table(stage, &OVERLAPPING, claimed, |trial, span| {
        // Later rounds show that the memory which took the old pages' place is watched as well.
        let rounds = if trial.operation.is(Trait::LeavesShared) { 1 } else { 3 };
        (0..rounds).all(|round| {
            // The holes are refilled by inline calls, and not every rung caches such memory.
            let old = match round > 0 && !caches_refills {
                true => trial.cache.use_once(trial.buffer()),
                false => trial.cache.prime(trial.buffer()),
            };
            trial.replace(span);
            trial.cache.is_fresh(trial.buffer(), old)
        })
    });
}

#[test]
fn each_rung_notices_every_operation_that_it_claims() {
    on_rungs(&WATCHING, check_claimed_operations);
}

#[test]
fn the_same_without_the_kernels_mapping_queries() {
    on_rungs(&WATCHING, |stage| {
        if seccomp::block_mapping_queries().is_some() {
            check_claimed_operations(stage);
        }
    });
}

#[test]
fn control_with_no_monitor_every_operation_leaves_a_stale_key() {
    on_rungs(&[Rung::External], |stage| {
        check_table(
            stage,
            &OVERLAPPING,
            |_, _| true,
            |trial, span| {
                let (cache, buffer) = (trial.cache, trial.buffer());
                let old = cache.prime(buffer);
                trial.replace(span);
                let bytes_tell = cache.pins(buffer) && !trial.operation.is(Trait::Lazy);
                let noticed =
                    cache.is_fresh(buffer, old) || (bytes_tell && cache.transfers(buffer, 2));
                !noticed
            },
        );
    });
}

#[test]
fn a_neighbour_that_only_touches_the_buffer_invalidates_nothing() {
    on_rungs(&WATCHING, |stage| {
        check_table(
            stage,
            &TOUCHING,
            |_, _| true,
            |trial, span| {
                let old = trial.cache.prime(trial.buffer());
                trial.replace(span);
                trial.cache.use_once(trial.buffer()) == old
            },
        );
    });
}

#[test]
fn discarding_part_of_a_held_range_harms_nobody() {
    on_rungs(&WATCHING, |stage| {
        let Some(cache) = stage.pinning_cache() else {
            return;
        };
        let memory = Mapping::new(8);
        fill(memory.all(), 1);
        let old = cache.warm(memory.all());
        let holder = cache.hold(memory.all());
        memory.discard(memory.span(3, 2));
        assert!(cache.is_fresh(memory.all(), old));
        cache.flush();
        assert!(cache.backend().sends(holder.handle(), memory.span(3, 2), 1));
        assert_eq!(cache.stats().held_unmaps, 1);
        drop(holder);
        cache.finish();
    });
}

#[test]
fn what_keeps_the_pages_keeps_the_key() {
    on_rungs(&WATCHING, |stage| {
        let Some(backend) = Backend::pinning() else {
            return;
        };
        let cache = stage.build(pincache::Cache::builder().flush_before_fork(false), backend);
        let memory = Mapping::new(8);
        let serial = cache.prime(memory.all());
        if !crate::old_kernels::copies_pinned_pages() {
            memory.protect(libc::PROT_READ);
            memory.protect(libc::PROT_READ | libc::PROT_WRITE);
            process::forked(|| fill(memory.all(), 2));
        } else {
            skip("this kernel copies pinned pages, so mprotect and fork cost the key");
        }
        for advice in [libc::MADV_PAGEOUT, libc::MADV_WILLNEED, libc::MADV_DONTDUMP] {
            memory.advise(memory.all(), advice).unwrap();
        }
        assert!(cache.transfers(memory.all(), 3));
        assert_eq!(cache.use_once(memory.all()), serial);
    });
}

#[test]
fn an_unmapped_buffer_is_unpinned_within_a_second_with_no_further_call() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.cache();
        let delay = |_| {
            let memory = Mapping::new(4);
            let serial = cache.warm(memory.all());
            let start = std::time::Instant::now();
            if stage.has_userfaultfd() {
                memory.unmap_inline(memory.all())
            } else {
                memory.unmap(memory.all())
            }
            eventually("the reaper unpins", || !cache.ledger().is_live(serial));
            start.elapsed()
        };
        // The best of three, since the machine may be busy.
        assert!((0..3).map(delay).min().unwrap().as_secs() < 1);
    });
}
