//! Another library rewrites the hooked functions: before us, after us, and back again.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pincache::{Cache, Monitor, Region, Rung};

use crate::operations::{MAPPING_PAGES, OPERATIONS, Route, Trait, refill};
use crate::stand_in_peer::{BRK, CALLS, MADVISE, MUNMAP, Patch, SHMDT, WRAPPERS, replace_mprotect};
use crate::support::process::forked;
use crate::support::rungs::{Stage, WITH_HOOKS, on_rungs};
use crate::support::*;

fn patch_all() -> [Patch; 8] {
    WRAPPERS.map(|wrapper| wrapper.patch(Route::Syscall))
}

/// The cache is on the stage's rung, hits, and sees what libc's wrappers do to private memory.
#[track_caller]
pub fn assert_hooks_work(stage: Stage, cache: &TestCache, except: &[&str]) {
    assert_eq!(cache.rung(), stage.rung, "{}", cache.rung_reason());
    for operation in OPERATIONS {
        let applies = operation.routes.contains(&Route::Wrapper) && !operation.is(Trait::NeedsFile);
        if applies && !except.contains(&operation.name) {
            let memory = Mapping::new(MAPPING_PAGES);
            let old = cache.prime(memory.all());
            match (operation.replace)(Route::Wrapper, memory.span(4, 2)) {
                Ok(_) => assert!(cache.is_fresh(memory.all(), old), "{}", operation.name),
                Err(error) => assert!(operation.is(Trait::Optional), "{}: {error}", operation.name),
            }
        }
    }
}

#[track_caller]
fn assert_both_work(stage: Stage, cache: &TestCache) {
    assert_hooks_work(stage, cache, &[]);
    let (memory, before) = (Mapping::new(1), CALLS.load(SeqCst));
    memory.discard(memory.all());
    assert!(CALLS.load(SeqCst) > before, "the peer went blind");
}

/// Runs `body` for each rung with hooks, with the peer's patches going in before and after ours.
fn in_either_order(body: impl Fn(Stage, &TestCache, [Patch; 8])) {
    for (rung, peer_first) in WITH_HOOKS.into_iter().flat_map(|rung| [(rung, true), (rung, false)])
    {
        Child::new(format!("{rung}, peer first: {peer_first}")).run(|| {
            let Some(stage) = Stage::reach(rung) else { return };
            let early = peer_first.then(patch_all);
            let cache = stage.cache();
            body(stage, &cache, early.unwrap_or_else(patch_all));
            cache.finish();
        });
    }
}

#[test]
fn the_rung_is_kept_while_a_peer_patches_and_restores() {
    in_either_order(|stage, cache, mut patches| {
        for _ in 0..2 {
            assert_both_work(stage, cache);
            patches.iter_mut().for_each(Patch::toggle);
            assert_hooks_work(stage, cache, &[]);
            patches.iter_mut().for_each(Patch::toggle);
        }
    });
}

/// If the peer came first, restoring leaves the wrappers bare. Patching again then hides that.
#[test]
fn a_call_between_a_restore_and_the_next_patch_leaves_nothing_stale() {
    in_either_order(|_, cache, mut patches| {
        let memory = Mapping::new(4);
        let old = cache.prime(memory.all());
        patches.iter_mut().for_each(Patch::toggle);
        memory.discard(memory.all());
        patches.iter_mut().for_each(Patch::toggle);
        assert!(cache.is_fresh(memory.all(), old));
    });
}

/// What a request would change if it wrote to `shmdt`, and if it called a replacement.
fn traces() -> ([u8; 16], usize) {
    // SAFETY: libc's text is readable.
    (unsafe { (SHMDT.addr() as *const [u8; 16]).read_volatile() }, CALLS.load(SeqCst))
}

#[test]
fn a_function_that_a_peer_is_writing_is_neither_mended_nor_called() {
    on_rungs(&WITH_HOOKS, |stage| {
        let mut patch = SHMDT.patch(Route::Syscall);
        let cache = stage.cache();
        for _ in 0..4 {
            patch.toggle_pausing(|| {
                let before = traces();
                cache.rung();
                assert_eq!(traces(), before);
            });
            assert_hooks_work(stage, &cache, &[]);
        }
    });
}

