//! Device memory, which no monitor sees being freed and which is therefore known by identity.

use std::io;
use std::sync::Arc;

use crate::Region;

/// Where a registered range lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Memory {
    /// Ordinary memory of this process.
    Host,
    /// Memory of the accelerator with this ordinal.
    Device(u32),
}

/// One allocation of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Allocation {
    region: Region,
    id: u64,
    device: u32,
}

impl Allocation {
    /// The allocation that occupies `region` on `device`, an ordinal below 65,536. No later allocation
    /// may have this `id`.
    pub const fn new(region: Region, id: u64, device: u32) -> Self {
        Self { region, id, device }
    }

    /// The whole allocation.
    pub const fn region(self) -> Region {
        self.region
    }

    /// What tells it from every other allocation, including later ones at the same address.
    pub const fn id(self) -> u64 {
        self.id
    }

    /// The ordinal of its device.
    pub const fn device(self) -> u32 {
        self.device
    }
}

/// Tells a cache which addresses are device memory; see [`Builder::device_memory`].
///
/// The cache asks on every miss, and on every hit and `find` of device memory. It registers the
/// whole allocation if it can, and retires its entries once their id no longer shows at their address.
/// To find those that were freed, `collect` and the reaper ask too. Hits on host memory do not.
///
/// [`Builder::device_memory`]: crate::Builder::device_memory
pub trait DeviceMemory: Send + Sync + 'static {
    /// The allocation that contains `addr`, or `None` if that is not device memory.
    ///
    /// # Errors
    /// An error or a panic fails the request, and makes a `find` find nothing.
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>>;
}

impl<T: DeviceMemory + ?Sized> DeviceMemory for Arc<T> {
    fn allocation_at(&self, addr: usize) -> io::Result<Option<Allocation>> {
        (**self).allocation_at(addr)
    }
}
