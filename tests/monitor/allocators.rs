//! `free`, `realloc` and purges, under glibc's allocator and the popular replacements.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use pincache::Rung;

use crate::address_reuse::assert_sound;
use crate::support::rungs::{Stage, WATCHING};
use crate::support::*;
use crate::symbol;

/// Makes the allocator give its free pages back to the kernel.
type Purge = Box<dyn Fn()>;

/// Each round ends by giving its pages back, and the next mostly gets the same addresses.
fn stale_transfers(cache: &TestCache, purge: &Purge) -> usize {
    let (mut stamp, mut stale) = (0, 0);
    let mut check = |block: &Block| {
        for offset in [0, block.all().len() / 2, block.all().len() - 64] {
            stamp += 1;
            stale += usize::from(!cache.transfers(block.part(offset, 64), stamp));
            cache.warm(block.part(offset, 64));
        }
    };
    let lengths = [3 << 10, 48 << 10, 256 << 10, 5 << 20, 40 << 20];
    for len in lengths.into_iter().take(scaled(5).max(4)) {
        for _ in 0..scaled(4).max(2) {
            let mut blocks: Vec<_> = (0..6).map(|_| Block::new(Source::Malloc, len)).collect();
            blocks.iter().for_each(&mut check);
            for new_len in [2 * len, len / 4] {
                blocks[0].resize(new_len);
                check(&blocks[0]);
            }
            drop(blocks);
            purge();
        }
    }
    stale
}

fn check_allocator(environment: &[(&str, &str)], find_purge: fn() -> Result<Purge, String>) {
    for rung in WATCHING.into_iter().chain([Rung::External]) {
        let child = environment
            .iter()
            .fold(Child::new(rung), |child, (name, value)| child.env(name, value));
        child.run(|| {
            let Some(purge) = required("the allocator", find_purge()) else {
                return;
            };
            let Some(cache) = Stage::reach(rung).and_then(Stage::pinning_cache) else {
                return;
            };
            let stale = stale_transfers(&cache, &purge);
            if rung == Rung::External {
                assert!(stale > 0, "the control: no pages were replaced");
            } else {
                assert_eq!(stale, 0);
                assert_sound(&cache, Source::Malloc, 2000);
                assert_sound(&cache, Source::Mmap, 4000);
            }
            cache.finish();
        });
    }
}

fn glibc_trim() -> Result<Purge, String> {
    // SAFETY: `malloc_trim` has no preconditions.
    Ok(Box::new(|| _ = unsafe { libc::malloc_trim(0) }))
}

#[test]
fn glibc_in_a_threads_arena() {
    check_allocator(&[], glibc_trim);
}

#[test]
fn glibc_in_the_main_heap() {
    check_allocator(&[("MALLOC_ARENA_MAX", "1")], glibc_trim);
}

#[test]
fn jemalloc() {
    type Mallctl =
        unsafe extern "C" fn(*const c_char, *mut c_void, *mut usize, *mut c_void, usize) -> c_int;
    check_allocator(&[("LD_PRELOAD", "libjemalloc.so.2")], || {
        // SAFETY: that is the function's type.
        let mallctl: Mallctl = unsafe { symbol(c"mallctl") }?;
        let all_arenas = c"arena.4096.purge";
        Ok(Box::new(move || {
            // SAFETY: this control takes no data.
            let result =
                unsafe { mallctl(all_arenas.as_ptr(), null_mut(), null_mut(), null_mut(), 0) };
            assert_eq!(result, 0);
        }))
    });
}

#[test]
fn mimalloc() {
    let environment = [
        ("LD_PRELOAD", "libmimalloc.so.2"),
        ("MIMALLOC_DECOMMIT_DELAY", "0"),
        ("MIMALLOC_PURGE_DELAY", "0"),
    ];
    check_allocator(&environment, || {
        // SAFETY: that is the function's type.
        let collect: extern "C" fn(bool) = unsafe { symbol(c"mi_collect") }?;
        Ok(Box::new(move || collect(true)))
    });
}

#[test]
fn tcmalloc() {
    check_allocator(&[("LD_PRELOAD", "libtcmalloc_minimal.so.4")], || {
        // SAFETY: that is the function's type.
        let release: extern "C" fn() = unsafe { symbol(c"MallocExtension_ReleaseFreeMemory") }?;
        Ok(Box::new(move || release()))
    });
}
