//! `Rings`, with buffers pinned once and with each ring pinning for itself.

use std::io::ErrorKind as Io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use io_uring::IoUring;
use pincache::backend::io_uring::{FixedBuffers, RingBuffer, RingBuffers, RingRequest, Rings};
use pincache::{Builder, Cache, Error, ErrorKind, Monitor, Region};

use crate::huge_pages::huge_pages;
use crate::kernel::*;
use crate::support::process::forked;
use crate::support::{Child, block_on, eventually, fill, in_parallel, scaled, seccomp, skip};

const BUFFER: usize = 128 * KIB;

/// Runs `test` in both modes, under a memlock limit so that the kernel keeps `VmPin`.
fn in_both_modes(settings: impl Fn(Builder) -> Builder, test: impl Fn(Rings)) {
    for mode in ["cloning", "fallback"] {
        Child::new(mode).run(|| {
            let Some(()) = has_tuned_rings() else { return };
            if mode == "fallback" && block_cloning().is_none() || limit_memlock(8 * MIB).is_none() {
                return;
            }
            let rings = Rings::new(settings(Cache::builder()), 64).unwrap();
            if mode == "cloning" && !rings.pins_once() {
                return skip("this kernel cannot clone one buffer into a table");
            }
            assert_eq!(rings.pins_once(), mode == "cloning");
            test(rings);
        });
    }
}

/// One thread's ring.
struct Own {
    ring: IoUring,
    buffers: RingBuffers,
}

impl Own {
    fn new(rings: &Rings) -> Self {
        let ring = tuned();
        Self { buffers: rings.attach(ring.as_fd()).unwrap(), ring }
    }

    fn hold(&self, region: Region) -> RingBuffer {
        self.buffers.acquire(region, Duration::MAX).unwrap()
    }

    fn word(&mut self, region: Region) -> u64 {
        let held = self.hold(region);
        word_behind(&mut self.ring, held.index(), region)
    }

    fn sleep(&mut self) {
        sleep_on(&mut self.ring, &self.buffers.as_fd());
        self.buffers.maintain();
    }
}

/// `VmPin`, without the pages of the backend's probes, which old kernels release late.
fn pinned_buffers() -> usize {
    if unpins_late() { vm_pin() / BUFFER * BUFFER } else { vm_pin() }
}

/// Old kernels release a pin late.
#[track_caller]
fn expect_pinned(rings: &Rings, bytes: usize) {
    eventually("the kernel and the statistics agree", || {
        (vm_pin(), counted(rings.stats())) == (bytes, bytes)
    });
}

#[test]
fn a_buffer_is_pinned_once_where_the_kernel_can_clone() {
    in_both_modes(
        |it| it,
        |rings| {
            // The larger one is staged.
            for len in [BUFFER, MIB + BUFFER] {
                let (buffer, step) = (memory(len), Barrier::new(3));
                fill(buffer.all(), 7);
                let pins = if rings.pins_once() { 1 } else { 3 };
                let seen = in_parallel(3, |_| {
                    let mut own = Own::new(&rings);
                    let held = own.hold(buffer.all());
                    step.wait();
                    let usage = (pinned_buffers(), counted(rings.stats()));
                    step.wait();
                    (usage, word_behind(&mut own.ring, held.index(), buffer.all()))
                });
                assert_eq!(seen, [((pins * len, pins * len), 7); 3]);
                drop(buffer);
                expect_pinned(&rings, 0);
            }
        },
    );
}

#[test]
fn busy_rings_keep_to_the_hard_limit_and_never_send_stale_bytes() {
    const LIMIT: usize = 6 * BUFFER;
    in_both_modes(
        |it| it.hard_max_bytes(LIMIT),
        |rings| {
            let (common, is_late) = (memory(BUFFER), unpins_late());
            fill(common.all(), 1);
            in_parallel(4, |thread| {
                let (mut own, mut random) =
                    (Own::new(&rings), fastrand::Rng::with_seed(thread as u64));
                let buffers = [(); 3].map(|()| memory(BUFFER));
                // Held, so that even in a short run a remap finds an entry that no eviction has taken first.
                let held = own.hold(buffers[0].all());
                remap(buffers[0].all());
                drop(held);
                for round in 0..scaled(500) {
                    let (buffer, stamp) =
                        (buffers[random.usize(..3)].all(), (round * 4 + thread) as u64);
                    if random.bool() {
                        remap(buffer);
                    }
                    fill(buffer, stamp);
                    assert_eq!((own.word(buffer), own.word(common.all())), (stamp, 1));
                    assert!(vm_pin() <= LIMIT || is_late, "{}", vm_pin());
                }
            });
            drop(common);
            expect_pinned(&rings, 0);
            let stats = rings.stats();
            assert!(stats.invalidations > 0 && stats.failed_deregistrations == 0, "{stats}");
        },
    );
}

