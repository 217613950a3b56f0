//! A `FixedBuffers` cache for each ring, on one budget.

use std::os::fd::AsFd;
use std::sync::{Barrier, Mutex};
use std::thread;

use io_uring::IoUring;
use pincache::backend::io_uring::FixedBuffers;
use pincache::{Budget, Cache, Constraints, ErrorKind, Region, Registrar};

use crate::kernel::*;
use crate::support::{READ, in_parallel, isolated, required, scaled};

/// Five threads in turn fill a budget of eight buffers and free them. Gives what the kernel's tables
/// then hold, and what the caches count.
fn take_turns(buffer: usize) -> (usize, usize) {
    let (budget, all_done) = (Mutex::new(None::<Budget>), Barrier::new(5));
    let results = in_parallel(5, |_| {
        let mut turn = budget.lock().unwrap();
        let builder = match &*turn {
            Some(budget) => Cache::builder().budget(budget),
            None => Cache::builder().hard_max_bytes(8 * buffer),
        };
        let ring = tuned();
        let cache = builder.build(FixedBuffers::new(ring.as_fd(), 64).unwrap()).unwrap();
        let buffers: Vec<_> = (0..8).map(|_| memory(buffer)).collect();
        // Later threads are refused, since the first has not collected yet.
        buffers.iter().for_each(|buffer| _ = cache.acquire(buffer.all(), READ));
        drop(buffers);
        // As the reaper does, but at a known time.
        thread::scope(|scope| _ = scope.spawn(|| cache.collect()));
        *turn = Some(cache.budget());
        drop(turn);
        all_done.wait();
        let result = (in_table(&ring), counted(cache.stats()));
        cache.collect();
        (result, in_table(&ring), cache.close())
    });
    let sum = results.iter().fold((0, 0), |sum, (it, ..)| (sum.0 + it.0, sum.1 + it.1));
    assert!(sum.0 <= 8 * buffer, "{} MiB are pinned, and {} counted", sum.0 / MIB, sum.1 / MIB);
    assert!(results.iter().all(|(_, left, closed)| *left == 0 && closed.is_ok()), "{results:?}");
    sum
}

#[test]
fn tuned_rings_keep_to_a_shared_hard_limit() {
    isolated(|| {
        let Some(()) = has_tuned_rings() else { return };
        // Only root may pin 128 MiB.
        let buffer = if is_root() { scaled(16).min(16) * MIB } else { 128 * KIB };
        assert_eq!(take_turns(buffer), (8 * buffer, 8 * buffer));
    });
}

fn is_bound_here(table: &FixedBuffers) -> bool {
    let stated = table.constraints().max_registration(1);
    let free = Constraints::new().max_registration(1);
    assert!(stated == free || stated == free.single_thread());
    stated != free
}

#[test]
fn only_a_single_issuer_ring_binds_its_cache() {
    let Some(()) = has_tuned_rings() else { return };
    let table = |ring: &IoUring| FixedBuffers::new(ring.as_fd(), 1).unwrap();
    assert!(is_bound_here(&table(&tuned())));
    assert!(!is_bound_here(&table(&IoUring::new(1).unwrap())));

    let late = IoUring::builder().setup_single_issuer().setup_r_disabled().build(1).unwrap();
    let table = table(&late);
    assert!(!is_bound_here(&table));
    in_parallel(1, |_| {
        late.submitter().register_enable_rings().unwrap();
        assert!(is_bound_here(&table));
    });
    assert!(!is_bound_here(&table));
}

#[test]
fn a_cache_that_is_built_elsewhere_serves_the_rings_thread() {
    let Some(()) = has_tuned_rings() else { return };
    let (ring, buffer) = (tuned(), memory(64 * KIB));
    let table = FixedBuffers::new(ring.as_fd(), 1).unwrap();
    let cache = thread::spawn(|| Cache::builder().build(table).unwrap()).join().unwrap();
    drop(cache.acquire(buffer.all(), READ).unwrap());
    in_parallel(1, |_| cache.flush());
    cache.close().unwrap();
}

#[test]
fn a_pin_that_cannot_be_cleared_goes_on_counting() {
    let Some(()) = has_tuned_rings() else { return };
    let ring: IoUring =
        IoUring::builder().setup_single_issuer().setup_r_disabled().build(1).unwrap();
    let table = FixedBuffers::new(ring.as_fd(), 4).unwrap();
    let cache = Cache::builder().hard_max_bytes(64 * KIB).build(table).unwrap();
    ring.submitter().register_enable_rings().unwrap();
    let buffers = [memory(64 * KIB), memory(64 * KIB)];
    drop(cache.acquire(buffers[0].all(), READ).unwrap());
    in_parallel(1, |_| cache.flush());
    assert_eq!((in_table(&ring), cache.stats().leaked_bytes), (64 * KIB, 64 << 10));
    assert_eq!(cache.acquire(buffers[1].all(), READ).unwrap_err().kind(), ErrorKind::Exhausted);
}

#[test]
fn the_largest_buffer_is_the_kernels() {
    wait_for_turn();
    let Some(ring) = required("io_uring", IoUring::new(1)) else { return };
    let table = FixedBuffers::new(ring.as_fd(), 1).unwrap();
    let stated = table.constraints();
    let mut sizes = (30..47).map(|bits| 1 << bits);
    let largest = sizes.find(|size| stated.max_registration(*size) == stated).unwrap();
    println!("the largest buffer has {largest} bytes");
    let cache = Cache::builder().build(table).unwrap();
    let error = cache.acquire(Region::new(1 << 30, largest + MIB), READ).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLarge);
}
