//! Why a request would miss.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use pincache::MissReason;

use crate::boundary::{allocating, borrow, non_null, requested, status, write_text};
use crate::cache::pincache_t;
use crate::request::options;

/// It would hit. Later versions may add reasons. All are since 0.2.0.
pub const PINCACHE_MISS_NONE: u32 = 0;
/// No registration has covered the range, as far as the cache remembers.
pub const PINCACHE_MISS_FIRST_USE: u32 = 1;
/// One that covered it was evicted, or found no room because all others were held.
pub const PINCACHE_MISS_EVICTED: u32 = 2;
/// One that covered it lost its pages, or was invalidated or revoked.
pub const PINCACHE_MISS_REPLACED: u32 = 3;
/// One covers it, but with other access bits.
pub const PINCACHE_MISS_MORE_RIGHTS: u32 = 4;
/// The memory is shared or backed by a file: see PINCACHE_FLAG_VOUCH.
pub const PINCACHE_MISS_SHARED_MAPPING: u32 = 5;
/// No monitor can tell when its pages are replaced.
pub const PINCACHE_MISS_UNWATCHABLE: u32 = 6;
/// It would exceed a limit all by itself.
pub const PINCACHE_MISS_TOO_LARGE: u32 = 7;
/// A flag, or leave_pinned=off, asks for a miss.
pub const PINCACHE_MISS_BYPASS: u32 = 8;

const _: () = assert!(MissReason::FirstUse as u32 == PINCACHE_MISS_FIRST_USE);
const _: () = assert!(MissReason::Bypass as u32 == PINCACHE_MISS_BYPASS);

/// Tells whether pincache_register() would hit just now: `*reason` gets one of PINCACHE_MISS_*. `text`, unless it
/// is NULL, gets as much as fits in `size` bytes of why and what to change, and a null byte. 1,024 are enough.
///
/// It registers nothing and counts nothing. It fails where that call would without trying. Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_explain(
    cache: *const pincache_t,
    addr: *mut c_void,
    len: usize,
    access: u32,
    flags: u32,
    reason: *mut u32,
    text: *mut c_char,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let (cache, out) = (unsafe { borrow(cache, "cache") }?, non_null(reason, "reason")?);
        let (region, options) = (requested(addr, len)?, options(access, flags, ptr::null_mut())?);
        let explanation = allocating(|| cache.explain(region, options))??;
        // SAFETY: the header's rules, and the caller gave the size of its buffer.
        unsafe {
            out.write(explanation.miss().map_or(PINCACHE_MISS_NONE, |reason| reason as u32));
            write_text(explanation, text, size);
        }
        Ok(())
    })
}
