//! A memory-registration cache for RDMA and zero-copy I/O.
//!
//! A device can move a buffer without copying only after its pages are pinned and given a key, which
//! is slow. A [`Cache`] keeps what a [`Registrar`] has registered, hands it out again, and drops it
//! when the program frees the memory.
//!
//! ```
//! use pincache::{Access, Cache, RegisterError, Registrar, Request};
//!
//! struct Card;
//!
//! impl Registrar for Card {
//!     type Handle = u32;
//!
//!     fn register(&self, request: &Request<'_>) -> Result<u32, RegisterError> {
//!         println!("pinning {}", request.region());
//!         Ok(42)
//!     }
//!
//!     fn deregister(&self, _key: u32) -> std::io::Result<()> {
//!         Ok(())
//!     }
//! }
//!
//! let cache = Cache::builder().max_bytes(1 << 30).build(Card)?;
//! let buffer = vec![0u8; 1 << 20];
//! let registration = cache.register(&buffer, Access::LOCAL_READ)?;
//! assert_eq!(*registration.handle(), 42);
//! # Ok::<(), pincache::Error>(())
//! ```
//!
//! [`Builder`] has the settings, and [`backend`] has ready-made registrars.
//!
//! # Consistency
//!
//! A request made after pages were replaced never gets a registration of the old pages, as far as the
//! cache's [`Rung`] sees, and what cannot be watched is not cached. A [`Registration`] stays valid
//! until it is dropped, whatever happens to the cache. Each is deregistered exactly once, and never
//! from inside `free()`. A request fails for lack of room only when nothing is left to evict.
//!
//! By default the first cache patches glibc's memory calls and starts a userfaultfd reader. The
//! reader ends with the last cache, and the patches stay, inert. [`Monitor`] has the alternatives.
//!
//! # Performance
//!
//! A hit and its release are two atomic swaps on memory of the calling thread's own, with no lock and
//! no system call. Misses take a lock, but not while the registrar runs. Neither depends on the size
//! of a region or on the number of regions.

// The models leave out the real system, and with it the users of some items. They also shrink
// tables to one place.
#![cfg_attr(pincache_loom, allow(dead_code, clippy::modulo_one))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("pincache needs 64-bit Linux");

mod access;
pub mod backend;
mod budget;
mod budget_handle;
mod cache;
mod constraints;
mod device;
mod doorbell;
mod engine;
mod entry;
mod error;
mod explanation;
mod fork;
mod hull;
mod limits;
mod metrics;
mod mode;
#[cfg(pincache_loom)]
pub mod model;
mod monitor;
mod notice;
mod oneshot;
mod options;
mod os;
mod owned;
mod pending;
mod per_process;
mod pieces;
mod reaper;
mod reason;
mod region;
mod registrar;
mod registration;
mod revocation;
mod settings;
mod stats;
mod store;
mod sync;
mod trace;
mod tree;
mod workers;

pub use access::Access;
pub use budget_handle::Budget;
pub use cache::Cache;
pub use constraints::Constraints;
pub use device::{Allocation, DeviceMemory, Memory};
pub use error::{Error, ErrorKind};
pub use explanation::Explanation;
pub use limits::Limits;
pub use metrics::Metrics;
pub use mode::Mode;
pub use monitor::{Monitor, Rung};
pub use notice::Notice;
pub use options::Options;
// Not part of the API. The C library's guards must share one count with this crate's.
#[doc(hidden)]
pub use os::cancel::NoCancel;
pub use owned::{OwnedRegistration, Refused};
pub use pending::Pending;
pub use pieces::{Piece, Pieces};
pub use reason::MissReason;
pub use region::Region;
pub use registrar::{RegisterError, Registrar, Request};
pub use registration::{Registration, RegistrationMut};
pub use revocation::Revocation;
pub use settings::{Builder, Setting};
pub use stats::{Counters, EntryInfo, EntryStatus, Stats, Usage};

/// Runs the manual's examples as tests.
#[cfg(all(doctest, feature = "mlock", feature = "io-uring"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/embedding-rust.md")]
#[doc = include_str!("../docs/requests.md")]
#[doc = include_str!("../docs/settings.md")]
#[doc = include_str!("../docs/statistics.md")]
#[cfg_attr(feature = "verbs", doc = include_str!("../docs/verbs.md"))]
struct Manual;
