//! The general hit: look the entry up, hold it, and check that it is still the one.

use super::Engine;
use super::miss::Miss;
use super::waiting::{RoomWait, Witness};
use crate::entry::hazard::Lookup;
use crate::entry::state::Snapshot;
use crate::entry::{Candidate, Descriptor, Reference, thread_id};
use crate::error::Cause;
use crate::os::cancel::NoCancel;
use crate::store::hold::Hold;
use crate::trace::Kind;
use crate::tree::MAX_LEN;
use crate::{Access, Error, Mode, Options, Region};

/// An entry that served a request when it had this state. The state is read first, so a descriptor
/// that belongs to a later generation is never taken for this one's.
type Sighting<'a> = (Candidate<'a>, Snapshot);

/// How far a request has looked without finding a hit.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Searched {
    InPart,
    InVain,
}

impl Engine {
    #[inline(always)]
    pub(crate) fn request(&self, region: Region, options: Options) -> Result<Hold, Error> {
        match self.fast_request(region, options) {
            Some(hold) => Ok(hold),
            None => self.request_slowly(region, &{ options }),
        }
    }

    /// The part of a request that needs no registrar. `None` is a miss, which it does not count.
    #[inline(always)]
    pub(crate) fn hit(&self, region: Region, options: Options) -> Result<Option<Hold>, Error> {
        match self.fast_request(region, options) {
            Some(hold) => Ok(Some(hold)),
            None => self.hit_slowly(region, &{ options }),
        }
    }

    #[inline(always)]
    pub(crate) fn find(&self, region: Region, access: Access) -> Option<Hold> {
        self.fast_hit(region, access, Lookup::Found).or_else(|| self.find_slowly(region, access))
    }

    #[inline(never)]
    fn request_slowly(&self, region: Region, options: &Options) -> Result<Hold, Error> {
        self.search_quietly(region, options).or_else(|searched| {
            match self.attempt_after(searched, region, options, None) {
                Err(error) if self.should_wait(options, &error) => {
                    self.request_patiently(region, options)
                }
                result => result,
            }
        })
    }

    #[cold]
    fn request_patiently(&self, region: Region, options: &Options) -> Result<Hold, Error> {
        let (_no_cancel, mut pace) = (NoCancel::new(), RoomWait::default());
        loop {
            pace.wait(&self.budget, || false);
            match self.attempt(region, options, None) {
                Err(error) if self.should_wait(options, &error) => {}
                result => return result,
            }
        }
    }

    #[inline(never)]
    fn hit_slowly(&self, region: Region, options: &Options) -> Result<Option<Hold>, Error> {
        match self.search_quietly(region, options) {
            Ok(hold) => Ok(Some(hold)),
            Err(searched) => Ok(self.look(searched, region, options)?.ok()),
        }
    }

    /// A whole request, but for waiting for room.
    pub(crate) fn attempt(
        &self,
        region: Region,
        options: &Options,
        witness: Option<&Witness>,
    ) -> Result<Hold, Error> {
        self.attempt_after(Searched::InPart, region, options, witness)
    }

    #[inline(never)]
    fn attempt_after(
        &self,
        searched: Searched,
        region: Region,
        options: &Options,
        witness: Option<&Witness>,
    ) -> Result<Hold, Error> {
        self.look(searched, region, options)?.or_else(|miss| self.miss(miss, options, witness))
    }

    /// The hits that need no word from the monitor or a device, wherever they are in the tree.
    #[inline(always)]
    fn search_quietly(&self, region: Region, options: &Options) -> Result<Hold, Searched> {
        let Options { access, mode, is_exact, .. } = *options;
        let record = self.record_after_fast_hit().ok_or(Searched::InPart)?;
        let is_plain = mode == Mode::Cached && !options.has_forbidden_rights();
        if !is_plain || region.end() <= region.addr() || !self.check.passes() {
            return Err(Searched::InPart);
        }
        let fits = |entry: Candidate<'_>| !is_exact || entry.is_exactly(region, access);
        let (entry, seen) = self.search_where(region, access, fits).ok_or(Searched::InVain)?;
        if !seen.takes_hazards() {
            return Err(Searched::InPart);
        }
        // SAFETY: the record is this thread's in this store, and `seen` takes hazards.
        let hold = unsafe { Hold::acquire(record, entry, seen) }
            .and_then(|hold| hold.keep_if(entry.serves(region, access) && fits(entry)));
        hold.inspect(|_| record.count(Lookup::Hit)).ok_or(Searched::InPart)
    }

