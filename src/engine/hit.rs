//! The hit path: look the entry up, hold it, and check that it is still the one.

use std::sync::Arc;

use super::lanes::Event;
use super::{Engine, Hold, seat};
use crate::error::Cause;
use crate::index::entry::Key;
use crate::index::state::Change;
use crate::index::{Entry, EntryRef, MAX_LEN};
use crate::{Access, Error, Mode, Region};

impl Engine {
    #[inline(always)]
    pub(crate) fn request(
        self: &Arc<Self>,
        region: Region,
        access: Access,
        mode: Mode,
    ) -> Result<Hold, Error> {
        if mode == Mode::Cached
            && let Some(hold) = self.quick_hit(region, access, Event::Hit)
        {
            return Ok(hold);
        }
        self.request_slowly(region, access, mode)
    }

    #[inline(always)]
    pub(crate) fn find(&self, region: Region, access: Access) -> Option<Hold> {
        self.quick_hit(region, access, Event::Found).or_else(|| self.find_slowly(region, access))
    }

    /// The common case: the monitor has nothing to say, the thread has been here before, and the
    /// entry is cached host memory.
    ///
    /// Among many regions its instruction count matters more than its atomics, since that decides
    /// whether the processor can overlap the cache misses of consecutive requests.
    #[inline(always)]
    fn quick_hit(&self, region: Region, access: Access, event: Event) -> Option<Hold> {
        let lane = self.lanes.mine()?;
        let (start, end) = (region.addr(), region.addr().wrapping_add(region.len()));
        if end <= start || !self.gate.is_open() {
            return None;
        }
        let serves = |entry: &Entry| entry.covers(start, end) && entry.access().serves(access);
        let entry = match self.tree.best_guess(start, end) {
            Some(entry) if serves(&entry) => entry,
            _ => self.usable_entry(region, access)?,
        };
        let hold = Hold::in_lane(lane, entry)?;
        // The entry's memory may have been recycled between the lookup and the hold.
        if !serves(&entry) {
            return None;
        }
        lane.count(event);
        Some(hold)
    }

    #[inline(never)]
    fn request_slowly(
        self: &Arc<Self>,
        region: Region,
        access: Access,
        mode: Mode,
    ) -> Result<Hold, Error> {
        let pages = self.pages_of(region)?;
        if self.is_forked() {
            return Err(Cause::Forked.into());
        }
        if seat::in_callback() {
            return Err(Cause::Reentrant.into());
        }
        let monitored = mode != Mode::Bypass && self.watch.catch_up();
        if monitored
            && mode == Mode::Cached
            && let Some(entry) = self.usable_entry(region, access)
            && let Some(hold) = self.hold_checked(entry, region, access)?
        {
            self.lanes.count(Event::Hit);
            return Ok(hold);
        }
        self.miss(region, pages, access, mode, monitored)
    }

    #[inline(never)]
    fn find_slowly(&self, region: Region, access: Access) -> Option<Hold> {
        let found = self.search(region, access);
        self.lanes.count(if found.is_some() { Event::Found } else { Event::NotFound });
        found
    }

    fn search(&self, region: Region, access: Access) -> Option<Hold> {
        if self.pages_of(region).is_err() || self.is_forked() {
            return None;
        }
        let monitored = self.watch.catch_up();
        self.lanes.mine_or_new();
        loop {
            // No miss follows to look again under the lock, so "none" must hold up to recycling.
            let entry = self.usable_entry(region, access).or_else(|| {
                let _walk = self.tree.walk();
                self.usable_entry(region, access)
            })?;
            if let Some(hold) = self.hold_checked(entry, region, access).ok()? {
                return (monitored || entry.identity().is_some()).then_some(hold);
            }
        }
    }

    fn pages_of(&self, region: Region) -> Result<Region, Error> {
        if region.is_empty() {
            return Err(Cause::Empty(region).into());
        }
        let pages =
            region.whole_pages(self.policy.page_size).filter(|pages| pages.len() <= MAX_LEN);
        pages.ok_or_else(|| Cause::Wraps(region).into())
    }

    #[inline(never)]
    fn usable_entry(&self, region: Region, access: Access) -> Option<EntryRef> {
        let suits =
            |entry: &Entry| entry.access().serves(access) && entry.state.load().takes_holds();
        self.tree.find_covering(region.addr(), region.end(), suits)
    }

    /// Holds `entry` if it still serves the request and, for device memory, its allocation lives.
    fn hold_checked(
        &self,
        entry: EntryRef,
        region: Region,
        access: Access,
    ) -> Result<Option<Hold>, Error> {
        // Asked before the hold, so that a freed allocation is not counted as unmapped while held.
        let identity = entry.identity();
        if identity.is_some() {
            let current = self.allocation_at(region.addr())?.map(|(_, identity)| identity);
            if identity != current {
                // The first byte: an old allocation's entries all have it, and no live neighbour does.
                let first_byte = Region::new(region.addr(), 1);
                self.invalidate_where(first_byte, Change::Certain, |each| {
                    each.identity() != current
                });
                return Ok(None);
            }
        }
        let lane = self.lanes.mine_or_new();
        let hold = match lane.filter(|_| entry.state.load().takes_slot_holds()) {
            Some(lane) => Hold::in_lane(lane, entry),
            None => Hold::in_count(entry),
        };
        Ok(hold.filter(|_| entry.key().serves(Key { region, access, identity })))
    }
}
