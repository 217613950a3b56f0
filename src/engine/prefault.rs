//! Faults a large range in before the registrar pins it.
//!
//! A pin that has to fault its pages in keeps the kernel's `mmap_lock` all along, and any thread that grows
//! its heap waits for that. In chunks the lock comes free often, and threads can share the work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Engine;
use super::waiting::Witness;
use crate::budget::Amount;
use crate::os::{self, parallel};
use crate::{Access, Region};

/// Less than this is touched or pinned in about the time that threads take to start.
pub(super) const LARGE: usize = 4 << 20;
const CHUNK: usize = os::HUGE_PAGE;

impl Engine {
    /// Does nothing unless `region` fits the limits beside the `total` of its request so far, which it adds to.
    ///
    /// It stops at a hole, and when `witness` hears of a free, since what follows may be somebody else's memory.
    pub(super) fn prefault(
        &self,
        (region, access): (Region, Access),
        witness: Option<&Witness>,
        threads: usize,
        total: &mut Amount,
    ) {
        let is_on_host = || witness.is_none_or(|it| it.was_on_host) && self.is_on_host(region);
        if !self.policy.prefaults || region.len() < LARGE || !is_on_host() {
            return;
        }
        total.cacheable_bytes = total.cacheable_bytes.saturating_add(region.len());
        let Some(pages) = region.whole_pages(self.policy.page_size) else { return };
        if !total.fits(Amount::default(), self.budget.limits.soft) || os::has_hole(pages) {
            return;
        }
        let writes = [Access::LOCAL_WRITE, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC]
            .iter()
            .any(|right| access.contains(*right));
        let populate = if writes { os::populate } else { os::populate_for_reading };
        let has_stopped = AtomicBool::new(false);
        parallel::for_each(pages.len().div_ceil(CHUNK), threads, |index| {
            let chunk = Region::new(pages.addr() + index * CHUNK, CHUNK).intersection(pages);
            if has_stopped.load(Relaxed)
                || !witness.is_none_or(Witness::is_valid)
                || !populate(chunk)
            {
                has_stopped.store(true, Relaxed);
            }
        });
    }

    /// For a background request, on its worker.
    pub(crate) fn prefault_alone(&self, region: Region, access: Access, witness: &Witness) {
        self.prefault((region, access), Some(witness), 1, &mut Amount::default());
    }
}
