//! Criterion benchmarks of a hit, a miss, an invalidation and an eviction, beside a mutex.

mod support;

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use criterion::{Bencher, Criterion};
use pincache::{Cache, Monitor};
use support::{Arena, Null, builder, touch};

const REGIONS: usize = 1024;

fn hits(criterion: &mut Criterion) {
    let mutex = Mutex::new(0u64);
    criterion.bench_function("mutex lock and unlock", |bencher| {
        bencher.iter(|| *black_box(&mutex).lock().unwrap() += 1)
    });
    let arena = Arena::of_pages(1);
    for monitor in [Monitor::External, Monitor::Auto, Monitor::Userfaultfd] {
        match builder().monitor(monitor).build(Null) {
            Ok(cache) => {
                let name = format!("hit/{}", cache.rung());
                criterion.bench_function(&name, |bencher| {
                    bencher.iter(|| touch(&cache, black_box(arena.page(0))))
                });
            }
            Err(error) => println!("skipped: {error}"),
        }
    }
}

/// Times `operation` on each of the regions in turn, with an untimed `prepare` before each round.
fn in_rounds(bencher: &mut Bencher<'_>, prepare: impl Fn(), operation: impl Fn(usize)) {
    bencher.iter_custom(|iterations| {
        let mut total = Duration::ZERO;
        for first in (0..iterations as usize).step_by(REGIONS) {
            prepare();
            let began = Instant::now();
            (0..REGIONS.min(iterations as usize - first)).for_each(&operation);
            total += began.elapsed();
        }
        total
    });
}

fn slow_paths(criterion: &mut Criterion) {
    let arena = Arena::of_pages(REGIONS);
    let cache: Cache<Null> = builder().reaper(false).build(Null).unwrap();
    let request = |index: usize| touch(&cache, arena.page(index));
    let fill = || (0..REGIONS).for_each(request);
    criterion.bench_function("miss", |bencher| in_rounds(bencher, || _ = cache.flush(), request));
    criterion.bench_function("invalidation", |bencher| {
        in_rounds(bencher, fill, |index| cache.invalidate(arena.page(index)))
    });
    criterion.bench_function("eviction", |bencher| {
        in_rounds(bencher, fill, |_| assert!(cache.evict_one()))
    });
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    hits(&mut criterion);
    slow_paths(&mut criterion);
    criterion.final_summary();
}
