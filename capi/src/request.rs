//! The terms of a request, as C states them.

use std::ffi::c_void;

use pincache::{Access, Mode, Options};

use crate::boundary::{Failure, rights};

/// Register just these pages (and any that `alignment` adds) and rights, share them with nobody, and
/// deregister on release.
pub const PINCACHE_FLAG_BYPASS: u32 = 1;
/// Register anew, let other requests share it while it is held, and deregister at the last release.
pub const PINCACHE_FLAG_PERSISTENT: u32 = 2;
/// A key to just these bytes with just these rights, so that a device refuses a peer's overrun.
/// Only a registration of the very same hits. Since 0.2.0.
pub const PINCACHE_FLAG_EXACT: u32 = 4;
/// Cache this range even if it is shared or backed by a file, and serve every request inside it. The caller
/// promises that nobody truncates the file or punches holes in it, or calls pincache_invalidate() then.
/// Since 0.2.0.
pub const PINCACHE_FLAG_VOUCH: u32 = 8;
/// Wait for other holds to be released, where the request would fail with a transient lack of room. That
/// is for ever if only this thread could release them, so a progress thread uses it with pincache_begin().
/// Since 0.2.0.
pub const PINCACHE_FLAG_WAIT_FOR_ROOM: u32 = 16;

#[inline(always)]
pub(crate) fn plain(access: Access) -> Options {
    // SAFETY: a C caller answers for its memory, and for the rights that it grants to it.
    unsafe { Options::new(access).allow_remote() }
}

#[inline(always)]
pub(crate) fn options(access: u32, flags: u32, argument: *mut c_void) -> Result<Options, Failure> {
    let mut options = plain(rights(access)?).argument(argument.expose_provenance());
    if flags & PINCACHE_FLAG_EXACT != 0 {
        options = options.exact();
    }
    if flags & PINCACHE_FLAG_VOUCH != 0 {
        options = options.vouch();
    }
    if flags & PINCACHE_FLAG_WAIT_FOR_ROOM != 0 {
        options = options.wait_for_room();
    }
    match flags & !(PINCACHE_FLAG_EXACT | PINCACHE_FLAG_VOUCH | PINCACHE_FLAG_WAIT_FOR_ROOM) {
        0 => Ok(options),
        PINCACHE_FLAG_BYPASS => Ok(options.mode(Mode::Bypass)),
        PINCACHE_FLAG_PERSISTENT => Ok(options.mode(Mode::Persistent)),
        _ => Err(Failure::bad_bits("flags", flags)),
    }
}
