//! Every way of replacing part of a mapping, and every route to the kernel.

use std::io;

use io_uring::{IoUring, opcode};
use libc::{
    MAP_ANONYMOUS, MAP_PRIVATE, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, PROT_WRITE, c_long, c_void,
};
use pincache::Region;

use crate::support::{Mapping, inline_syscall, page_size};

/// The length of the mapping that the operations work in. Its file is twice as long.
pub const MAPPING_PAGES: usize = 16;

const MADV_DONTNEED_LOCKED: i32 = 24;
const MADV_GUARD_INSTALL: i32 = 102;
const MADV_GUARD_REMOVE: i32 = 103;

unsafe extern "C" {
    fn remap_file_pages(
        addr: *mut c_void,
        len: usize,
        protection: i32,
        page: usize,
        flags: i32,
    ) -> i32;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// The libc function of the same name.
    Wrapper,
    /// libc's `syscall()`.
    Syscall,
    /// An instruction of the program's own.
    Inline,
}

pub const ROUTES: &[Route] = &[Route::Wrapper, Route::Syscall, Route::Inline];

impl Route {
    /// Makes a memory call. Tests aim these only at memory of their own.
    pub fn call(self, number: c_long, args: &[usize]) -> io::Result<usize> {
        let all = std::array::from_fn(|index| args.get(index).copied().unwrap_or(0));
        let [a, b, c, d, e, f] = all;
        // SAFETY: no reference points into the memory that the tests pass.
        let result = unsafe {
            match (self, number) {
                (Self::Inline, _) => return inline_syscall(number, all),
                (Self::Syscall, _) => libc::syscall(number, a, b, c, d, e, f) as isize,
                (_, libc::SYS_mmap) => libc::mmap(a as _, b, c as _, d as _, e as _, f as _) as _,
                (_, libc::SYS_munmap) => libc::munmap(a as _, b) as _,
                (_, libc::SYS_mremap) => libc::mremap(a as _, b, c, d as _, e) as _,
                (_, libc::SYS_madvise) => libc::madvise(a as _, b, c as _) as _,
                (_, libc::SYS_mprotect) => libc::mprotect(a as _, b, c as _) as _,
                (_, libc::SYS_brk) => libc::brk(a as _) as _,
                (_, libc::SYS_shmat) => libc::shmat(a as _, b as _, c as _) as _,
                (_, libc::SYS_shmdt) => libc::shmdt(a as _) as _,
                (_, libc::SYS_remap_file_pages) => {
                    remap_file_pages(a as _, b, c as _, d, e as _) as _
                }
                _ => unreachable!("no wrapper for call {number}"),
            }
        };
        if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result as usize) }
    }

    pub fn map_anonymous(self, region: Region, placement: i32) -> io::Result<usize> {
        let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | placement);
        self.call(
            libc::SYS_mmap,
            &[region.addr(), region.len(), protection as _, flags as _, usize::MAX],
        )
    }

    fn advise(self, region: Region, advice: i32) -> io::Result<usize> {
        self.call(libc::SYS_madvise, &[region.addr(), region.len(), advice as _])
    }

    fn move_pages(self, from: Region, to: Region, flags: i32) -> io::Result<usize> {
        let flags = MREMAP_MAYMOVE | MREMAP_FIXED | flags;
        self.call(libc::SYS_mremap, &[from.addr(), from.len(), from.len(), flags as _, to.addr()])
    }
}

/// Fills a hole in a way that no monitor sees, so that only what made the hole can be noticed.
pub fn refill(hole: Region) -> io::Result<usize> {
    Route::Inline.map_anonymous(hole, libc::MAP_FIXED_NOREPLACE)
}

/// Maps `region` anew where a hook sees it. Without userfaultfd, nothing else is cached.
pub fn map_through_libc(region: Region) {
    Route::Wrapper.map_anonymous(region, libc::MAP_FIXED).unwrap();
}

/// Attaches a new System V segment that vanishes with its last user.
pub fn attach_segment(route: Route, at: Region) -> io::Result<usize> {
    let id = Route::Inline.call(libc::SYS_shmget, &[libc::IPC_PRIVATE as _, at.len(), 0o600])?;
    let attached = route.call(libc::SYS_shmat, &[id, at.addr(), libc::SHM_REMAP as _]);
    Route::Inline.call(libc::SYS_shmctl, &[id, libc::IPC_RMID as _])?;
    attached
}

#[derive(Clone, Copy, PartialEq)]
pub enum Trait {
    /// The kernel sends no userfaultfd event.
    NoEvent,
    /// Works only on a shared mapping of a file.
    NeedsFile,
    /// Leaves shared memory behind, which is not cached by default.
    LeavesShared,
    /// The pages go only when the kernel runs short, so an old key may still work.
    Lazy,
    /// Older kernels and emulators lack it.
    Optional,
}

