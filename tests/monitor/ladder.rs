//! Which rung a cache takes, what it says about that, and what each rung costs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pincache::{Cache, ErrorKind, Monitor, Rung};

use crate::support::rungs::{Stage, WATCHING, on_rungs, on_top_rung, watch_with_own_userfaultfd};
use crate::support::*;

const LADDER: [Rung; 4] =
    [Rung::HooksAndUserfaultfd, Rung::Userfaultfd, Rung::Hooks, Rung::Unwatched];

#[test]
fn auto_says_why_it_stepped_down() {
    on_rungs(&LADDER, |stage| {
        let reason = stage.cache().rung_reason();
        eprintln!("{reason}");
        assert!(!reason.is_empty());
        assert!(stage.has_userfaultfd() || reason.contains("userfaultfd"));
        assert!(stage.has_hooks() || reason.contains("libc"));
    });
}

#[test]
fn a_monitor_asked_for_by_name_works_or_is_an_error() {
    on_rungs(&LADDER, |stage| {
        for (monitor, rung, works) in [
            (Monitor::Hooks, Rung::Hooks, stage.has_hooks()),
            (Monitor::Userfaultfd, Rung::Userfaultfd, stage.trusts_userfaultfd()),
            (Monitor::External, Rung::External, true),
        ] {
            match Cache::builder().monitor(monitor).build(Backend::counting()) {
                Ok(cache) => {
                    assert!(works && cache.rung() == rung, "{monitor} gave {}", cache.rung())
                }
                Err(error) => {
                    assert!(!works && error.kind() == ErrorKind::MonitorUnavailable, "{error}");
                    assert!(error.to_string().contains(&monitor.to_string()), "{error}");
                }
            }
        }
    });
}

#[test]
fn with_no_monitor_at_all_nothing_stays_pinned() {
    on_rungs(&[Rung::Unwatched], |stage| {
        let cache =
            stage.build(Cache::builder().leave_pinned(true), Backend::pinning_if_possible());
        let memory = Mapping::new(4);
        cache.use_once(memory.all());
        cache.ledger().assert_balanced();

        let holder = cache.hold(memory.all());
        memory.discard(memory.span(1, 1));
        assert!(cache.is_fresh(memory.all(), holder.handle().serial));
    });
}

fn munmap_code() -> [u8; 32] {
    // SAFETY: libc's code is readable, and goes on for longer than this.
    unsafe { (libc::munmap as *const [u8; 32]).read_volatile() }
}

#[test]
fn each_monitor_touches_only_what_it_needs() {
    for monitor in [Monitor::External, Monitor::Hooks, Monitor::Userfaultfd] {
        Child::new(monitor).run(|| {
            let watches = monitor == Monitor::Userfaultfd;
            if watches
                && Stage::reach(Rung::HooksAndUserfaultfd)
                    .and_then(|_| rungs::userfaultfd_suffices())
                    .is_none()
            {
                return;
            }
            let (code, threads) = (munmap_code(), process::thread_ids());
            let cache =
                Cache::builder().monitor(monitor).reaper(false).build(Backend::counting()).unwrap();
            let memory = Mapping::new(1);
            cache.warm(memory.all());
            assert_eq!(munmap_code() != code, monitor == Monitor::Hooks);
            assert_eq!(process::thread_ids() != threads, watches);
            let refusal = watch_with_own_userfaultfd(memory.all())
                .err()
                .and_then(|error| error.raw_os_error());
            assert_eq!(refusal == Some(libc::EBUSY), watches);
        });
    }
}

/// Makes hits on a thread that dies at its first system call.
pub fn hits_survive_without_system_calls(cache: TestCache) -> bool {
    let memory = Mapping::for_buffers(100);
    let buffers: Vec<_> = (0..100).map(|index| memory.buffer(index)).collect();
    let (threads, survived) = (process::thread_ids(), Arc::new(AtomicBool::new(false)));
    let flag = survived.clone();
    // Never joined: the filter kills the thread, at the latest when it tries to end.
    std::thread::spawn(move || {
        buffers.iter().for_each(|&buffer| _ = cache.warm(buffer));
        seccomp::forbid_system_calls();
        for &buffer in buffers.iter().cycle().take(10_000) {
            cache.use_once(buffer);
        }
        flag.store(true, SeqCst);
        std::thread::yield_now();
    });
    eventually("the thread is killed", || process::thread_ids() == threads);
    survived.load(SeqCst)
}

#[test]
fn a_hit_makes_no_system_call_where_there_are_hooks() {
    on_rungs(&WATCHING, |stage| {
        let Some(()) = seccomp::available() else {
            return;
        };
        let cache = stage.build(Cache::builder(), Backend::counting());
        // Userfaultfd alone is the control: there a hit asks the kernel.
        assert_eq!(hits_survive_without_system_calls(cache), stage.has_hooks());
    });
}

#[test]
fn first_caches_built_at_the_same_time_agree() {
    on_top_rung(|stage| {
        in_parallel(4, |_| {
            let (cache, memory) = (stage.cache(), Mapping::new(1));
            let old = cache.use_once(memory.all());
            memory.discard(memory.all());
            assert!(cache.is_fresh(memory.all(), old));
        });
    });
}

#[test]
fn hooks_go_in_while_other_threads_are_calling_them() {
    for attempt in 0..scaled(20) {
        Child::new(attempt).run(|| {
            let churn = |_| {
                Block::new(Source::Mmap, pages(2)).resize(pages(8));
                let memory = Mapping::new(1);
                memory.discard(memory.all());
            };
            let build = || Cache::builder().monitor(Monitor::Hooks).build(Backend::counting());
            assert_eq!(under_load(3, churn, build).unwrap().rung(), Rung::Hooks);
        });
    }
}

#[test]
fn the_name_of_a_rung_asks_for_that_rung() {
    on_rungs(&LADDER, |stage| {
        for rung in [Rung::HooksAndUserfaultfd, Rung::Unwatched] {
            let built =
                Cache::builder().monitor(rung.name().parse().unwrap()).build(Backend::counting());
            let is_possible = rung == Rung::Unwatched || rung == stage.rung;
            let expected = if is_possible { Ok(rung) } else { Err(ErrorKind::MonitorUnavailable) };
            assert_eq!(built.map(|cache| cache.rung()).map_err(|error| error.kind()), expected);
        }
    });
}
