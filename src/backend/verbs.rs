//! RDMA memory regions, through libibverbs.
//!
//! The library is loaded at run time, so nothing is needed to build this module. It has been run on
//! Soft-RoCE, and not on a network card.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::{fmt, io};

use libloading::Library;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

use crate::{Access, RegisterError, Registrar, Request};

/// Registers memory in a protection domain that the caller owns.
///
/// Rights and [`Access::RELAXED_ORDERING`] become the flags of the same names. Remote write and remote
/// atomic rights bring local write with them, as verbs demands. Peers address a region by its virtual
/// address.
///
/// ```no_run
/// use pincache::backend::verbs::Verbs;
/// use pincache::{Access, Cache};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let pd = std::ptr::null_mut();
/// # fn post_send(_: &[u8], _lkey: u32) {}
/// // SAFETY: `pd` came from `ibv_alloc_pd`, and is freed only after the cache is closed.
/// let cache = Cache::builder().build(unsafe { Verbs::new(pd) }?)?;
///
/// let message = vec![7; 1 << 20];
/// let registration = cache.register(&message, Access::LOCAL_READ)?;
/// post_send(&message, registration.handle().lkey());
/// drop(registration); // once the send has completed
///
/// cache.close()?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Verbs {
    pd: NonNull<c_void>,
    calls: &'static Calls,
}

// SAFETY: libibverbs allows any thread to use a protection domain, and several at once.
unsafe impl Send for Verbs {}
// SAFETY: as above.
unsafe impl Sync for Verbs {}

impl Verbs {
    /// Wraps an `ibv_pd *`, which stays the caller's to free.
    ///
    /// # Errors
    /// If `pd` is null, or `libibverbs.so.1` of rdma-core 28 or later cannot be loaded.
    ///
    /// # Safety
    /// `pd` must be null or a protection domain from the shared library `libibverbs.so.1`. It must stay
    /// allocated until the cache has been closed or dropped and every registration released.
    pub unsafe fn new(pd: *mut c_void) -> io::Result<Self> {
        let pd = NonNull::new(pd).ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidInput, "the protection domain is null")
        })?;
        let calls = Calls::get().map_err(|cause| {
            let message = format!("cannot load libibverbs (rdma-core 28 or later): {cause}");
            io::Error::new(io::ErrorKind::NotFound, message)
        })?;
        Ok(Self { pd, calls })
    }
}

impl Registrar for Verbs {
    type Handle = MemoryRegion;

    fn register(&self, request: &Request<'_>) -> Result<MemoryRegion, RegisterError> {
        let (addr, len) = (request.region().addr(), request.region().len());
        let flags = access_flags(request.access());
        // SAFETY: `new`'s caller keeps the domain allocated. The kernel checks the range.
        let mr = unsafe {
            (self.calls.reg_mr)(self.pd.as_ptr(), addr as *mut c_void, len, addr as u64, flags)
        };
        NonNull::new(mr).map(MemoryRegion).ok_or_else(|| classify(Errno::last()))
    }

    fn deregister(&self, region: MemoryRegion) -> io::Result<()> {
        // SAFETY: the region came from `register`, and giving it up here is the only way to end it.
        match unsafe { (self.calls.dereg_mr)(region.0.as_ptr()) } {
            0 => Ok(()),
            // The documented result is an errno value, but some providers give -1 and set errno.
            -1 => Err(io::Error::last_os_error()),
            errno => Err(io::Error::from_raw_os_error(errno.abs())),
        }
    }
}

/// `Access` uses libibverbs' own bits.
fn access_flags(access: Access) -> c_uint {
    if access.contains(Access::REMOTE_WRITE) || access.contains(Access::REMOTE_ATOMIC) {
        (access | Access::LOCAL_WRITE).bits()
    } else {
        access.bits()
    }
}

fn classify(errno: Errno) -> RegisterError {
    // The kernel reports a memlock limit of 0 as a lack of permission, and any other as ENOMEM.
    if errno == Errno::EPERM && matches!(getrlimit(Resource::RLIMIT_MEMLOCK), Ok((0, _))) {
        RegisterError::Exhausted(errno.into())
    } else {
        io::Error::from(errno).into()
    }
}

/// The keys of a registered range.
pub struct MemoryRegion(NonNull<IbvMr>);

// SAFETY: an `ibv_mr` does not change after it is made, and any thread may deregister it.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// The key for this side's work requests.
    pub fn lkey(&self) -> u32 {
        self.fields().lkey
    }

    /// The key for a peer's RDMA operations. It keeps working after the registration is released, for
    /// as long as the cache keeps the entry.
    pub fn rkey(&self) -> u32 {
        self.fields().rkey
    }

    /// The `ibv_mr *`, for calls that take one. It is valid while the registration is held, and must
    /// not be deregistered or reregistered.
    pub fn as_ptr(&self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    fn fields(&self) -> &IbvMr {
        // SAFETY: the `ibv_mr` lives until `deregister` consumes `self`.
        unsafe { self.0.as_ref() }
    }
}

impl fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryRegion")
            .field("lkey", &self.lkey())
            .field("rkey", &self.rkey())
            .finish()
    }
}

/// `struct ibv_mr`. `tests/verbs.rs` reads one that was compiled from the real header.
#[repr(C)]
struct IbvMr {
    context: *mut c_void,
    pd: *mut c_void,
    addr: *mut c_void,
    length: usize,
    handle: u32,
    lkey: u32,
    rkey: u32,
}

#[derive(Debug)]
struct Calls {
    reg_mr: unsafe extern "C" fn(*mut c_void, *mut c_void, usize, u64, c_uint) -> *mut IbvMr,
    dereg_mr: unsafe extern "C" fn(*mut IbvMr) -> c_int,
    _library: Library,
}

impl Calls {
    fn get() -> Result<&'static Self, libloading::Error> {
        static LOADED: OnceLock<Calls> = OnceLock::new();
        if let Some(calls) = LOADED.get() {
            return Ok(calls);
        }
        // SAFETY: libibverbs is safe to load at any time, and the types are those of its header.
        let calls = unsafe {
            let library = Library::new("libibverbs.so.1")?;
            Self {
                // The header's `ibv_reg_mr` calls this too for relaxed ordering, which it drops
                // where the kernel lacks it.
                reg_mr: *library.get(b"ibv_reg_mr_iova2\0")?,
                dereg_mr: *library.get(b"ibv_dereg_mr\0")?,
                _library: library,
            }
        };
        Ok(LOADED.get_or_init(|| calls))
    }
}