#[test]
fn requests_on_another_thread_never_tear_a_peers_patch() {
    on_rungs(&WITH_HOOKS, |stage| {
        let mut patch = SHMDT.patch(Route::Syscall);
        let (cache, (patched, _)) = (stage.cache(), traces());
        let toggle_often = || {
            for round in 0..1000 {
                patch.toggle();
                std::thread::sleep(std::time::Duration::from_micros(round % 60));
                patch.toggle();
                assert_eq!(traces().0[..13], patched[..13]);
            }
        };
        under_load(1, |_| _ = cache.rung(), toggle_often);
        assert_hooks_work(stage, &cache, &[]);
    });
}

#[test]
fn a_restored_function_is_mended_before_the_next_request() {
    on_rungs(&WITH_HOOKS, |stage| {
        let mut patch = SHMDT.patch(Route::Syscall);
        let cache = stage.cache();
        patch.toggle();
        let before = traces();
        assert_eq!(cache.rung(), stage.rung);
        assert_eq!(traces(), before);
    });
}

#[test]
fn the_hooks_come_back_after_a_restore_that_found_no_free_descriptor() {
    on_rungs(&WITH_HOOKS, |stage| {
        let mut patch = SHMDT.patch(Route::Syscall);
        let cache = stage.cache();
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: each call reads or writes one `rlimit`.
        unsafe {
            assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit), 0);
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 3, ..limit });
            patch.toggle();
            cache.rung();
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
        assert_hooks_work(stage, &cache, &[]);
    });
}

/// The address puts `0f 05` just where `munmap` had its `syscall` instruction.
#[cfg(target_arch = "x86_64")]
#[test]
fn an_address_in_a_peers_jump_is_not_taken_for_a_system_call() {
    on_rungs(&WITH_HOOKS, |stage| {
        MUNMAP.patch_by_way_of(0x0105_0f00_0000);
        assert_hooks_work(stage, &stage.cache(), &[]);
    });
}

#[test]
fn a_child_that_was_forked_during_our_own_patch_gets_the_hooks() {
    static HAS_FORKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn mprotect(addr: usize, len: usize, access: i32) -> i32 {
        let ends_patch =
            access & libc::PROT_WRITE == 0 && (addr..addr + len).contains(&MUNMAP.addr());
        if ends_patch && !HAS_FORKED.swap(true, SeqCst) {
            forked(|| {
                Cache::builder().monitor(Monitor::Hooks).build(Backend::counting()).unwrap();
            });
        }
        Route::Syscall.call(libc::SYS_mprotect, &[addr, len, access as usize]).map_or(-1, |_| 0)
    }
    on_rungs(&[Rung::Hooks], |stage| {
        replace_mprotect(mprotect);
        assert_hooks_work(stage, &stage.cache(), &[]);
        assert!(HAS_FORKED.load(SeqCst));
    });
}

#[test]
fn a_hit_beside_a_peer_makes_no_system_call() {
    in_either_order(|stage, _, _| {
        if seccomp::available().is_some() {
            let cache = stage.build(Cache::builder(), Backend::counting());
            assert!(crate::ladder::hits_survive_without_system_calls(cache));
        }
    });
}

#[test]
fn hits_go_on_while_a_peer_restores_libc() {
    in_either_order(|stage, cache, mut patches| {
        let memory = Mapping::new(1);
        let look_up = |_| drop(cache.find(memory.all(), pincache::Access::LOCAL_READ));
        // A peer's writes are not atomic, so it leaves alone the four wrappers that `malloc` uses.
        under_load(2, look_up, || patches[4..].iter_mut().for_each(Patch::toggle));
        assert_hooks_work(stage, cache, &[]);
    });
}

fn without_hooks(stage: Stage) -> Rung {
    if stage.trusts_userfaultfd() { Rung::Userfaultfd } else { Rung::Unwatched }
}

