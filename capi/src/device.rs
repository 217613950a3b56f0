//! Device memory, which the cache knows by the identity of its allocation.

use std::ffi::{c_int, c_void};
use std::{io, ptr};

use pincache::backend::cuda::Cuda;
use pincache::{Allocation, DeviceMemory, Memory};

use crate::boundary::{Failure, Foreign, callback_result, non_null, region, status, uncancelled};
use crate::config::pincache_config_t;

/// Ordinary memory.
pub const PINCACHE_MEMORY_HOST: u32 = 0;
/// An allocation on a device, such as a GPU.
pub const PINCACHE_MEMORY_DEVICE: u32 = 1;

/// One allocation on a device. The library zeroes it, and your pincache_allocation_fn fills it in.
///
/// It never grows, so a callback may assign the whole structure. More facts about an allocation would
/// come through a new setter, whose callback fills in a structure that carries its own size.
#[repr(C)]
pub struct pincache_allocation {
    pub addr: *mut c_void,
    pub len: usize,
    /// Never given to another allocation, even one at the same address.
    pub id: u64,
    /// The device's ordinal.
    pub device: u32,
}

pub type pincache_allocation_t = pincache_allocation;

// Released programs copy a whole one from their stack, so a new field would get garbage, even one in
// the padding. The pattern names every field for that reason.
const _: fn(pincache_allocation) = |pincache_allocation { addr: _, len: _, id: _, device: _ }| {};
const _: () = assert!(size_of::<pincache_allocation>() == 32);

/// Describes the device allocation that contains `addr`. Returns 0 or a negative errno.
///
/// For host memory, return 0 and leave `*allocation` as it is.
pub type pincache_allocation_fn = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        addr: *const c_void,
        allocation: *mut pincache_allocation_t,
    ) -> c_int,
>;

struct AllocationCallback {
    query: unsafe extern "C" fn(*mut c_void, *const c_void, *mut pincache_allocation_t) -> c_int,
    context: Foreign,
}

impl DeviceMemory for AllocationCallback {
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>> {
        let addr = ptr::with_exposed_provenance(addr);
        let mut found = pincache_allocation { addr: ptr::null_mut(), len: 0, id: 0, device: 0 };
        // SAFETY: the caller of `pincache_config_set_device_memory` vouched for both.
        callback_result(unsafe { (self.query)(self.context.0, addr, &mut found) })?;
        let range = region(found.addr, found.len);
        Ok((!range.is_empty()).then(|| Allocation::new(range, found.id, found.device)))
    }
}

/// The `memory` and `device` fields of the C structures.
pub(crate) fn kind_and_device(memory: Memory) -> (u32, u32) {
    match memory {
        Memory::Device(ordinal) => (PINCACHE_MEMORY_DEVICE, ordinal),
        _ => (PINCACHE_MEMORY_HOST, 0),
    }
}

/// Teaches the caches created from `config` about device memory, which no monitor sees being freed.
///
/// They call `query` on each miss, register a device allocation whole if they can, and check its id on
/// each hit and each find. pincache_collect() and the reaper call it to find freed allocations. Hits on host memory do not call it. `context` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_config_set_device_memory(
    config: *mut pincache_config_t,
    query: pincache_allocation_fn,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the header's rules, and no other thread uses a configuration that is changing.
        let config = unsafe { non_null(config, "config")?.as_mut() };
        let query = query.ok_or_else(|| Failure::null("query"))?;
        let context = Foreign(context);
        config.update(|builder| builder.device_memory(AllocationCallback { query, context }))
    })
}

/// Like pincache_config_set_device_memory(), with a query that asks the CUDA driver.
///
/// It loads and initialises the driver now. Gives -ENODEV and changes nothing if there is no driver,
/// one older than CUDA 11.7, or no GPU. Later, a request gives -EIO if the driver fails or the memory
/// is managed, since managed pages migrate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pincache_config_use_cuda(config: *mut pincache_config_t) -> c_int {
    status(|| {
        // SAFETY: the header's rules, and no other thread uses a configuration that is changing.
        let config = unsafe { non_null(config, "config")?.as_mut() };
        let cuda = uncancelled(Cuda::new).map_err(|error| Failure::new(libc::ENODEV, error))?;
        config.update(|builder| builder.device_memory(cuda))
    })
}
