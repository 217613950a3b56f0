//! Moves a range that the program takes for one mapping, and that a watch has left in several.
//!
//! Pieces that were first written to while only one of them was watched never merge again, and `mremap`
//! refuses a range of several mappings. Moving each in turn comes to the same.
//!
//! Async-signal-safe, all of it.

use crate::Region;
use crate::os::has_hole;
use crate::os::raw;

const RESERVATION: usize = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE) as usize;
const TO_FIXED: usize = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize;
/// A move needs this many mappings to spare, at the most, and the kernel wants a few more.
const SPARE_MAPPINGS: usize = 16;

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
    // Once a piece has moved, running out would lose it.
    check_spare_mappings(page_size)?;
    let new = Region::new(fixed.map_or_else(|| reserve(0, new_len, 0), Ok)?, new_len);
    // SAFETY: each call moves the program's pages between the two places, or is about our reservation.
    unsafe {
        // The last page goes first, since growing is what may well fail.
        let tail = Region::between(new.addr() + rest.len(), new.end());
        let grow = [rest.end(), page_size, tail.len(), TO_FIXED, tail.addr()];
        if let Err(errno) = raw::call(libc::SYS_mremap, grow) {
            if fixed.is_none() {
                // The kernel may have unmapped the tail's place, which may have a new owner by now.
                let is_whole = !has_hole(new) && !is_in_pieces(new, page_size);
                let _ = raw::call(
                    libc::SYS_munmap,
                    [new.addr(), if is_whole { new_len } else { rest.len() }],
                );
            }
            return Err(errno);
        }
        let Err(moved) = move_pieces(rest, new.addr(), page_size) else { return Ok(new.addr()) };

        // Another thread has used up the mappings after all. Put back what can be.
        let moved = [Region::new(new.addr(), moved), Region::new(tail.addr(), page_size)];
        for (from, to) in moved.into_iter().zip([old.addr(), rest.end()]) {
            if reserve(to, from.len(), libc::MAP_FIXED_NOREPLACE) == Ok(to) {
                let _ = move_pieces(from, to, page_size);
            }
        }
        Err(libc::ENOMEM)
    }
}

/// Whether all but the last page of `pages` is several mappings.
///
/// A range cannot grow into a page that is mapped. But if it is several mappings, the kernel says that first.
///
/// # Safety
/// `pages` has no hole, and stays so.
pub(super) unsafe fn is_in_pieces(pages: Region, page_size: usize) -> bool {
    let args = [pages.addr(), pages.len() - page_size, pages.len()];
    // SAFETY: it fails, by the caller's promise.
    pages.len() > page_size && unsafe { raw::call(libc::SYS_mremap, args) } == Err(libc::EFAULT)
}

/// The advice keeps it from merging with the program's own reservations.
fn reserve(addr: usize, len: usize, placement: i32) -> Result<usize, i32> {
    let flags = RESERVATION | placement as usize;
    // SAFETY: a new mapping, which replaces nothing.
    unsafe {
        let addr = raw::call(libc::SYS_mmap, [addr, len, 0, flags, usize::MAX])?;
        let _ = raw::call(libc::SYS_madvise, [addr, len, libc::MADV_DONTDUMP as usize]);
        Ok(addr)
    }
}

fn check_spare_mappings(page_size: usize) -> Result<(), i32> {
    let len = SPARE_MAPPINGS * page_size;
    let addr = reserve(0, len, 0)?;
    // SAFETY: the pages are ours.
    unsafe {
        let split = |page| {
            raw::call(libc::SYS_mprotect, [page, page_size, libc::PROT_READ as usize]).map(drop)
        };
        let result = (addr..addr + len).step_by(2 * page_size).try_for_each(split);
        let _ = raw::call(libc::SYS_munmap, [addr, len]);
        result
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
/// # Safety
/// As [`is_in_pieces`].
unsafe fn first_piece(pages: Region, page_size: usize) -> usize {
    let (mut fits, mut too_many) = (1, pages.len() / page_size);
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        // SAFETY: the caller's promise.
        match unsafe {
            is_in_pieces(Region::new(pages.addr(), (middle + 1) * page_size), page_size)
        } {
            true => too_many = middle,
            false => fits = middle,
        }
    }
    fits * page_size
}
