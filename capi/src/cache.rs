//! A cache's life, and the calls that take registrations out of it.

use std::ffi::{c_int, c_void};
use std::ops::Deref;

use pincache::{Cache, ErrorKind};

use crate::backend::{Callbacks, pincache_deregister_fn, pincache_register_fn};
use crate::boundary::{Failure, allocating, borrow, non_null, or_else, region, status};
use crate::config::{builder_of, pincache_config_t};

pub struct CacheObject(Cache<Callbacks>);

/// A registration cache.
pub type pincache_t = CacheObject;

impl Deref for CacheObject {
    type Target = Cache<Callbacks>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// Creates a cache that registers with `reg` and deregisters with `dereg`, passing both `context`.
///
/// `config` and `context` may be NULL; no configuration means the defaults. Gives -EINVAL for
/// contradictory settings or a bad PINCACHE_* variable, and -ENOTSUP if the monitor that was asked
/// for by name cannot work in this process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_create(
    config: *const pincache_config_t,
    reg: pincache_register_fn,
    dereg: pincache_deregister_fn,
    context: *mut c_void,
    cache: *mut *mut pincache_t,
) -> c_int {
    status(|| {
        let out = non_null(cache, "cache")?;
        // SAFETY: the header's rules; the callbacks are dropped with the cache.
        let (config, callbacks) =
            unsafe { (config.as_ref(), Callbacks::new(reg, dereg, context)?) };
        let builder = builder_of(config);
        // The box comes first, so that no monitor is started when memory has already run out.
        let place = allocating(Box::new_uninit)?;
        let cache = Box::write(place, CacheObject(allocating(|| builder.build(callbacks))??));
        // SAFETY: the header's rules.
        unsafe { out.write(Box::into_raw(cache)) };
        Ok(())
    })
}

/// Deregisters everything and frees the cache. No callback runs after it returns.
///
/// No other call on this cache may be in progress or follow, pincache_invalidate() included: stop
/// your hook from reaching the cache first.
///
/// -EIO means that the cache is gone, but `dereg` failed at some time in its life. After any other
/// failure the cache is as it was: -EBUSY while a registration is held or a request is
/// pending, -EDEADLK inside a callback. Prefetches are no obstacle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_destroy(cache: *mut pincache_t) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let closed = unsafe { borrow(cache, "cache") }?.close();
        let failure = closed.as_ref().err().map(|error| error.kind());
        if matches!(failure, None | Some(ErrorKind::Deregistration)) {
            // SAFETY: it came from `pincache_create`, and no call is in progress or will follow.
            drop(unsafe { Box::from_raw(cache) });
        }
        Ok(closed?)
    })
}

/// Reports that the pages of a range are about to go, so that no later request gets their keys.
///
/// Holders keep their registrations until they release them. This call does not allocate, lock,
/// wait or run a callback, so it is safe in a signal handler and inside free(). With
/// monitor=external it is how the cache learns of every unmap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_invalidate(
    cache: *mut pincache_t,
    addr: *mut c_void,
    len: usize,
) {
    // SAFETY: the header's rules.
    let cache = unsafe { cache.as_ref() };
    or_else((), || cache.map(|cache| cache.invalidate(region(addr, len))));
}

/// Deregisters the least recently used idle registration of the cache's budget, or gives -ENOENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_evict_one(cache: *mut pincache_t) -> c_int {
    status(|| {
        // SAFETY: the header's rules.
        let evicted = unsafe { borrow(cache, "cache") }?.evict_one();
        evicted.then_some(()).ok_or(Failure::NOT_FOUND)
    })
}

/// Deregisters everything that is not held, and returns how many registrations that was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_flush(cache: *mut pincache_t) -> usize {
    // SAFETY: the header's rules.
    or_else(0, || Some(unsafe { cache.as_ref() }?.flush()))
}

/// Deregisters what was invalidated and is not held, and returns how many registrations that was.
///
/// That includes device allocations which have been freed. The reaper does this too, a little later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_collect(cache: *mut pincache_t) -> usize {
    // SAFETY: the header's rules.
    or_else(0, || Some(unsafe { cache.as_ref() }?.collect()))
}
