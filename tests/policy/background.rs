//! Requests that never wait, and the threads that serve them.

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use pincache::{ErrorKind, Mode, Region};

use crate::support::*;
use crate::{counting, expect_error, os_error, unlimited};

fn stalling(gate: &Arc<Gate>) -> TestCache {
    unlimited().build(Backend::counting().stalling_register(gate)).unwrap()
}

/// Stalls a job on each worker, so that later ones stay in the queue.
fn occupy_workers(cache: &TestCache, gate: &Gate, memory: &Mapping) {
    (0..8).for_each(|index| drop(cache.begin(memory.buffer(index), READ)));
    gate.await_arrivals(8);
}

#[test]
fn a_miss_returns_while_the_registrar_is_at_work_and_a_hit_is_ready_at_once() {
    let (gate, memory) = (Gate::closed(), Mapping::new(1));
    let cache = stalling(&gate);
    let pending = cache.begin(memory.all(), READ);
    gate.await_arrivals(1);
    assert!(!pending.is_ready() && !pending.is_ready_within(Duration::from_millis(5)));
    expect_error(cache.close(), ErrorKind::Busy, &[]);
    gate.open();
    assert!(pending.is_ready_within(Duration::MAX));
    let serial = pending.wait().unwrap().handle().serial;

    let hit = cache.begin(memory.all(), READ);
    assert!(hit.is_ready());
    assert_eq!(hit.wait().unwrap().handle().serial, serial);
    assert_eq!((cache.stats().hits, cache.stats().misses), (1, 1));
    cache.finish();
}

#[test]
fn a_future_is_woken_with_its_registration_or_its_error() {
    let gate = Gate::closed();
    let (cache, memory) = (stalling(&gate), Mapping::new(1));
    let pending = cache.begin(memory.all(), READ);
    assert_eq!(block_on(pending, || gate.open()).unwrap().region(), memory.all());

    let failing =
        unlimited().build(Backend::counting().on_register(|_| os_error(libc::EPERM))).unwrap();
    let error = block_on(failing.begin(memory.all(), READ), || ()).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EPERM));
    expect_error(failing.begin(Region::new(1, 0), READ).wait(), ErrorKind::InvalidRequest, &[]);
    failing.finish();
}

#[test]
fn a_small_request_gets_past_a_slow_one() {
    let (gate, memory) = (Gate::closed(), Mapping::new(4));
    let slow = gate.clone();
    let backend = Backend::counting().on_register(move |request| {
        (request.region().len() > pages(1)).then(|| slow.pass());
        Ok(())
    });
    let cache = unlimited().build(backend).unwrap();
    let large = cache.begin(memory.span(0, 2), READ);
    drop(cache.begin(memory.span(3, 1), READ).wait().unwrap());
    assert!(!large.is_ready());
    gate.open();
}

#[test]
fn a_dropped_request_is_a_prefetch_however_often_it_is_repeated() {
    let (gate, memory) = (Gate::closed(), Mapping::for_buffers(2));
    let cache = stalling(&gate);
    (0..10_000).for_each(|_| drop(cache.begin(memory.buffer(0), READ)));
    // The repeats have kept no worker from this one.
    let other = cache.begin(memory.buffer(1), READ);
    gate.await_arrivals(2);
    gate.open();
    drop(other.wait().unwrap());
    eventually("it is cached", || cache.stats().idle.entries == 2);
    assert_eq!((cache.stats().hits, cache.ledger().calls()), (0, 2));
    cache.finish();
}

/// The report comes before the pages go, and so before the worker has published anything.
#[test]
fn a_buffer_that_is_freed_while_its_request_is_queued_is_not_cached() {
    let (gate, memory) = (Gate::closed(), Mapping::for_buffers(11));
    let cache = stalling(&gate);
    occupy_workers(&cache, &gate, &memory);
    let [dropped, kept, control] = [8, 9, 10].map(|index| cache.begin(memory.buffer(index), READ));
    drop(dropped);
    [8, 9].iter().for_each(|index| cache.invalidate(memory.buffer(*index)));
    gate.open();
    [kept, control].into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    eventually("the others are cached", || cache.stats().idle.entries >= 9);
    let is_cached = |index| cache.find(memory.buffer(index), Default::default()).is_some();
    assert_eq!([8, 9, 10].map(is_cached), [false, false, true]);
    assert_eq!(cache.stats().invalidations, 0);
    let ledger = cache.ledger();
    cache.finish();
    assert_eq!(ledger.calls(), 10, "a freed buffer was prefetched");
}

