//! Retiring one registration, and learning when its key is gone.

use std::ffi::c_int;

use pincache::Revocation;

use crate::boundary::{Failure, allocating, borrow, non_null, or_else, status, timeout};
use crate::cache::pincache_t;
use crate::notifier::Notifier;
use crate::registration::{pincache_reg_t, take};

pub struct pincache_revocation {
    notifier: Option<Notifier>,
    revocation: Revocation,
}

/// Tells when a revoked registration has been deregistered. It may outlive its cache.
pub type pincache_revocation_t = pincache_revocation;

/// Releases the hold `reg`, and retires its registration so that no later request gets it.
///
/// Other holders keep it until they release it. Other registrations of the same memory are not
/// affected. On failure `reg` is still held. It may run the deregister callback, unless you keep a second
/// hold and then give that to pincache_release_later().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_revoke(
    cache: *mut pincache_t,
    reg: *mut pincache_reg_t,
    revocation: *mut *mut pincache_revocation_t,
) -> c_int {
    status(|| {
        non_null(cache, "cache")?;
        let reg = non_null(reg, "reg")?;
        let out = non_null(revocation, "revocation")?;
        // It comes first, since revoking cannot be undone.
        let place = allocating(Box::new_uninit)?;
        // SAFETY: the header's rules.
        let revocation = unsafe { take(reg) }.revoke();
        let revocation = Box::write(place, pincache_revocation { notifier: None, revocation });
        // SAFETY: the header's rules.
        unsafe { out.write(Box::into_raw(revocation)) };
        Ok(())
    })
}

/// Waits until the deregister callback has returned for the revoked registration.
///
/// A `timeout_ms` of 0 polls, and a negative one waits without limit. Gives -ETIMEDOUT while the key
/// still exists, and -EIO if the callback failed, in which case the key may still work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_revocation_wait(
    revocation: *const pincache_revocation_t,
    timeout_ms: c_int,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let revocation = &unsafe { borrow(revocation, "revocation") }?.revocation;
        let outcome = revocation.wait_timeout(timeout(timeout_ms));
        let timed_out = || Failure::new(libc::ETIMEDOUT, "the revoked key still exists");
        Ok(outcome.ok_or_else(timed_out)??)
    })
}

/// Like pincache_pending_notify(), for the end of a revocation. No other thread may use it meanwhile.
/// Since 0.2.0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_revocation_notify(
    revocation: *mut pincache_revocation_t,
    fd: c_int,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules, and no other thread uses it.
        let it = unsafe { non_null(revocation, "revocation")?.as_mut() };
        it.notifier = Some(Notifier::watch(&mut it.revocation, fd)?.0);
        Ok(())
    })
}

/// Frees a revocation, finished or not. The registration stays retired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_revocation_free(revocation: *mut pincache_revocation_t) {
    or_else((), || {
        // SAFETY: by the header's rules it came from `pincache_revoke` and is freed once.
        (!revocation.is_null()).then(|| drop(unsafe { Box::from_raw(revocation) }))
    });
}
