//! What a request can say beside its range.

use crate::{Access, Mode};

/// The terms of a request, for [`Cache::acquire`](crate::Cache::acquire),
/// [`Cache::begin`](crate::Cache::begin) and [`Pieces`](crate::Pieces).
///
/// ```
/// use pincache::{Access, Options};
///
/// const RECEIVE: Options = Options::new(Access::LOCAL_WRITE).wait_for_room();
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) access: Access,
    pub(crate) mode: Mode,
    pub(crate) argument: usize,
    pub(crate) is_exact: bool,
    pub(crate) vouches: bool,
    pub(crate) waits_for_room: bool,
    pub(crate) allows_remote: bool,
}

impl Options {
    /// An ordinary request for these rights. Remote ones also need [`allow_remote`](Self::allow_remote).
    #[inline]
    pub const fn new(access: Access) -> Self {
        Self {
            access,
            mode: Mode::Cached,
            argument: 0,
            is_exact: false,
            vouches: false,
            waits_for_room: false,
            allows_remote: false,
        }
    }

    /// How the request uses the cache.
    #[inline]
    pub const fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// A word for the registrar, which gets it from [`Request::argument`](crate::Request::argument).
    /// A hit ignores it, so it must not change what a key is good for.
    #[inline]
    pub const fn argument(self, argument: usize) -> Self {
        Self { argument, ..self }
    }

    /// Asks for a key to just these bytes with just these rights, so that a device refuses a peer's
    /// overrun. Nothing is rounded or merged, and only a registration of the very same hits.
    #[inline]
    pub const fn exact(self) -> Self {
        Self { is_exact: true, ..self }
    }

    /// Lets this range be cached even if it is shared or backed by a file, as
    /// [`cache_shared_mappings`](crate::Builder::cache_shared_mappings) does for a whole cache. The
    /// registration then serves every request inside it.
    ///
    /// The caller promises that nobody truncates the file or punches holes in it, or that it
    /// [invalidates](crate::Cache::invalidate) the range then. Unmapping is still watched for.
    #[inline]
    pub const fn vouch(self) -> Self {
        Self { vouches: true, ..self }
    }

    /// Waits for other registrations to be released, where the request would fail with a
    /// [transient](crate::Error::is_transient) lack of room. That is for ever if only the waiting thread
    /// could release them, so a progress thread uses it with [`Cache::begin`](crate::Cache::begin).
    #[inline]
    pub const fn wait_for_room(self) -> Self {
        Self { waits_for_room: true, ..self }
    }

    /// Lets the request have remote rights.
    ///
    /// # Safety
    /// As [`Cache::register_raw`](crate::Cache::register_raw), for each request with these options.
    #[inline]
    pub const unsafe fn allow_remote(self) -> Self {
        Self { allows_remote: true, ..self }
    }

    #[inline(always)]
    pub(crate) const fn has_forbidden_rights(self) -> bool {
        self.access.is_remote() && !self.allows_remote
    }
}
