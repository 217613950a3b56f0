//! What each hooked system call does to pages.
//!
//! Async-signal-safe, all of it. It runs on whatever stack the caller has, and returns what the kernel
//! would. The exception is `mremap`, which it also carries out across the borders that a watch has made.

use std::ffi::c_long;
use std::mem;

use linux_raw_sys::general::{
    MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_GUARD_INSTALL, MADV_HWPOISON, MADV_REMOVE,
    statfs,
};

use super::piecewise;
use crate::Region;
use crate::monitor::kernel::Kernel;
use crate::monitor::linux::process::Process;
use crate::monitor::listeners::Change;
use crate::monitor::observer::{Fresh, Observer, Placement};
use crate::monitor::page_map::Fact;
use crate::os::{HUGE_PAGE, raw};

/// libc's wrappers and their numbers. Hits check the first two, which every peer patches.
pub(super) const HOOKED: [(&std::ffi::CStr, c_long); 8] = [
    (c"munmap", libc::SYS_munmap),
    (c"mmap", libc::SYS_mmap),
    (c"mremap", libc::SYS_mremap),
    (c"madvise", libc::SYS_madvise),
    (c"brk", libc::SYS_brk),
    (c"shmat", libc::SYS_shmat),
    (c"shmdt", libc::SYS_shmdt),
    (c"remap_file_pages", libc::SYS_remap_file_pages),
];

/// These replace no page, but on older kernels they part a page from its pin. `mprotect` also gives a
/// patcher away.
pub(super) const PROTECTING: [(&std::ffi::CStr, c_long); 2] =
    [(c"mprotect", libc::SYS_mprotect), (c"pkey_mprotect", libc::SYS_pkey_mprotect)];

const DISCARDING_ADVICE: [u32; 6] = [
    MADV_DONTNEED,
    MADV_FREE,
    MADV_REMOVE,
    MADV_HWPOISON,
    MADV_DONTNEED_LOCKED,
    MADV_GUARD_INSTALL,
];

/// The registers of a system call, as the trampoline lays them out.
#[repr(C)]
pub(super) struct Call {
    pub(super) number: usize,
    pub(super) args: [usize; 6],
}

impl Call {
    pub(super) fn run(&self) -> usize {
        // SAFETY: the program was making this very call.
        unsafe { raw::syscall(self.number, self.args) }
    }
}

pub(super) fn dispatch(process: &'static Process, call: &Call) -> usize {
    let Some(_inside) = process.observer.enter_hook() else {
        return call.run();
    };
    let hook = Hook { process, call };
    let [first, second, ..] = call.args;
    // The kernel ignores the upper half of the number, and of each `int`.
    match c_long::from(call.number as i32) {
        libc::SYS_munmap => hook.unmapping(hook.pages(first, second), || call.run()),
        libc::SYS_remap_file_pages => {
            let pages = hook.pages(hook.page_start(first), second);
            let result = hook.aliasing(pages, || hook.unmapping(pages, || call.run()));
            hook.mapped_other(pages.filter(|_| raw::decode(result).is_ok()), None);
            result
        }
        libc::SYS_mmap => hook.mmap(),
        // With an old length of zero it is a plain request for a second mapping.
        libc::SYS_mremap => hook.aliasing(hook.pages(first, second.max(1)), || hook.mremap()),
        libc::SYS_madvise => hook.madvise(),
        libc::SYS_brk => hook.brk(),
        libc::SYS_shmat => hook.shmat(),
        libc::SYS_shmdt => hook.unmapping(process.observer.segments.detach(first), || call.run()),
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => {
            // Twice, as for a discard. A failure may have changed a part of the range.
            let report =
                || hook.pages(first, second).map(|pages| process.observer.protected(pages));
            report();
            let result = call.run();
            report();
            result
        }
        _ => call.run(),
    }
}

struct Hook<'a> {
    process: &'static Process,
    call: &'a Call,
}