#[test]
fn each_wrapper_that_goes_round_the_hooks_costs_them_until_it_is_restored() {
    on_rungs(&WITH_HOOKS, |stage| {
        let cache = stage.cache();
        for wrapper in WRAPPERS.into_iter().filter(|wrapper| wrapper.name != BRK.name) {
            let memory = Mapping::new(4);
            let old = cache.prime(memory.all());
            let mut patch = wrapper.patch(Route::Inline);
            memory.discard(memory.all());
            assert!(cache.is_fresh(memory.all(), old), "{:?}", wrapper.name);
            assert_eq!(cache.rung(), without_hooks(stage), "{:?}", wrapper.name);

            let refusal = Cache::builder().monitor(Monitor::Hooks).build(Backend::counting());
            let refusal = refusal.unwrap_err().to_string();
            assert!(refusal.contains(&format!("{:?}", wrapper.name)), "{refusal}");
            patch.toggle();
            assert_hooks_work(stage, &cache, &[]);
        }
    });
}

#[test]
fn a_hit_notices_a_patch_that_was_made_without_libc() {
    on_rungs(&[Rung::Hooks], |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(4));
        let old = cache.prime(memory.all());
        MUNMAP.patch_protecting_by(Route::Inline, Route::Inline);
        memory.unmap(memory.all());
        refill(memory.all()).unwrap();
        assert!(cache.is_fresh(memory.all(), old));
    });
}

/// The control: these pins do show a call that goes unseen.
#[test]
fn with_no_monitor_a_peers_call_leaves_a_stale_key() {
    on_rungs(&[Rung::External], |stage| {
        let Some(cache) = stage.pinning_cache() else { return };
        let memory = Mapping::new(4);
        cache.prime(memory.all());
        MADVISE.patch(Route::Inline);
        memory.discard(memory.all());
        assert!(!cache.transfers(memory.all(), 7));
    });
}

/// Four new pages at the end of the heap.
fn grow_heap() -> Region {
    // SAFETY: `malloc` copes with others who move the break, and no other thread is allocating.
    let start = unsafe {
        let gap = libc::sbrk(0).addr().wrapping_neg() % page_size();
        libc::sbrk((gap + pages(4)) as isize).addr() + gap
    };
    Region::new(start, pages(4))
}

pub fn assert_heap_is_never_stale(cache: &TestCache) {
    let heap = grow_heap();
    let old = cache.use_once(heap);
    // SAFETY: these are the pages that were just added.
    unsafe { libc::sbrk(-(heap.len() as isize)) };
    assert_eq!(grow_heap(), heap);
    assert!(cache.is_fresh(heap, old));
}

#[test]
fn a_brk_that_goes_round_the_hooks_costs_no_rung() {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    if stat.rsplit(')').next().unwrap().split_whitespace().nth(44).is_none_or(|it| it == "0") {
        return skip("this emulator does not tell where the heap starts");
    }
    on_rungs(&WITH_HOOKS, |stage| {
        let cache = stage.cache();
        let mut patch = BRK.patch(Route::Inline);
        assert_hooks_work(stage, &cache, &[]);
        assert_heap_is_never_stale(&cache);
        patch.toggle();
        cache.warm(grow_heap());
        assert_heap_is_never_stale(&cache);
    });
}

#[test]
fn a_proof_disturbs_neither_errno_nor_the_heap() {
    on_rungs(&WITH_HOOKS, |stage| {
        let (cache, _patches) = (stage.cache(), patch_all());
        // SAFETY: this only asks for the break, and sets this thread's `errno`.
        let state = || unsafe { (libc::sbrk(0), libc::__errno_location().replace(libc::EDOM)) };
        let (calls, (end, _)) = (CALLS.load(SeqCst), state());
        assert_eq!(cache.rung(), stage.rung);
        assert_eq!(state(), (end, libc::EDOM));
        let tested = CALLS.load(SeqCst) - calls;
        assert_eq!(tested, WRAPPERS.len() - 1, "each wrapper but `brk` is called once");
    });
}

#[test]
fn a_new_cache_costs_the_others_no_entry() {
    in_either_order(|stage, cache, _| {
        let memory = Mapping::new(1);
        let key = cache.warm(memory.all());
        stage.cache().finish();
        assert_eq!(cache.use_once(memory.all()), key);
    });
}
