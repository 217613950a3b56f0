//! The cost of `KeyTable::grant` and of dropping the grant, alone and beside another thread. Prints
//! a Markdown table.

mod support;

// With `required-features` in its place, cargo would refuse `--bench '*'` without the feature.
fn main() {
    #[cfg(feature = "key-table")]
    grants::run();
    #[cfg(not(feature = "key-table"))]
    eprintln!("skipped: run `cargo bench --features key-table --bench grants`");
}

#[cfg(feature = "key-table")]
mod grants {
    use std::hint::{black_box, spin_loop};
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::thread;

    use pincache::backend::key_table::{Addressing, KeyTable, Operation};
    use pincache::{Access, Mode};

    use crate::support::{Arena, builder, nanoseconds_each, quantile};

    const KEYS: usize = 10_000;
    const ROUNDS: usize = 31;
    /// Grants by each thread in one timed batch.
    const BATCH: usize = 50_000;

    /// The median time of a grant on the slowest thread. Each thread goes round one list of keys.
    fn time(table: &KeyTable, lists: &[&[u64]]) -> f64 {
        let round = || {
            let ready = AtomicUsize::new(0);
            let batch = |keys: &[u64]| {
                // A thread that slept at a barrier could wake after the other had finished.
                ready.fetch_add(1, Relaxed);
                while ready.load(Relaxed) < lists.len() {
                    spin_loop();
                }
                nanoseconds_each(BATCH, || {
                    for &key in keys.iter().cycle().take(BATCH) {
                        black_box(table.grant(black_box(key), 0, 64, Operation::Read).unwrap());
                    }
                })
            };
            thread::scope(|scope| {
                let threads: Vec<_> =
                    lists.iter().map(|keys| scope.spawn(|| batch(keys))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).fold(0.0, f64::max)
            })
        };
        quantile(&mut std::iter::repeat_with(round).take(ROUNDS).collect::<Vec<_>>(), 0.5)
    }

    fn print_row(source: &str, table: &KeyTable, mut keys: Vec<u64>) {
        fastrand::Rng::with_seed(1).shuffle(&mut keys);
        let (left, right) = keys.split_at(KEYS / 2);
        let (one, other) = (&left[..1], &right[..1]);
        let cases: [&[&[u64]]; 5] = [&[one], &[&keys], &[one, other], &[left, right], &[one, one]];
        let cells = cases.map(|lists| format!("{:.0} ns", time(table, lists)));
        println!("| {source} | {} |", cells.join(" | "));
    }

    fn keys_from_a_cache(arena: &Arena) {
        let table = KeyTable::new(Addressing::Offset);
        let cache = builder().max_regions(usize::MAX).reaper(false).build(table.clone()).unwrap();
        let keys = (0..KEYS).map(|index| {
            // SAFETY: no grant is used to touch the memory.
            let registration =
                unsafe { cache.register_raw(arena.page(index), Access::REMOTE_READ, Mode::Cached) };
            registration.unwrap().handle().value()
        });
        print_row("A cache", &table, keys.collect());
    }

    fn inserted_keys(arena: &Arena) {
        let table = KeyTable::new(Addressing::Offset);
        let keys = (0..KEYS).map(|index| {
            // SAFETY: no grant is used to touch the memory.
            unsafe { table.insert(&[arena.page(index)], Access::REMOTE_READ, None) }
                .unwrap()
                .value()
        });
        print_row("`insert`", &table, keys.collect());
    }

    pub fn run() {
        println!(
            "| {KEYS} keys from | 1 thread, one key | 1 thread, all keys | 2 threads, a key each \
             | 2 threads, half of the keys each | 2 threads, the same key |\n|---|--:|--:|--:|--:|--:|"
        );
        let arena = Arena::of_pages(KEYS);
        keys_from_a_cache(&arena);
        inserted_keys(&arena);
    }
}
