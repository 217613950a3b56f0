//! A backend that runs out: evict and retry, and fail only as a last resort.

use pincache::{Cache, ErrorKind, Monitor};

use crate::support::*;
use crate::{expect_error, os_error, unlimited};

#[test]
fn four_keys_serve_32_buffers_in_turn() {
    let cache = unlimited().build(Backend::counting().with_keys(4)).unwrap();
    let memory = Mapping::for_buffers(32);
    for index in 0..64 {
        cache.warm(memory.buffer(index % 32));
    }
    let stats = cache.stats();
    assert_eq!(stats.failures, 0);
    assert!(stats.retries > 0 && stats.evictions >= 60, "{stats}");
    cache.finish();
}

#[test]
fn threads_that_fight_over_few_keys_never_fail() {
    isolated(|| {
        // With as many keys as threads, a failure would mean that a key on its way back was missed.
        for keys in [64, 4] {
            let cache = unlimited().build(Backend::counting().with_keys(keys)).unwrap();
            let (memory, ledger) = (Mapping::for_buffers(256), cache.ledger());
            in_parallel(4, |thread| {
                let mut rng = fastrand::Rng::with_seed(seed() + thread as u64);
                for _ in 0..scaled(50_000) {
                    let held = cache.hold(memory.buffer(rng.usize(..256)));
                    if rng.u8(..16) == 0 {
                        cache.invalidate(memory.buffer(rng.usize(..256)));
                        std::thread::yield_now();
                    }
                    assert!(ledger.is_live(held.handle().serial));
                }
            });
            assert!(cache.stats().hits > 0);
            cache.finish();
        }
    });
}

#[test]
fn dead_entries_are_given_back_before_idle_ones() {
    let cache = unlimited().build(Backend::counting().with_keys(2)).unwrap();
    let memory = Mapping::for_buffers(3);
    let idle = cache.use_once(memory.buffer(0));
    cache.use_once(memory.buffer(1));
    cache.invalidate(memory.buffer(1));
    cache.use_once(memory.buffer(2));
    assert!(cache.ledger().is_live(idle));
}

#[test]
fn only_errors_that_mean_exhaustion_evict() {
    use libc::{EAGAIN, EINVAL, EIO, ENOMEM, ENOSPC};
    for (errno, exhausted) in
        [(ENOMEM, true), (ENOSPC, true), (EAGAIN, true), (EINVAL, false), (EIO, false)]
    {
        let backend = Backend::counting().on_register(move |request| {
            if request.region().len() > pages(1) { os_error(errno) } else { Ok(()) }
        });
        let cache = unlimited().build(backend).unwrap();
        let (small, large) = (Mapping::new(1), Mapping::new(2));
        cache.use_once(small.all());
        let kind = if exhausted { ErrorKind::Exhausted } else { ErrorKind::Backend };
        assert_eq!(
            expect_error(cache.try_hold(large.all()), kind, &[]).raw_os_error(),
            Some(errno)
        );
        assert_eq!(cache.ledger().is_live(1), !exhausted);
        cache.finish();
    }
}

#[test]
fn a_request_waits_for_a_key_that_another_thread_is_giving_back() {
    isolated(|| {
        let gate = Gate::closed();
        let backend = Backend::counting().with_keys(1).stalling_deregister(&gate);
        let (cache, memory) = (unlimited().build(backend).unwrap(), Mapping::for_buffers(2));
        cache.use_once(memory.buffer(0));
        std::thread::scope(|scope| {
            scope.spawn(|| cache.evict_one());
            gate.await_arrivals(1);
            scope.spawn(|| cache.use_once(memory.buffer(1)));
            eventually("the second request is refused once", || cache.ledger().calls() >= 2);
            gate.open_after_a_pause();
        });
        cache.finish();
    });
}

const MEMLOCK_LIMIT: usize = 4 << 20;

/// Root is not charged for pins, and io_uring charges a user across processes.
fn become_a_limited_user() -> std::io::Result<()> {
    let limit = libc::rlimit { rlim_cur: MEMLOCK_LIMIT as _, rlim_max: MEMLOCK_LIMIT as _ };
    let own_uid = 40_000 + std::process::id() % 20_000;
    // SAFETY: `limit` is valid during the call, and the rest take no pointers.
    let done = unsafe {
        libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) == 0
            && (libc::geteuid() != 0 || libc::setuid(own_uid) == 0)
    };
    if done { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

#[test]
fn real_pins_under_a_real_memlock_limit() {
    isolated(|| {
        let Some(()) = required("a memlock limit of 4 MiB", become_a_limited_user()) else {
            return;
        };
        let Some(backend) = Backend::pinning() else {
            return;
        };
        let cache = unlimited().build(backend).unwrap();
        let buffer_pages = (256 << 10) / page_size();
        let buffers: Vec<_> = (0..64).map(|_| Mapping::new(buffer_pages)).collect();
        let transfer_all = |cache: &TestCache| {
            for (stamp, buffer) in (1..).zip(&buffers) {
                assert!(cache.transfers(buffer.all(), stamp));
                cache.warm(buffer.all());
            }
        };

        transfer_all(&cache);
        assert!(cache.stats().retries > 0, "the kernel never refused");

        let held: Vec<_> =
            buffers.iter().map_while(|buffer| cache.try_hold(buffer.all()).ok()).collect();
        assert!((1..=16).contains(&held.len()));
        let pinned = (held.len() * pages(buffer_pages)).to_string();
        let figures = ["262144", &pinned, "memlock", "4194304"];
        expect_error(cache.try_hold(buffers[63].all()), ErrorKind::Exhausted, &figures);
        drop(held);
        let (oversize, idle) = (Mapping::new(MEMLOCK_LIMIT / page_size() + 1), cache.stats().idle);
        let error =
            expect_error(cache.try_hold(oversize.all()), ErrorKind::Exhausted, &["never fit"]);
        assert!(!error.is_transient() && idle.entries > 0 && cache.stats().idle == idle);
        transfer_all(&cache);
        cache.finish();

        // A registrar that is not charged to the limit may need only a key.
        let cache = crate::unlimited().build(Backend::counting().with_keys(1)).unwrap();
        cache.use_once(buffers[0].all());
        eventually("the kernel has unpinned everything", || cache.try_hold(oversize.all()).is_ok());
        cache.finish();

        // The default `max_bytes` leaves some of the limit to the rest of the program.
        let builder = Cache::builder().monitor(Monitor::External);
        let cache = builder.build(Backend::counting()).unwrap();
        buffers.iter().for_each(|buffer| drop(cache.hold(buffer.all())));
        let kept = cache.ledger().books().live_bytes;
        assert!((MEMLOCK_LIMIT / 2..MEMLOCK_LIMIT).contains(&kept), "{kept}");
    });
}
