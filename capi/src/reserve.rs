//! The C library's allocator: `malloc`, with a static reserve for when that fails.
//!
//! Stable Rust aborts when a `Box`, an `Arc` or a `String` gets no memory. So those fall back on the
//! reserve, which lets a call run to its end. A call that would keep them then
//! [undoes its work](needing_memory) and gives -ENOMEM, so the reserve stays free for release and destroy.
//! Work that cannot be undone is refused beforehand, once the reserve [is low](is_low).
//!
//! What grows with the number of entries or threads is aligned to a page, and the Rust library copes
//! with not getting it. The reserve refuses that.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

/// Also the alignment of every block.
const SMALLEST: usize = 128;

/// Blocks of one size. It takes no lock, so a fork at any moment leaves it usable.
#[repr(C, align(128))]
struct Pool<const SIZE: usize, const BLOCKS: usize> {
    blocks: UnsafeCell<[[u8; SIZE]; BLOCKS]>,
    taken: [AtomicBool; BLOCKS],
}

// SAFETY: a block is used only by whoever has set its flag.
unsafe impl<const SIZE: usize, const BLOCKS: usize> Sync for Pool<SIZE, BLOCKS> {}

impl<const SIZE: usize, const BLOCKS: usize> Pool<SIZE, BLOCKS> {
    const fn new() -> Self {
        Self {
            blocks: UnsafeCell::new([[0; SIZE]; BLOCKS]),
            taken: [const { AtomicBool::new(false) }; BLOCKS],
        }
    }

    fn take(&self, size: usize) -> Option<*mut u8> {
        // Acquire pairs with `give_back`.
        let take = |flag: &AtomicBool| size <= SIZE && !flag.swap(true, Acquire);
        let index = self.taken.iter().position(take)?;
        Some(self.blocks.get().cast::<u8>().wrapping_add(index * SIZE))
    }

    /// Tells whether `block` was one of this pool's.
    fn give_back(&self, block: *mut u8) -> bool {
        let index = block.addr().wrapping_sub(self.blocks.get().addr()) / SIZE;
        self.taken.get(index).map(|flag| flag.store(false, Release)).is_some()
    }

    fn is_low(&self) -> bool {
        self.taken.iter().filter(|flag| flag.load(Relaxed)).count() > BLOCKS / 2
    }
}

// Their pages cost nothing until they are used.
static SMALL: Pool<SMALLEST, 512> = Pool::new();
static MEDIUM: Pool<4096, 64> = Pool::new();
static LARGE: Pool<65536, 8> = Pool::new();

/// How often `malloc` has failed.
static FAILURES: AtomicUsize = AtomicUsize::new(0);

struct MallocOrReserve;

#[global_allocator]
static ALLOCATOR: MallocOrReserve = MallocOrReserve;

// SAFETY: each block is large and aligned enough, has one owner, and goes back to where it came from.
unsafe impl GlobalAlloc for MallocOrReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { from_reserve(layout).unwrap_or(ptr::null_mut()) } else { block }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !(SMALL.give_back(block) || MEDIUM.give_back(block) || LARGE.give_back(block)) {
            // SAFETY: the caller's promise, and it is not the reserve's.
            unsafe { System.dealloc(block, layout) };
        }
    }
}

#[cold]
fn from_reserve(layout: Layout) -> Option<*mut u8> {
    FAILURES.fetch_add(1, Relaxed);
    let size = (layout.align() <= SMALLEST).then_some(layout.size())?;
    SMALL.take(size).or_else(|| MEDIUM.take(size)).or_else(|| LARGE.take(size))
}

/// Whether what is left must be kept for release and destroy.
pub(crate) fn is_low() -> bool {
    FAILURES.load(Relaxed) > 0 && (SMALL.is_low() || MEDIUM.is_low() || LARGE.is_low())
}

/// What `make` gives, unless the reserve is low or `malloc` fails meanwhile, on any thread.
pub(crate) fn needing_memory<T>(make: impl FnOnce() -> T) -> Option<T> {
    let failures = FAILURES.load(Relaxed);
    (!is_low()).then(make).filter(|_| FAILURES.load(Relaxed) == failures)
}
