//! Which pages userfaultfd watches.
//!
//! A watch has three costs. A call that replaces watched pages sleeps until the reader has its event.
//! Ending a watch walks the page tables. And watched and unwatched pages never share a mapping, so
//! each border between them adds one. Hence these rules:
//!
//! - A large mapping is watched in blocks, and only where something is cached.
//! - A hook ends the watch on its pages before the call, and renews it if they stay.
//! - A [new mapping](super::fresh) among watched ones is watched at once, so that it merges with them,
//!   unless it is taken for a throwaway.
//! - A watch that only gets in the way of discards [ends](super::retreat).
//!
//! Async-signal-safe, but for `watch_for_miss` and what only that calls.

use super::kernel::{Kernel, Kind, Mapping, Refusal, Room};
use super::listeners::Change;
use super::observer::Observer;
use super::page_map::Fact;
use super::status::{HOOKS, USERFAULTFD};
use crate::Region;
use crate::sync::{poll, size};

/// The unit of watching. It is that of transparent huge pages, which a border must not cut.
pub(super) const BLOCK: usize = size(2 << 20, 4 << 12);
/// Ending the watch on a mapping up to this size is cheap enough, so it is never split.
pub(super) const SMALL_MAPPING: usize = size(8 << 20, BLOCK);
/// glibc reserves its arenas in aligned blocks of this size, and grows them with `mprotect`.
const ARENA_ALIGNMENT: usize = 64 << 20;
/// How long a miss lets hooked calls pass before it watches their pages all the same: about 3 ms.
const POLLS_FOR_CALLS: usize = size(72, 0);

impl<K: Kernel> Observer<K> {
    /// Watches `wanted`, which lies in `mapping`, and records that. Unless the result is true, the watch
    /// has only those pages that stayed mapped meanwhile.
    pub(super) fn watch_for_miss(&self, wanted: Region, mapping: Mapping) -> Result<bool, Refusal> {
        let mut room = Room::Scarce;
        if !self.pages.all(Fact::Watched, mapping.region) {
            self.kernel.count_mappings_if_due();
            // Other threads may have used up a whole count's borders since.
            room = self.note_border().unwrap_or(room);
        }
        if !matches!(room, Room::Ample | Room::Scarce) {
            return Err(Refusal::Other);
        }
        let fresh = self.vmas.recent.lookup(wanted).map(|(fresh, _)| fresh);
        let watch = |region: Region| {
            let has_grown = self.pages.any(Fact::Watched, byte_before(region));
            let (system, part) = ((&self.kernel, &self.pages), Mapping { region, ..mapping });
            let is_whole = self.vmas.insert(
                system,
                wanted,
                part,
                Some(&|| self.watch_beside_hooks(region)),
            )?;
            // What was mapped readable has not grown out of a reservation.
            if mapping.kind == Kind::Private
                && region.end() == mapping.region.end()
                && fresh.is_none_or(|fresh| fresh.end() != region.end())
            {
                self.watch_reservation(region.end(), has_grown);
            }
            self.forecast.note_miss(fresh);
            Ok(is_whole)
        };
        let blocks = wanted.whole_pages(BLOCK).unwrap_or(wanted).intersection(mapping.region);
        let splits = room == Room::Ample && self.may_split(mapping, blocks, wanted);
        match watch(if splits { blocks } else { mapping.region }) {
            // The mapping's pages may be larger than a block.
            Err(Refusal::Kind) if splits => watch(mapping.region),
            result => result,
        }
    }

    fn watch_beside_hooks(&self, region: Region) -> Result<(), Refusal> {
        // The mark comes first, so that a hook which the wait overlooks sees it. If that hook is quicker
        // than this watch, its call waits for the reader.
        let was_marked = self.pages.all(Fact::Watched, region);
        self.pages.insert(Fact::Watched, region);
        poll(POLLS_FOR_CALLS, || !self.calls.overlaps(region));
        if self.calls.is_retreating(region) {
            return Err(Refusal::Other);
        }
        self.try_watch(region).inspect_err(|_| {
            if !was_marked {
                self.pages.remove(Fact::Watched, region);
            }
        })
    }

