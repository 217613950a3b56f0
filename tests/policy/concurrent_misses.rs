//! What other threads may do while one is inside the backend.

use std::sync::Arc;
use std::thread;

use pincache::Access;

use crate::support::*;
use crate::{os_error, unlimited};

/// A cache whose registrations stop at the gate. The first one then ends as `first` says.
fn gated(first: fn() -> std::io::Result<()>) -> (TestCache, Arc<Gate>) {
    let gate = Gate::closed();
    let stall = gate.clone();
    let backend =
        Backend::counting().on_register(move |_| if stall.pass() == 0 { first() } else { Ok(()) });
    (unlimited().build(backend).unwrap(), gate)
}

/// Eight threads ask for one range while the first of them is in the backend.
fn successes_of_a_stampede(cache: &TestCache, gate: &Gate) -> usize {
    let memory = Mapping::new(4);
    thread::scope(|scope| {
        scope.spawn(|| {
            gate.await_arrivals(1);
            gate.open_after_a_pause();
        });
        in_parallel(8, |_| cache.try_hold(memory.all())).iter().flatten().count()
    })
}

#[test]
fn misses_on_one_range_share_one_backend_call() {
    isolated(|| {
        let (cache, gate) = gated(|| Ok(()));
        assert_eq!(successes_of_a_stampede(&cache, &gate), 8);
        assert_eq!(cache.ledger().calls(), 1);
        cache.finish();
    });
}

#[test]
fn when_the_shared_call_fails_or_panics_the_others_try_for_themselves() {
    isolated(|| {
        for first in [|| os_error(libc::EIO), || panic!("injected")] {
            let (cache, gate) = gated(first);
            assert_eq!(successes_of_a_stampede(&cache, &gate), 7);
            cache.finish();
        }
    });
}

#[test]
fn misses_on_different_ranges_are_in_the_backend_together() {
    isolated(|| {
        let ((cache, gate), memory) = (gated(|| Ok(())), Mapping::for_buffers(4));
        in_parallel(5, |index| match index {
            0..4 => drop(cache.hold(memory.buffer(index))),
            _ => {
                gate.await_arrivals(4);
                gate.open();
            }
        });
        cache.finish();
    });
}

#[test]
fn an_invalidation_during_the_backend_call_is_not_lost() {
    isolated(|| {
        let ((cache, gate), memory) = (gated(|| Ok(())), Mapping::new(1));
        thread::scope(|scope| {
            scope.spawn(|| cache.use_once(memory.all()));
            gate.await_arrivals(1);
            assert!(cache.find(memory.all(), Access::LOCAL_READ).is_none(), "there is no key yet");
            cache.invalidate(memory.all());
            gate.open();
        });
        assert_ne!(cache.use_once(memory.all()), 1);
        cache.finish();
    });
}

#[test]
fn a_slow_deregistration_blocks_no_other_call() {
    isolated(|| {
        let gate = Gate::closed();
        let backend = Backend::counting().stalling_deregister(&gate);
        let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::for_buffers(2));
        cache.use_once(memory.buffer(0));
        thread::scope(|scope| {
            scope.spawn(|| cache.flush());
            gate.await_arrivals(1);
            assert_eq!(cache.warm(memory.buffer(0)), 2);
            cache.warm(memory.buffer(1));
            assert_eq!(cache.stats().idle.entries, 2);
            gate.open();
        });
        cache.finish();
    });
}

#[test]
fn a_waiter_does_not_keep_the_room_of_a_merge_that_was_given_up() {
    let (gate, memory) = (Gate::closed(), Mapping::new(4));
    let stalls_the_merge = gate.clone();
    let backend = Backend::counting().on_register(move |request| {
        if request.region().len() == pages(4) {
            stalls_the_merge.pass();
        }
        Ok(())
    });
    let cache = unlimited().hard_max_bytes(pages(5)).build(backend).unwrap();
    cache.use_once(memory.span(0, 3));
    std::thread::scope(|scope| {
        let request = || cache.use_once(memory.span(2, 2));
        scope.spawn(request);
        gate.await_arrivals(1);
        scope.spawn(request);
        std::thread::sleep(std::time::Duration::from_millis(50));
        cache.invalidate(memory.span(0, 1));
        gate.open();
    });
}
