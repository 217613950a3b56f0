//! Errors, and the text of each.

use std::sync::Arc;
use std::{fmt, io};

use crate::Region;

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The range is empty, wraps or leaves its device allocation, a safe call asked for remote rights,
    /// an owned buffer would move, or the registrar cannot be called from the thread that would have to.
    InvalidRequest,
    /// Part of the range is not mapped.
    Unmapped,
    /// The registrar or a hard limit has no room, and nothing is left to evict. Or there is no memory
    /// for the entry.
    Exhausted,
    /// The registrar failed or panicked.
    Backend,
    /// [`DeviceMemory`](crate::DeviceMemory) failed or panicked.
    DeviceQuery,
    /// A setting is unknown, has a bad value, or contradicts another.
    InvalidSetting,
    /// The monitor that was asked for by name cannot work in this process.
    MonitorUnavailable,
    /// The cache cannot close while registrations are held.
    Busy,
    /// The cache has been closed.
    Closed,
    /// The cache belongs to the process that this one was forked from.
    Forked,
    /// The call came from inside a [`Registrar`](crate::Registrar), and could deadlock there.
    Reentrant,
    /// The registrar failed to deregister.
    Deregistration,
    /// The system refused the cache a thread or a page of its own.
    System,
    /// The range is longer than the registrar's largest registration. [`Pieces`](crate::Pieces) can cut it up.
    TooLarge,
}

/// What went wrong. Its `Display` is the whole message, the underlying error included.
#[derive(thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<Cause>);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("cannot register {0}: the length is zero")]
    Empty(Region),
    #[error("cannot register {0}: the range wraps around or exceeds the address space")]
    Wraps(Region),
    #[error("cannot register {0}: it is not within the device allocation of {1}")]
    OutsideAllocation(Region, Region),
    #[error(
        "remote rights outlive the borrow of the buffer: use the unsafe `register_raw` or `Options::allow_remote`"
    )]
    RemoteRights,
    #[error(
        "the buffer's bytes are inside its own value, and would move with it: put it in a `Box`"
    )]
    InlineBuffer,
    #[error("cannot register {0}: part of the range is unmapped (not mapped in this process)")]
    Unmapped(Region),
    #[error(
        "cannot register {asked}: {why}, and {} ({usage})",
        if *prospect == Prospect::NeverFits { "it can never fit" } else { "nothing is left to evict" }
    )]
    Exhausted { asked: Region, why: Shortage, prospect: Prospect, usage: Pinned },
    #[error(
        "cannot register {0}: the registrar takes at most {1} bytes at once, so ask for it in pieces"
    )]
    TooLarge(Region, usize),
    #[error("cannot register {0}: that would be more than a million pieces")]
    TooManyPieces(Region),
    #[error(
        "cannot register {0} in the background or on another thread: the registrar stays on a single one"
    )]
    OtherThread(Region),
    #[error("cannot register {0}: there is no memory for its entry")]
    NoMemory(Region),
    #[error("cannot register: there is no memory to keep track of the request")]
    NoMemoryForRequest,
    #[error("cannot cache {0}: its pages cannot be watched, or a limit leaves no room")]
    Uncacheable(Region),
    #[error("cannot register {0}: {1}")]
    Backend(Region, io::Error),
    #[error("cannot tell whether {0:#x} is device memory: {1}")]
    DeviceQuery(usize, io::Error),
    #[error("{0}")]
    Setting(String),
    #[error("idle_timeout contradicts reaper=off: only the reaper keeps time")]
    TimeoutWithoutReaper,
    #[error("monitor={0} cannot work in this process: {1}")]
    Monitor(String, String),
    #[error("cannot close the cache: {0} registrations are still held")]
    Busy(usize),
    #[error("the cache is closed")]
    Closed,
    #[error("the process is exiting, so nothing is registered in the background any more")]
    Exiting,
    #[error("the cache was inherited through fork and belongs to the parent: create a new one")]
    Forked,
    #[error("a registrar's callback cannot call this, since it could deadlock")]
    Reentrant,
    #[error("the registrar failed to deregister {0} registration(s), first with: {1}")]
    Deregistration(u64, Arc<io::Error>),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Shortage {
    #[error("the registrar is exhausted ({0})")]
    Backend(io::Error),
    #[error("it would exceed hard_max_bytes={0}")]
    Bytes(usize),
    #[error("it would exceed hard_max_regions={0}")]
    Regions(usize),
    #[error("the registrar refuses overlaps, the registration of {0} is in use")]
    Overlap(Region),
}

/// Whether an exhausted request may succeed later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Prospect {
    /// When others release what they hold.
    AfterReleases,
    /// Nothing of this budget is in its way.
    Unknown,
    NeverFits,
}

/// What was pinned when a request found no room.
#[derive(Debug)]
pub(crate) struct Pinned {
    pub(crate) bytes: usize,
    pub(crate) regions: usize,
    /// Of those, what the registrar failed to deregister.
    pub(crate) leaked_bytes: usize,
    pub(crate) leaked_regions: usize,
    pub(crate) memlock: Option<usize>,
    /// The kernel's count, if it explains a refusal that `bytes` does not.
    pub(crate) charged: Option<usize>,
}

