//! What the cache does with requests, limits and settings, seen from outside.
//!
//! Most of these tests use the `external` monitor and no reaper, so that nothing happens to a
//! cache but what the test does.
#![cfg(feature = "io-uring")]

#[path = "../support/mod.rs"]
mod support;

mod background;
mod budgets;
mod callbacks;
mod closing;
mod concurrent_misses;
mod constraints;
mod device_memory;
mod eviction_order;
mod exhaustion;
mod guards;
mod invalidation;
mod limits;
mod merging;
mod metrics;
mod model;
mod modes;
mod notices;
mod options;
mod pacing;
mod pieces;
mod postponing;
mod reaper;
mod reasons;
mod requests;
mod resizing;
mod revocation;
mod rights;
mod settings;
mod statistics;

use pincache::{Builder, Cache, EntryStatus, Error, ErrorKind, Monitor, Region};
use support::{Backend, TestCache};

/// No monitor and no reaper, and the limits as the library sets them.
fn quiet() -> Builder {
    Cache::builder().monitor(Monitor::External).reaper(false)
}

/// Like `quiet`, and independent of this machine's memlock limit.
fn unlimited() -> Builder {
    quiet().max_bytes(usize::MAX)
}

fn counting(builder: Builder) -> TestCache {
    builder.build(Backend::counting()).unwrap()
}

fn covers(outer: Region, inner: Region) -> bool {
    outer.addr() <= inner.addr() && inner.end() <= outer.end()
}

/// The statuses of the entries that cover `region`.
fn statuses(cache: &TestCache, region: Region) -> Vec<EntryStatus> {
    let entries = cache.entries().into_iter();
    entries.filter(|entry| covers(entry.region, region)).map(|entry| entry.status).collect()
}

/// Checks the kind of an error, and that its message has each of `words`.
#[track_caller]
fn expect_error<T>(result: Result<T, Error>, kind: ErrorKind, words: &[&str]) -> Error {
    let Err(error) = result else {
        panic!("succeeded, but should fail with {kind:?}");
    };
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    for word in words {
        assert!(message.contains(word), "`{word}` is missing from: {message}");
    }
    error
}

fn os_error<T>(errno: i32) -> std::io::Result<T> {
    Err(std::io::Error::from_raw_os_error(errno))
}
