//! Tells whether a cache notices that pages were replaced.

use std::ffi::c_void;
use std::{fmt, io};

use anyhow::Result;
use pincache::{Access, Cache, Mode, Monitor, Region, RegisterError, Registrar, Request};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Noticed,
    /// The cache still offers the registration of the old pages.
    Missed,
    /// The cache does not keep this kind of memory, so nothing could go stale.
    NotCached,
    /// The operation itself failed on this machine.
    NotTried,
}

/// Pins nothing. What a monitor sees does not depend on the backend, and this one works everywhere.
pub struct NoPins;

pub struct Witness(Cache<NoPins>);

impl Witness {
    pub fn new(monitor: Option<Monitor>) -> Result<Self> {
        // Nothing but a monitor may take an entry away.
        Ok(Self(
            crate::builder(monitor)
                .max_bytes(usize::MAX)
                .hard_max_bytes(usize::MAX)
                .idle_timeout(None)
                .print_stats(false)
                .trace(None)
                .build(NoPins)?,
        ))
    }

    pub fn cache(&self) -> &Cache<NoPins> {
        &self.0
    }

    /// Caches `len` bytes at `start`, calls `replace`, and looks whether the entry is still offered.
    ///
    /// # Safety
    /// The range must be writable, and the caller's to overwrite.
    pub unsafe fn watch(
        &self,
        start: *mut c_void,
        len: usize,
        replace: impl FnOnce() -> Result<()>,
    ) -> Result<Verdict> {
        let region = Region::new(start.addr(), len);
        // SAFETY: the caller's promise. A real pin would fault the pages in too.
        unsafe { start.write_bytes(1, len) };
        // SAFETY: `NoPins` gives nobody access to the memory.
        drop(unsafe { self.0.register_raw(region, Access::LOCAL_READ, Mode::Cached) }?);

        let is_cached = || self.0.find(region, Access::LOCAL_READ).is_some();
        let was_cached = is_cached();
        let verdict = replace().map(|()| match (was_cached, is_cached()) {
            (false, _) => Verdict::NotCached,
            (true, false) => Verdict::Noticed,
            (true, true) => Verdict::Missed,
        });
        // A missed entry must not answer for the next experiment at the same address.
        self.0.flush();
        verdict
    }
}

impl Registrar for NoPins {
    type Handle = ();

    fn register(&self, _: &Request<'_>) -> Result<(), RegisterError> {
        Ok(())
    }

    fn deregister(&self, (): ()) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Noticed => "noticed",
            Self::Missed => "MISSED",
            Self::NotCached => "safe: not cached",
            Self::NotTried => "not tried",
        })
    }
}