impl Hook<'_> {
    /// `None` for a range that the kernel refuses or that has no pages.
    fn pages(&self, addr: usize, len: usize) -> Option<Region> {
        let pages = Region::new(addr, len).whole_pages(self.process.page_size)?;
        (pages.addr() == addr && len > 0).then_some(pages)
    }

    fn page_start(&self, addr: usize) -> usize {
        addr & !(self.process.page_size - 1)
    }

    fn page_end(&self, addr: usize) -> usize {
        self.page_start(addr.saturating_add(self.process.page_size - 1))
    }

    fn unmapping(&self, pages: Option<Region>, call: impl FnOnce() -> usize) -> usize {
        // A failure can leave a hole all the same.
        let has_hole = || pages.is_some_and(|pages| self.process.observer.kernel.has_hole(pages));
        self.unmapping_if(pages, call, |result| raw::decode(result).is_ok() || has_hole())
    }

    /// Runs a call that may unmap `pages`. `went` tells from its result whether it did.
    fn unmapping_if(
        &self,
        pages: Option<Region>,
        call: impl FnOnce() -> usize,
        went: impl FnOnce(usize) -> bool,
    ) -> usize {
        let Some(pages) = pages else { return call() };
        let mut result = 0;
        self.process.observer.unmapping(pages, || {
            result = call();
            went(result)
        });
        result
    }

    /// Reports a new mapping that may be of any kind. The kernel has rounded it up to `huge_page`.
    fn mapped_other(&self, pages: Option<Region>, huge_page: Option<usize>) {
        let Some(pages) = pages else { return };
        let observer = &self.process.observer;
        if let Some(whole) = huge_page.and_then(|size| pages.whole_pages(size)) {
            observer.report_unmapped(Region::between(pages.end(), whole.end()), Change::Possible);
        }
        observer.mapped(Fresh {
            pages,
            private: false,
            readable: true,
            placement: Placement::Anywhere,
        });
    }

    /// Runs a call that may give `pages`, or other pages of their file, a second mapping.
    fn aliasing(&self, pages: Option<Region>, call: impl FnOnce() -> usize) -> usize {
        let observer = &self.process.observer;
        if !pages.is_some_and(|pages| observer.pages.any(Fact::Unshared, pages)) {
            return call();
        }
        observer.begin_sharing();
        let result = call();
        observer.end_sharing();
        result
    }

    fn mmap(&self) -> usize {
        let [_, len, _, flags, ..] = self.call.args;
        if flags as i32 & libc::MAP_ANONYMOUS == 0
            || flags as i32 & libc::MAP_TYPE == libc::MAP_PRIVATE
        {
            return self.map();
        }
        let mut result = 0;
        self.process.observer.mapping_shared(|| {
            result = self.map();
            self.pages(raw::decode(result).ok()?, len)
        });
        result
    }

    fn map(&self) -> usize {
        let [addr, len, protection, flags, fd, _] = self.call.args;
        let has = |flag: i32| flags as i32 & flag != 0;
        let replaces = has(libc::MAP_FIXED) && !has(libc::MAP_FIXED_NOREPLACE);
        let result = self.unmapping(self.pages(addr, len).filter(|_| replaces), || self.call.run());
        let private = flags as i32 & libc::MAP_TYPE == libc::MAP_PRIVATE
            && has(libc::MAP_ANONYMOUS)
            && !has(libc::MAP_HUGETLB);
        match raw::decode(result).ok().and_then(|start| self.pages(start, len)) {
            Some(pages) if private => self.process.observer.mapped(Fresh {
                pages,
                private,
                readable: protection as i32 & libc::PROT_READ != 0,
                placement: if addr == result { Placement::Chosen } else { Placement::Anywhere },
            }),
            pages => {
                self.mapped_other(pages, pages.and_then(|pages| huge_page_size(pages, flags, fd)))
            }
        }
        result
    }

    fn mremap(&self) -> usize {
        let [old, old_len, new_len, flags, new, _] = self.call.args;
        let has = |flag: i32| flags as i32 & flag != 0;
        let whole = self.pages(old, old_len);
        if flags as i32 & !libc::MREMAP_MAYMOVE == 0 {
            // The kernel too tries this first. It replaces none of the pages that stay.
            let result = self.resize_in_place(whole);
            let could_move = matches!(raw::decode(result), Err(libc::ENOMEM | libc::EFAULT));
            if !(could_move && has(libc::MREMAP_MAYMOVE)) {
                return result;
            }
        }
        // The kernel refuses a destination that overlaps the source.
        let apart = |pages: &Region| !whole.is_some_and(|whole| whole.overlaps(*pages));
        let overwritten =
            self.pages(new, new_len).filter(|pages| has(libc::MREMAP_FIXED) && apart(pages));
        let was_parted = whole.is_some_and(|whole| self.may_be_parted(whole));
        let attempt = || match whole {
            Some(whole) => self.move_whole(whole, overwritten, was_parted),
            None => self.call.run(),
        };
        let result = self.unmapping(whole, || self.unmapping(overwritten, attempt));
        if let Ok(start) = raw::decode(result) {
            let may_be_huge = overwritten.is_some() && start.is_multiple_of(HUGE_PAGE);
            self.mapped_other(self.pages(start, new_len), may_be_huge.then_some(HUGE_PAGE));
            self.mapped_other(whole.filter(|_| has(libc::MREMAP_DONTUNMAP)), None);
            if was_parted {
                self.process.observer.pages.insert(Fact::Parted, Region::new(start, new_len));
            }
        }
        result
    }

    /// Runs an `mremap` that moves `whole`, piece by piece if a watch has made that necessary.
    fn move_whole(&self, whole: Region, destination: Option<Region>, was_parted: bool) -> usize {
        let [_, _, new_len, flags, ..] = self.call.args;
        let page_size = self.process.page_size;
        let plain_flags = libc::MREMAP_MAYMOVE | destination.map_or(0, |_| libc::MREMAP_FIXED);
        // Asked again, since a miss on a neighbouring buffer may have split the range just now.
        let may_help = || {
            (was_parted || self.may_be_parted(whole))
                && flags as i32 == plain_flags
                && self.page_end(new_len) >= whole.len()
                && !self.process.observer.kernel.has_hole(whole)
        };
        // SAFETY: it is the program's call, and `may_help` checks the rest.
        unsafe {
            // Pieces are moved once the plain call has failed. With a fixed destination they are looked for
            // first instead, since a refused call can leave that unmapped, for another thread to take.
            if destination.is_none() || !(may_help() && piecewise::is_in_pieces(whole, page_size)) {
                let result = self.call.run();
                if destination.is_some() || raw::decode(result) != Err(libc::EFAULT) || !may_help()
                {
                    return result;
                }
            }
            let fixed = destination.map(Region::addr);
            piecewise::move_and_grow(whole, self.page_end(new_len), fixed, page_size)
                .unwrap_or_else(|errno| -errno as usize)
        }
    }

    /// Whether it may be our doing that the kernel takes `pages` for several mappings.
    fn may_be_parted(&self, pages: Region) -> bool {
        [Fact::Watched, Fact::Parted]
            .iter()
            .any(|fact| self.process.observer.pages.any(*fact, pages))
    }

    fn resize_in_place(&self, whole: Option<Region>) -> usize {
        let [old, old_len, new_len, ..] = self.call.args;
        // SAFETY: each use does a part of what the program asked for.
        let resize =
            |addr, from, to| unsafe { raw::syscall(self.call.number, [addr, from, to, 0, 0, 0]) };
        let Some(whole) = whole else { return resize(old, old_len, new_len) };
        let new_end = old.saturating_add(self.page_end(new_len));
        let non_empty = |pages: Region| Some(pages).filter(|pages| !pages.is_empty());
        let given_up = non_empty(Region::between(new_end, whole.end()));
        let mut result = self.unmapping(given_up, || resize(old, old_len, new_len));

        let Observer { kernel, pages, .. } = &self.process.observer;
        let Some(grown) = non_empty(Region::between(whole.end(), new_end)) else { return result };
        let last_page = Region::between(whole.end() - self.process.page_size, whole.end());
        // Our watch may have split the range, and the kernel resizes only a single mapping. Growing the
        // last piece comes to the same, and spares ending the watch.
        if raw::decode(result) == Err(libc::EFAULT)
            && self.may_be_parted(whole)
            && !kernel.has_hole(whole)
        {
            let tail = resize(last_page.addr(), last_page.len(), last_page.len() + grown.len());
            result = raw::decode(tail).map_or(tail, |_| old);
        }
        if raw::decode(result).is_ok() {
            if pages.any(Fact::Watched, last_page) {
                pages.insert(Fact::Watched, grown);
            }
            self.mapped_other(Some(grown), None);
        }
        result
    }

    fn madvise(&self) -> usize {
        let [addr, len, advice, ..] = self.call.args;
        let discards = DISCARDING_ADVICE.contains(&(advice as u32));
        let Some(pages) = self.pages(addr, len).filter(|_| discards) else {
            return self.call.run();
        };
        let mut result = 0;
        self.process.observer.discarding(pages, || {
            result = self.call.run();
            // ENOMEM only says that the range had holes. The rest of it was discarded.
            matches!(raw::decode(result), Ok(_) | Err(libc::ENOMEM))
        });
        result
    }

    fn brk(&self) -> usize {
        let wanted = self.call.args[0];
        if wanted == 0 {
            return self.call.run();
        }
        let observer = &self.process.observer;
        // SAFETY: a break of zero only asks for the current one.
        let old_end = self.page_end(unsafe { raw::syscall(libc::SYS_brk as usize, [0; 6]) });
        let trimmed = Region::between(self.page_end(wanted), old_end);
        let trimmed = self.pages(trimmed.addr(), trimmed.len());
        // A failure gives the old break, and no error.
        let result = self.unmapping_if(trimmed, || self.call.run(), |result| result == wanted);
        let grown = Region::between(old_end, self.page_end(result));
        if raw::decode(result).is_ok() && !grown.is_empty() {
            observer.mapped(Fresh {
                pages: grown,
                private: true,
                readable: true,
                placement: Placement::Chosen,
            });
        }
        result
    }

    fn shmat(&self) -> usize {
        let [id, addr, flags, ..] = self.call.args;
        let replaced = (flags as i32 & libc::SHM_REMAP != 0)
            .then(|| self.pages(self.page_start(addr), segment_len(id)?));
        let result = self.unmapping(replaced.flatten(), || self.call.run());
        if let Ok(start) = raw::decode(result) {
            // An earlier segment there may have gone by other means than `shmdt`. If only its start was
            // replaced, the rest is no longer known to `shmdt`, and so must not stay cached.
            if let Some(earlier) = self.process.observer.segments.detach(start) {
                self.process.observer.report_unmapped(earlier, Change::Possible);
            }
            // Nothing cheap tells whether a segment has huge pages.
            let pages = segment_len(id).and_then(|len| self.pages(start, len));
            self.mapped_other(pages, start.is_multiple_of(HUGE_PAGE).then_some(HUGE_PAGE));
            // Its detaching goes unreported unless it is cached, and must leave no trust behind.
            pages.inspect(|pages| _ = self.process.observer.pages.remove(Fact::Hooked, *pages));
        }
        result
    }
}