#[test]
fn closing_drops_the_prefetches_that_have_not_begun_and_waits_for_the_others() {
    let (gate, memory) = (Gate::closed(), Mapping::for_buffers(100));
    let cache = stalling(&gate);
    occupy_workers(&cache, &gate, &memory);
    (8..100).for_each(|index| drop(cache.begin(memory.buffer(index), READ)));
    thread::scope(|scope| {
        scope.spawn(|| gate.open_after_a_pause());
        cache.close().unwrap();
    });
    cache.ledger().assert_balanced();
    expect_error(cache.begin(memory.buffer(0), READ).wait(), ErrorKind::Closed, &[]);
}

#[test]
fn dropping_the_cache_ends_what_waits_for_room() {
    let (cache, memory) = (counting(unlimited().hard_max_regions(1)), Mapping::for_buffers(3));
    let (held, ledger) = (cache.hold(memory.buffer(0)), cache.ledger());
    let waiting = [1, 2].map(|index| cache.begin(memory.buffer(index), READ.wait_for_room()));
    eventually("both have tried", || cache.stats().failures >= 3);
    drop(cache);
    waiting.into_iter().for_each(|it| _ = expect_error(it.wait(), ErrorKind::Closed, &[]));
    drop(held);
    ledger.assert_balanced();
}

#[test]
fn those_that_wait_for_room_are_served_one_by_one_and_keep_no_worker_from_others() {
    let (cache, memory) = (counting(unlimited().hard_max_bytes(pages(3))), Mapping::new(100));
    let mut held = cache.hold(memory.span(0, 2));
    let mut waiting: Vec<_> = (1..20)
        .map(|index| {
            let pending = cache.begin(memory.span(3 * index, 2), READ.wait_for_room());
            eventually("it has tried", || cache.stats().failures > index as u64);
            drop(cache.begin(memory.span(99, 1), READ.mode(Mode::Bypass)).wait().unwrap());
            pending
        })
        .collect();
    drop((waiting.remove(5), waiting.remove(0)));
    while !waiting.is_empty() {
        drop(held);
        eventually("one is served", || waiting.iter().any(|pending| pending.is_ready()));
        let served = waiting.iter().position(|pending| pending.is_ready()).unwrap();
        held = waiting.remove(served).wait().unwrap();
    }
    drop(held);
    cache.finish();
}

#[test]
fn dropping_a_ready_request_calls_no_registrar() {
    let (cache, memory) = (counting(unlimited()), Mapping::new(1));
    let pending = cache.begin(memory.all(), READ.mode(Mode::Bypass));
    assert!(pending.is_ready_within(Duration::MAX));
    drop(pending);
    assert_eq!((cache.ledger().live_count(), cache.collect()), (1, 1));
    cache.finish();
}

