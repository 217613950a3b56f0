//! The time from the first cache that is watched to the last. Outside it the process has no thread,
//! watch, descriptor or memory of ours, and the hooks only pass calls on.

use std::alloc::{self, Layout};
use std::ffi::CStr;
use std::hint::black_box;
use std::sync::{MutexGuard, PoisonError};

use super::process::{Process, Session};
use super::{maps, pinned_pages};
use crate::Region;
use crate::monitor::kernel::{Kernel, Kind};
use crate::monitor::page_map::Fact;
use crate::monitor::status::{DISCARDS_UNSEEN, USERFAULTFD};
use crate::os::raw;
use crate::sync::AtomicU64;

/// Address space for the page map's nodes. It describes 500 GiB or more, and only what is used is resident.
const POOL_LEN: usize = 16 << 20;
/// Above the most that glibc would take as a hint to serve such sizes from its heap.
const LARGE_BLOCK: usize = 33 << 20;
/// Exported by programs whose runtime maps and discards memory by itself, and not for `malloc`: Go with
/// cgo. It may map through libc, and still discards inline.
const RUNTIME_SYMBOLS: [&CStr; 1] = [c"_cgo_topofstack"];

/// Keeps the session going.
pub(super) struct Lease(&'static Process);

impl Process {
    pub(super) fn session(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn join_session(&'static self) -> Result<Lease, String> {
        let mut session = self.session();
        if session.leases == 0 {
            let observer = &self.observer;
            observer
                .kernel
                .maps
                .open()
                .map_err(|error| format!("cannot open /proc/self/maps: {error}"))?;
            observer.status.set(pinned_pages::probe());
            observer.pages.provide(reserve_pool);
            observer.admit_hooks();
        }
        session.leases += 1;
        Ok(Lease(self))
    }

    /// Takes the memory that is older than the hooks for libc's, unless the process is known to have
    /// something that maps without libc. Call it once the hooks work, with no lock held.
    pub(super) fn adopt_older_memory(&self) {
        // SAFETY: it only looks a name up.
        let is_defined =
            |name: &CStr| unsafe { !libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).is_null() };
        let has_own_runtime = RUNTIME_SYMBOLS.into_iter().any(is_defined);
        // SAFETY: it only clears the message that a failed lookup leaves.
        unsafe { libc::dlerror() };

        let (mut session, pages) = (self.session(), &self.observer.pages);
        if has_own_runtime {
            return self.observer.status.set(DISCARDS_UNSEEN);
        } else if std::mem::replace(&mut session.has_adopted, true) {
            return;
        }
        maps::for_each_area(|area| {
            // A private file may be a library, which the loader unmaps inline.
            if area.kind != Kind::SystemV && (area.kind != Kind::Shared || area.shared) {
                pages.insert(Fact::Hooked, area.region);
            }
        });
        if !self.allocator_uses_libc() {
            pages.remove(Fact::Hooked, Region::EVERYTHING);
            self.observer.vmas.invalidate(Region::EVERYTHING);
        }
    }

    /// False for a sanitizer's or valgrind's, whose large blocks appear with no hook seeing them.
    fn allocator_uses_libc(&self) -> bool {
        let layout = const { Layout::new::<[u8; LARGE_BLOCK]>() };
        // SAFETY: the size is not zero, and the block is freed as it was allocated.
        unsafe {
            let block = black_box(alloc::alloc(layout));
            block.is_null() || {
                let hooked =
                    self.observer.pages.all(Fact::Hooked, Region::new(block.addr(), LARGE_BLOCK));
                // The heap can grow unseen beside another library's patch, but only through libc.
                let is_heap = || {
                    self.observer
                        .kernel
                        .mapping_at(block.addr())
                        .is_some_and(|it| it.kind.is_the_kernels())
                };
                let uses_libc = hooked || is_heap();
                alloc::dealloc(block, layout);
                uses_libc
            }
        }
    }

    /// If it cannot be done safely, things stay as they are for the next session.
    fn end_session(&self, session: &mut Session) {
        let (observer, kernel) = (&self.observer, &self.observer.kernel);
        let is_sandboxed = kernel.has_userfaultfd() && kernel.has_unread_event().is_none();
        if is_sandboxed {
            return;
        }
        // While the `mremap` hook is still there to join what is split.
        observer.pause_watch(Region::EVERYTHING);
        if !observer.dismiss_hooks() {
            return;
        }
        observer.status.clear(USERFAULTFD);
        if let Some(reader) = session.reader.take() {
            kernel.userfaultfd.stop_reader();
            reader.join();
        }
        kernel.close_descriptors();
        session.userfaultfd.take_if(|verdict| verdict.is_ok());
        session.has_adopted = false;
        observer.vmas.clear();
        observer.segments.clear();
        observer.pages.clear();
        let pool = Region::of(observer.pages.provide(reserve_pool));
        // SAFETY: the pool is ours, and no node is in use.
        let _ = unsafe {
            raw::call(libc::SYS_madvise, [pool.addr(), pool.len(), libc::MADV_DONTNEED as usize])
        };
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // In a forked child the session is the parent's.
        if !self.0.is_alive() {
            return;
        }
        let mut session = self.0.session();
        session.leases -= 1;
        if session.leases == 0 {
            self.0.end_session(&mut session);
        }
    }
}

/// As much of [`POOL_LEN`] as the process may have. It stays mapped for good.
fn reserve_pool() -> &'static [AtomicU64] {
    let map = |len: usize| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, and then calls on that alone. Zero is an `AtomicU64`.
        unsafe {
            // Unreadable at first, or `mlockall` would make all of it resident.
            let addr = raw::call(libc::SYS_mmap, [0, len, 0, flags as usize, usize::MAX]).ok()?;
            let _ = raw::call(libc::SYS_munlock, [addr, len]);
            // This also keeps it from merging with the program's memory, and being watched with that.
            let _ = raw::call(libc::SYS_madvise, [addr, len, libc::MADV_NOHUGEPAGE as usize]);
            let access = (libc::PROT_READ | libc::PROT_WRITE) as usize;
            if raw::call(libc::SYS_mprotect, [addr, len, access]).is_err() {
                let _ = raw::call(libc::SYS_munmap, [addr, len]);
                return None;
            }
            let words = std::ptr::with_exposed_provenance(addr);
            Some(std::slice::from_raw_parts(words, len / size_of::<AtomicU64>()))
        }
    };
    (0..9).find_map(|halvings| map(POOL_LEN >> halvings)).unwrap_or_default()
}
