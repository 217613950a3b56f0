//! A forked child leaves the parent's caches alone, and can have its own.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use pincache::{Access, Builder, Cache, ErrorKind, Mode, Monitor, Region};
use pincache::{RegisterError, Registrar, Request};

use crate::support::rungs::{Stage, WATCHING, on_rungs};
use crate::support::*;

fn keeping_idle_entries() -> Builder {
    Cache::builder().flush_before_fork(false)
}

fn keys_outlive_a_fork() -> bool {
    let copies = crate::old_kernels::copies_pinned_pages();
    if copies {
        skip("this kernel copies pinned pages, so mprotect and fork cost the key");
    }
    !copies
}

fn check_a_new_cache(stage: Stage, memory: &Mapping) {
    let cache = stage.cache();
    for _ in 0..2 {
        let old = cache.prime(memory.all());
        if stage.has_userfaultfd() {
            memory.unmap_inline(memory.all());
        } else {
            memory.unmap(memory.all());
        }
        crate::operations::refill(memory.all()).unwrap();
        assert!(cache.is_fresh(memory.all(), old));
        if !stage.trusts_userfaultfd() {
            crate::operations::map_through_libc(memory.all());
        }
    }
    cache.finish();
}

#[test]
fn an_inherited_cache_refuses_and_touches_nothing_of_the_parents() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(keeping_idle_entries(), Backend::pinning_if_possible());
        let memory = Mapping::for_buffers(2);
        let (ledger, buffers) = (cache.ledger(), [memory.buffer(0), memory.buffer(1)]);
        let serials = buffers.map(|buffer| cache.prime(buffer));
        let mut inherited =
            Some((cache.hold(buffers[0]), cache.hold_as(buffers[0], Mode::Bypass), cache));

        process::forked(|| {
            let (held, bypass, cache) = inherited.take().unwrap();
            for mode in [Mode::Cached, Mode::Bypass, Mode::Persistent] {
                let refusal = cache.request(buffers[1], Access::LOCAL_READ, mode).unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::Forked);
            }
            assert!(cache.find(buffers[1], Access::LOCAL_READ).is_none());
            cache.invalidate(buffers[1]);
            memory.unmap(memory.all());
            assert_eq!((cache.flush(), cache.collect(), cache.evict_one()), (0, 0, false));
            drop(bypass);
            assert!(held.revoke().wait().is_err());
            let _ = cache.close();
            drop(cache);
            assert_eq!(ledger.live_count(), 3, "the child deregistered");
        });

        let cache = inherited.map(|(_, _, cache)| cache).unwrap();
        let after = buffers.map(|buffer| cache.use_once(buffer));
        assert!(after == serials || !keys_outlive_a_fork(), "{after:?}, not {serials:?}");
        assert!(
            !cache.backend().pins() || buffers.iter().all(|&buffer| cache.transfers(buffer, 2))
        );
        // The parent's watch is still there.
        memory.discard(buffers[1]);
        assert!(cache.is_fresh(buffers[1], after[1]));
        cache.finish();
    });
}

#[test]
fn children_and_grandchildren_watch_memory_that_their_parent_watched() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(keeping_idle_entries(), Backend::pinning_if_possible());
        let memory = Mapping::new(4);
        let serial = cache.warm(memory.all());
        process::forked(|| {
            check_a_new_cache(stage, &memory);
            process::forked(|| check_a_new_cache(stage, &memory));
        });
        assert!(cache.use_once(memory.all()) == serial || !keys_outlive_a_fork());
    });
}

#[test]
fn a_budget_cannot_be_joined_across_a_fork() {
    on_rungs(&[pincache::Rung::External], |stage| {
        let cache = stage.build(Cache::builder(), Backend::counting());
        process::forked(|| {
            let joined = Cache::builder().budget(&cache.budget()).build(Backend::counting());
            assert_eq!(joined.err().map(|error| error.kind()), Some(ErrorKind::Forked));
        });
    });
}

#[test]
fn fork_works_while_other_threads_are_inside_the_library() {
    on_rungs(&WATCHING, |stage| {
        let cache = stage.build(Cache::builder().max_regions(4), Backend::pinning_if_possible());
        let memory = Mapping::new(4);
        let load = |thread| {
            if thread == 0 {
                return stage.build(Cache::builder(), Backend::counting()).finish();
            }
            let memory = Mapping::new(2);
            let old = cache.use_once(memory.all());
            memory.discard(memory.all());
            assert!(cache.is_fresh(memory.all(), old));
        };
        under_load(3, load, || {
            for _ in 0..scaled(60) {
                process::forked(|| {
                    assert!(cache.try_hold(memory.all()).is_err());
                    // Neither may wait for a lock that a thread of the parent held.
                    cache.stats();
                    cache.entries();
                    check_a_new_cache(stage, &memory);
                });
            }
        });
        cache.finish();
    });
}

