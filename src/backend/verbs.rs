//! RDMA memory regions, through libibverbs.
//!
//! The library is loaded at run time, so nothing is needed to build this module. It has been run on
//! Soft-RoCE, and not on a network card. Only a stand-in library has accepted a dma-buf from it.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::AsRawFd;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::{error, fmt, io};

use libloading::Library;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

use super::DmaBufExporter;
use super::explained::explained;
use crate::{Access, Constraints, Memory, Region, RegisterError, Registrar, Request};

const IBV_ACCESS_MW_BIND: c_uint = 1 << 4;
const IBV_ACCESS_ON_DEMAND: c_uint = 1 << 6;

/// Registers memory in a protection domain.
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
pub struct Verbs {
    pd: NonNull<c_void>,
    calls: &'static Calls,
    on_demand_paging: bool,
    memory_windows: bool,
    // The assertions keep `Verbs` unwind-safe. A panic in either leaves its own fields as they were.
    exporter: AssertUnwindSafe<Option<Box<dyn DmaBufExporter>>>,
    owners: AssertUnwindSafe<Vec<Box<dyn Send + Sync>>>,
}

// SAFETY: libibverbs allows any thread to use a protection domain, and several at once.
unsafe impl Send for Verbs {}
// SAFETY: as above.
unsafe impl Sync for Verbs {}

impl Verbs {
    /// Wraps an `ibv_pd *`, which stays the caller's to free, or an [`owner`](Self::owner)'s.
    ///
    /// # Errors
    /// If `pd` is null, or `libibverbs.so.1` of rdma-core 28 or later cannot be loaded.
    ///
    /// # Safety
    /// `pd` must be null or a protection domain from the shared library `libibverbs.so.1`. It must stay
    /// allocated until the cache has been closed or dropped and every registration released. Passing what
    /// keeps it allocated to [`owner`](Self::owner) sees to that.
    pub unsafe fn new(pd: *mut c_void) -> io::Result<Self> {
        let pd = NonNull::new(pd).ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidInput, "the protection domain is null")
        })?;
        let calls = Calls::get().map_err(|cause| {
            let message = format!("cannot load libibverbs (rdma-core 28 or later): {cause}");
            io::Error::new(io::ErrorKind::NotFound, message)
        })?;
        Ok(Self {
            pd,
            calls,
            on_demand_paging: false,
            memory_windows: false,
            exporter: AssertUnwindSafe(None),
            owners: AssertUnwindSafe(Vec::new()),
        })
    }

    /// Keeps `owner` until the cache has been dropped and its last region deregistered, and then drops it
    /// on whichever thread that happens.
    ///
    /// Pass whatever keeps the protection domain allocated, such as an `Arc` of your bindings' type for
    /// it. Several owners are dropped in the order given.
    #[must_use]
    pub fn owner(mut self, owner: impl Send + Sync + 'static) -> Self {
        self.owners.push(Box::new(owner));
        self
    }

    /// Registers [device memory](crate::Builder::device_memory) with `ibv_reg_dmabuf_mr`, on descriptors
    /// from `exporter`.
    ///
    /// Where that fails, or without an exporter, it takes `ibv_reg_mr`, which needs the vendor's
    /// peer-memory module.
    #[must_use]
    pub fn exporter(mut self, exporter: impl DmaBufExporter) -> Self {
        *self.exporter = Some(Box::new(exporter));
        self
    }

    /// Registers all host memory with `IBV_ACCESS_ON_DEMAND`, so that the device faults pages in and
    /// nothing is pinned. On a device that cannot, registrations fail. Off by default.
    ///
    /// Device memory is pinned all the same.
    #[must_use]
    pub fn on_demand_paging(mut self, enabled: bool) -> Self {
        self.on_demand_paging = enabled;
        self
    }

    /// Registers all memory with `IBV_ACCESS_MW_BIND`, so that windows can be bound to
    /// [its `ibv_mr`](MemoryRegion::as_ptr). Off by default.
    ///
    /// Hold the registration for as long as a window is bound, since its region cannot be deregistered.
    /// A dma-buf cannot have windows, so device memory then needs a peer-memory module.
    #[must_use]
    pub fn memory_windows(mut self, enabled: bool) -> Self {
        self.memory_windows = enabled;
        self
    }

    fn register_host(&self, region: Region, flags: c_uint) -> Result<MemoryRegion, RegisterError> {
        if !self.on_demand_paging {
            return self.reg_mr(region, flags).map_err(classify);
        }
        self.reg_mr(region, flags | IBV_ACCESS_ON_DEMAND).map_err(|errno| match errno {
            Errno::EINVAL | Errno::EOPNOTSUPP => {
                explained(errno.into(), "the device may lack on-demand paging").into()
            }
            _ => classify(errno),
        })
    }

    /// Never on demand: a dma-buf refuses that, and `ibv_reg_mr` would accept any address and leave the
    /// failure to the first transfer.
    fn register_device(
        &self,
        region: Region,
        flags: c_uint,
    ) -> Result<MemoryRegion, RegisterError> {
        let Some(exporter) = &*self.exporter else {
            return self.reg_mr(region, flags).map_err(classify);
        };
        exporter.prepare(region)?;
        // Support depends on the library, the kernel, the card, the GPU and the allocation, and each
        // refuses in its own words. So any failure leads to the other way.
        self.reg_dmabuf_mr(exporter.as_ref(), region, flags).or_else(|dma_buf| {
            self.reg_mr(region, flags)
                .map_err(|errno| BothRefused { dma_buf, peer_memory: classify(errno) }.into())
        })
    }

    fn reg_dmabuf_mr(
        &self,
        exporter: &dyn DmaBufExporter,
        region: Region,
        flags: c_uint,
    ) -> Result<MemoryRegion, RegisterError> {
        let unsupported = |why| io::Error::new(io::ErrorKind::Unsupported, why).into();
        let Some(reg_dmabuf_mr) = self.calls.reg_dmabuf_mr else {
            return Err(unsupported("libibverbs is older than rdma-core 34"));
        };
        if self.memory_windows {
            return Err(unsupported("verbs allows no memory windows on one"));
        }
        // The region takes its own reference to the dma-buf, so the descriptor is closed on return.
        let (dma_buf, offset) = exporter.export(region)?;
        let (iova, fd) = (region.addr() as u64, dma_buf.as_raw_fd());
        // SAFETY: `new`'s caller keeps the domain allocated. The kernel checks the descriptor and range.
        let mr = unsafe {
            reg_dmabuf_mr(self.pd.as_ptr(), offset, region.len(), iova, fd, flags as c_int)
        };
        NonNull::new(mr).map(MemoryRegion).ok_or_else(|| classify(Errno::last()))
    }

    fn reg_mr(&self, region: Region, flags: c_uint) -> Result<MemoryRegion, Errno> {
        let (addr, len) = (region.addr(), region.len());
        // SAFETY: `new`'s caller keeps the domain allocated. The kernel checks the range.
        let mr = unsafe {
            (self.calls.reg_mr)(self.pd.as_ptr(), addr as *mut c_void, len, addr as u64, flags)
        };
        NonNull::new(mr).map(MemoryRegion).ok_or_else(Errno::last)
    }
}