#[test]
fn rings_that_sleep_or_only_hit_give_room_back() {
    in_both_modes(
        |it| it.hard_max_bytes(4 * BUFFER),
        |rings| {
            for sleeps in [true, false] {
                let (hot, large) = ([(); 4].map(|()| memory(BUFFER)), memory(4 * BUFFER));
                let (is_done, (is_full, full)) = (AtomicBool::new(false), mpsc::channel());
                thread::scope(|scope| {
                    scope.spawn(|| {
                        let mut own = Own::new(&rings);
                        hot.iter().for_each(|buffer| drop(own.hold(buffer.all())));
                        is_full.send(()).unwrap();
                        while !is_done.load(SeqCst) {
                            if sleeps {
                                own.sleep();
                            } else {
                                hot.iter().for_each(|buffer| drop(own.hold(buffer.all())));
                            }
                        }
                    });
                    full.recv().unwrap();
                    let own = Own::new(&rings);
                    let held = own.hold(large.all());
                    expect_pinned(&rings, 4 * BUFFER);
                    is_done.store(true, SeqCst);
                    // This wakes the sleeper.
                    rings.invalidate(large.all());
                    drop(held);
                });
            }
        },
    );
}

#[test]
fn freed_memory_is_unpinned_by_a_ring_that_sleeps_or_only_hits() {
    in_both_modes(
        |it| it,
        |rings| {
            let (mut own, hot) = (Own::new(&rings), memory(BUFFER));
            drop(own.hold(memory(BUFFER).all()));
            while in_table(&own.ring) > 0 {
                own.sleep();
            }
            expect_pinned(&rings, 0);

            let freed = memory(BUFFER);
            drop((own.hold(hot.all()), own.hold(freed.all()), freed));
            eventually("hits clear the slot", || {
                drop(own.hold(hot.all()));
                vm_pin() == BUFFER
            });
        },
    );
}

#[test]
fn idle_copies_do_not_defeat_the_soft_limit() {
    in_both_modes(
        |it| it.max_bytes(4 * BUFFER),
        |rings| {
            let (own, buffers) = (Own::new(&rings), [(); 32].map(|()| memory(BUFFER)));
            for buffer in &buffers {
                drop(own.hold(buffer.all()));
                eventually("the excess has gone", || vm_pin() <= 4 * BUFFER);
            }
            let last = &buffers[31];
            (0..3).for_each(|_| drop(own.hold(last.all())));
            assert!(rings.stats().evictions > 0 && rings.stats().hits > 0);
        },
    );
}

#[test]
fn a_request_waits_for_room_without_blocking() {
    in_both_modes(
        |it| it.hard_max_bytes(BUFFER),
        |rings| {
            let (mut own, buffers) = (Own::new(&rings), [BUFFER, BUFFER, 2 * BUFFER].map(memory));
            let held = own.hold(buffers[0].all());
            let refusal = own.buffers.acquire(buffers[1].all(), Duration::ZERO).unwrap_err();
            assert_eq!(refusal.kind(), Io::WouldBlock);
            let never = own.buffers.acquire(buffers[2].all(), Duration::MAX).unwrap_err();
            assert_eq!(never.downcast::<Error>().unwrap().kind(), ErrorKind::Exhausted);
            let empty = own.buffers.acquire(Region::new(4096, 0), Duration::MAX).unwrap_err();
            assert_eq!(empty.kind(), Io::InvalidInput);

            let mut request = RingRequest::new(buffers[1].all());
            assert!(own.buffers.poll(&mut request).is_pending());
            drop(held);
            let held = loop {
                own.sleep();
                if let Poll::Ready(held) = own.buffers.poll(&mut request) {
                    break held.unwrap();
                }
            };
            fill(buffers[1].all(), 5);
            assert_eq!(word_behind(&mut own.ring, held.index(), buffers[1].all()), 5);
        },
    );
}

