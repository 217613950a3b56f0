//! How far eviction strays from exact least-recently-used order.

use std::collections::{BTreeMap, HashMap};

use crate::support::*;
use crate::{counting, unlimited};

#[test]
fn a_hit_protects_an_entry_from_the_next_eviction() {
    let (cache, memory) = (counting(unlimited().max_regions(4)), Mapping::for_buffers(100));
    let hot = cache.use_once(memory.buffer(0));
    for cold in 1..100 {
        cache.use_once(memory.buffer(cold));
        assert_eq!(cache.use_once(memory.buffer(0)), hot);
    }
}

/// The documented bound: the clock ticks every max(1, entries / 16) insertions, and no entry is
/// evicted while one that was last used in an earlier tick is idle.
#[test]
fn a_victim_is_at_most_one_tick_younger_than_the_oldest_entry() {
    for capacity in [4, 16, 100, 512] {
        let tick = (capacity as u64 / 16).max(1);
        let cache = counting(unlimited().max_regions(capacity));
        let (memory, ledger) = (Mapping::for_buffers(3 * capacity / 2), cache.ledger());
        let mut rng = fastrand::Rng::with_seed(seed());
        // For each live key, how many insertions had been made at its last use.
        let mut last_used = HashMap::new();
        for _ in 0..6000 {
            let serial = cache.use_once(memory.buffer(rng.usize(..3 * capacity / 2)));
            let insertions = ledger.calls();
            last_used.insert(serial, insertions);
            if last_used.len() > capacity {
                let oldest = *last_used.values().min().unwrap();
                let victim = *last_used.keys().find(|&&serial| !ledger.is_live(serial)).unwrap();
                let lead = last_used.remove(&victim).unwrap() - oldest;
                assert!(
                    lead <= tick,
                    "capacity {capacity}: the victim was {lead} insertions younger"
                );
            }
        }
        assert!(cache.stats().evictions > 1000);
    }
}

#[derive(Default)]
struct ExactLru {
    last_use: HashMap<usize, usize>,
    by_time: BTreeMap<usize, usize>,
}

impl ExactLru {
    fn is_hit(&mut self, buffer: usize, now: usize, capacity: usize) -> bool {
        let previous = self.last_use.insert(buffer, now);
        self.by_time.insert(now, buffer);
        if let Some(time) = previous {
            self.by_time.remove(&time);
        } else if self.by_time.len() > capacity {
            self.last_use.remove(&self.by_time.pop_first().unwrap().1);
        }
        previous.is_some()
    }
}

#[test]
fn the_hit_rate_on_a_zipf_workload_is_within_two_points_of_exact_lru() {
    const BUFFERS: usize = 100_000;
    const ROOM: usize = 10_000;
    const REQUESTS: usize = 500_000;
    let mut total = 0.0;
    let mut accumulate = |rank: usize| {
        total += (rank as f64).powf(-0.99);
        total
    };
    let cumulative: Vec<f64> = (1..=BUFFERS).map(&mut accumulate).collect();

    let (cache, memory) = (counting(unlimited().max_regions(ROOM)), Mapping::for_buffers(BUFFERS));
    let (mut rng, mut exact, mut exact_hits) =
        (fastrand::Rng::with_seed(seed()), ExactLru::default(), 0);
    for now in 0..REQUESTS {
        let draw = rng.f64() * total;
        let buffer = cumulative.partition_point(|&weight| weight < draw);
        cache.use_once(memory.buffer(buffer));
        exact_hits += u64::from(exact.is_hit(buffer, now, ROOM));
    }
    let [ours, exact] =
        [cache.stats().hits, exact_hits].map(|hits| 100.0 * hits as f64 / REQUESTS as f64);
    eprintln!("hit rate: {ours:.2}%, exact LRU: {exact:.2}%");
    assert!((ours - exact).abs() <= 2.0);
    assert_eq!(cache.ledger().live_count(), ROOM);
}
