//! The world in which the models run: a few pages of memory, a kernel, and a device that pins.
//!
//! The cache is the production code, built with loom's atomics and locks. Run `make test-loom`.
#![cfg(pincache_loom)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

mod device;
mod memory;
mod world;

pub use device::Device;
pub use memory::{Memory, Pages, region};
pub use world::{Held, UNHOOKED, World};

/// Explores every schedule with up to three preemptions.
pub fn check(model: impl Fn() + Send + Sync + 'static) {
    explore(3, model);
}

/// Explores every schedule with up to two preemptions, for a model too large for three.
pub fn check_large(model: impl Fn() + Send + Sync + 'static) {
    explore(2, model);
}

/// Explores every schedule with one preemption, for a model in which several threads do much. Each
/// load still returns, in turn, every old value that the memory model allows.
pub fn check_huge(model: impl Fn() + Send + Sync + 'static) {
    explore(1, model);
}

/// Explores every schedule with up to this many preemptions.
pub fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut explorer = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` overrides it.
    explorer.preemption_bound.get_or_insert(preemptions);
    explorer.max_branches = 20_000;
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = runs.clone();
    explorer.check(move || {
        counted.fetch_add(1, Relaxed);
        model();
    });
    // Shown with `--nocapture`, for whoever must keep a model small.
    println!("{} runs", runs.load(Relaxed));
}
