//! A program whose global allocator maps by inline system calls, as one built on rustix does.
#![cfg(feature = "io-uring")]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};

use pincache::Region;
use support::rungs::{WATCHING, on_rungs};
use support::*;

const LARGE: usize = 1 << 20;

struct Inline;

// SAFETY: a large block is a mapping of its own, which is aligned for any layout that is used here.
unsafe impl GlobalAlloc for Inline {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let args = [0, layout.size(), access as usize, flags as usize, usize::MAX, 0];
        // SAFETY: the caller's promise, or a new mapping.
        unsafe {
            match layout.size() {
                ..LARGE => System.alloc(layout),
                _ => inline_syscall(libc::SYS_mmap, args).unwrap_or(0) as *mut u8,
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: it undoes `alloc`.
        unsafe {
            match layout.size() {
                ..LARGE => System.dealloc(block, layout),
                len => _ = inline_syscall(libc::SYS_munmap, [block as usize, len, 0, 0, 0, 0]),
            }
        }
    }
}

#[global_allocator]
static ALLOCATOR: Inline = Inline;

#[test]
fn a_block_from_before_the_first_cache_is_not_taken_for_libcs() {
    on_rungs(&WATCHING, |stage| {
        let older = vec![1u8; LARGE];
        let (cache, buffer) = (stage.cache(), Region::of(&older[..64]));
        let old = cache.use_once(buffer);
        drop(older);
        let newer: Vec<_> = (0..50).map(|_| vec![2u8; LARGE]).collect();
        assert!(newer.iter().any(|block| block.as_ptr() as usize == buffer.addr()), "it is reused");
        assert!(cache.is_fresh(buffer, old));
        // What libc maps from now on is cached as ever.
        cache.warm(Mapping::new(1).all());
    });
}