#[test]
fn a_prepared_request_is_ready_for_its_own_rings_only() {
    in_both_modes(
        |it| it,
        |rings| {
            let (buffer, other) = (memory(BUFFER), Rings::new(Cache::builder(), 1).unwrap());
            let mut request = block_on(rings.prepare(buffer.all()), || ()).unwrap();
            assert_eq!(pinned_buffers(), if rings.pins_once() { BUFFER } else { 0 });
            let refusal = Own::new(&other).buffers.poll(&mut request);
            assert!(matches!(refusal, Poll::Ready(Err(error)) if error.kind() == Io::InvalidInput));
            assert!(matches!(Own::new(&rings).buffers.poll(&mut request), Poll::Ready(Ok(_))));
        },
    );
}

#[test]
fn every_ring_has_the_settings_and_hears_invalidations() {
    in_both_modes(
        |it| it.monitor(Monitor::External).max_regions(8),
        |rings| {
            let (mut own, buffer) = (Own::new(&rings), memory(BUFFER));
            fill(buffer.all(), 1);
            assert_eq!(own.word(buffer.all()), 1);
            remap(buffer.all());
            assert_eq!(own.word(buffer.all()), 1, "nothing watches");
            rings.invalidate(buffer.all());
            assert_eq!(own.word(buffer.all()), 0);
        },
    );
}

#[test]
fn a_hit_makes_no_system_call() {
    in_both_modes(
        |it| it.monitor(Monitor::External).reaper(false),
        |rings| {
            let Some(()) = seccomp::available() else { return };
            static HAS_SURVIVED: AtomicBool = AtomicBool::new(false);
            // It is killed at its next system call, so it cannot be joined.
            thread::spawn(move || {
                let (own, buffer) = (Own::new(&rings), memory(BUFFER));
                (0..2).for_each(|_| drop(own.hold(buffer.all())));
                seccomp::forbid_system_calls();
                // Long enough for the ring's periodic chores to fall due.
                let began = coarse_seconds();
                while coarse_seconds() < began + 0.25 {
                    drop(own.hold(buffer.all()));
                }
                HAS_SURVIVED.store(true, SeqCst);
            });
            eventually("the hits end", || HAS_SURVIVED.load(SeqCst));
        },
    );
}

#[test]
fn the_parts_can_go_in_any_order() {
    in_both_modes(
        |it| it,
        |rings| {
            let (Own { mut ring, buffers }, buffer) = (Own::new(&rings), memory(BUFFER));
            assert!(rings.attach(ring.as_fd()).unwrap_err().to_string().contains("already has"));
            let held = buffers.acquire(buffer.all(), Duration::MAX).unwrap();
            drop(buffers);
            assert_eq!(word_behind(&mut ring, held.index(), buffer.all()), 0);
            drop(held);
            drop(FixedBuffers::new(ring.as_fd(), 1).unwrap());

            let buffers = rings.attach(ring.as_fd()).unwrap();
            drop((ring, rings));
            drop(buffers.acquire(buffer.all(), Duration::MAX).unwrap());
            drop(buffers);
            eventually("nothing is pinned", || vm_pin() == 0);
        },
    );
}

#[test]
fn a_forked_child_leaves_the_parents_rings_alone() {
    in_both_modes(
        |it| it,
        |rings| {
            let (own, buffer) = (Own::new(&rings), memory(BUFFER));
            fill(buffer.all(), 9);
            let held = own.hold(buffer.all());
            let mut parts = Some((own, held));
            forked(|| {
                let (own, held) = parts.take().unwrap();
                let error = own.buffers.acquire(buffer.all(), Duration::MAX).unwrap_err();
                assert_eq!(error.downcast::<Error>().unwrap().kind(), ErrorKind::Forked);
                assert!(rings.attach(tuned().as_fd()).is_err());
                own.buffers.maintain();
                drop((own, held));
            });
            let (mut own, held) = parts.unwrap();
            assert_eq!(word_behind(&mut own.ring, held.index(), buffer.all()), 9);
            own.sleep();
        },
    );
}

/// Some kernels charge a huge page again for each ring that has a copy.
#[test]
fn huge_pages_make_room_by_eviction_or_are_named() {
    in_both_modes(
        |it| it,
        |rings| {
            let (Some(memory), mut own) = (huge_pages(8), Own::new(&rings)) else { return };
            let buffers =
                (0..8).map(|page| Region::new(memory.all().addr() + page * 2 * MIB, BUFFER));
            buffers.clone().for_each(|buffer| assert_eq!(own.word(buffer), 1));
            let patience = Duration::from_secs(3);
            let held: Result<Vec<_>, _> =
                buffers.map(|it| own.buffers.acquire(it, patience)).collect();
            let error = held.unwrap_err();
            assert!(error.to_string().contains("huge page"), "{error}");
        },
    );
}
