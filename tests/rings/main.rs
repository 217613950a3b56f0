//! A tuned io_uring for each thread, on real pins.
#![cfg(feature = "io-uring")]

#[path = "../support/mod.rs"]
mod support;

mod huge_pages;
mod kernel;
mod own_caches;
mod shared;
