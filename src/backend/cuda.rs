//! Tells CUDA device allocations apart and exports them, by asking the driver.
//!
//! The driver is loaded at run time, so nothing of CUDA is needed to build.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, ptr};

use libloading::Library;

use super::DmaBufExporter;
use crate::{Allocation, DeviceMemory, Region, os};

// From cuda.h. Its enums are plain integers here, because a newer driver may return new values.
type Status = c_uint;
type Attribute = c_uint;
type CUdeviceptr = u64;
type CUdevice = c_int;
type CUcontext = *mut c_void;

const CUDA_SUCCESS: Status = 0;
const CUDA_ERROR_OUT_OF_MEMORY: Status = 2;
const CUDA_ERROR_NOT_SUPPORTED: Status = 801;
const CU_MEMORYTYPE_DEVICE: c_uint = 2;
const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: Attribute = 124;
const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_uint = 1;
const CU_POINTER_ATTRIBUTE_CONTEXT: Attribute = 1;
const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: Attribute = 2;
const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: Attribute = 6;
const CU_POINTER_ATTRIBUTE_BUFFER_ID: Attribute = 7;
const CU_POINTER_ATTRIBUTE_IS_MANAGED: Attribute = 8;
const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: Attribute = 9;
const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: Attribute = 11;
const CU_POINTER_ATTRIBUTE_RANGE_SIZE: Attribute = 12;
const CU_POINTER_ATTRIBUTE_MAPPING_SIZE: Attribute = 18;
const CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: Attribute = 19;

type Init = unsafe extern "C" fn(c_uint) -> Status;
type DriverGetVersion = unsafe extern "C" fn(*mut c_int) -> Status;
type GetErrorName = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
type PointerGetAttributes =
    unsafe extern "C" fn(c_uint, *mut Attribute, *mut *mut c_void, CUdeviceptr) -> Status;
type GetHandleForAddressRange =
    unsafe extern "C" fn(*mut c_void, CUdeviceptr, usize, c_uint, u64) -> Status;

/// The first driver that reports the mapping around a pointer: CUDA 11.7.
const OLDEST_DRIVER: c_int = 11_070;

/// [`DeviceMemory`] and [`DmaBufExporter`] for CUDA. It works on any thread, with or without a current
/// context, and leaves that as it was.
///
/// Page-locked host memory counts as host memory. Managed memory is refused, because its pages
/// migrate while its buffer id stays the same.
///
/// ```no_run
/// use pincache::{Cache, backend::cuda::Cuda};
///
/// let builder = match Cuda::new() {
///     Ok(cuda) => Cache::builder().device_memory(cuda),
///     Err(_) => Cache::builder(), // No GPU here, so all memory is the host's.
/// };
/// ```
#[derive(Debug)]
pub struct Cuda {
    get_error_name: GetErrorName,
    pointer_get_attributes: PointerGetAttributes,
    /// The error says what the driver lacks. Queries work without these.
    export_calls: Result<ExportCalls, String>,
}

#[derive(Debug)]
struct ExportCalls {
    device_get: unsafe extern "C" fn(*mut CUdevice, c_int) -> Status,
    device_get_attribute: unsafe extern "C" fn(*mut c_int, Attribute, CUdevice) -> Status,
    primary_ctx_retain: unsafe extern "C" fn(*mut CUcontext, CUdevice) -> Status,
    primary_ctx_release: unsafe extern "C" fn(CUdevice) -> Status,
    ctx_get_device: unsafe extern "C" fn(*mut CUdevice) -> Status,
    ctx_push_current: unsafe extern "C" fn(CUcontext) -> Status,
    ctx_pop_current: unsafe extern "C" fn(*mut CUcontext) -> Status,
    pointer_set_attribute: unsafe extern "C" fn(*const c_void, Attribute, CUdeviceptr) -> Status,
    /// A peer-memory module needs only the others.
    get_handle_for_address_range: Option<GetHandleForAddressRange>,
}

