//! The models. Each use of the cache in them checks that its key is fresh and stays registered, and
//! each ends by checking that every key was deregistered once. Loom itself reports a hang.
#![cfg(pincache_loom)]

mod closing;
mod device_memory;
mod hits;
mod misses;
mod monitors;
mod patches;
mod reaper;
mod refusals;
mod releases;
mod resizing;
mod software_keys;
mod threads;
mod trace;
mod tree;
mod waiting;
mod watching;
