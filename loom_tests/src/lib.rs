//! The world in which the models run: a few pages of memory, a kernel, and a device that pins.
//!
//! The cache is the production code, built with loom's atomics and locks. Run `make test-loom`.
#![cfg(pincache_loom)]

mod device;
mod memory;
mod world;

pub use device::Device;
pub use memory::{Memory, Pages, region};
pub use world::{Held, World};

/// Explores every schedule with up to three preemptions.
pub fn check(model: impl Fn() + Send + Sync + 'static) {
    explore(3, model);
}

/// Explores every schedule with up to two preemptions, for a model too large for three.
pub fn check_large(model: impl Fn() + Send + Sync + 'static) {
    explore(2, model);
}

fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut explorer = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` overrides it.
    explorer.preemption_bound.get_or_insert(preemptions);
    explorer.max_branches = 20_000;
    explorer.check(model);
}