/// What the driver says about a pointer. All zero for one that it does not know.
#[derive(Default)]
struct Pointer {
    memory_type: c_uint,
    /// Documented only as a boolean, so there is room for any width.
    is_managed: u64,
    buffer_id: u64,
    device: c_int,
    range_start: CUdeviceptr,
    range_size: usize,
    mapping_start: CUdeviceptr,
    mapping_size: usize,
}

impl Cuda {
    /// Loads and initialises the CUDA driver.
    ///
    /// # Errors
    /// If there is no driver, if it is older than CUDA 11.7, or if it fails to start, as it does
    /// with no GPU.
    pub fn new() -> io::Result<Self> {
        let driver = Driver::load()?;
        // SAFETY: each type is that of the function's declaration in cuda.h.
        let (cuda, init, get_version) = unsafe {
            let cuda = Self {
                get_error_name: driver.function("cuGetErrorName")?,
                pointer_get_attributes: driver.function("cuPointerGetAttributes")?,
                export_calls: driver.export_calls().map_err(|error| error.to_string()),
            };
            (
                cuda,
                driver.function::<Init>("cuInit")?,
                driver.function::<DriverGetVersion>("cuDriverGetVersion")?,
            )
        };

        let mut version = 0;
        // SAFETY: the call writes one int.
        cuda.check("cuDriverGetVersion", unsafe { get_version(&raw mut version) })?;
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(unsupported(format!(
                "the driver is for CUDA {major}.{minor}, and 11.7 is needed"
            )));
        }
        // SAFETY: cuInit may be called any number of times, and its flags must be 0.
        cuda.check("cuInit", unsafe { init(0) })?;
        Ok(cuda)
    }

    /// Asks for everything in one call, so that the answers describe the same allocation.
    fn describe(&self, addr: usize) -> io::Result<Pointer> {
        let mut pointer = Pointer::default();
        let query: [(Attribute, *mut c_void); 8] = [
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut pointer.memory_type).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut pointer.is_managed).cast()),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut pointer.buffer_id).cast()),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut pointer.device).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (&raw mut pointer.range_start).cast()),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut pointer.range_size).cast()),
            (CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, (&raw mut pointer.mapping_start).cast()),
            (CU_POINTER_ATTRIBUTE_MAPPING_SIZE, (&raw mut pointer.mapping_size).cast()),
        ];
        // SAFETY: each field has room for its attribute.
        unsafe { self.query(addr, query) }?;
        Ok(pointer)
    }

    /// # Safety
    /// Each pointer must have room for its attribute's value.
    unsafe fn query<const N: usize>(
        &self,
        addr: usize,
        query: [(Attribute, *mut c_void); N],
    ) -> io::Result<()> {
        let (mut attributes, mut answers) = (query.map(|pair| pair.0), query.map(|pair| pair.1));
        // SAFETY: both arrays have the given length, and the caller's promise.
        let status = unsafe {
            (self.pointer_get_attributes)(
                query.len() as c_uint,
                attributes.as_mut_ptr(),
                answers.as_mut_ptr(),
                addr as CUdeviceptr,
            )
        };
        self.check("cuPointerGetAttributes", status)
    }

    /// Runs `work` on the device allocation at `addr`, with a context of its device current.
    fn in_context_of<T>(
        &self,
        addr: usize,
        work: impl FnOnce(&ExportCalls, CUdevice, Allocation) -> io::Result<T>,
    ) -> io::Result<T> {
        let calls = self.export_calls.as_ref().map_err(|lack| unsupported(lack.clone()))?;
        let allocation = self.allocation_at(addr)?.ok_or_else(|| {
            let message = format!("{addr:#x} is not CUDA device memory");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })?;
        let (mut device, mut current_device) = (0, 0);
        let mut context: CUcontext = ptr::null_mut();
        // SAFETY: each call writes one value of the type that it is given room for.
        let thread_is_on_device = unsafe {
            let ordinal = allocation.device() as c_int;
            self.check("cuDeviceGet", (calls.device_get)(&raw mut device, ordinal))?;
            self.query(addr, [(CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut context).cast())])?;
            (calls.ctx_get_device)(&raw mut current_device) == CUDA_SUCCESS
                && current_device == device
        };
        let work = || work(calls, device, allocation);
        if !context.is_null() {
            return self.with_current(calls, context, work);
        }
        // Memory from `cuMemMap` or a pool has no context. The primary one is the last resort, since
        // retaining it creates it for a program that uses only contexts of its own.
        if thread_is_on_device {
            return work();
        }
        // SAFETY: the call writes one context.
        let status = unsafe { (calls.primary_ctx_retain)(&raw mut context, device) };
        self.check("cuDevicePrimaryCtxRetain", status)?;
        let result = self.with_current(calls, context, work);
        // SAFETY: it was retained above.
        unsafe { (calls.primary_ctx_release)(device) };
        result
    }

    fn with_current<T>(
        &self,
        calls: &ExportCalls,
        mut context: CUcontext,
        work: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        // SAFETY: the context is retained, or lives as long as the memory that is being registered.
        self.check("cuCtxPushCurrent", unsafe { (calls.ctx_push_current)(context) })?;
        let result = work();
        // SAFETY: the call writes one context.
        self.check("cuCtxPopCurrent", unsafe { (calls.ctx_pop_current)(&raw mut context) })?;
        result
    }

    fn check(&self, call: &str, status: Status) -> io::Result<()> {
        if status == CUDA_SUCCESS {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: the call writes a pointer to a static string, or null for a code that it does not know.
        let name = unsafe {
            (self.get_error_name)(status, &raw mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let kind = match status {
            CUDA_ERROR_OUT_OF_MEMORY => io::ErrorKind::OutOfMemory,
            CUDA_ERROR_NOT_SUPPORTED => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        Err(io::Error::new(
            kind,
            format!("{call} failed with {} ({status})", name.to_string_lossy()),
        ))
    }
}

impl DeviceMemory for Cuda {
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>> {
        let pointer = self.describe(addr)?;
        if pointer.is_managed != 0 {
            return Err(unsupported(format!(
                "{addr:#x} is CUDA managed memory, whose pages migrate"
            )));
        }
        if pointer.memory_type != CU_MEMORYTYPE_DEVICE {
            return Ok(None);
        }
        match (pointer.region_around(addr), u32::try_from(pointer.device)) {
            (Some(region), Ok(device)) => {
                Ok(Some(Allocation::new(region, pointer.buffer_id, device)))
            }
            _ => Err(io::Error::other(format!(
                "the CUDA driver reports no allocation around {addr:#x}"
            ))),
        }
    }
}

impl DmaBufExporter for Cuda {
    /// Sets `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS` on each allocation, so that a synchronous copy has ended
    /// when it returns. Memory from `cuMemMap` cannot have the attribute, and goes without.
    fn prepare(&self, region: Region) -> io::Result<()> {
        let mut addr = region.addr();
        while addr < region.end() {
            addr = self.in_context_of(addr, |calls, _, allocation| {
                let (enabled, start): (c_uint, _) = (1, allocation.region().addr() as CUdeviceptr);
                // SAFETY: this attribute's value is one unsigned int.
                let status = unsafe {
                    let value = (&raw const enabled).cast();
                    (calls.pointer_set_attribute)(value, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, start)
                };
                // The substitute, `CU_CTX_SYNC_MEMOPS`, is for the program to set. It affects a whole
                // context, and setting it beside other threads' calls can deadlock.
                if status != CUDA_ERROR_NOT_SUPPORTED {
                    self.check("cuPointerSetAttribute", status)?;
                }
                Ok(allocation.region().end())
            })?;
        }
        Ok(())
    }

    /// Exports the host pages that `region` touches. They may lie across mappings of one reserved range.
    fn export(&self, region: Region) -> io::Result<(OwnedFd, u64)> {
        let pages = region.whole_pages(os::page_size()).filter(|_| !region.is_empty());
        let pages = pages.ok_or_else(|| {
            let message = format!("cannot export {region}: the range is empty or wraps around");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })?;
        self.in_context_of(region.addr(), |calls, device, allocation| {
            let get_handle = calls.get_handle_for_address_range.ok_or_else(|| {
                unsupported("the CUDA driver has no cuMemGetHandleForAddressRange".into())
            })?;
            let mut supported = 0;
            // SAFETY: the call writes one int.
            self.check("cuDeviceGetAttribute", unsafe {
                let attribute = CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
                (calls.device_get_attribute)(&raw mut supported, attribute, device)
            })?;
            if supported == 0 {
                let ordinal = allocation.device();
                return Err(unsupported(format!("CUDA device {ordinal} cannot export a dma-buf")));
            }

            let mut fd: c_int = -1;
            // SAFETY: a handle of this type is one int.
            self.check("cuMemGetHandleForAddressRange", unsafe {
                let (start, kind) =
                    (pages.addr() as CUdeviceptr, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
                get_handle((&raw mut fd).cast(), start, pages.len(), kind, 0)
            })?;
            // SAFETY: the call has opened the descriptor for its caller.
            Ok((unsafe { OwnedFd::from_raw_fd(fd) }, (region.addr() - pages.addr()) as u64))
        })
    }
}

impl Pointer {
    /// The memory that the buffer id speaks for. A `cuMemAlloc` range can share its mapping with
    /// others, and a `cuMemAddressReserve` range can hold many mappings, so it is the overlap of the two.
    fn region_around(&self, addr: usize) -> Option<Region> {
        let (mut start, mut end) =
            (self.range_start as usize, (self.range_start as usize).checked_add(self.range_size)?);
        if self.mapping_size != 0 {
            start = start.max(self.mapping_start as usize);
            end = end.min((self.mapping_start as usize).checked_add(self.mapping_size)?);
        }
        (start..end).contains(&addr).then(|| Region::new(start, end - start))
    }
}

/// Never unloaded: the driver starts threads, and its functions are kept as plain pointers.
struct Driver(ManuallyDrop<Library>);

impl Driver {
    fn load() -> io::Result<Self> {
        ["libcuda.so", "libcuda.so.1"]
            .into_iter()
            // SAFETY: loading the driver runs only its own initialisers.
            .find_map(|name| unsafe { Library::new(name) }.ok())
            .map(|library| Self(ManuallyDrop::new(library)))
            .ok_or_else(|| {
                io::Error::new(io::ErrorKind::NotFound, "cannot load the CUDA driver, libcuda.so.1")
            })
    }

    fn export_calls(&self) -> io::Result<ExportCalls> {
        // SAFETY: each field's type is that of the function's declaration in cuda.h.
        unsafe {
            Ok(ExportCalls {
                device_get: self.function("cuDeviceGet")?,
                device_get_attribute: self.function("cuDeviceGetAttribute")?,
                primary_ctx_retain: self.function("cuDevicePrimaryCtxRetain")?,
                primary_ctx_release: self.function("cuDevicePrimaryCtxRelease_v2")?,
                ctx_get_device: self.function("cuCtxGetDevice")?,
                ctx_push_current: self.function("cuCtxPushCurrent_v2")?,
                ctx_pop_current: self.function("cuCtxPopCurrent_v2")?,
                pointer_set_attribute: self.function("cuPointerSetAttribute")?,
                get_handle_for_address_range: self.function("cuMemGetHandleForAddressRange").ok(),
            })
        }
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> io::Result<F> {
        // SAFETY: the caller's promise.
        let symbol = unsafe { self.0.get::<F>(name.as_bytes()) };
        symbol
            .map(|function| *function)
            .map_err(|_| unsupported(format!("the CUDA driver has no {name}")))
    }
}

fn unsupported(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, message)
}
