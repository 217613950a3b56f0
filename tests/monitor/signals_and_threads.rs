//! Invalidation from signal handlers, and threads that come and go.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use pincache::Cache;

use crate::support::rungs::{WATCHING, on_rungs};
use crate::support::*;

#[test]
fn a_signal_handler_may_unmap_and_invalidate_at_any_moment() {
    static TARGET: OnceLock<(TestCache, Mapping)> = OnceLock::new();
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn handler(_: i32) {
        let (cache, memory) = TARGET.get().unwrap();
        memory.discard(memory.buffer(0));
        cache.invalidate(memory.buffer(1));
        HANDLED.fetch_add(1, SeqCst);
    }

    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(Cache::builder().max_regions(3), Backend::counting());
        let (cache, memory) = TARGET.get_or_init(|| (cache, Mapping::for_buffers(8)));
        // SAFETY: the handler does only what is meant to be safe in one.
        let this_thread = unsafe {
            libc::signal(libc::SIGUSR1, handler as *const () as usize);
            libc::pthread_self()
        };
        let interrupt = |_| {
            // SAFETY: the target thread outlives the load.
            unsafe { libc::pthread_kill(this_thread, libc::SIGUSR1) };
            std::thread::sleep(std::time::Duration::from_micros(50));
        };
        let mut rng = fastrand::Rng::with_seed(seed());
        under_load(1, interrupt, || {
            while HANDLED.load(SeqCst) < scaled(2000) {
                let old = cache.use_once(memory.buffer(1));
                let before = HANDLED.load(SeqCst);
                cache.use_once(memory.buffer(rng.usize(..8)));
                cache.use_once(Mapping::new(1).all());
                let interrupted = HANDLED.load(SeqCst) != before;
                assert!(!interrupted || cache.use_once(memory.buffer(1)) != old);
            }
        });
        cache.clone().finish();
    });
}

#[test]
fn the_librarys_threads_take_none_of_the_programs_signals() {
    on_rungs(&WATCHING, |stage| {
        let before = process::thread_ids();
        let _cache = stage.cache();
        let ours = &process::thread_ids() - &before;
        assert!(!ours.is_empty());
        for thread in ours {
            for signal in [
                libc::SIGINT,
                libc::SIGTERM,
                libc::SIGALRM,
                libc::SIGCHLD,
                libc::SIGPROF,
                libc::SIGRTMIN() + 8,
            ] {
                assert!(
                    process::blocks_signal(&thread, signal),
                    "thread {thread} takes signal {signal}"
                );
            }
        }
        assert!(!process::blocks_signal("thread-self", libc::SIGINT), "the caller's mask changed");
    });
}

#[test]
fn thousands_of_threads_leave_nothing_behind() {
    on_rungs(&WATCHING, |stage| {
        let (cache, shared) = (stage.cache(), Mapping::new(1));
        let waves = |count: usize| {
            for _ in 0..count {
                let guards = in_parallel(8, |_| {
                    // These pages are discarded as the thread dies.
                    let frame = [0_u8; 32 << 10];
                    cache.use_once(pincache::Region::of(&frame[..64]));
                    cache.hold(shared.all())
                });
                assert!(guards.iter().all(|held| cache.ledger().is_live(held.handle().serial)));
            }
        };
        waves(scaled(50).max(5));
        let (resident, mappings) = (process::resident_kib(), process::mapping_count());
        waves(scaled(300));
        assert!(
            process::resident_kib() < resident + 512,
            "from {resident} to {} KiB",
            process::resident_kib()
        );
        assert!(process::mapping_count() < mappings + 50);
        cache.finish();
    });
}
