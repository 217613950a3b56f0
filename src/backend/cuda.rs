//! Tells CUDA device allocations apart, by asking the driver.
//!
//! The driver is loaded at run time, so nothing of CUDA is needed to build.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::{io, ptr};

use libloading::Library;

use crate::{Allocation, DeviceMemory, Region};

// From cuda.h. Its enums are plain integers here, because a newer driver may return new values.
type Status = c_uint;
type Attribute = c_uint;
type CUdeviceptr = u64;

const CUDA_SUCCESS: Status = 0;
const CU_MEMORYTYPE_DEVICE: c_uint = 2;
const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: Attribute = 2;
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

/// The first driver that reports the mapping around a pointer: CUDA 11.7.
const OLDEST_DRIVER: c_int = 11_070;

/// [`DeviceMemory`] for CUDA. It needs no current context, so it works on any thread.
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
        let (mut attributes, mut answers) = (query.map(|pair| pair.0), query.map(|pair| pair.1));
        // SAFETY: both arrays have the given length, and each answer has room for its attribute.
        let status = unsafe {
            (self.pointer_get_attributes)(
                query.len() as c_uint,
                attributes.as_mut_ptr(),
                answers.as_mut_ptr(),
                addr as CUdeviceptr,
            )
        };
        self.check("cuPointerGetAttributes", status)?;
        Ok(pointer)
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
        Err(io::Error::other(format!("{call} failed with {} ({status})", name.to_string_lossy())))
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
