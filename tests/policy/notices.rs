//! What a cache tells of its own accord. The tests of the monitors have the changes of rung.

use std::sync::{Arc, Mutex};

use pincache::{ErrorKind, Notice};

use crate::support::*;
use crate::{expect_error, os_error, unlimited};

fn failing() -> Backend {
    Backend::counting().on_deregister(|| os_error(libc::EBUSY))
}

#[test]
fn each_failed_deregistration_is_told_once_and_never_by_an_invalidation() {
    let (seen, memory) = (Arc::new(Mutex::new(Vec::new())), Mapping::for_buffers(2));
    let its = seen.clone();
    let builder = unlimited().on_notice(move |notice| {
        if let Notice::DeregistrationFailed { region, error, .. } = notice {
            its.lock().unwrap().push((*region, error.raw_os_error()));
        }
    });
    let cache = builder.build(failing()).unwrap();
    [0, 1].iter().for_each(|index| _ = cache.use_once(memory.buffer(*index)));
    cache.invalidate(memory.buffer(0));
    assert_eq!(*seen.lock().unwrap(), []);
    cache.collect();
    expect_error(cache.close(), ErrorKind::Deregistration, &[]);
    assert_eq!(*seen.lock().unwrap(), [0, 1].map(|it| (memory.buffer(it), Some(libc::EBUSY))));
}

#[test]
fn a_handler_may_panic_or_call_the_cache() {
    let (slot, memory) = (Arc::new(Mutex::new(None::<TestCache>)), Mapping::new(1));
    let (its, region, seen) = (slot.clone(), memory.all(), Arc::new(Mutex::new(Vec::new())));
    let results = seen.clone();
    let builder = unlimited().on_notice(move |_| {
        let cache = its.lock().unwrap().take().unwrap();
        results
            .lock()
            .unwrap()
            .push((cache.stats().misses, cache.try_hold(region).unwrap_err().kind()));
        panic!("on purpose");
    });
    let cache = builder.build(failing()).unwrap();
    *slot.lock().unwrap() = Some(cache.clone());
    cache.use_once(region);
    assert_eq!(cache.flush(), 1);
    assert_eq!(*seen.lock().unwrap(), [(1, ErrorKind::Reentrant)]);
    cache.warm(region);
}

#[cfg(feature = "tracing")]
#[test]
fn the_tracing_feature_needs_no_handler() {
    use std::io::{Read, pipe};

    // Other tests' threads would share the interest that `tracing` caches for each of its call sites.
    isolated(|| {
        let (mut reader, writer) = pipe().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(writer)).finish();
        tracing::subscriber::with_default(subscriber, || {
            unlimited().build(failing()).unwrap().use_once(Mapping::new(1).all());
        });
        let mut log = String::new();
        reader.read_to_string(&mut log).unwrap();
        assert!(log.contains("ERROR pincache: the registrar failed to deregister"), "{log}");
        assert!(log.contains(&format!("len={}", pages(1))), "{log}");
    });
}
