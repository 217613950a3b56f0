//! The interface between a cache and whatever pins the memory.

use std::sync::Arc;
use std::{fmt, io};

use crate::entry::Entry;
use crate::monitor::Watch;
use crate::{Access, Constraints, Error, ErrorKind, Memory, Region};

/// Registers memory with a device, and deregisters it.
///
/// The cache calls it with no lock held and on any thread: a caller's, the reaper, or that of a
/// user of another cache with the same [`Budget`](crate::Budget). It is never called from inside
/// `free()` or [`Cache::invalidate`](crate::Cache::invalidate). So it may be slow, allocate and
/// unmap, but whoever calls the cache or drops a registration must hold no lock that it takes.
///
/// Calls can run at the same time. A registrar that is not thread-safe needs a mutex of its own, or
/// states that it stays on a [single thread](Constraints::single_thread).
///
/// These methods may use a cache that has another budget. Such a request never waits for other threads, so it
/// may register what one of them is registering too, or miss the room that one is freeing. A request to a
/// cache of their own budget fails with [`ErrorKind::Reentrant`]. A panic is
/// caught and counts as a failure.
pub trait Registrar: Send + Sync + 'static {
    /// What a registration yields, such as a key. One that fits a machine word is stored inline.
    type Handle: Send + Sync + 'static;

    /// Pins the requested range.
    ///
    /// # Errors
    /// [`RegisterError::Exhausted`] makes the cache give up idle registrations and call again.
    /// Any other error goes to the caller.
    fn register(&self, request: &Request<'_>) -> Result<Self::Handle, RegisterError>;

    /// Undoes one `register`. The memory may have been unmapped since.
    ///
    /// # Errors
    /// A failure is never retried, and is reported by [`Cache::close`](crate::Cache::close). Until
    /// then the registration goes on counting against the limits, but for `max_regions`.
    fn deregister(&self, handle: Self::Handle) -> io::Result<()>;

    /// What this registrar asks of its requests. The cache asks once, as it is built.
    fn constraints(&self) -> Constraints {
        Constraints::new()
    }
}

impl<R: Registrar + ?Sized> Registrar for Arc<R> {
    type Handle = R::Handle;

    fn register(&self, request: &Request<'_>) -> Result<Self::Handle, RegisterError> {
        (**self).register(request)
    }

    fn deregister(&self, handle: Self::Handle) -> io::Result<()> {
        (**self).deregister(handle)
    }

    fn constraints(&self) -> Constraints {
        (**self).constraints()
    }
}

/// Why a [`Registrar`] did not register.
///
/// Converting from an [`io::Error`] takes `ENOMEM`, `ENOSPC` and `EAGAIN` for exhaustion.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RegisterError {
    /// A resource is used up, so deregistering something else may help.
    #[error(transparent)]
    Exhausted(io::Error),
    /// Trying again will not help.
    #[error(transparent)]
    Failed(io::Error),
}

impl From<io::Error> for RegisterError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{OutOfMemory, StorageFull, WouldBlock};
        match error.kind() {
            OutOfMemory | StorageFull | WouldBlock => Self::Exhausted(error),
            _ => Self::Failed(error),
        }
    }
}

/// For a registrar that uses another cache: exhaustion there makes this one evict.
impl From<Error> for RegisterError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Exhausted => Self::Exhausted(error.into()),
            _ => Self::Failed(error.into()),
        }
    }
}

/// What a [`Registrar`] is asked to register.
pub struct Request<'a> {
    /// It is pending.
    pub(crate) entry: Entry<'a>,
    pub(crate) argument: usize,
    #[cfg_attr(not(feature = "key-table"), expect(dead_code))]
    pub(crate) watch: &'a Arc<dyn Watch>,
}

impl Request<'_> {
    /// The range to pin: whole pages of host memory, or device allocations or a part of them. It is the
    /// caller's own bytes for an [exact](crate::Options::exact) request, and where only whole pages would be too long.
    pub fn region(&self) -> Region {
        self.entry.registered()
    }

    /// The rights and attributes to grant.
    pub fn access(&self) -> Access {
        self.entry.access()
    }

    /// The kind of memory, and its device.
    pub fn memory(&self) -> Memory {
        self.entry.memory()
    }

    /// The [argument](crate::Options::argument) of the request that missed, or 0.
    pub fn argument(&self) -> usize {
        self.argument
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("region", &self.region())
            .field("access", &self.access())
            .field("memory", &self.memory())
            .field("argument", &self.argument)
            .finish()
    }
}
