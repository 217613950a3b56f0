//! What a registrar says about the requests that it takes.

use crate::os::thread::ThreadId;

/// The result of [`Registrar::constraints`](crate::Registrar::constraints). Each is also a setting, and
/// the stricter of the two counts.
///
/// ```
/// use pincache::Constraints;
///
/// let constraints = Constraints::new().max_registration(1 << 30).alignment(64 << 10);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Constraints {
    pub(crate) max_registration: usize,
    pub(crate) alignment: usize,
    pub(crate) allows_overlaps: bool,
    pub(crate) prefaults: bool,
    pub(crate) thread: Option<ThreadId>,
}

impl Constraints {
    /// None at all.
    pub const fn new() -> Self {
        Self {
            max_registration: usize::MAX,
            alignment: 1,
            allows_overlaps: true,
            prefaults: true,
            thread: None,
        }
    }

    /// The registrar is never asked for more bytes at once. A larger request fails as
    /// [`TooLarge`](crate::ErrorKind::TooLarge), and [`Pieces`](crate::Pieces) cuts it up.
    pub const fn max_registration(self, bytes: usize) -> Self {
        Self { max_registration: bytes, ..self }
    }

    /// Registrations begin and end at multiples of this power of two. The exceptions are an
    /// [exact](crate::Options::exact) request, and one that would fail only for being rounded.
    pub const fn alignment(self, bytes: usize) -> Self {
        Self { alignment: bytes, ..self }
    }

    /// With `false`, no address is in two registrations at once. The cache first deregisters what is in
    /// the way. If that is held, the request fails with a [transient](crate::Error::is_transient) error,
    /// while [`Pieces`](crate::Pieces) takes it as one of its pieces.
    pub const fn allow_overlaps(self, on: bool) -> Self {
        Self { allows_overlaps: on, ..self }
    }

    /// With `false`, background requests and [`Pieces`](crate::Pieces) do not fault large buffers in before
    /// they call the registrar. It is for one that pins nothing, as with on-demand paging.
    pub const fn prefault(self, on: bool) -> Self {
        Self { prefaults: on, ..self }
    }

    /// Only the thread that makes this call may call the registrar. Other threads get hits and release
    /// them, but their misses fail.
    ///
    /// What they or the reaper would deregister goes on counting until this thread next misses or
    /// [collects](crate::Cache::collect). Close or drop the cache on this thread too, after the last
    /// release: from then on nothing is left for later.
    pub fn single_thread(self) -> Self {
        Self { thread: Some(ThreadId::current()), ..self }
    }
}

impl Default for Constraints {
    fn default() -> Self {
        Self::new()
    }
}
