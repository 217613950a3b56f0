//! UCX patches the same libc functions. Whoever comes first, neither may go blind.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::address_reuse::assert_sound;
use crate::peers::{assert_heap_is_never_stale, assert_hooks_work};
use crate::support::rungs::{Stage, WITH_HOOKS, on_rungs};
use crate::support::*;
use crate::{load_library, symbol};

/// An address to look out for. It is cleared when UCX reports it as unmapped.
static AWAITED: AtomicUsize = AtomicUsize::new(0);

fn start_ucx() -> Option<()> {
    const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;
    type Handler = extern "C" fn(c_int, &[usize; 2], *mut c_void);
    extern "C" fn on_unmap(_: c_int, &[addr, _len]: &[usize; 2], _: *mut c_void) {
        let _ = AWAITED.compare_exchange(addr, 0, SeqCst, SeqCst);
    }

    required("UCX", load_library(c"libucs.so.0"))?;
    // SAFETY: that is the function's type.
    let subscribe: extern "C" fn(c_int, c_int, Handler, *mut c_void) -> i8 =
        unsafe { symbol(c"ucm_set_event_handler") }.unwrap();
    assert_eq!(subscribe(UCM_EVENT_VM_UNMAPPED, 0, on_unmap, std::ptr::null_mut()), 0);
    Some(())
}

fn check_both(stage: Stage, cache: &TestCache) {
    let memory = Mapping::new(1);
    cache.use_once(memory.all());
    AWAITED.store(memory.all().addr(), SeqCst);
    memory.unmap(memory.all());
    assert_eq!(AWAITED.load(SeqCst), 0, "UCX went blind");

    // UCX's own `mremap` loses a fixed destination, so those operations are left out.
    assert_hooks_work(stage, cache, &["mremap away", "mremap onto", "MREMAP_DONTUNMAP"]);
    assert_heap_is_never_stale(cache);
    if cache.backend().pins() {
        assert_sound(cache, Source::Malloc, 8000);
        if stage.has_userfaultfd() {
            assert_sound(cache, Source::InlineMunmap, 8000);
        }
    }
}

#[test]
fn loaded_before_us() {
    on_rungs(&WITH_HOOKS, |stage| {
        let Some(()) = start_ucx() else { return };
        check_both(stage, &stage.cache());
    });
}

#[test]
fn loaded_after_us() {
    on_rungs(&WITH_HOOKS, |stage| {
        let (cache, memory) = (stage.cache(), Mapping::new(4));
        let cached_earlier = cache.prime(memory.all());
        let Some(()) = start_ucx() else { return };
        memory.unmap(memory.all());
        crate::operations::refill(memory.all()).unwrap();
        assert!(cache.is_fresh(memory.all(), cached_earlier));
        check_both(stage, &cache);
        cache.finish();
    });
}