    /// Checks the request, and looks for any hit.
    #[inline(always)]
    fn look(
        &self,
        searched: Searched,
        region: Region,
        options: &Options,
    ) -> Result<Result<Hold, Miss>, Error> {
        let Options { access, mode, is_exact, .. } = *options;
        let pages = self.check_request(region, options)?;
        let no_cancel = NoCancel::new();
        let is_monitored = mode != Mode::Bypass && self.watch.catch_up(pages);
        let fits = |entry: Candidate<'_>| !is_exact || entry.is_exactly(region, access);
        if is_monitored
            && mode == Mode::Cached
            && searched == Searched::InPart
            && let Some(sighting) = self.search_where(region, access, fits)
            && let Some(hold) = self.hold_checked(sighting, region, access)?
            && let Some(hold) = hold.keep_if(fits(sighting.0))
        {
            self.count(Lookup::Hit);
            return Ok(Ok(self.traced(Kind::Request, (region, options), None, hold)));
        }
        Ok(Err(Miss { asked: region, pages, is_monitored, no_cancel }))
    }

    /// Gives the pages of a request that can be made.
    #[inline(always)]
    pub(super) fn check_request(&self, region: Region, options: &Options) -> Result<Region, Error> {
        if options.has_forbidden_rights() {
            return Err(Cause::RemoteRights.into());
        }
        let pages = self.pages_of(region)?;
        if self.is_forked() {
            return Err(Cause::Forked.into());
        }
        if thread_id::in_callback_of(self.store.budget_id()) {
            return Err(Cause::Reentrant.into());
        }
        if region.len() > self.policy.longest {
            return Err(Cause::TooLarge(region, self.policy.longest).into());
        }
        Ok(pages)
    }

    #[inline(never)]
    fn find_slowly(&self, region: Region, access: Access) -> Option<Hold> {
        let _no_cancel = NoCancel::new();
        self.record_after_fast_hit();
        let found = self.find_for_certain(region, access);
        self.count(if found.is_some() { Lookup::Found } else { Lookup::NotFound });
        Some(self.traced(Kind::Find, (region, &Options::new(access)), None, found?))
    }

    /// No miss follows to look again under the lock, so the answer "none" must be right.
    fn find_for_certain(&self, region: Region, access: Access) -> Option<Hold> {
        if self.pages_of(region).is_err() || self.is_forked() {
            return None;
        }
        let monitored = self.watch.catch_up(region);
        self.store.hazards.own_or_new();
        loop {
            let (entry, seen) = self.search(region, access).or_else(|| {
                // Recycling can hide an entry from a search, but not under a guard.
                let _guard = self.store.tree.read();
                self.search(region, access)
            })?;
            if !monitored && !seen.is_device() {
                return None;
            }
            if let Some(hold) = self.hold_checked((entry, seen), region, access).ok()? {
                return Some(hold);
            }
        }
    }

    pub(super) fn pages_of(&self, region: Region) -> Result<Region, Error> {
        if region.is_empty() {
            return Err(Cause::Empty(region).into());
        }
        let pages =
            region.whole_pages(self.policy.page_size).filter(|pages| pages.len() <= MAX_LEN);
        pages.ok_or_else(|| Cause::Wraps(region).into())
    }

    #[inline(never)]
    fn search(&self, region: Region, access: Access) -> Option<Sighting<'_>> {
        self.search_where(region, access, |_| true)
    }

    #[inline(always)]
    pub(super) fn search_where(
        &self,
        region: Region,
        access: Access,
        fits: impl Fn(Candidate<'_>) -> bool,
    ) -> Option<Sighting<'_>> {
        self.store.tree.search(region, |entry| {
            let seen = entry.state.load();
            let serves = || entry.serves(region, access);
            (seen.takes_holds() && serves() && fits(entry)).then_some((entry, seen))
        })
    }

    /// Holds the entry if it still serves the request and, for device memory, its allocation lives.
    fn hold_checked(
        &self,
        (entry, seen): Sighting<'_>,
        region: Region,
        access: Access,
    ) -> Result<Option<Hold>, Error> {
        // Asked before the hold, so that a freed allocation is not counted as unmapped while held.
        let identity = entry.identity(seen);
        if let Some(identity) = identity
            && !self.allocation_lives(entry.region(), identity)?
        {
            return Ok(None);
        }
        let hold = match self.store.hazards.own_or_new().filter(|_| seen.takes_hazards()) {
            // SAFETY: the record is this thread's in this store, and `seen` takes hazards.
            Some(record) => unsafe { Hold::acquire(record, entry, seen) },
            None => Reference::acquire(entry, seen).map(Hold::from),
        };
        let wanted = Descriptor { region, access, identity };
        Ok(hold.and_then(|hold| hold.keep_if(entry.descriptor(entry.state.load()).serves(wanted))))
    }
}
