//! Ready-made [`Registrar`](crate::Registrar)s, each behind a cargo feature, and what they need of a
//! device's driver.

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(any(feature = "io-uring", feature = "mlock", feature = "verbs"))]
mod explained;
#[cfg(feature = "io-uring")]
pub mod io_uring;
#[cfg(feature = "key-table")]
pub mod key_table;
#[cfg(feature = "mlock")]
pub mod mlock;
#[cfg(feature = "verbs")]
pub mod verbs;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::Region;

/// A driver that lets a network card reach its device's memory, as a dma-buf.
///
/// A registrar calls it for each registration of device memory, on any thread and on several at once.
/// The region need not be aligned, and can lie across allocations of one device.
pub trait DmaBufExporter: Send + Sync + 'static {
    /// Readies `region` for another device's accesses. It comes before every registration, including one
    /// that needs no dma-buf. By default it does nothing.
    ///
    /// # Errors
    /// An error fails the registration.
    fn prepare(&self, region: Region) -> io::Result<()> {
        let _ = region;
        Ok(())
    }

    /// A new descriptor of a dma-buf that holds all of `region`, and the offset in it of the region's
    /// first byte. The offset and the address must be equally far into a host page.
    ///
    /// # Errors
    /// After an error the registrar may try another way. If there is none, one of kind
    /// [`OutOfMemory`](io::ErrorKind::OutOfMemory) makes the cache evict and ask again.
    fn export(&self, region: Region) -> io::Result<(OwnedFd, u64)>;
}

impl<T: DmaBufExporter + ?Sized> DmaBufExporter for Arc<T> {
    fn prepare(&self, region: Region) -> io::Result<()> {
        (**self).prepare(region)
    }

    fn export(&self, region: Region) -> io::Result<(OwnedFd, u64)> {
        (**self).export(region)
    }
}
