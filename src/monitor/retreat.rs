//! Ending the watch on pages that stay mapped: where nothing is cached any more, and everywhere once the
//! process runs short of mappings.
//!
//! Other threads go on using those pages. So a retreat announces its range, and until it is over nobody
//! records a watch there. A miss that relies on an older record has published its entry first, and the
//! retreat finds that.
//!
//! Async-signal-safe, all of it.

use super::kernel::{Kernel, Room};
use super::listeners::Change;
use super::observer::Observer;
use super::page_map::Fact;
use super::watching::{BLOCK, SMALL_MAPPING, byte_after, byte_before};
use crate::Region;
use crate::sync::size;

/// Looking for entries and watching again cost about as much as a few discards of watched pages, so only
/// one in this many looks. It is prime, so that it falls in step with no loop of the program's.
const DISCARDS_PER_LOOK: u64 = size(13, 1) as u64;

impl<K: Kernel> Observer<K> {
    /// A hooked discard has had to pause the watch on `pages`. Spares the next ones that, if it can.
    pub(super) fn retreat_if_unused(&self, pages: Region) {
        self.paused_discards.bump();
        if self.paused_discards.get().is_multiple_of(DISCARDS_PER_LOOK)
            && let Some(extent) = self.unused_extent(pages)
        {
            self.retreat(extent, || !self.listeners.have_entries(extent));
        }
    }

    /// The whole watch around `pages` if that is short, or else their blocks if those can be split off.
    fn unused_extent(&self, pages: Region) -> Option<Region> {
        let blocks = pages.whole_pages(BLOCK)?;
        let reach = SMALL_MAPPING + BLOCK;
        let window = Region::between(
            blocks.addr().saturating_sub(reach),
            blocks.end().saturating_add(reach),
        );
        let run = self.pages.runs(Fact::Watched, window).find(|run| run.overlaps(pages))?;
        let is_whole = window.addr() < run.addr() && run.end() < window.end();
        if is_whole && !self.listeners.have_entries(run) {
            return Some(run);
        }
        let part = blocks.intersection(run);
        let across_borders = byte_before(part).hull(byte_after(part)).intersection(run);
        let can_rejoin =
            [Fact::Hooked, Fact::Joinable].iter().all(|fact| self.pages.all(*fact, across_borders));
        (can_rejoin
            && !self.listeners.have_entries(part)
            && self.note_border() == Some(Room::Ample))
        .then_some(part)
    }

    /// `is_clear` must tell, or see to it, that no entry relies on the watch.
    fn retreat(&self, extent: Region, is_clear: impl FnOnce() -> bool) {
        let Some(_announced) = self.calls.enter_retreat(extent) else { return };
        self.vmas.invalidate(extent);
        if !is_clear() {
            return;
        }
        for run in self.pages.runs(Fact::Watched, extent) {
            self.pages.insert(Fact::Parted, run);
            // Twice, since another thread's hook may renew its watch between the first and the removal of
            // the marks. Calls on a watched page that has no mark would wait for the reader.
            self.end_watch(run).inspect(|ended| _ = self.kernel.unwatch(*ended));
        }
        self.vmas.invalidate(extent);
    }

    /// Notes something that may add mappings. `None` means that they need counting, which a hook must
    /// leave to others.
    ///
    /// Holes in watched memory that are filled by mappings which cannot merge add to them with no miss at
    /// all. Only the end of the watch stops that.
    pub(super) fn note_border(&self) -> Option<Room> {
        let room = self.kernel.note_border();
        if room.is_none() {
            self.listeners.ask_for_maintenance();
        } else if room == Some(Room::Overdrawn)
            && let Some(_inside) = self.enter_hook()
            && self.pages.any(Fact::Watched, Region::EVERYTHING)
        {
            self.retreat(Region::EVERYTHING, || {
                let watched = self.pages.runs(Fact::Watched, Region::EVERYTHING);
                watched.for_each(|run| self.listeners.notify(run, Change::Possible));
                true
            });
        }
        room
    }
}
