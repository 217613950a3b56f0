//! A memory-registration cache for RDMA and zero-copy I/O.

// The models leave out the real system, and with it the users of some items.
#![cfg_attr(pincache_loom, allow(dead_code))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("pincache needs 64-bit Linux");

mod access;
pub mod backend;
mod cache;
mod device;
mod engine;
mod error;
mod index;
#[cfg(pincache_loom)]
pub mod model;
mod monitor;
mod os;
mod reaper;
mod region;
mod registrar;
mod registration;
mod revocation;
mod settings;
mod stats;
mod sync;

pub use access::Access;
pub use cache::{Budget, Cache, Mode};
pub use device::{Allocation, DeviceMemory, Memory};
pub use error::{Error, ErrorKind};
pub use monitor::{Monitor, Rung};
pub use region::Region;
pub use registrar::{RegisterError, Registrar, Request};
pub use registration::{Registration, RegistrationMut};
pub use revocation::Revocation;
pub use settings::Builder;
pub use stats::{EntryInfo, EntryStatus, Stats, Usage};
