//! The caller's two callbacks, as a `Registrar`.

use std::ffi::{c_int, c_void};
use std::{io, ptr};

use pincache::{RegisterError, Registrar, Request};

use crate::boundary::{Failure, Foreign, callback_result, start_of};
use crate::device::kind_and_device;

/// What to register. Only the library fills one in, so later versions may add fields at the end.
#[repr(C)]
pub struct pincache_request {
    /// With `len`: whole pages, or device allocations or a part of them. It is the caller's own bytes
    /// for PINCACHE_FLAG_EXACT, and where only whole pages would be too long.
    pub addr: *mut c_void,
    pub len: usize,
    /// PINCACHE_ACCESS_* bits.
    pub access: u32,
    /// PINCACHE_MEMORY_HOST or PINCACHE_MEMORY_DEVICE.
    pub memory: u32,
    /// The device's ordinal, or 0 for host memory.
    pub device: u32,
    /// That of the request that missed, or NULL. Since 0.2.0.
    pub argument: *mut c_void,
}

pub type pincache_request_t = pincache_request;

/// Registers a range and stores any pointer-sized value in `*handle`. Returns 0 or a negative errno.
///
/// -ENOMEM, -ENOSPC and -EAGAIN mean "exhausted": the cache evicts and calls again. Any other
/// failure goes back to the caller of pincache_register() as it is.
pub type pincache_register_fn = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        request: *const pincache_request_t,
        handle: *mut *mut c_void,
    ) -> c_int,
>;

/// Undoes one registration. It is called exactly once for each, even if it fails.
pub type pincache_deregister_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, handle: *mut c_void) -> c_int>;

pub struct Callbacks {
    register:
        unsafe extern "C" fn(*mut c_void, *const pincache_request_t, *mut *mut c_void) -> c_int,
    deregister: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
    context: Foreign,
}

impl Callbacks {
    /// # Safety
    /// The callbacks may be called with `context` for as long as the result lives.
    pub(crate) unsafe fn new(
        register: pincache_register_fn,
        deregister: pincache_deregister_fn,
        context: *mut c_void,
    ) -> Result<Self, Failure> {
        Ok(Self {
            register: register.ok_or_else(|| Failure::null("reg"))?,
            deregister: deregister.ok_or_else(|| Failure::null("dereg"))?,
            context: Foreign(context),
        })
    }
}

impl Registrar for Callbacks {
    type Handle = Foreign;

    fn register(&self, request: &Request<'_>) -> Result<Foreign, RegisterError> {
        let (memory, device) = kind_and_device(request.memory());
        let request = pincache_request {
            addr: start_of(request.region()),
            len: request.region().len(),
            access: request.access().bits(),
            memory,
            device,
            argument: ptr::with_exposed_provenance_mut(request.argument()),
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the contract of `new`; both pointers outlive the call.
        callback_result(unsafe { (self.register)(self.context.0, &request, &mut handle) })?;
        Ok(Foreign(handle))
    }

    fn deregister(&self, handle: Foreign) -> io::Result<()> {
        // SAFETY: the contract of `new`; the handle came from `register`.
        callback_result(unsafe { (self.deregister)(self.context.0, handle.0) })
    }
}
