//! The memory of a tree's entries and nodes. It only grows, and is freed all at once.

use std::alloc::{self, Layout};
use std::mem;
use std::ptr::NonNull;

use crate::sync::size;
use crate::{Region, os};

const CACHE_LINE: usize = 64;
/// A small cache never needs a second block.
const FIRST_BLOCK: Layout = layout(size(256 << 10, 4 << 10), CACHE_LINE);
const LATER_BLOCK: Layout = layout(os::HUGE_PAGE, os::HUGE_PAGE);

const fn layout(size: usize, align: usize) -> Layout {
    match Layout::from_size_align(size, align) {
        Ok(layout) => layout,
        Err(_) => panic!("the alignment is a power of two"),
    }
}

#[derive(Default)]
pub(super) struct Arena {
    blocks: Vec<(NonNull<u8>, Layout)>,
    /// The bytes in use in the last block.
    used: usize,
}

// SAFETY: it owns its blocks, and never looks at what is in them.
unsafe impl Send for Arena {}

impl Arena {
    /// Keeps `value` at one address until the arena is dropped. Its destructor never runs.
    pub(super) fn keep<T>(&mut self, value: T) -> NonNull<T> {
        const {
            assert!(
                size_of::<T>() <= FIRST_BLOCK.size()
                    && align_of::<T>() <= CACHE_LINE
                    && !mem::needs_drop::<T>()
            )
        };
        let mut offset = self.used.next_multiple_of(align_of::<T>());
        let block = match self.blocks.last() {
            Some((block, layout)) if offset + size_of::<T>() <= layout.size() => *block,
            _ => {
                offset = 0;
                self.add_block()
            }
        };
        self.used = offset + size_of::<T>();
        // SAFETY: the place is inside the block, aligned, and given out once.
        unsafe {
            let place = block.add(offset).cast::<T>();
            place.write(value);
            place
        }
    }

    #[cold]
    fn add_block(&mut self) -> NonNull<u8> {
        // A hit among many entries mostly waits for the TLB. A block that is full wastes nothing as a huge page.
        if let Some(&(full, LATER_BLOCK)) = self.blocks.last() {
            os::back_with_huge_pages(Region::new(full.addr().get(), LATER_BLOCK.size()));
        }
        let layout = if self.blocks.is_empty() {
            FIRST_BLOCK
        } else {
            LATER_BLOCK
        };
        // SAFETY: the size is not zero.
        let block = NonNull::new(unsafe { alloc::alloc(layout) })
            .unwrap_or_else(|| alloc::handle_alloc_error(layout));
        self.blocks.push((block, layout));
        block
    }

    #[cfg(test)]
    pub(super) fn bytes_used(&self) -> usize {
        self.used
            + self
                .blocks
                .iter()
                .rev()
                .skip(1)
                .map(|(_, layout)| layout.size())
                .sum::<usize>()
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        for &(block, layout) in &self.blocks {
            // SAFETY: `add_block` allocated it with this layout.
            unsafe { alloc::dealloc(block.as_ptr(), layout) };
        }
    }
}
