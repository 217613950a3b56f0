//! Shows that cost does not grow faster than the work: with the number of regions, the size of a
//! range, the number of threads, or a busy neighbour. Prints Markdown tables.

mod support;

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use pincache::{Cache, Region};
use support::{Arena, Null, PAGE, builder, nanoseconds_each, quantile, touch};

const ROUNDS: usize = 15;
/// Operations in one timed batch.
const BATCH: usize = 500;

fn median(measure: impl FnMut() -> f64) -> f64 {
    quantile(&mut std::iter::repeat_with(measure).take(ROUNDS).collect::<Vec<_>>(), 0.5)
}

fn filled(arena: &Arena, regions: usize, limit: usize) -> Cache<Null> {
    let cache = builder().max_regions(limit).reaper(false).build(Null).unwrap();
    (0..regions).for_each(|index| touch(&cache, arena.page(index)));
    cache
}

fn by_number_of_regions() {
    println!(
        "| Regions | Hit, hot | Hit, random | Miss | Invalidation | Eviction |\n|--:|--:|--:|--:|--:|--:|"
    );
    for regions in [1_000, 10_000, 100_000, 1_000_000] {
        let arena = Arena::of_pages(regions);
        let cache = filled(&arena, regions, usize::MAX);
        let mut order: Vec<usize> = (0..regions).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        order.iter().for_each(|index| touch(&cache, arena.page(*index)));
        let mut batches = order.chunks_exact(BATCH).cycle();
        let time = |batch: &[usize], operation: &dyn Fn(Region)| {
            nanoseconds_each(BATCH, || batch.iter().for_each(|index| operation(arena.page(*index))))
        };
        let request = |region: Region| touch(&cache, region);

        let hot = median(|| time(&[0; BATCH], &request));
        let random = median(|| time(batches.next().unwrap(), &request));
        let (mut invalidations, mut misses) = (Vec::new(), Vec::new());
        for batch in batches.take(ROUNDS) {
            invalidations.push(time(batch, &|region| cache.invalidate(region)));
            assert_eq!(cache.collect(), BATCH);
            misses.push(time(batch, &request));
        }
        let eviction = median(|| {
            let each = time(&[0; BATCH], &|_| assert!(cache.evict_one()));
            order.iter().for_each(|index| request(arena.page(*index)));
            each
        });
        let (miss, invalidation) = (quantile(&mut misses, 0.5), quantile(&mut invalidations, 0.5));
        println!(
            "| {regions} | {hot:.0} ns | {random:.0} ns | {miss:.0} ns | {invalidation:.0} ns | {eviction:.0} ns |"
        );
    }
}

fn invalidation_of_64_gib() {
    const LEN: usize = 64 << 30;
    println!("\n| Regions in the 64 GiB | Invalidating all of it |\n|--:|--:|");
    let (arena, elsewhere) = (Arena::new(LEN), Arena::of_pages(100_000));
    let cache = filled(&elsewhere, 100_000, usize::MAX);
    for (regions, len) in [(0, 0), (1, LEN), (1, PAGE), (1_000, PAGE), (100_000, PAGE)] {
        let time = median(|| {
            let start =
                |index: usize| (arena.region().addr() + LEN / regions * index) / PAGE * PAGE;
            (0..regions).for_each(|index| touch(&cache, Region::new(start(index), len)));
            let time = nanoseconds_each(1, || cache.invalidate(arena.region()));
            assert_eq!(cache.collect(), regions);
            time
        });
        let what = if len == LEN { "1, of 64 GiB".to_owned() } else { regions.to_string() };
        println!("| {what} | {:.2} µs |", time / 1e3);
    }
}

fn eviction_by_number_of_threads() {
    const REGIONS: usize = 4096;
    println!("\n| Threads alive | Evicting what one of them hit |\n|--:|--:|");
    let arena = Arena::of_pages(REGIONS);
    for threads in [1, 16, 256] {
        let cache = filled(&arena, REGIONS, usize::MAX);
        let turn = Barrier::new(threads + 1);
        let time = thread::scope(|scope| {
            for first in 0..threads {
                let (cache, arena, turn) = (&cache, &arena, &turn);
                scope.spawn(move || {
                    for _ in 0..ROUNDS {
                        for index in (first..REGIONS).step_by(threads) {
                            (0..2).for_each(|_| touch(cache, arena.page(index)));
                        }
                        turn.wait();
                        turn.wait();
                    }
                });
            }
            median(|| {
                turn.wait();
                // Lets the others reach the next barrier and go to sleep.
                thread::sleep(std::time::Duration::from_millis(20));
                let each = nanoseconds_each(REGIONS, || {
                    (0..REGIONS).for_each(|_| assert!(cache.evict_one()))
                });
                turn.wait();
                each
            })
        });
        println!("| {threads} | {time:.0} ns |");
    }
}

/// The clock costs more than a hit, so a sample is the mean of a few hits.
fn hit_latencies(cache: &Cache<Null>, arena: &Arena, hot: usize) -> [f64; 3] {
    const HITS_PER_SAMPLE: usize = 16;
    let clock = median(|| nanoseconds_each(HITS_PER_SAMPLE, || ()));
    let mut next = (0..hot).cycle();
    let mut sample = || {
        let hits = || {
            next.by_ref().take(HITS_PER_SAMPLE).for_each(|index| touch(cache, arena.page(index)))
        };
        nanoseconds_each(HITS_PER_SAMPLE, hits) - clock
    };
    let mut samples: Vec<f64> = (0..2_000_000).map(|_| sample()).collect();
    [0.5, 0.99, 0.999].map(|fraction| quantile(&mut samples, fraction))
}

fn hits_beside_a_busy_thread() {
    const HOT: usize = 64;
    const LIMIT: usize = 4096;
    let (arena, cold) = (Arena::of_pages(HOT), Arena::of_pages(4 * LIMIT));
    let cache = filled(&arena, HOT, LIMIT);
    let quiet = hit_latencies(&cache, &arena, HOT);
    let (stop, disturbances) = (AtomicBool::new(false), AtomicUsize::new(0));
    let busy = thread::scope(|scope| {
        scope.spawn(|| {
            for index in (0..4 * LIMIT).cycle().take_while(|_| !stop.load(Relaxed)) {
                touch(&cache, cold.page(index));
                if index % 64 == 0 {
                    touch(&cache, Arena::new(16 * PAGE).region());
                    disturbances.fetch_add(1, Relaxed);
                }
            }
        });
        let latencies = hit_latencies(&cache, &arena, HOT);
        stop.store(true, Relaxed);
        latencies
    });
    let stats = cache.stats();
    assert!(stats.evictions > 0 && disturbances.into_inner() > 0, "the other thread did not run");
    println!("\n| Hits | p50 | p99 | p99.9 |\n|---|--:|--:|--:|");
    for (name, [p50, p99, p999]) in
        [("Quiet", quiet), ("While another thread misses, evicts and unmaps", busy)]
    {
        println!("| {name} | {p50:.1} ns | {p99:.1} ns | {p999:.1} ns |");
    }
}

fn main() {
    by_number_of_regions();
    invalidation_of_64_gib();
    eviction_by_number_of_threads();
    hits_beside_a_busy_thread();
}
