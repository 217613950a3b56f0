//! The workload on each rung, and under each kind of pressure.

use std::time::Duration;

use pincache::{Builder, Rung};

use crate::support::rungs::{Stage, WATCHING, on_rungs, on_top_rung};
use crate::support::*;
use crate::workload::{MOST_HELD, Workload, small_cache};

fn run(stage: Stage, builder: Builder, keys: usize) -> Option<Workload> {
    let workload = Workload::new(stage.build(builder, Backend::pinning()?.with_keys(keys)), &[]);
    workload.run(scaled(8000).max(1000));
    Some(workload)
}

#[test]
fn on_every_rung() {
    on_rungs(&WATCHING, |stage| {
        run(stage, small_cache(), usize::MAX).into_iter().for_each(Workload::finish)
    });
}

#[test]
fn with_just_enough_keys() {
    on_top_rung(|stage| {
        run(stage, small_cache(), MOST_HELD).into_iter().for_each(Workload::finish)
    });
}

#[test]
fn under_other_policies() {
    on_top_rung(|stage| {
        for builder in [
            small_cache().hard_max_regions(MOST_HELD),
            small_cache().max_regions(2).reaper(false),
            small_cache().max_idle_regions(3).merge(false),
            small_cache().idle_timeout(Some(Duration::from_millis(1))),
        ] {
            run(stage, builder, usize::MAX).into_iter().for_each(Workload::finish);
        }
    });
}

#[test]
fn with_prefetches_and_waits_for_room() {
    on_rungs(&WATCHING, |stage| {
        for (builder, keys) in [
            (small_cache(), MOST_HELD - 2),
            (small_cache().hard_max_regions(MOST_HELD - 2), usize::MAX),
        ] {
            let Some(backend) = Backend::pinning() else { return };
            let mut workload = Workload::new(stage.build(builder, backend.with_keys(keys)), &[]);
            workload.prefetches = true;
            workload.run(scaled(3000).max(1000));
            workload.finish();
        }
    });
}

#[test]
fn with_a_registrar_that_is_particular() {
    on_rungs(&WATCHING, |stage| {
        let Some(backend) = Backend::pinning() else { return };
        let builder = small_cache()
            .alignment(pages(4))
            .max_registration(pages(16))
            .max_entry_bytes(pages(12));
        let mut workload = Workload::new(stage.build(builder, backend), &[]);
        (workload.prefetches, workload.longest) = (true, pages(16));
        workload.run(scaled(4000).max(1000));
        workload.finish();
    });
}

#[test]
fn two_caches_on_one_budget() {
    on_top_rung(|stage| {
        let Some((first, second)) = Backend::pinning().zip(Backend::pinning()) else {
            return;
        };
        let first = stage.build(small_cache().hard_max_regions(2 * MOST_HELD), first);
        let second = stage.build(Builder::default().budget(&first.budget()), second);
        let workloads = [first, second].map(|cache| Workload::new(cache, &[]));
        in_parallel(2, |index| workloads[index].run(scaled(4000).max(1000)));
        workloads.into_iter().for_each(Workload::finish);
    });
}

#[test]
fn control_with_no_monitor_bytes_are_wrong() {
    on_rungs(&[Rung::External], |stage| {
        assert!(
            run(stage, small_cache(), usize::MAX)
                .is_none_or(|workload| workload.wrong_transfers() > 0)
        );
    });
}
