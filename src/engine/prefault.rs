//! Faults a large range in before the registrar pins it.
//!
//! A pin that has to fault its pages in keeps the kernel's `mmap_lock` all along, and any thread that grows
//! its heap waits for that. In chunks the lock comes free often, and threads can share the work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Engine;
use super::waiting::Witness;
use crate::budget::Amount;
use crate::os::{self, parallel};
use crate::sync::try_collect;
use crate::{Access, Region};

/// Less than this is touched or pinned in about the time that threads take to start.
pub(super) const LARGE: usize = 4 << 20;
const CHUNK: usize = os::HUGE_PAGE;

/// A range of a request, with its cache and, if it was queued, its witness.
type Range<'a> = (&'a Engine, Region, Option<&'a Witness>);

/// Touches no more of one request than may stay pinned, since the registrar may yet refuse it.
///
/// What follows a hole or a free may be somebody else's memory, so it stops there. That is only a courtesy: the
/// pages are not watched yet, and nothing but a hook tells of a free.
pub(super) fn prefault<'a>(
    ranges: impl Iterator<Item = Range<'a>>,
    access: Access,
    threads: usize,
) {
    let (mut total, mut chunks) = (Amount::default(), 0);
    let is_wanted = |(engine, region, witness): &Range<'_>| {
        engine.policy.prefaults
            && region.len() >= LARGE
            && witness.is_none_or(|it| it.was_on_host)
            && engine.is_on_host(*region)
    };
    // Each comes with the number of its first chunk.
    let ranges = ranges.filter(is_wanted).map_while(|(engine, region, witness)| {
        let (pages, first) = (region.whole_pages(engine.policy.page_size)?, chunks);
        total.cacheable_bytes = total.cacheable_bytes.saturating_add(pages.len());
        if !total.fits(Amount::default(), engine.budget.bounds()?.soft) || os::has_hole(pages) {
            return None;
        }
        chunks += pages.len().div_ceil(CHUNK);
        Some((first, pages, witness))
    });
    let Some(ranges) = try_collect(ranges).filter(|ranges| !ranges.is_empty()) else { return };

    let writes = [Access::LOCAL_WRITE, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC]
        .iter()
        .any(|right| access.contains(*right));
    let populate = if writes { os::populate } else { os::populate_for_reading };
    let has_stopped = AtomicBool::new(false);
    parallel::for_each(chunks, threads, |index| {
        let (first, pages, witness) = ranges[ranges.partition_point(|it| it.0 <= index) - 1];
        let chunk = Region::new(pages.addr() + (index - first) * CHUNK, CHUNK).intersection(pages);
        if has_stopped.load(Relaxed) || !witness.is_none_or(Witness::is_valid) || !populate(chunk) {
            has_stopped.store(true, Relaxed);
        }
    });
}

impl Engine {
    /// For a background request, on its worker.
    pub(crate) fn prefault(&self, region: Region, access: Access, witness: &Witness) {
        prefault([(self, region, Some(witness))].into_iter(), access, 1);
    }
}
