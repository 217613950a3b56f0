//! Taking and releasing holds: the hit path. A `pincache_reg_t *` is the Rust guard's one word, so
//! nothing here allocates, locks or touches thread-local storage unless a call fails.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use pincache::{Access, Registration};

use crate::backend::Callbacks;
use crate::boundary::{
    Failure, borrow, non_null, or_else, region, requested, rights, start_of, status,
};
use crate::cache::pincache_t;
use crate::request::{options, plain};

/// Access bits have the values of libibverbs' flags. Local read is implied. A hit has at least the
/// rights that were asked for.
pub const PINCACHE_ACCESS_LOCAL_WRITE: u32 = 1;
pub const PINCACHE_ACCESS_REMOTE_WRITE: u32 = 2;
pub const PINCACHE_ACCESS_REMOTE_READ: u32 = 4;
pub const PINCACHE_ACCESS_REMOTE_ATOMIC: u32 = 8;
/// An attribute, not a right: a hit matches it exactly.
pub const PINCACHE_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

pub struct pincache_reg(());

/// One hold on a registration. Two holds on one registration may or may not be the same pointer.
pub type pincache_reg_t = pincache_reg;

pub(crate) type Hold = Registration<'static, Callbacks>;

/// Takes a hold back from C.
///
/// # Safety
/// `reg` is a hold that has not been released. Dropping the result releases it.
#[inline(always)]
pub(crate) unsafe fn take(reg: NonNull<pincache_reg_t>) -> Hold {
    // SAFETY: this function's contract; every hold comes from `into_raw`.
    unsafe { Hold::from_raw(reg.cast()) }
}

/// Looks at a hold that stays with C.
///
/// # Safety
/// `reg` is null, or a hold that is not released while the result lives.
#[inline(always)]
unsafe fn peek(reg: *const pincache_reg_t) -> Option<ManuallyDrop<Hold>> {
    // SAFETY: this function's contract, and the copy is never dropped.
    NonNull::new(reg.cast_mut()).map(|reg| ManuallyDrop::new(unsafe { take(reg) }))
}

/// Takes a hold on a registration that covers the range, and registers one if the cache has none.
///
/// `flags` has PINCACHE_FLAG_* bits, but not both BYPASS and PERSISTENT. Each success needs one pincache_release(). A key with remote
/// rights stays valid for peers after its release: see PINCACHE_FLAG_BYPASS and pincache_revoke().
///
/// - -EINVAL: a length of 0, a range that wraps, or an unknown bit in `access` or `flags`.
///   With single_thread=on, also a miss on another thread.
/// - -E2BIG: longer than max_registration. See pincache_register_pieces().
/// - -EFAULT: the cache found that the range is not mapped.
/// - -ENOMEM, or the callback's -ENOSPC or -EAGAIN: exhausted, with nothing left to evict.
///   pincache_last_error_is_transient() tells whether releasing other holds can help.
/// - -EDEADLK: called from inside a callback of this cache, or of one that shares its budget.
/// - Any other code is a callback's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_register(
    cache: *mut pincache_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    flags: u32,
    reg: *mut *mut pincache_reg_t,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe {
        if flags == 0 && hit(cache, addr, len, access, reg) {
            return 0;
        }
        register_slowly(cache, addr, len, access, flags, reg)
    }
}

/// It has the signature of its caller, which can therefore jump to it.
///
/// # Safety
/// The header's rules.
#[cold]
#[inline(never)]
unsafe extern "C" fn register_slowly(
    cache: *mut pincache_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    flags: u32,
    reg: *mut *mut pincache_reg_t,
) -> c_int {
    // SAFETY: this function's contract.
    unsafe { acquire(cache, addr, len, access, flags, ptr::null_mut(), reg) }
}

/// Like pincache_register(), with an `argument` for the register callback. A hit ignores it, so it must
/// not change what a key is good for. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_register_with(
    cache: *mut pincache_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    flags: u32,
    argument: *mut c_void,
    reg: *mut *mut pincache_reg_t,
) -> c_int {
    // SAFETY: the header's rules.
    unsafe {
        if flags == 0 && hit(cache, addr, len, access, reg) {
            return 0;
        }
        acquire(cache, addr, len, access, flags, argument, reg)
    }
}

/// The commonest hits. It leaves bad arguments to the general call, and cannot panic.
///
/// # Safety
/// The header's rules.
#[inline(always)]
unsafe fn hit(
    cache: *mut pincache_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    reg: *mut *mut pincache_reg_t,
) -> bool {
    // SAFETY: this function's contract.
    let (Some(cache), Some(access)) = (unsafe { cache.as_ref() }, Access::from_bits(access)) else {
        return false;
    };
    if reg.is_null() || addr.is_null() {
        return false;
    }
    let hold = cache.acquire_fast(region(addr, len), plain(access));
    // SAFETY: this function's contract.
    hold.map(|hold| unsafe { reg.write(hold.into_raw().cast().as_ptr()) }).is_some()
}