pub struct Operation {
    pub name: &'static str,
    pub routes: &'static [Route],
    traits: &'static [Trait],
    /// Leaves the region mapped and writable. It is never at the start of its mapping.
    pub replace: fn(Route, Region) -> io::Result<usize>,
}

impl Operation {
    const fn new(
        name: &'static str,
        traits: &'static [Trait],
        replace: fn(Route, Region) -> io::Result<usize>,
    ) -> Self {
        Self { name, routes: ROUTES, traits, replace }
    }

    const fn bypassing_libc(self) -> Self {
        Self { routes: &[Route::Inline], ..self }
    }

    pub fn is(&self, property: Trait) -> bool {
        self.traits.contains(&property)
    }
}

use Trait::{Lazy, LeavesShared, NeedsFile, NoEvent, Optional};

pub const OPERATIONS: &[Operation] = &[
    Operation::new("munmap", &[], |route, part| {
        route.call(libc::SYS_munmap, &[part.addr(), part.len()])?;
        refill(part)
    }),
    Operation::new("munmap of an uneven length", &[], |route, part| {
        route.call(libc::SYS_munmap, &[part.addr(), part.len() - page_size() + 1])?;
        refill(part)
    }),
    Operation::new("MAP_FIXED", &[], |route, part| route.map_anonymous(part, libc::MAP_FIXED)),
    Operation::new("mremap shrinking", &[], |route, part| {
        let kept = page_size();
        route.call(libc::SYS_mremap, &[part.addr() - kept, kept + part.len(), kept])?;
        refill(part)
    }),
    Operation::new("mremap away", &[], |route, part| {
        route.move_pages(part, Mapping::new(MAPPING_PAGES).all(), 0)?;
        refill(part)
    }),
    Operation::new("MREMAP_DONTUNMAP", &[Optional], |route, part| {
        route.move_pages(part, Mapping::new(MAPPING_PAGES).all(), libc::MREMAP_DONTUNMAP)
    }),
    Operation::new("mremap onto", &[], |route, part| {
        let source = Mapping::new(MAPPING_PAGES);
        route.move_pages(Region::new(source.all().addr(), part.len()), part, 0)
    }),
    Operation::new("MADV_DONTNEED", &[], |route, part| route.advise(part, libc::MADV_DONTNEED)),
    Operation::new("MADV_DONTNEED_LOCKED", &[Optional], |route, part| {
        route.advise(part, MADV_DONTNEED_LOCKED)
    }),
    Operation::new("MADV_FREE", &[Lazy], |route, part| route.advise(part, libc::MADV_FREE)),
    Operation::new("MADV_REMOVE", &[NeedsFile], |route, part| {
        route.advise(part, libc::MADV_REMOVE)
    }),
    Operation::new("MADV_GUARD_INSTALL", &[NoEvent, Optional], |route, part| {
        route.advise(part, MADV_GUARD_INSTALL)?;
        Route::Inline.advise(part, MADV_GUARD_REMOVE)
    }),
    Operation::new("SHM_REMAP", &[NoEvent, LeavesShared], attach_segment),
    Operation::new(
        "remap_file_pages",
        &[NoEvent, NeedsFile, LeavesShared, Optional],
        |route, part| {
            route.call(libc::SYS_remap_file_pages, &[part.addr(), part.len(), 0, MAPPING_PAGES])
        },
    ),
    Operation::new(
        "remap_file_pages at an uneven address",
        &[NoEvent, NeedsFile, LeavesShared, Optional],
        |route, part| {
            route.call(libc::SYS_remap_file_pages, &[part.addr() + 8, part.len(), 0, MAPPING_PAGES])
        },
    ),
    Operation::new("process_madvise", &[Optional], |route, part| {
        let this_process = route.call(libc::SYS_pidfd_open, &[std::process::id() as _])?;
        let iovec = [part.addr(), part.len()];
        let args = [this_process, iovec.as_ptr() as _, 1, libc::MADV_DONTNEED as _];
        let result = route.call(libc::SYS_process_madvise, &args);
        route.call(libc::SYS_close, &[this_process]).and(result)
    })
    .bypassing_libc(),
    Operation::new("io_uring's madvise", &[Optional], |_, part| {
        let mut ring = IoUring::new(1)?;
        let discard = opcode::Madvise::new(part.addr() as _, part.len() as _, libc::MADV_DONTNEED);
        // SAFETY: the pages are the test's, and the operation ends before this function does.
        unsafe { ring.submission().push(&discard.build()) }.unwrap();
        ring.submit_and_wait(1)?;
        let result = ring.completion().next().unwrap().result();
        usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
    })
    .bypassing_libc(),
];