/// The size of a new mapping's pages, if they are huge.
fn huge_page_size(pages: Region, flags: usize, fd: usize) -> Option<usize> {
    if !pages.addr().is_multiple_of(HUGE_PAGE) {
        return None;
    }
    if flags as i32 & libc::MAP_ANONYMOUS != 0 {
        let shift = (flags as i32 >> libc::MAP_HUGE_SHIFT) & libc::MAP_HUGE_MASK;
        // With no size in the flags it is the system's default, which is nearly always the usual one.
        return (flags as i32 & libc::MAP_HUGETLB != 0).then_some(if shift == 0 {
            HUGE_PAGE
        } else {
            1 << shift
        });
    }
    // SAFETY: all zeros is a `statfs`, and the call fills one.
    unsafe {
        let mut system: statfs = mem::zeroed();
        raw::call(libc::SYS_fstatfs, [fd, raw::address_of(&mut system)]).ok()?;
        (system.f_type == libc::HUGETLBFS_MAGIC).then_some(system.f_bsize as usize)
    }
}

fn segment_len(id: usize) -> Option<usize> {
    // SAFETY: all zeros is a `shmid_ds`, and IPC_STAT fills one.
    unsafe {
        let mut segment: libc::shmid_ds = mem::zeroed();
        raw::call(libc::SYS_shmctl, [id, libc::IPC_STAT as usize, raw::address_of(&mut segment)])
            .ok()?;
        Some(segment.shm_segsz)
    }
}
