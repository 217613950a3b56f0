//! Fixed buffers for a ring on each thread, as all threads see them.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{fmt, future, io};

use super::FixedBuffers;
use super::copies::Copies;
use super::request::RingRequest;
use super::ring_buffers::RingBuffers;
use super::roster::Roster;
use crate::{Builder, Region, Stats};

/// Fixed buffers for any number of rings, each on its own thread, within one budget. The rings may have
/// `IORING_SETUP_SINGLE_ISSUER` and `IORING_SETUP_DEFER_TASKRUN`. Clones are the same.
///
/// Where the kernel can clone buffers, each is [pinned once](Self::pins_once), in the background, and the
/// rings copy its slot. Elsewhere each ring pins for itself, on its own thread. The calls are the same.
///
/// An [`Error`](crate::Error) of the cache comes back from [`io::Error::downcast`].
///
/// ```no_run
/// use std::{os::fd::AsFd, time::Duration};
/// use pincache::{Cache, Region, backend::io_uring::Rings};
///
/// # fn main() -> std::io::Result<()> {
/// let rings = Rings::new(Cache::builder().hard_max_bytes(128 << 20), 1024)?;
///
/// // On each thread:
/// let ring: io_uring::IoUring =
///     io_uring::IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(8)?;
/// let buffers = rings.attach(ring.as_fd())?;
/// let data = vec![0u8; 65536];
/// let fixed = buffers.acquire(Region::of(&data), Duration::from_secs(1))?;
/// let buf_index: u16 = fixed.index();
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Rings {
    roster: Arc<Roster>,
    /// For the cache of a ring that pins for itself.
    settings: Builder,
    slots: u16,
}

impl Rings {
    /// Sets up with these `settings`, for buffer tables of `slots` entries. Where buffers are pinned
    /// once, that is the number for all rings together.
    ///
    /// # Errors
    /// As [`FixedBuffers::new`] and [`Builder::build`], or io_uring is not available.
    pub fn new(settings: Builder, slots: u16) -> io::Result<Self> {
        let cache =
            settings.clone().single_thread(false).build(FixedBuffers::on_side_ring(slots)?)?;
        let settings =
            settings.without_budget_settings().budget(&cache.budget()).single_thread(true);
        Ok(Self { roster: Arc::new(Roster::new(cache)), settings, slots })
    }

    /// Gives `ring` a buffer table, and manages it from now on. Call it on the ring's thread.
    ///
    /// The descriptor is duplicated, so the ring may be closed before or after the result is dropped.
    ///
    /// # Errors
    /// As [`FixedBuffers::new`]. Or this is a forked child, or the process had other privileges when it
    /// set the ring up than when it made this value, so that the kernel refuses to share buffers.
    pub fn attach(&self, ring: BorrowedFd<'_>) -> io::Result<RingBuffers> {
        let (roster, side) = (self.roster.clone(), self.roster.cache.registrar());
        side.check_owner()?;
        if self.pins_once() {
            RingBuffers::copying(roster, Copies::new(ring, self.slots, side)?)
        } else {
            RingBuffers::pinning(
                roster,
                self.settings.clone().build(FixedBuffers::new(ring, self.slots)?)?,
            )
        }
    }

    /// Does as much for a request as can be done away from a ring's thread, on any executor. Where buffers
    /// are pinned once it waits for room and for the pin, and otherwise it is ready at once.
    ///
    /// # Errors
    /// As [`RingBuffers::poll`].
    pub async fn prepare(&self, region: Region) -> io::Result<RingRequest> {
        let mut request = RingRequest::new(region);
        request.bind(&self.roster)?;
        if self.pins_once() {
            future::poll_fn(|context| request.poll_pin(&self.roster, context)).await?;
        }
        Ok(request)
    }

    /// Whether the rings share each pin, and misses are made in the background.
    pub fn pins_once(&self) -> bool {
        self.roster.cache.registrar().can_be_copied()
    }

    /// As [`Cache::invalidate`](crate::Cache::invalidate), for all rings. But it takes a lock, so it is not
    /// for a signal handler or for the inside of `free()`.
    pub fn invalidate(&self, region: Region) {
        self.roster.invalidate(region);
    }

    /// The statistics of all rings together. A buffer that some ring has a copy of counts as held, in
    /// `held_unmaps` too. Where each ring pins for itself, `peak_bytes` is the highest of any one.
    pub fn stats(&self) -> Stats {
        self.roster.stats()
    }
}

impl fmt::Debug for Rings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rings").field("pins_once", &self.pins_once()).finish_non_exhaustive()
    }
}
