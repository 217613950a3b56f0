//! Faults a large range in before the registrar pins it.
//!
//! A pin that has to fault its pages in keeps the kernel's `mmap_lock` all along, and any thread that grows
//! its heap waits for that. In chunks the lock comes free often, and threads can share the work.

use super::Engine;
use crate::budget::Amount;
use crate::os::{self, parallel};
use crate::sync::try_collect;
use crate::{Access, Region};

/// Less than this is touched or pinned in about the time that threads take to start.
pub(super) const LARGE: usize = 4 << 20;
const CHUNK: usize = os::HUGE_PAGE;

/// It touches no more than may stay pinned: the registrar may refuse the pages, or pin nothing.
pub(super) fn prefault<'a>(
    ranges: impl Iterator<Item = (&'a Engine, Region)>,
    access: Access,
    threads: usize,
) {
    let mut total = Amount::default();
    let affordable = ranges
        .filter(|(engine, region)| region.len() >= LARGE && engine.is_on_host(*region))
        .take_while(|(engine, region)| {
            total.cacheable_bytes += region.len();
            total.fits(Amount::default(), engine.budget.limits.soft)
        });
    let chunks_of = |(_, region): (&Engine, Region)| {
        let starts = (region.addr()..region.end()).step_by(CHUNK);
        starts.map(move |start| Region::new(start, CHUNK).intersection(region))
    };
    let chunks = try_collect(affordable.flat_map(chunks_of)).unwrap_or_default();
    let writes = [Access::LOCAL_WRITE, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC]
        .iter()
        .any(|right| access.contains(*right));
    let populate = if writes { os::populate } else { os::populate_for_reading };
    if !chunks.is_empty() {
        parallel::for_each(chunks.len(), threads, |index| populate(chunks[index]));
    }
}

impl Engine {
    /// For a background request, on its worker.
    pub(crate) fn prefault(&self, region: Region, access: Access) {
        prefault([(self, region)].into_iter(), access, 1);
    }
}
