//! Background requests, waiting for room, and deregistrations that are left to another thread. No timeout
//! ever ends here, so loom reports each lost wake-up as a deadlock.

use loom::future::block_on;
use pincache::{Access, ErrorKind, Mode, Options, Rung};
use pincache_loom_tests::{World, check, check_large, region};

const READ: Options = Options::new(Access::LOCAL_READ);

fn with_one_key() -> World {
    World::with(|cache| cache.hard_max_regions(1))
}

#[test]
fn a_background_request_wakes_its_thread_or_its_task_and_lets_it_close_at_once() {
    for as_future in [false, true] {
        check(move || {
            let world = World::plain();
            let pending = world.cache.begin(region(0..1), READ);
            let held = if as_future { block_on(pending) } else { pending.wait() }.unwrap();
            assert!(world.device.is_live(*held.handle()));
            drop(held);
            world.cache.close().unwrap();
            assert_eq!(world.device.live(), 0);
        });
    }
}

#[test]
fn a_prefetch_never_keeps_the_cache_from_closing() {
    check(|| {
        let world = World::plain();
        (0..2).for_each(|_| drop(world.cache.begin(region(0..1), READ)));
        world.cache.close().unwrap();
        assert!(world.device.live() == 0 && world.device.registrations() <= 1);
    });
}

/// As `free` does it: the report comes first, and the pages go later.
#[test]
fn a_prefetch_never_caches_pages_that_were_about_to_go() {
    check_large(|| {
        let world = World::plain();
        drop(world.cache.begin(region(0..1), READ));
        world.cache.invalidate(region(0..1));
        world.memory.swap(0..1);
        world.note_replaced(0..1);
        world.touch(0..1);
        world.cache.close().unwrap();
    });
}

#[test]
fn a_request_that_waits_for_room_hears_of_each_kind_of_release() {
    for (mode, is_hit) in [(Mode::Cached, false), (Mode::Cached, true), (Mode::Bypass, false)] {
        for world in [with_one_key as fn() -> World, || World::with_keys(1)] {
            check(move || {
                let world = world();
                is_hit.then(|| world.touch(0..1));
                let held = world.request(0..1, mode).unwrap();
                let waiting =
                    |world: &World| world.cache.acquire(region(2..3), READ.wait_for_room());
                drop(world.race(waiting, move |_| drop(held)).unwrap());
                world.finish(2..3);
            });
        }
    }
}

#[test]
fn a_background_request_that_waits_for_room_hears_of_a_release() {
    check(|| {
        let world = with_one_key();
        let held = world.hold(0..1);
        let pending = world.cache.begin(region(2..3), READ.wait_for_room());
        loom::thread::yield_now();
        drop(held);
        drop(pending.wait().unwrap());
        world.finish(2..3);
    });
}

#[test]
fn waiting_for_room_ends_when_the_request_or_the_cache_is_dropped() {
    for drops_request in [false, true] {
        check(move || {
            let world = with_one_key();
            let (held, device) = (world.hold(0..1), world.device.clone());
            let pending = world.cache.begin(region(2..3), READ.wait_for_room());
            loom::thread::yield_now();
            if drops_request {
                drop(pending);
                assert_eq!(world.cache.close().unwrap_err().kind(), ErrorKind::Busy);
                drop(world);
            } else {
                drop(world);
                assert_eq!(pending.wait().unwrap_err().kind(), ErrorKind::Closed);
            }
            drop(held);
            assert_eq!(device.live(), 0);
        });
    }
}

#[test]
fn a_later_release_reaches_the_reaper_and_wakes_a_revocation() {
    check(|| {
        let world = World::with(|cache| cache.reaper(true).flush_before_fork(false));
        let held = world.cache.acquire(region(0..1), READ).unwrap();
        let revocation = held.clone().revoke();
        held.release_later();
        block_on(revocation).unwrap();
        assert_eq!(world.device.live(), 0);
    });
}

#[test]
fn a_later_release_that_races_with_the_end_of_the_cache_loses_no_key() {
    check(|| {
        let world = World::plain();
        let held = world.cache.acquire(region(0..1), READ.mode(Mode::Bypass)).unwrap();
        let (device, releaser) =
            (world.device.clone(), loom::thread::spawn(|| held.release_later()));
        drop(world);
        releaser.join().unwrap();
        assert_eq!(device.live(), 0);
    });
}

/// Retiring the held entries makes the closing thread pause, with nothing to deregister.
#[test]
fn what_a_closing_cache_has_postponed_still_makes_room() {
    check_large(|| {
        let world = World::with(|cache| cache.hard_max_regions(3));
        let sibling = world.sibling_on_its_own_device();
        let _held = [sibling.hold(0..1), sibling.hold(2..3)];
        sibling.cache.acquire(region(4..5), READ.mode(Mode::Bypass)).unwrap().release_later();
        world.race(|_| drop(sibling), |world| world.touch(6..7));
    });
}

#[test]
fn a_single_threaded_registrar_is_left_alone_by_a_thread_that_needs_its_room() {
    check(|| {
        let world = World::with(|cache| cache.single_thread(true).max_regions(1));
        world.device.serve_only_this_thread();
        world.touch(0..1);
        let sibling = world.sibling_on_its_own_device();
        let other = sibling.spawn(|sibling| sibling.touch(2..3));
        world.cache.close().unwrap();
        other.join().unwrap();
        assert_eq!(world.device.live(), 0);
        sibling.finish(2..3);
    });
}

#[test]
fn two_misses_never_overlap_at_a_registrar_that_refuses_that() {
    check(|| {
        let world = World::with(|cache| cache.allow_overlaps(false).merge(false));
        world.touch(1..2);
        let request = |world: &World, pages| match world.request(pages, Mode::Cached) {
            Ok(held) => drop(held),
            Err(error) => assert!(error.is_transient()),
        };
        world.race(|world| request(world, 0..2), move |world| request(world, 1..3));
        assert_eq!(world.device.peak(), 1);
        world.finish(0..3);
    });
}

/// The event comes before the pages go, and they are not the caller's.
#[test]
fn alignment_does_not_serve_pages_that_are_about_to_be_discarded() {
    check_large(|| {
        let world =
            World::on_with(Rung::HooksAndUserfaultfd, |cache| cache.alignment(region(0..2).len()));
        world.touch(0..1);
        world.cache.flush();
        world.with_reader(|world| {
            world.race(|world| world.touch(1..2), |world| world.memory.discard(0..1))
        });
        world.note_replaced(0..1);
        world.finish(0..1);
    });
}

#[test]
fn alignment_does_not_serve_pages_that_a_hook_is_discarding() {
    check_large(|| {
        let world = World::on_with(Rung::Hooks, |cache| cache.alignment(region(0..2).len()));
        let discard = |world: &World| {
            let _inside = world.observer().enter_hook();
            world.observer().discarding(region(0..1), || {
                world.memory.swap(0..1);
                // As a thread does that has seen the zeros.
                world.note_replaced(0..1);
                world.touch(0..1);
                true
            });
        };
        world.race(|world| world.touch(1..2), discard);
        world.finish(0..2);
    });
}

#[test]
fn a_cache_leaves_the_reaper_to_its_sibling_and_takes_its_registrar_along() {
    check(|| {
        let world = World::with(|cache| cache.reaper(true).flush_before_fork(false));
        let sibling = world.sibling_with_the_reaper();
        let device = sibling.device.clone();
        world.touch(0..1);
        world.replace(0..1);
        drop(sibling);
        assert_eq!(std::sync::Arc::strong_count(&device), 1);
        world.device.await_deregistrations(1);
    });
}