/// A thread that starts or ends holds a lock of the standard library's, which a child can inherit.
#[test]
fn a_child_forked_while_threads_come_and_go_can_start_a_reaper() {
    isolated(|| {
        let come_and_go = |_| std::thread::spawn(|| ()).join().unwrap();
        under_load(3, come_and_go, || {
            for _ in 0..scaled(4000) {
                process::forked(|| {
                    let builder = Cache::builder().monitor(Monitor::External).reaper(true);
                    builder.build(Backend::counting()).unwrap().close().unwrap();
                });
            }
        });
    });
}

/// Keeps registered pages out of a child, as libibverbs does after `ibv_fork_init`.
struct DontFork;

fn advise(region: Region, advice: i32) -> std::io::Result<()> {
    // SAFETY: the advice changes nothing in this process.
    let result = unsafe { libc::madvise(region.addr() as *mut _, region.len(), advice) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

impl Registrar for DontFork {
    type Handle = Region;

    fn register(&self, request: &Request<'_>) -> Result<Region, RegisterError> {
        advise(request.region(), libc::MADV_DONTFORK)?;
        Ok(request.region())
    }

    fn deregister(&self, region: Region) -> std::io::Result<()> {
        advise(region, libc::MADV_DOFORK)
    }
}

fn is_mapped(region: Region) -> bool {
    advise(region, libc::MADV_NORMAL).is_ok()
}

#[test]
fn a_child_has_the_pages_of_idle_and_dead_registrations() {
    // An emulator may ignore the advice. The controls need it to work.
    on_rungs(&[pincache::Rung::HooksAndUserfaultfd], |_| {
        let external = || Cache::builder().monitor(Monitor::External);
        for (builder, flushes) in [
            (external(), true),
            (external().flush_before_fork(false), false),
            (external().reaper(false), false),
        ] {
            let (cache, memory) = (builder.build(DontFork).unwrap(), Mapping::for_buffers(3));
            let [idle, dead, held] = [0, 1, 2].map(|index| memory.buffer(index));
            // SAFETY: no remote right is granted.
            let hold =
                |buffer| unsafe { cache.register_raw(buffer, Access::LOCAL_READ, Mode::Cached) };
            let _held = hold(held).unwrap();
            drop((hold(idle).unwrap(), hold(dead).unwrap()));
            cache.invalidate(dead);
            process::forked(|| {
                assert_eq!((is_mapped(idle), is_mapped(held)), (flushes, false));
                assert!(!flushes || is_mapped(dead));
            });
        }
    });
}

#[test]
fn a_thread_may_fork_while_it_holds_a_lock_that_the_registrar_takes() {
    isolated(|| {
        let lock = Arc::new(Mutex::new(()));
        let registrars = lock.clone();
        let backend = Backend::counting().on_deregister(move || {
            drop(registrars.lock().unwrap());
            Ok(())
        });
        let cache = Cache::builder().monitor(Monitor::External).build(backend).unwrap();
        let memory = Mapping::new(1);
        cache.use_once(memory.all());
        let guard = lock.lock().unwrap();
        process::forked(|| ());
        drop(guard);
        eventually("the flush that the fork asked for ends", || cache.ledger().live_count() == 0);
        cache.finish();
    });
}

#[test]
fn a_registrar_may_fork() {
    isolated(|| {
        let forked = Arc::new(AtomicBool::new(false));
        let flag = forked.clone();
        let backend = Backend::counting().on_deregister(move || {
            process::forked(|| ());
            flag.store(true, SeqCst);
            Ok(())
        });
        let cache = Cache::builder().monitor(Monitor::External).build(backend).unwrap();
        let memory = Mapping::new(1);
        for by_the_reaper in [false, true] {
            cache.use_once(memory.all());
            if by_the_reaper {
                cache.invalidate(memory.all())
            } else {
                _ = cache.flush()
            }
            eventually("the registrar forks", || forked.swap(false, SeqCst));
        }
        cache.finish();
    });
}