impl fmt::Display for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes are pinned in {} regions", self.bytes, self.regions)?;
        if self.leaked_regions > 0 {
            write!(f, ", of which the registrar failed to deregister {}", self.leaked_regions)?;
        }
        match self.memlock {
            Some(bytes) => write!(f, "; the memlock limit is {bytes} bytes")?,
            None => f.write_str("; the memlock limit is unlimited")?,
        }
        self.charged.iter().try_for_each(|bytes| {
            write!(
                f,
                "; the kernel has charged {bytes} bytes to it, and counts a whole huge page for any \
                 part of one, as well as pins outside this budget"
            )
        })
    }
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        match *self.0 {
            Cause::Empty(_)
            | Cause::Wraps(_)
            | Cause::OutsideAllocation(..)
            | Cause::InlineBuffer
            | Cause::OtherThread(_)
            | Cause::TooManyPieces(_)
            | Cause::RemoteRights => ErrorKind::InvalidRequest,
            Cause::Unmapped(_) => ErrorKind::Unmapped,
            Cause::Exhausted { .. }
            | Cause::NoMemory(_)
            | Cause::NoMemoryForRequest
            | Cause::Uncacheable(_) => ErrorKind::Exhausted,
            Cause::TooLarge(..) => ErrorKind::TooLarge,
            Cause::Backend(..) => ErrorKind::Backend,
            Cause::DeviceQuery(..) => ErrorKind::DeviceQuery,
            Cause::Setting(_) | Cause::TimeoutWithoutReaper => ErrorKind::InvalidSetting,
            Cause::Monitor(..) => ErrorKind::MonitorUnavailable,
            Cause::Busy(_) => ErrorKind::Busy,
            Cause::Closed | Cause::Exiting => ErrorKind::Closed,
            Cause::Forked => ErrorKind::Forked,
            Cause::Reentrant => ErrorKind::Reentrant,
            Cause::Deregistration(..) => ErrorKind::Deregistration,
            Cause::System(..) => ErrorKind::System,
        }
    }

    /// Whether releasing other registrations of this budget may let the same request succeed. So try again
    /// only while some of yours are in flight. False for an [`Exhausted`](ErrorKind::Exhausted) request that
    /// can never fit, or that fails with nothing else registered, and for every other kind.
    pub fn is_transient(&self) -> bool {
        self.awaits_releases() || matches!(*self.0, Cause::NoMemory(_) | Cause::NoMemoryForRequest)
    }

    pub(crate) fn awaits_releases(&self) -> bool {
        matches!(*self.0, Cause::Exhausted { prospect: Prospect::AfterReleases, .. })
    }

    pub(crate) fn is_overlap(&self) -> bool {
        matches!(*self.0, Cause::Exhausted { why: Shortage::Overlap(_), .. })
    }

    /// The failed request is one of a list, which itself holds `regions` registrations of that budget, with
    /// `bytes` of host memory. If nothing else is in the way, no wait can help.
    pub(crate) fn beside_own(
        mut self,
        regions: usize,
        bytes: usize,
        is_own: impl Fn(Region) -> bool,
    ) -> Self {
        if let Cause::Exhausted { prospect: prospect @ Prospect::AfterReleases, why, usage, .. } =
            &mut *self.0
            && match why {
                Shortage::Overlap(obstacle) => is_own(*obstacle),
                Shortage::Bytes(_) => usage.bytes - usage.leaked_bytes <= bytes,
                _ => usage.regions - usage.leaked_regions <= regions,
            }
        {
            *prospect = Prospect::NeverFits;
        }
        self
    }

    /// The error that the registrar, the device query or the system gave, if there is one.
    pub fn io_error(&self) -> Option<&io::Error> {
        match &*self.0 {
            Cause::Exhausted { why: Shortage::Backend(error), .. }
            | Cause::Backend(_, error)
            | Cause::DeviceQuery(_, error)
            | Cause::System(_, error) => Some(error),
            Cause::Deregistration(_, error) => Some(error),
            _ => None,
        }
    }

    /// The `errno` of [`io_error`](Self::io_error), or of the first of its sources that has one.
    pub fn raw_os_error(&self) -> Option<i32> {
        let first: &(dyn std::error::Error + 'static) = self.io_error()?;
        std::iter::successors(Some(first), |error| error.source())
            .find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error())
    }
}

impl From<Cause> for Error {
    #[cold]
    fn from(cause: Cause) -> Self {
        Self(Box::new(cause))
    }
}

/// A [transient](Error::is_transient) error becomes `WouldBlock`, other exhaustion `OutOfMemory`, a range that is
/// too large `FileTooLarge`, a bad request or setting `InvalidInput`, and a registrar's error keeps its kind. For the `errno`, get the
/// original back with [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            _ if error.is_transient() => Io::WouldBlock,
            ErrorKind::Exhausted => Io::OutOfMemory,
            ErrorKind::InvalidRequest | ErrorKind::Unmapped | ErrorKind::InvalidSetting => {
                Io::InvalidInput
            }
            ErrorKind::TooLarge => Io::FileTooLarge,
            ErrorKind::MonitorUnavailable => Io::Unsupported,
            ErrorKind::Busy => Io::ResourceBusy,
            ErrorKind::Reentrant => Io::Deadlock,
            _ => error.io_error().map_or(Io::Other, io::Error::kind),
        };
        Self::new(kind, error)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}
