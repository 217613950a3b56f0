//! Many threads at once on real pins, with every byte checked.
#![cfg(feature = "io-uring")]

#[path = "../support/mod.rs"]
mod support;

mod chaos;
mod free_and_register;
mod refusals;
mod soak;
mod workload;
