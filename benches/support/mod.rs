//! What the benchmarks share: memory to register, and a registrar that does nothing.
#![allow(dead_code, reason = "each benchmark uses a part")]

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::time::Instant;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use pincache::{
    Access, Builder, Cache, Mode, Region, RegisterError, Registrar, Registration, Request,
};

pub const PAGE: usize = 4096;

pub struct Null;

impl Registrar for Null {
    type Handle = usize;

    fn register(&self, request: &Request<'_>) -> Result<usize, RegisterError> {
        Ok(request.region().addr())
    }

    fn deregister(&self, _: usize) -> io::Result<()> {
        Ok(())
    }
}

/// The default settings, but with room for ranges that are never touched.
pub fn builder() -> Builder {
    Cache::builder().max_bytes(usize::MAX)
}

#[inline(always)]
pub fn hold<R: Registrar>(
    cache: &Cache<R>,
    region: Region,
    mode: Mode,
) -> Registration<'static, R> {
    // SAFETY: no remote right is granted.
    unsafe { cache.register_raw(region, Access::LOCAL_WRITE, mode) }.unwrap()
}

/// One request and its release.
#[inline(always)]
pub fn touch(cache: &Cache<Null>, region: Region) {
    std::hint::black_box(hold(cache, region, Mode::Cached).handle());
}

/// An anonymous mapping that costs no memory until it is written.
pub struct Arena(Region);

impl Arena {
    pub fn new(len: usize) -> Self {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: a new mapping.
        let start = unsafe { mmap_anonymous(None, NonZeroUsize::new(len).unwrap(), access, flags) }
            .unwrap();
        Self(Region::new(start.as_ptr().expose_provenance(), len))
    }

    /// With room for this many of [`Self::page`].
    pub fn of_pages(count: usize) -> Self {
        Self::new(2 * count * PAGE)
    }

    pub fn region(&self) -> Region {
        self.0
    }

    /// Regions of one page, two pages apart.
    #[inline(always)]
    pub fn page(&self, index: usize) -> Region {
        Region::new(self.0.addr() + 2 * index * PAGE, PAGE)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: our own mapping.
        unsafe { munmap(NonNull::new(self.0.addr() as *mut c_void).unwrap(), self.0.len()) }
            .unwrap();
    }
}

/// The time of each of `count` operations that `work` does, in nanoseconds.
pub fn nanoseconds_each(count: usize, work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1e9 / count as f64
}

/// The value below which `fraction` of the samples lie.
pub fn quantile(samples: &mut [f64], fraction: f64) -> f64 {
    samples.sort_unstable_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * fraction) as usize]
}