/// # Safety
/// The header's rules.
#[inline(never)]
unsafe fn acquire(
    cache: *mut pincache_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    flags: u32,
    argument: *mut c_void,
    reg: *mut *mut pincache_reg_t,
) -> c_int {
    status(|| {
        // SAFETY: this function's contract.
        let (cache, out) = (unsafe { borrow(cache, "cache") }?, non_null(reg, "reg")?);
        let hold = cache.acquire(requested(addr, len)?, options(access, flags, argument)?)?;
        // SAFETY: this function's contract.
        unsafe { out.write(hold.into_raw().cast().as_ptr()) };
        Ok(())
    })
}

/// Like pincache_register(), but never registers: gives -ENOENT if the cache has nothing that fits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_find(
    cache: *mut pincache_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    reg: *mut *mut pincache_reg_t,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let cache = unsafe { borrow(cache, "cache") }?;
        let out = non_null(reg, "reg")?;
        let range = requested(addr, len)?;
        if len == 0 || range.addr().checked_add(len).is_none() {
            return Err(Failure::new(libc::EINVAL, "the range is empty or wraps"));
        }
        let hold = cache.find(range, rights(access)?);
        // SAFETY: the header's rules.
        unsafe { out.write(hold.ok_or(Failure::NOT_FOUND)?.into_raw().cast().as_ptr()) };
        Ok(())
    })
}

/// Takes another hold on the registration of `reg`, even if no new request would get it any more.
///
/// It takes no lock, and needs a pincache_release() of its own. Gives -EOVERFLOW for a registration
/// that has two million holds. In a forked child it succeeds, and like a release has no effect. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_hold(
    cache: *mut pincache_t,
    reg: *const pincache_reg_t,
    another: *mut *mut pincache_reg_t,
) -> c_int {
    status(|| {
        non_null(cache, "cache")?;
        let out = non_null(another, "another")?;
        // SAFETY: the header's rules.
        let hold = unsafe { peek(reg) }.ok_or_else(|| Failure::null("reg"))?;
        let too_many = || Failure::new(libc::EOVERFLOW, "the registration has too many holds");
        let hold = hold.try_clone().ok_or_else(too_many)?;
        // SAFETY: the header's rules.
        unsafe { out.write(hold.into_raw().cast().as_ptr()) };
        Ok(())
    })
}

/// Gives up one hold, from any thread. It may run the deregister callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_release(cache: *mut pincache_t, reg: *mut pincache_reg_t) {
    if let (false, Some(reg)) = (cache.is_null(), NonNull::new(reg)) {
        or_else((), || {
            // SAFETY: the header's rules.
            drop(unsafe { take(reg) });
            Some(())
        });
    }
}

/// Like pincache_release(), but never runs the deregister callback. What is to be deregistered counts
/// against the limits until the reaper, a miss or pincache_collect() has done that. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_release_later(cache: *mut pincache_t, reg: *mut pincache_reg_t) {
    if let (false, Some(reg)) = (cache.is_null(), NonNull::new(reg)) {
        or_else((), || {
            // SAFETY: the header's rules.
            unsafe { take(reg) }.release_later();
            Some(())
        });
    }
}

/// What the register callback stored in `*handle`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_handle(reg: *const pincache_reg_t) -> *mut c_void {
    // SAFETY: the header's rules.
    or_else(ptr::null_mut(), || Some(unsafe { peek(reg) }?.handle().0))
}

/// The start of the registered range, which may be wider than the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_reg_addr(reg: *const pincache_reg_t) -> *mut c_void {
    or_else(ptr::null_mut(), || {
        // SAFETY: the header's rules.
        Some(start_of(unsafe { peek(reg) }?.region()))
    })
}

/// The length of the registered range.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_reg_len(reg: *const pincache_reg_t) -> usize {
    // SAFETY: the header's rules.
    or_else(0, || Some(unsafe { peek(reg) }?.region().len()))
}

/// The registration's PINCACHE_ACCESS_* bits, which may be more than were asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_reg_access(reg: *const pincache_reg_t) -> u32 {
    // SAFETY: the header's rules.
    or_else(0, || Some(unsafe { peek(reg) }?.access().bits()))
}

/// 1 if a page of the registered range has been unmapped, discarded or invalidated, as far as the
/// monitor sees, or another holder has revoked the registration. Otherwise 0. Since 0.2.0.
///
/// That page need not be one that this holder asked for. A freed device allocation shows only once a
/// request, pincache_collect() or the reaper has asked about it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_reg_has_lost_pages(reg: *const pincache_reg_t) -> u32 {
    // SAFETY: the header's rules.
    or_else(0, || Some(unsafe { peek(reg) }?.has_lost_pages().into()))
}
