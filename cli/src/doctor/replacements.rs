//! Each way of replacing the pages behind an address, done for real.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{process, ptr};

use anyhow::{Result, bail, ensure};
use linux_raw_sys::general::MADV_GUARD_INSTALL;
use nix::errno::{Errno, ErrnoSentinel};
use nix::libc;

use super::report::Replacement;
use super::witness::{Verdict, Witness};
use super::{inline, peers};
use crate::describe;
use crate::pages::{ANONYMOUS, Pages, READ_WRITE, mapped, memory_file};

/// A whole number of pages at every page size.
const LEN: usize = 256 * 1024;

type Experiment = fn(&Witness) -> Result<Verdict>;

const EXPERIMENTS: &[(&str, Experiment)] = &[
    ("munmap", munmap),
    ("mmap(MAP_FIXED)", map_over),
    ("mremap, source", move_away),
    ("mremap, destination", move_onto),
    // The cache's own first allocations can move the break, which spoils one try.
    ("brk shrink", |witness| shrink_break(witness).or_else(|_| shrink_break(witness))),
    ("free", free),
    ("madvise(DONTNEED)", |witness| advise(witness, libc::MADV_DONTNEED)),
    ("madvise(DONTNEED_LOCKED)", |witness| advise(witness, libc::MADV_DONTNEED_LOCKED)),
    ("madvise(FREE)", |witness| advise(witness, libc::MADV_FREE)),
    ("madvise(REMOVE)", remove_backing),
    ("madvise(GUARD_INSTALL)", |witness| advise(witness, MADV_GUARD_INSTALL as c_int)),
    ("syscall(SYS_munmap)", munmap_by_number),
    ("inline munmap", munmap_inline),
    ("process_madvise", advise_by_pidfd),
    ("shmdt", detach_segment),
    ("remap_file_pages", rearrange_file),
    ("truncating the file", truncate_file),
    ("punching the file", punch_file),
    // Last, because a monitor that misses this may go on misjudging the address.
    ("shmat(SHM_REMAP)", attach_segment_over),
];

pub fn try_all(witness: &Witness) -> Vec<Replacement> {
    let try_one = |&(operation, experiment): &(&'static str, Experiment)| match experiment(witness)
    {
        Ok(verdict) => Replacement { operation, verdict, error: None },
        Err(error) => {
            Replacement { operation, verdict: Verdict::NotTried, error: Some(describe(&error)) }
        }
    };
    EXPERIMENTS.iter().map(try_one).collect()
}

fn succeeded<T: ErrnoSentinel + PartialEq>(result: T) -> Result<()> {
    Errno::result(result)?;
    Ok(())
}

/// For an operation that leaves something mapped at the address.
fn in_place(
    witness: &Witness,
    pages: Pages,
    replace: impl FnOnce(*mut c_void) -> Result<()>,
) -> Result<Verdict> {
    // SAFETY: the pages are ours.
    unsafe { witness.watch(pages.start(), LEN, || replace(pages.start())) }
}

/// For an operation that frees the address, which may be someone else's afterwards.
fn unmapping(witness: &Witness, unmap: impl FnOnce(*mut c_void) -> Result<()>) -> Result<Verdict> {
    let start = ManuallyDrop::new(Pages::anonymous(LEN)?).start();
    // SAFETY: the pages are ours.
    unsafe { witness.watch(start, LEN, || unmap(start)) }
}

/// For an operation on a shared mapping of a file.
fn on_file(
    witness: &Witness,
    replace: impl FnOnce(&File, *mut c_void) -> Result<()>,
) -> Result<Verdict> {
    let file = memory_file()?;
    file.set_len(2 * LEN as u64)?;
    in_place(witness, Pages::map(LEN, libc::MAP_SHARED, file.as_raw_fd())?, |start| {
        replace(&file, start)
    })
}

fn munmap(witness: &Witness) -> Result<Verdict> {
    unmapping(witness, |start| {
        // SAFETY: the pages are given to this call.
        succeeded(unsafe { libc::munmap(start, LEN) })
    })
}

fn munmap_by_number(witness: &Witness) -> Result<Verdict> {
    unmapping(witness, |start| {
        // SAFETY: the pages are given to this call.
        succeeded(unsafe { libc::syscall(libc::SYS_munmap, start, LEN) })
    })
}

fn munmap_inline(witness: &Witness) -> Result<Verdict> {
    // SAFETY: the pages are given to this call.
    unmapping(witness, |start| Ok(unsafe { inline::unmap(start, LEN) }?))
}

fn map_over(witness: &Witness) -> Result<Verdict> {
    in_place(witness, Pages::anonymous(LEN)?, |start| {
        // SAFETY: only our own pages are replaced.
        mapped(unsafe { libc::mmap(start, LEN, READ_WRITE, ANONYMOUS | libc::MAP_FIXED, -1, 0) })?;
        Ok(())
    })
}

/// # Safety
/// Both ranges must be the caller's, and `from` is unmapped afterwards.
unsafe fn move_pages(from: *mut c_void, to: *mut c_void) -> Result<()> {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // UCX 1.13's replacement loses the destination, so the pages could land on anything.
    if peers::is_patched("mremap") == Some(true) {
        // SAFETY: the caller's promise.
        return succeeded(unsafe {
            libc::syscall(libc::SYS_mremap, from, LEN, LEN, flags as usize, to)
        });
    }
    // SAFETY: the caller's promise.
    mapped(unsafe { libc::mremap(from, LEN, LEN, flags, to) })?;
    Ok(())
}

fn move_away(witness: &Witness) -> Result<Verdict> {
    let destination = Pages::anonymous(LEN)?;
    // SAFETY: both are ours, and the source is given to this call.
    unmapping(witness, |start| unsafe { move_pages(start, destination.start()) })
}

fn move_onto(witness: &Witness) -> Result<Verdict> {
    let source = ManuallyDrop::new(Pages::anonymous(LEN)?);
    // SAFETY: both are ours, and the source is never used again.
    in_place(witness, Pages::anonymous(LEN)?, |start| unsafe { move_pages(source.start(), start) })
}

fn shrink_break(witness: &Witness) -> Result<Verdict> {
    const GROWTH: isize = 2 * LEN as isize;
    // SAFETY: malloc tolerates a break that others move, and only this thread's arena uses it.
    let old_break = mapped(unsafe { libc::sbrk(GROWTH) })?;
    let shrink = || {
        // SAFETY: this only reads the break.
        let new_break = unsafe { libc::sbrk(0) };
        ensure!(new_break == old_break.wrapping_offset(GROWTH), "the allocator moved the break");
        // SAFETY: this gives back exactly what was taken above.
        mapped(unsafe { libc::sbrk(-GROWTH) })?;
        Ok(())
    };
    // SAFETY: the aligned range lies within the growth.
    unsafe { witness.watch(old_break.map_addr(|addr| addr.next_multiple_of(LEN)), LEN, shrink) }
}

fn free(witness: &Witness) -> Result<Verdict> {
    // So large that glibc maps it on its own, whatever its threshold has grown to.
    let mut block = Vec::<u8>::with_capacity(64 << 20);
    let start = block.as_mut_ptr().map_addr(|addr| addr.next_multiple_of(LEN)).cast::<c_void>();
    let free = move || {
        drop(block);
        let mut resident = 0;
        // SAFETY: mincore writes one byte for the one page.
        if unsafe { libc::mincore(start, 1, &raw mut resident) } == 0 && resident & 1 != 0 {
            bail!("the allocator kept the pages");
        }
        Ok(())
    };
    // SAFETY: the aligned range lies within the block.
    unsafe { witness.watch(start, LEN, free) }
}

fn advise(witness: &Witness, advice: c_int) -> Result<Verdict> {
    in_place(witness, Pages::anonymous(LEN)?, |start| {
        // SAFETY: the pages are ours, and are not read again.
        succeeded(unsafe { libc::madvise(start, LEN, advice) })
    })
}

fn advise_by_pidfd(witness: &Witness) -> Result<Verdict> {
    // SAFETY: pidfd_open takes no pointer.
    let pidfd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, process::id(), 0) })?;
    // SAFETY: the descriptor is new.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd as c_int) };
    in_place(witness, Pages::anonymous(LEN)?, |start| {
        let range = libc::iovec { iov_base: start, iov_len: LEN };
        // SAFETY: the call reads one iovec, and discards pages that are ours.
        succeeded(unsafe {
            libc::syscall(
                libc::SYS_process_madvise,
                pidfd.as_raw_fd(),
                &raw const range,
                1usize,
                libc::MADV_DONTNEED,
                0,
            )
        })
    })
}

