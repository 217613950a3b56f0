//! The workload for a long time, with forks: nothing goes wrong, and nothing piles up.

use std::time::{Duration, Instant};

use pincache::{Cache, ErrorKind, Rung};

use crate::support::rungs::Stage;
use crate::support::*;
use crate::workload::{Workload, small_cache};

/// Taken between rounds, when the workload's threads and buffers are gone.
#[derive(Clone, Copy, Debug)]
struct Footprint {
    resident_kib: u64,
    mappings: usize,
    threads: usize,
    descriptors: usize,
}

impl Footprint {
    fn measure() -> Self {
        // SAFETY: `malloc_trim` has no preconditions.
        unsafe { libc::malloc_trim(0) };
        let is_worker = |id: &String| {
            let name = std::fs::read_to_string(format!("/proc/self/task/{id}/comm"));
            name.is_ok_and(|name| name.trim() == "pincache-worker")
        };
        let (workers, others): (Vec<_>, Vec<_>) =
            process::thread_ids().into_iter().partition(is_worker);
        assert!(workers.len() <= 8, "they start as they are needed, but are bounded");
        Self {
            resident_kib: process::resident_kib(),
            mappings: process::mapping_count(),
            threads: others.len(),
            descriptors: process::descriptor_count(),
        }
    }

    /// Leaves out what happened to be in flux during one of the two measurements.
    fn least(self, other: Self) -> Self {
        Self {
            resident_kib: self.resident_kib.min(other.resident_kib),
            mappings: self.mappings.min(other.mappings),
            threads: self.threads.min(other.threads),
            descriptors: self.descriptors.min(other.descriptors),
        }
    }
}

fn fork_and_use_a_new_cache(stage: Stage, inherited: &TestCache) {
    process::forked(|| {
        let memory = Mapping::new(2);
        assert_eq!(
            inherited.try_hold(memory.all()).err().map(|error| error.kind()),
            Some(ErrorKind::Forked)
        );
        // The sanitizers' runtimes cannot start threads after a fork.
        if !knob("SANITIZED", false) {
            let cache = stage.build(Cache::builder(), Backend::counting());
            let old = cache.warm(memory.all());
            memory.discard(memory.all());
            assert!(cache.is_fresh(memory.all(), old));
            cache.finish();
        }
    });
    std::thread::sleep(Duration::from_millis(10));
}

/// Runs rounds for `duration`, and returns the footprint between the last few.
fn soak(stage: Stage, workload: &Workload, duration: Duration) -> Footprint {
    let round = || {
        under_load(1, |_| fork_and_use_a_new_cache(stage, &workload.cache), || workload.run(1000));
        assert_eq!(workload.wrong_transfers(), 0);
        Footprint::measure()
    };
    let start = Instant::now();
    while start.elapsed() < duration {
        round();
    }
    round().least(round()).least(round())
}

#[test]
fn nothing_goes_wrong_and_nothing_piles_up() {
    let duration = Duration::from_secs(knob("SOAK_SECONDS", 4));
    Child::new("soak").extra_time(duration).run(|| {
        let Some(stage) = Stage::reach(Rung::HooksAndUserfaultfd) else {
            return;
        };
        let Some(backend) = Backend::pinning() else {
            return;
        };
        let workload = Workload::new(stage.build(small_cache(), backend), &[]);

        let early = soak(stage, &workload, duration / 5);
        let late = soak(stage, &workload, duration * 4 / 5);
        eprintln!("early: {early:?}\nlate:  {late:?}");
        assert!(late.threads <= early.threads && late.descriptors <= early.descriptors);
        // A sanitizer holds on to freed memory.
        if !knob("SANITIZED", false) {
            assert!(late.resident_kib <= early.resident_kib + 1024);
            assert!(late.mappings <= early.mappings + 32);
        }
        workload.finish();
    });
}
