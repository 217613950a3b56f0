//! `mlock`, a fallback for where io_uring is blocked.
//!
//! The kernel's locks do not nest: one `munlock` undoes any number of `mlock`s. So this backend
//! counts the registrations over each page, for the whole process, and unlocks a page when its
//! count returns to zero.

mod lock_counts;

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, process, ptr};

use nix::errno::Errno;

use self::lock_counts::LockCounts;
use super::explained::explained;
use crate::{Memory, RegisterError, Registrar, Request, os};

/// Keeps memory resident with `mlock`.
///
/// It gives no key, and the kernel may still move a locked page, so this is no basis for DMA. While
/// a range is registered, idle or not, the program's own `MADV_DONTNEED` on it fails, and so can
/// `mremap`. Deregistering also undoes any `mlock` that the program made on the same pages.
///
/// ```no_run
/// use pincache::{Access, Cache, backend::mlock::Mlock};
///
/// let cache = Cache::builder().build(Mlock::new())?;
/// let buffer = vec![0u8; 16384];
/// let resident = cache.register(&buffer, Access::LOCAL_READ)?;
/// # Ok::<(), pincache::Error>(())
/// ```
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Mlock;

/// A range that [`Mlock`] keeps locked.
#[derive(Debug)]
pub struct Locked {
    range: Range<usize>,
    owner: u32,
}

impl Mlock {
    /// Makes the backend. All instances in a process share their counts.
    pub fn new() -> Self {
        Self
    }
}

impl Registrar for Mlock {
    type Handle = Locked;

    fn register(&self, request: &Request<'_>) -> Result<Locked, RegisterError> {
        if request.memory() != Memory::Host {
            let error =
                io::Error::new(io::ErrorKind::Unsupported, "mlock cannot pin device memory");
            return Err(RegisterError::Failed(error));
        }
        let pages =
            request.region().whole_pages(crate::os::page_size()).unwrap_or(request.region());
        let range = pages.addr()..pages.end();
        let owner = process::id();
        // Counting first keeps other threads from unlocking these pages behind us. Pages that were
        // counted already are locked again, because they may have been replaced since.
        counts_of(owner).add(range.clone());
        if let Err(error) = lock(&range) {
            // The first error is the one to report. A failed mlock may have locked a part.
            let _ = uncount_and_unlock(range, owner);
            return Err(error);
        }
        Ok(Locked { range, owner })
    }

    fn deregister(&self, Locked { range, owner }: Locked) -> io::Result<()> {
        if owner != process::id() {
            return Ok(()); // A forked child inherits no locks.
        }
        uncount_and_unlock(range, owner)
    }
}

fn uncount_and_unlock(range: Range<usize>, owner: u32) -> io::Result<()> {
    // Held across munlock, or it could undo the mlock of a registration counted in between.
    let mut counts = counts_of(owner);
    counts.remove(range).into_iter().map(unlock).fold(Ok(()), Result::and)
}

/// The counts of process `pid`. A forked child starts afresh, since the thread that held the
/// parent's mutex may not exist in it.
fn counts_of(pid: u32) -> MutexGuard<'static, LockCounts> {
    static CURRENT: AtomicPtr<(u32, Mutex<LockCounts>)> = AtomicPtr::new(ptr::null_mut());
    loop {
        // Acquire pairs with the Release below.
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: a published pointer is a leaked box.
        if let Some((_, counts)) = unsafe { current.as_ref() }.filter(|(owner, _)| *owner == pid) {
            return counts.lock().unwrap_or_else(PoisonError::into_inner);
        }
        let fresh = Box::into_raw(Box::new((pid, Mutex::default())));
        if CURRENT.compare_exchange(current, fresh, Ordering::Release, Ordering::Relaxed).is_err() {
            // SAFETY: the box was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

fn lock(range: &Range<usize>) -> Result<(), RegisterError> {
    let bad_range = |why| RegisterError::Failed(explained(Errno::EFAULT.into(), why));
    // ENOMEM has three meanings, and eviction helps with only one of them.
    match mlock(range, 0) {
        Ok(()) => Ok(()),
        Err(Errno::ENOMEM) if msync(range, libc::MS_ASYNC) == Err(Errno::ENOMEM) => {
            Err(bad_range("mlock needs the whole range to be mapped"))
        }
        // This is charged to the limit but touches nothing, so a failure after it is the pages' own.
        Err(Errno::ENOMEM) if mlock(range, libc::MLOCK_ONFAULT).is_ok() => {
            mlock(range, 0).map_err(|_| bad_range("mlock needs the whole range to be readable"))
        }
        Err(Errno::EPERM) => Err(RegisterError::Failed(explained(
            Errno::EPERM.into(),
            "mlock is not allowed; is the memlock limit (ulimit -l) 0?",
        ))),
        Err(errno) => Err(io::Error::from(errno).into()),
    }
}

/// Unlocks whatever is still mapped of `range`.
fn unlock(range: Range<usize>) -> io::Result<()> {
    // SAFETY: munlock changes no memory.
    match Errno::result(unsafe { libc::munlock(start_of(&range), range.len()) }) {
        // munlock stops at the first hole, so look for locked pages beyond it by halving.
        // MS_INVALIDATE skips holes, and does nothing but refuse locked memory.
        Err(Errno::ENOMEM) if msync(&range, libc::MS_INVALIDATE) == Err(Errno::EBUSY) => {
            let page = os::page_size();
            let middle = range.start + range.len() / page / 2 * page;
            if middle == range.start {
                return Err(explained(
                    Errno::ENOMEM.into(),
                    "munlock needs one more mapping than the process may have",
                ));
            }
            unlock(range.start..middle).and(unlock(middle..range.end))
        }
        Ok(_) | Err(Errno::ENOMEM) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn mlock(range: &Range<usize>, flags: libc::c_uint) -> nix::Result<()> {
    // SAFETY: mlock2 changes no memory.
    Errno::result(unsafe { libc::mlock2(start_of(range), range.len(), flags) }).map(drop)
}

fn msync(range: &Range<usize>, flags: libc::c_int) -> nix::Result<()> {
    // SAFETY: on Linux, msync without MS_SYNC only inspects the mappings.
    Errno::result(unsafe { libc::msync(start_of(range), range.len(), flags) }).map(drop)
}

fn start_of(range: &Range<usize>) -> *mut c_void {
    ptr::without_provenance_mut(range.start)
}
