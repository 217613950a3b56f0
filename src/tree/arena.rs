//! The memory of a tree's items or nodes. Its addresses only grow, and are freed all at once.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use crate::Region;
use crate::os::{self, HUGE_PAGE};
use crate::sync::size;

/// From this size on a hit mostly waits for the TLB, and half an unused huge page is a small waste.
const HUGE_PAGES_FROM: usize = 16 << 20;
/// The most that is made at once. Page faults are a fifth of a miss in a growing cache, and cost less in bulk.
const SLAB_BYTES: usize = 64 << 10;
/// It tells the C library's allocator that a failure is handled, and needs none of its reserve.
const BLOCK_ALIGN: usize = 4096;

pub(super) struct Arena<T> {
    blocks: Vec<(NonNull<T>, Layout)>,
    len: usize,
    room_in_last_block: usize,
}

// SAFETY: it owns its blocks and their values.
unsafe impl<T: Send> Send for Arena<T> {}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { blocks: Vec::new(), len: 0, room_in_last_block: 0 }
    }
}

impl<T> Arena<T> {
    #[cfg(all(test, not(pincache_loom)))]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Makes a slab of values, which stay at their addresses until the arena is dropped. `None` if there
    /// is no memory.
    ///
    /// # Safety
    /// `init` writes a whole `T` to the place that it is given.
    pub(super) unsafe fn make(&mut self, init: unsafe fn(*mut T)) -> Option<NonNull<[T]>> {
        const { assert!(size_of::<T>() > 0 && size_of::<T>() <= SLAB_BYTES) };
        if self.room_in_last_block == 0 {
            self.add_block()?;
        }
        let (block, layout) = self.blocks[self.blocks.len() - 1];
        let count = size(SLAB_BYTES / size_of::<T>(), 1).min(self.room_in_last_block);
        // SAFETY: the places are inside the block, aligned, and given out once.
        let first = unsafe { block.add(layout.size() / size_of::<T>() - self.room_in_last_block) };
        if layout.size() >= SLAB_BYTES {
            os::populate(Region::new(first.addr().get(), count * size_of::<T>()));
        }
        // SAFETY: as above, and the caller's promise.
        (0..count).for_each(|index| unsafe { init(first.add(index).as_ptr()) });
        self.room_in_last_block -= count;
        self.len += count;
        Some(NonNull::slice_from_raw_parts(first, count))
    }

    /// Doubles the arena, up to a huge page at a time.
    #[cold]
    fn add_block(&mut self) -> Option<()> {
        self.blocks.try_reserve(1).ok()?;
        let bytes = self.len * size_of::<T>();
        let huge = bytes >= HUGE_PAGES_FROM;
        let align = if huge { HUGE_PAGE } else { align_of::<T>().max(BLOCK_ALIGN) };
        let layout = Layout::from_size_align(bytes.clamp(size_of::<T>(), HUGE_PAGE), align)
            .expect("both are in range");
        // SAFETY: the size is not zero.
        let block = NonNull::new(unsafe { alloc::alloc(layout) })?;
        if huge {
            os::prefer_huge_pages(Region::new(block.addr().get(), layout.size()));
        }
        self.blocks.push((block.cast(), layout));
        self.room_in_last_block = layout.size() / size_of::<T>();
        Some(())
    }
}

impl<T> Drop for Arena<T> {
    fn drop(&mut self) {
        for &(block, layout) in &self.blocks {
            let values = self.len.min(layout.size() / size_of::<T>());
            self.len -= values;
            // SAFETY: blocks are filled in order, and `add_block` allocated it with this layout.
            unsafe {
                NonNull::slice_from_raw_parts(block, values).drop_in_place();
                alloc::dealloc(block.cast().as_ptr(), layout);
            }
        }
    }
}