/// Attaches a new System V segment, which the kernel removes when it is detached.
///
/// # Safety
/// `at` must be null, or the caller's to replace.
unsafe fn attach_segment(at: *mut c_void, flags: c_int) -> Result<*mut c_void> {
    // SAFETY: the caller's promise; the other two calls touch no memory.
    unsafe {
        let id = Errno::result(libc::shmget(libc::IPC_PRIVATE, LEN, 0o600))?;
        let attached = mapped(libc::shmat(id, at, flags));
        libc::shmctl(id, libc::IPC_RMID, ptr::null_mut());
        Ok(attached?)
    }
}

fn detach_segment(witness: &Witness) -> Result<Verdict> {
    // SAFETY: the segment is new, and is not used after it is detached.
    unsafe {
        let start = attach_segment(ptr::null_mut(), 0)?;
        witness.watch(start, LEN, || succeeded(libc::shmdt(start)))
    }
}

fn attach_segment_over(witness: &Witness) -> Result<Verdict> {
    in_place(witness, Pages::anonymous(LEN)?, |start| {
        // SAFETY: only our own pages are replaced.
        unsafe { attach_segment(start, libc::SHM_REMAP) }.map(drop)
    })
}

fn remove_backing(witness: &Witness) -> Result<Verdict> {
    on_file(witness, |_, start| {
        // SAFETY: the pages are ours, and are not read again.
        succeeded(unsafe { libc::madvise(start, LEN, libc::MADV_REMOVE) })
    })
}

fn rearrange_file(witness: &Witness) -> Result<Verdict> {
    on_file(witness, |_, start| {
        // SAFETY: our own mapping is made to start one page further into its file.
        succeeded(unsafe { libc::remap_file_pages(start, LEN, 0, 1, 0) })
    })
}

fn truncate_file(witness: &Witness) -> Result<Verdict> {
    on_file(witness, |file, _| Ok(file.set_len(0)?))
}

fn punch_file(witness: &Witness) -> Result<Verdict> {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    on_file(witness, |file, _| {
        // SAFETY: fallocate takes no pointer.
        succeeded(unsafe { libc::fallocate(file.as_raw_fd(), mode, 0, LEN as libc::off_t) })
    })
}
