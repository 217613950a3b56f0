//! Moves a range that the program takes for one mapping, and that a watch has left in several.
//!
//! Pieces that were first written to while only one of them was watched never merge again, and `mremap`
//! refuses a range of several mappings. Moving each in turn comes to the same.
//!
//! Async-signal-safe, all of it.

use crate::Region;
use crate::os::raw;

const RESERVATION: usize = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE) as usize;
const TO_FIXED: usize = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;

/// Does what `mremap` would do for one mapping. The error is an `errno`.
///
/// # Safety
/// The program has asked for this move. `old` has no hole, and `new_len` is at least its length.
pub(super) unsafe fn move_and_grow(
    old: Region,
    new_len: usize,
    fixed: Option<usize>,
    page_size: usize,
) -> Result<usize, i32> {
    let rest = Region::new(old.addr(), old.len() - page_size);
    // SAFETY: each call moves the program's pages between the two places, or is about a reservation of ours.
    unsafe {
        let reserve = |addr, len, flags: i32| {
            raw::call(libc::SYS_mmap, [addr, len, 0, RESERVATION | flags as usize, usize::MAX])
        };
        let new = fixed.map_or_else(|| reserve(0, new_len, 0), Ok)?;
        let give_up = |len| _ = fixed.is_none().then(|| raw::call(libc::SYS_munmap, [new, len]));
        // The last page goes first, since growing is what may well fail. The kernel may have unmapped its
        // destination by then, so that part of the reservation is left alone.
        let tail = Region::between(new + rest.len(), new + new_len);
        let grow = [rest.end(), page_size, tail.len(), TO_FIXED, tail.addr()];
        raw::call(libc::SYS_mremap, grow).inspect_err(|_| give_up(rest.len()))?;
        let Err(moved) = move_pieces(rest, new, page_size) else { return Ok(new) };

        // The process has run out of mappings. Put back what can be.
        for (from, to) in [
            (Region::new(new, moved), old.addr()),
            (Region::new(tail.addr(), page_size), rest.end()),
        ] {
            if reserve(to, from.len(), libc::MAP_FIXED_NOREPLACE) == Ok(to) {
                let _ = move_pieces(from, to, page_size);
            }
        }
        Err(libc::ENOMEM)
    }
}

/// The error is how many bytes have moved.
///
/// # Safety
/// Both ranges are the caller's, and `from` has no hole.
unsafe fn move_pieces(from: Region, to: usize, page_size: usize) -> Result<(), usize> {
    let mut moved = 0;
    while moved < from.len() {
        let rest = Region::between(from.addr() + moved, from.end());
        // SAFETY: the caller's promise.
        unsafe {
            let len = first_piece(rest, page_size);
            raw::call(libc::SYS_mremap, [rest.addr(), len, len, TO_FIXED, to + moved])
                .map_err(|_| moved)?;
            moved += len;
        }
    }
    Ok(())
}

/// How much of the start of `pages` lies in one mapping. It leaves the last of several pages out.
///
/// A range cannot grow into a page that is mapped. But if it is several mappings, the kernel says that first.
///
/// # Safety
/// `pages` has no hole, and stays so.
unsafe fn first_piece(pages: Region, page_size: usize) -> usize {
    let is_one_mapping = |len: usize| {
        // SAFETY: it fails, by the caller's promise.
        unsafe {
            raw::call(libc::SYS_mremap, [pages.addr(), len, len + page_size]) != Err(libc::EFAULT)
        }
    };
    let (mut fits, mut too_many) = (1, pages.len() / page_size);
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        if is_one_mapping(middle * page_size) { fits = middle } else { too_many = middle }
    }
    fits * page_size
}