#[test]
fn a_waker_may_close_the_cache_or_panic() {
    struct Closer(Mutex<Option<TestCache>>, mpsc::Sender<bool>);
    impl Wake for Closer {
        fn wake(self: Arc<Self>) {
            let cache = self.0.lock().unwrap().take().unwrap();
            self.1.send(cache.close().is_ok()).unwrap();
            panic!("injected");
        }
    }
    let (gate, memory, (sender, closed)) = (Gate::closed(), Mapping::new(1), mpsc::channel());
    let stalled = gate.clone();
    let backend = Backend::counting().on_register(move |_| (stalled.pass(), os_error(libc::EIO)).1);
    let cache = unlimited().build(backend).unwrap();
    let mut pending = pin!(cache.begin(memory.all(), READ));
    let waker = Waker::from(Arc::new(Closer(Mutex::new(Some(cache)), sender)));
    assert!(pending.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    gate.open();
    assert!(closed.recv().unwrap());
    assert!(matches!(pending.poll(&mut Context::from_waker(&waker)), Poll::Ready(Err(_))));
}

#[test]
fn a_registrar_cannot_wait_for_a_request() {
    let (gate, memory) = (Gate::closed(), Mapping::new(1));
    let (inner, region) = (stalling(&gate), memory.all());
    let outer = Backend::counting().on_register(move |_| {
        let pending = inner.begin(region, READ);
        assert!(!pending.is_ready_within(Duration::MAX));
        expect_error(pending.wait(), ErrorKind::Reentrant, &[]);
        Ok(())
    });
    let outer = unlimited().build(outer).unwrap();
    outer.use_once(region);
    gate.open();
}

#[test]
fn workers_start_with_the_first_miss_block_signals_and_end_with_the_cache() {
    isolated(|| {
        let (before, memory) = (process::thread_ids(), Mapping::for_buffers(2));
        let cache = counting(unlimited());
        cache.use_once(memory.buffer(0));
        drop(cache.begin(memory.buffer(0), READ));
        assert_eq!(process::thread_ids(), before);
        drop(cache.begin(memory.buffer(1), READ).wait().unwrap());
        let workers = &process::thread_ids() - &before;
        assert!(!workers.is_empty());
        assert!(workers.iter().all(|thread| process::blocks_signal(thread, libc::SIGINT)));
        cache.finish();
        eventually("they have gone", || process::thread_ids() == before);
    });
}

#[test]
fn a_forked_child_neither_waits_for_the_parents_workers_nor_disturbs_them() {
    isolated(|| {
        let (gate, memory) = (Gate::closed(), Mapping::for_buffers(2));
        let cache = stalling(&gate);
        let mut requests =
            Some((cache.begin(memory.buffer(0), READ), cache.begin(memory.buffer(1), READ)));
        gate.await_arrivals(2);
        process::forked(|| {
            let (awaited, dropped) = requests.take().unwrap();
            assert!(awaited.is_ready());
            expect_error(awaited.wait(), ErrorKind::Forked, &[]);
            drop(dropped);
            expect_error(cache.begin(memory.buffer(0), READ).wait(), ErrorKind::Forked, &[]);
            expect_error(cache.close(), ErrorKind::Forked, &[]);
        });
        gate.open();
        drop(requests.unwrap().0.wait().unwrap());
    });
}

#[test]
fn a_waker_that_waits_for_a_repeat_of_its_request_is_not_left_waiting() {
    struct Inline(Mutex<Option<pincache::Pending<Held>>>, mpsc::Sender<bool>);
    impl Wake for Inline {
        fn wake(self: Arc<Self>) {
            let repeat = self.0.lock().unwrap().take().unwrap();
            self.1.send(repeat.is_ready_within(Duration::from_secs(60))).unwrap();
        }
    }
    let (gate, memory, (sender, served)) = (Gate::closed(), Mapping::new(1), mpsc::channel());
    let cache = stalling(&gate);
    let mut first = pin!(cache.begin(memory.all(), READ));
    gate.await_arrivals(1);
    let waker =
        Waker::from(Arc::new(Inline(Mutex::new(Some(cache.begin(memory.all(), READ))), sender)));
    assert!(first.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    gate.open_after_a_pause();
    assert!(served.recv().unwrap());
}

#[test]
fn a_request_that_an_overlap_holds_up_lets_others_past() {
    let (cache, memory) = (counting(unlimited().allow_overlaps(false)), Mapping::new(8));
    let [(_stays, _first), (held, second)] = [0, 4].map(|page| {
        let (held, failures) = (cache.hold(memory.span(page, 1)), cache.stats().failures);
        let waiting = cache.begin(memory.span(page, 2), READ.wait_for_room());
        eventually("it is in line", || cache.stats().failures > failures + 1);
        (held, waiting)
    });
    drop(held);
    assert!(second.is_ready_within(Duration::from_secs(60)));
}

#[test]
fn prefetches_of_one_page_are_repeats_only_if_they_ask_for_the_same() {
    let (gate, memory) = (Gate::closed(), Mapping::for_buffers(9));
    let cache = stalling(&gate);
    occupy_workers(&cache, &gate, &memory);
    let at = |offset| Region::new(memory.buffer(8).addr() + offset, 10);
    for (region, options) in [
        (at(0), READ.mode(Mode::Bypass)),
        (at(0), READ.exact()),
        (at(50), READ.exact()),
        (at(99), READ),
    ] {
        drop(cache.begin(region, options));
    }
    gate.open();
    eventually("each has been made", || cache.stats().misses == 12);
}

/// A pin that faulted them in would keep every other thread from growing its heap until it was done.
#[test]
fn a_large_buffer_is_faulted_in_before_the_registrar_is_called() {
    for prefaults in [true, false] {
        let count = (16 << 20) / page_size();
        let memory = Arc::new(Mapping::new(count));
        let seen = memory.clone();
        let backend = Backend::counting().on_register(move |_| {
            assert_eq!(seen.resident_pages(), usize::from(prefaults) * count);
            Ok(())
        });
        let cache = unlimited().prefault(prefaults).build(backend).unwrap();
        drop(cache.begin(memory.all(), WRITABLE).wait().unwrap());
    }
}

const WRITABLE: pincache::Options = pincache::Options::new(pincache::Access::LOCAL_WRITE);

#[test]
fn nothing_is_faulted_in_for_a_length_that_reaches_past_a_hole() {
    isolated(|| {
        let (cache, memory) = (counting(unlimited()), Mapping::new((16 << 20) / page_size()));
        memory.unmap(memory.span(1, 1));
        drop(cache.begin(memory.all(), WRITABLE).wait());
        let cutting = counting(unlimited().max_registration(4 << 20));
        drop(pincache::Pieces::acquire([(&cutting, memory.all())], WRITABLE));
        memory.map_over(memory.span(1, 1));
        assert_eq!(memory.resident_pages(), 0);
    });
}
