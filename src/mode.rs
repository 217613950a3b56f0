//! The ways in which a request can use the cache.

/// How a request uses the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Reuses a registration if one fits, and leaves a new one for later requests.
    #[default]
    Cached,
    /// Registers just these pages, and any that alignment adds, with just these rights, shares them with nobody, and deregisters
    /// them on release.
    Bypass,
    /// Always registers anew. Other requests may share the registration while it is held, and the
    /// last release deregisters it.
    Persistent,
}
