//! The C library: a thin layer over the public Rust API.
//!
//! `include/pincache.h` is generated from these files, so their doc comments speak to C
//! programmers. The rules that every call shares are stated once, at the top of the header (see
//! `cbindgen.toml`). They are the safety contract of each `unsafe extern "C"` function here, and
//! the SAFETY comments call them "the header's rules".

#![allow(non_camel_case_types, reason = "the types carry their C names")]

// The header lists its items in this order, which the blank lines keep rustfmt from sorting.
mod config;

mod cache;

#[allow(dead_code, reason = "the access bits are there for the header")]
mod registration;

mod request;

mod pieces;

mod pending;

mod revocation;

mod backend;

mod device;

mod report;

#[allow(dead_code, reason = "the reasons are there for the header")]
mod explain;

mod budget;

mod notice;

mod metrics;

mod setting;

mod boundary;

mod message;

mod notifier;

mod reserve;
