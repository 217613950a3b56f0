//! The calls that set the scene, made on the driver that `Cuda::new` has loaded.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use libloading::Library;
use pincache::Region;

const CU_MEM_ATTACH_GLOBAL: c_uint = 1;
const DEFAULT_STREAM: *mut c_void = ptr::null_mut();

/// Calls a function by name. It needs an `unsafe` block: the types must be those declared in C.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {
        open()
            .expect("a driver")
            .get::<unsafe extern "C" fn($($type),*) $(-> $result)?>(stringify!($name).as_bytes())
            .unwrap()($($argument),*)
    };
}

pub fn open() -> Option<Library> {
    // SAFETY: loading the driver runs only its own initialisers.
    ["libcuda.so", "libcuda.so.1"].into_iter().find_map(|name| unsafe { Library::new(name) }.ok())
}

#[track_caller]
fn check(status: c_uint) {
    assert_eq!(status, 0, "the driver refused");
}

pub fn allocate(len: usize) -> Region {
    let mut addr = 0;
    // SAFETY: the types are those of cuda.h, and the call writes one address.
    check(unsafe { call!(cuMemAlloc_v2(&raw mut addr => *mut u64, len => usize) -> c_uint) });
    Region::new(addr as usize, len)
}

pub fn allocate_page_locked(len: usize) -> usize {
    let mut start = ptr::null_mut();
    // SAFETY: the types are those of cuda.h, and the call writes one address.
    check(unsafe {
        call!(cuMemAllocHost_v2(&raw mut start => *mut *mut c_void, len => usize) -> c_uint)
    });
    start.addr()
}

pub fn allocate_managed(len: usize) -> usize {
    let (mut addr, flags) = (0, CU_MEM_ATTACH_GLOBAL);
    // SAFETY: the types are those of cuda.h, and the call writes one address.
    check(unsafe {
        call!(cuMemAllocManaged(&raw mut addr => *mut u64, len => usize, flags => c_uint) -> c_uint)
    });
    addr as usize
}

pub fn free(buffer: Region) {
    // SAFETY: the type is that of cuda.h, and no test touches device memory.
    check(unsafe { call!(cuMemFree_v2(buffer.addr() as u64 => u64) -> c_uint) });
}

// Only a real driver has these.

/// A real driver allocates only for a thread that has a current context.
pub fn enter_first_device() {
    type Context = *mut c_void;
    let (mut device, mut context) = (0, ptr::null_mut());
    // SAFETY: the types are those of cuda.h, and each pointer is to one value.
    unsafe {
        check(call!(cuDeviceGet(&raw mut device => *mut c_int, 0 => c_int) -> c_uint));
        check(call!(
            cuDevicePrimaryCtxRetain(&raw mut context => *mut Context, device => c_int) -> c_uint
        ));
        check(call!(cuCtxSetCurrent(context => Context) -> c_uint));
    }
}

/// From the device's default pool, as `cudaMallocAsync` does.
pub fn allocate_from_pool(len: usize) -> Region {
    let mut addr = 0;
    // SAFETY: the types are those of cuda.h, and the call writes one address.
    check(unsafe {
        call!(cuMemAllocAsync(
            &raw mut addr => *mut u64, len => usize, DEFAULT_STREAM => *mut c_void
        ) -> c_uint)
    });
    Region::new(addr as usize, len)
}

pub fn free_to_pool(buffer: Region) {
    // SAFETY: the types are those of cuda.h, and no test touches device memory.
    check(unsafe {
        call!(cuMemFreeAsync(buffer.addr() as u64 => u64, DEFAULT_STREAM => *mut c_void) -> c_uint)
    });
}

/// The default pool then gives up the memory that it is not using.
pub fn synchronize() {
    // SAFETY: the type is that of cuda.h.
    check(unsafe { call!(cuCtxSynchronize() -> c_uint) });
}

pub fn reserve(len: usize) -> usize {
    let mut addr = 0;
    // SAFETY: the types are those of cuda.h, and the call writes one address.
    check(unsafe {
        call!(cuMemAddressReserve(
            &raw mut addr => *mut u64, len => usize, 0 => usize, 0 => u64, 0 => u64
        ) -> c_uint)
    });
    addr as usize
}

/// Backs a part of a reserved range with new memory of the first device.
pub fn map(part: Region) -> Region {
    // CUmemAllocationProp: pinned, on device 0, capable of GPUDirect RDMA. It has a pointer's alignment.
    #[repr(C, align(8))]
    struct Properties([c_uint; 6], [u8; 8]);
    let properties = Properties([1, 0, 1, 0, 0, 0], [0, 1, 0, 0, 0, 0, 0, 0]);
    // CUmemAccessDesc: device 0 may read and write.
    let access: [c_uint; 3] = [1, 0, 3];
    let (addr, len, mut handle) = (part.addr() as u64, part.len(), 0);
    // SAFETY: the types and layouts are those of cuda.h, and only `handle` is written.
    unsafe {
        check(call!(cuMemCreate(
            &raw mut handle => *mut u64, len => usize, &properties => *const Properties, 0 => u64
        ) -> c_uint));
        check(call!(
            cuMemMap(addr => u64, len => usize, 0 => usize, handle => u64, 0 => u64) -> c_uint
        ));
        check(call!(cuMemSetAccess(
            addr => u64, len => usize, access.as_ptr() => *const c_uint, 1 => usize
        ) -> c_uint));
        check(call!(cuMemRelease(handle => u64) -> c_uint));
    }
    part
}

pub fn unmap(part: Region) {
    // SAFETY: the types are those of cuda.h, and no test touches device memory.
    check(unsafe { call!(cuMemUnmap(part.addr() as u64 => u64, part.len() => usize) -> c_uint) });
}

// Only the stand-in has the rest.

pub fn use_device(device: c_int) {
    // SAFETY: the type is that of stand_in.c.
    unsafe { call!(stand_in_use_device(device => c_int)) }
}

pub fn fail_queries(status: c_int) {
    // SAFETY: the type is that of stand_in.c.
    unsafe { call!(stand_in_fail_queries(status => c_int)) }
}

pub fn reserve_around(buffer: Region) {
    // SAFETY: the type is that of stand_in.c.
    unsafe { call!(stand_in_reserve_around(buffer.addr() as u64 => u64)) }
}

#[cfg(feature = "verbs")]
pub fn fail_settings(status: c_int) {
    // SAFETY: the type is that of stand_in.c.
    unsafe { call!(stand_in_fail_settings(status => c_int)) }
}

pub fn fail_exports(status: c_int) {
    // SAFETY: the type is that of stand_in.c.
    unsafe { call!(stand_in_fail_exports(status => c_int)) }
}

pub fn enter(device: c_int) {
    // SAFETY: the type is that of stand_in.c.
    unsafe { call!(stand_in_enter(device => c_int)) }
}

#[derive(Debug, Default, PartialEq)]
#[repr(C)]
pub struct Contexts {
    pub on_this_thread: c_int,
    pub primary_retains: c_int,
    pub primary_references: c_int,
}

pub fn contexts() -> Contexts {
    let mut counts = Contexts::default();
    // SAFETY: the call writes three ints.
    unsafe { call!(stand_in_count_contexts(&raw mut counts => *mut Contexts)) };
    counts
}

pub fn syncs_memops(buffer: Region) -> bool {
    // SAFETY: the types are those of stand_in.c.
    unsafe { call!(stand_in_syncs_memops(buffer.addr() as u64 => u64) -> c_uint) == 1 }
}
