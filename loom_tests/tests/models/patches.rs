//! Another library rewrites libc, and the hooks are proven again.

use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;
use pincache::Rung;
use pincache::model::{PatchExclusion, Proof};
use pincache_loom_tests::{World, check, check_huge};

/// A call has gone unseen, although the new code leads to the hooks.
#[test]
fn lookups_during_a_proof_find_nothing_old_and_the_rung_comes_back() {
    for rung in [Rung::Hooks, Rung::HooksAndUserfaultfd] {
        check_huge(move || {
            let world = World::on(rung);
            world.memory.load_peer();
            world.touch(0..1);
            world.memory.swap(0..1);
            world.memory.rewrite_libc(Proof::Complete);
            let finds_nothing = |world: &World| assert!(!world.finds(0..1), "stale key");
            world.race(finds_nothing, finds_nothing);
            assert_eq!(world.cache.rung(), rung);
        });
    }
}

/// The peer restores libc and patches it again, so that only its `mprotect` shows.
#[test]
fn a_change_during_a_proof_calls_for_another() {
    check(|| {
        let world = World::on(Rung::Hooks);
        world.memory.load_peer();
        world.memory.rewrite_libc(Proof::Complete);
        let change = |world: &World| {
            world.memory.reroute(Proof::Failed);
            world.observer().doubt_hooks();
        };
        world.race(|world| _ = world.cache.rung(), change);
        assert_eq!(world.cache.rung(), Rung::Unwatched);
    });
}

/// userfaultfd does not see `SHM_REMAP`, which the top rung promises to.
#[test]
fn what_was_cached_without_hooks_is_gone_when_they_return() {
    check_huge(|| {
        let world = World::on(Rung::HooksAndUserfaultfd);
        world.memory.load_peer();
        world.memory.patch();
        world.touch(0..1);
        world.memory.remap_unseen(0..1);
        world.memory.rewrite_libc(Proof::Complete);
        let look = |world: &World| {
            let is_back = world.cache.rung() == Rung::HooksAndUserfaultfd;
            assert!(!is_back || !world.finds(0..1), "stale key");
        };
        world.race(look, look);
    });
}

/// Loom fails the model if the read of the code is not ordered with the write.
#[test]
fn a_proof_never_runs_code_that_is_being_written() {
    check(|| {
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads are coroutines")]
        let function = Arc::new((PatchExclusion::default(), Cell::new(0)));
        let patchers = function.clone();
        let patcher = thread::spawn(move || {
            let (exclusion, code) = &*patchers;
            exclusion.admit_patcher(|| {
                thread::yield_now();
                true
            });
            code.set(1);
            exclusion.dismiss_patcher();
        });
        function.0.unless_patching(|| function.1.get());
        patcher.join().unwrap();
    });
}
