//! The ways of moving bytes that `transfer` compares.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Each buffer is registered through the cache.
    Cached,
    /// Each transfer registers and deregisters its buffer.
    Uncached,
    /// The same read, with no registration.
    Plain,
    /// The bytes land in a buffer that is registered in advance, and are copied from there.
    Bounce,
}

impl Way {
    /// In the order of their discriminants, which index arrays of this length.
    pub const ALL: [Self; 4] = [Self::Cached, Self::Uncached, Self::Plain, Self::Bounce];

    pub fn label(self) -> &'static str {
        match self {
            Self::Cached => "cached",
            Self::Uncached => "registered each time",
            Self::Plain => "plain I/O",
            Self::Bounce => "bounce buffer",
        }
    }
}