    /// `mremap` refuses a range of several mappings. Its hook joins them again, but that needs a
    /// caller who goes through libc, and pieces that share their record of anonymous pages.
    fn may_split(&self, mapping: Mapping, blocks: Region, wanted: Region) -> bool {
        let across_borders =
            byte_before(blocks).hull(byte_after(blocks)).intersection(mapping.region);
        let worthwhile = self.status.has(HOOKS)
            && matches!(mapping.kind, Kind::Private | Kind::Heap)
            && mapping.region.len() > SMALL_MAPPING
            && self.pages.all(Fact::Hooked, across_borders);
        // The kernel makes that record at a mapping's first write.
        if worthwhile
            && !self.pages.all(Fact::Joinable, blocks)
            && self.kernel.write_to(wanted.addr())
        {
            self.pages.insert(Fact::Joinable, mapping.region);
        }
        worthwhile && self.pages.all(Fact::Joinable, blocks)
    }

    /// Watches the reservation at `end`, if the mapping before it is likely to grow into it.
    ///
    /// Memory that is not watched when it is first touched never merges with a watched neighbour. So each
    /// `mprotect` that lets the mapping grow would add one.
    fn watch_reservation(&self, end: usize, has_grown: bool) {
        let is_arena = |rest: Region| {
            rest.len() < ARENA_ALIGNMENT && rest.end().is_multiple_of(ARENA_ALIGNMENT)
        };
        if let Some(next) = self.kernel.mapping_at(end)
            && next.kind == Kind::Reserved
            && (has_grown || is_arena(next.region))
        {
            self.watch(next.region);
        }
    }

    /// Watches all of each mapping that blocks have split, which makes it one again. Do this before a
    /// fork: in the child the pieces could never merge, and `mremap` would refuse them.
    #[cfg(not(pincache_loom))]
    pub(super) fn join_split_mappings(&self) {
        let Some(_inside) = self.enter_hook().filter(|_| self.status.has(USERFAULTFD)) else {
            return;
        };
        // It may have grown since it was split.
        let widen = |run: Region| {
            let ends = [run.addr(), run.end() - 1].map(|addr| self.kernel.mapping_at(addr));
            ends.iter().flatten().fold(run, |run, end| run.hull(end.region))
        };
        self.pages
            .runs(Fact::Joinable, Region::EVERYTHING)
            .flat_map(|run| self.pages.runs(Fact::Hooked, run))
            .filter(|run| {
                self.pages.any(Fact::Watched, *run) && !self.pages.all(Fact::Watched, *run)
            })
            .for_each(|run| _ = self.watch(widen(run)));
    }

    pub(super) fn watch(&self, pages: Region) -> bool {
        self.try_watch(pages).is_ok()
    }

    fn try_watch(&self, pages: Region) -> Result<(), Refusal> {
        // After a failure the marks stay, since a part of the range may be watched from before.
        self.kernel.watch(pages).inspect_err(|_| self.check_userfaultfd())?;
        self.pages.insert(Fact::Watched, pages);
        Ok(())
    }

    /// Ends our watch on `pages`, and tells between which of them there was one. They stay marked.
    ///
    /// Follow it with [`Self::renew_watch`] or with a report, since the VMA cache has them as watched.
    pub(super) fn pause_watch(&self, pages: Region) -> Option<Region> {
        let pause = |run: &Region| {
            // A mark can be out of date. Watching first proves that no other userfaultfd owns the pages.
            let ours = self.vmas.lookup(*run, |known| known.watched).is_some() || self.watch(*run);
            if ours && !self.kernel.unwatch(*run) {
                self.check_userfaultfd();
            }
            ours
        };
        self.pages.runs(Fact::Watched, pages).filter(pause).reduce(Region::hull)
    }

    /// As [`Self::pause_watch`], and takes the marks away.
    pub(super) fn end_watch(&self, pages: Region) -> Option<Region> {
        self.pause_watch(pages).inspect(|ended| _ = self.pages.remove(Fact::Watched, *ended))
    }

    /// Watches the marked pages again.
    pub(super) fn renew_watch(&self, pages: Region) {
        for run in self.pages.runs(Fact::Watched, pages) {
            if !self.watch(run) {
                self.report_unmapped(run, Change::Possible);
            }
        }
    }

    /// Steps down if the program has closed our descriptor.
    pub(super) fn check_userfaultfd(&self) {
        if self.status.has(USERFAULTFD) && !self.kernel.has_userfaultfd() {
            self.lose(USERFAULTFD);
            self.kernel.dismiss_reader();
        }
    }
}

pub(super) fn byte_before(region: Region) -> Region {
    Region::between(region.addr().saturating_sub(1), region.addr())
}

pub(super) fn byte_after(region: Region) -> Region {
    Region::new(region.end(), 1)
}