impl fmt::Debug for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verbs")
            .field("pd", &self.pd)
            .field("on_demand_paging", &self.on_demand_paging)
            .field("memory_windows", &self.memory_windows)
            .field("has_exporter", &self.exporter.is_some())
            .finish_non_exhaustive()
    }
}

impl Registrar for Verbs {
    type Handle = MemoryRegion;

    fn register(&self, request: &Request<'_>) -> Result<MemoryRegion, RegisterError> {
        let windows = if self.memory_windows { IBV_ACCESS_MW_BIND } else { 0 };
        let flags = access_flags(request.access()) | windows;
        match request.memory() {
            Memory::Host => self.register_host(request.region(), flags),
            Memory::Device(_) => self.register_device(request.region(), flags),
        }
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

    fn constraints(&self) -> Constraints {
        Constraints::new().prefault(!self.on_demand_paging)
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

/// Why device memory could be registered in neither way.
#[derive(Debug)]
struct BothRefused {
    dma_buf: RegisterError,
    peer_memory: RegisterError,
}

impl BothRefused {
    /// The refusal that decides whether to evict. Without a peer-memory module `ibv_reg_mr` always gives
    /// `EFAULT`, which must not hide that the dma-buf only lacked room.
    fn decisive(&self) -> &RegisterError {
        match self.dma_buf {
            RegisterError::Exhausted(_) => &self.dma_buf,
            RegisterError::Failed(_) => &self.peer_memory,
        }
    }
}

impl fmt::Display for BothRefused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "as a dma-buf: {}; through a peer-memory module: {}",
            self.dma_buf, self.peer_memory
        )
    }
}

impl error::Error for BothRefused {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        let (RegisterError::Exhausted(error) | RegisterError::Failed(error)) = self.decisive();
        Some(error)
    }
}

impl From<BothRefused> for RegisterError {
    fn from(both: BothRefused) -> Self {
        match both.decisive() {
            Self::Exhausted(error) => Self::Exhausted(io::Error::new(error.kind(), both)),
            Self::Failed(error) => Self::Failed(io::Error::new(error.kind(), both)),
        }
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
    /// not be deregistered or reregistered. For a dma-buf its `addr` is an offset, and not the address.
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

type RegDmabufMr = unsafe extern "C" fn(*mut c_void, u64, usize, u64, c_int, c_int) -> *mut IbvMr;

struct Calls {
    reg_mr: unsafe extern "C" fn(*mut c_void, *mut c_void, usize, u64, c_uint) -> *mut IbvMr,
    reg_dmabuf_mr: Option<RegDmabufMr>,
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
                reg_dmabuf_mr: library.get(b"ibv_reg_dmabuf_mr\0").ok().map(|call| *call),
                dereg_mr: *library.get(b"ibv_dereg_mr\0")?,
                _library: library,
            }
        };
        Ok(LOADED.get_or_init(|| calls))
    }
}
