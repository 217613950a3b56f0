//! The registrations of all the caches of a budget, and the steps that decide an entry's fate.
//!
//! A `&mut Registry` proves that the budget's lock is held. An entry that is condemned here is only
//! listed: the [guard](super::guard) deregisters it before it gives the lock up for good.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::{io, mem};

use super::batch::Batch;
use super::ghosts::Ghosts;
use super::limits::{Amount, Bounds};
use super::lru::{Lru, Oldest, Pool};
use crate::Limits;
use crate::entry::clock::Clock;
use crate::entry::state::{Evicted, Lifetime, Released, Retired};
use crate::entry::thread_id::BudgetId;
use crate::entry::{Condemned, Entry, EntryPtr, Reference};
use crate::monitor::Change;
use crate::reason::{Eviction, Fate};
use crate::store::{Outcome, Store};

/// With fewer, coalescing would soon leave a single entry, which any `free` takes away whole.
const FEWEST_KEYS_TO_LACK: usize = 8;

/// The evictions that are for a limit on how much there is.
pub(super) const LIMITED: [Eviction; 4] =
    [Eviction::Bytes, Eviction::DeviceBytes, Eviction::Regions, Eviction::IdleRegions];

pub(crate) struct Registry {
    /// What the user has set.
    pub(crate) given: Limits,
    /// What is in force. It lags behind only during a [change](super::resize).
    pub(crate) limits: Bounds,
    /// The budget may still be above limits that were lowered, so entries that become idle are checked.
    pub(super) is_shrinking: bool,
    lru: Lru,
    pub(crate) ghosts: Ghosts,
    /// The size of all registrations, and the most that it has been.
    pinned_bytes: u64,
    pub(super) peak_bytes: u64,
    /// All that is registered or being registered, dead entries included.
    pub(crate) pinned: Amount,
    /// The part of that which registrars have failed to deregister.
    pub(crate) leaked: Amount,
    /// Counts the events after which a request that found no room may find some.
    pub(super) vacancies: u64,
    /// How often `pinned` has been added to.
    pub(super) charges: u64,
    /// Condemned since the lock was taken, and the room that they will free.
    condemned: Batch,
    condemned_amount: Amount,
    /// The room of all that is condemned, wherever it waits.
    leaving: Amount,
    /// How many entries have ever been listed there.
    pub(super) condemnations: u64,
    /// How many regions were pinned when a registrar last seemed to be out of keys, unless there have been more since.
    pub(super) keys: usize,
    /// How many deregistrations have ended.
    pub(crate) deregistrations: u64,
    /// Who waits for which entry's deregistration, by the entry's address. Unlike a hash table it
    /// never needs a large allocation.
    revocations: BTreeMap<usize, Vec<Arc<Outcome>>>,
    /// The tasks of the revocations that have ended, for the guard to wake.
    pub(super) wakers: Vec<Waker>,
    /// The LRU was empty and no longer is, so the idle timeout must start to run.
    pub(super) needs_timer: bool,
}

impl Registry {
    pub(super) fn new(given: Limits) -> Self {
        Self {
            given,
            limits: Bounds::new(&given),
            is_shrinking: false,
            lru: Lru::new(),
            ghosts: Ghosts::default(),
            pinned_bytes: 0,
            peak_bytes: 0,
            pinned: Amount::default(),
            leaked: Amount::default(),
            vacancies: 0,
            wakers: Vec::new(),
            condemned: Batch::default(),
            condemned_amount: Amount::default(),
            leaving: Amount::default(),
            charges: 0,
            condemnations: 0,
            keys: usize::MAX,
            deregistrations: 0,
            revocations: BTreeMap::new(),
            needs_timer: false,
        }
    }

    pub(super) fn clock(&self) -> Arc<Clock> {
        self.lru.clock.clone()
    }

    pub(crate) fn budget_id(&self) -> BudgetId {
        self.lru.clock.budget_id()
    }

    /// The lock gives rights over this budget's entries only, so each step starts here.
    fn store_of<'a>(&self, entry: Entry<'a>) -> &'a Store {
        let store = Store::of(entry);
        assert!(Arc::ptr_eq(&store.hazards.clock, &self.lru.clock), "an entry of another budget");
        store
    }

    /// Makes a pending entry usable.
    ///
    /// # Safety
    /// The caller created the entry, and has given it its handle.
    pub(super) unsafe fn complete(&mut self, entry: Entry<'_>, lifetime: Lifetime) {
        let (counters, len) = (&self.store_of(entry).counters, entry.registered().len() as u64);
        counters.registrations.bump();
        counters.bytes_registered.add(len);
        counters.pinned_regions.bump();
        counters.pinned_bytes.add(len);
        counters.peak_bytes.set(counters.peak_bytes.get().max(counters.pinned_bytes.get()));
        self.pinned_bytes = self.pinned_bytes.wrapping_add(len);
        self.peak_bytes = self.peak_bytes.max(self.pinned_bytes);
        if self.pinned.regions > self.keys {
            self.keys = usize::MAX;
        }
        // Under a bound on idle entries, an entry joins the LRU only when it is released.
        let into_lru = self.limits.idle_regions == usize::MAX;
        // SAFETY: the caller's promise, and the lock.
        unsafe {
            if entry.state.complete(lifetime, into_lru).in_lru() {
                self.enter_lru(entry);
            }
        }
    }

    /// # Safety
    /// The entry's state has just gained `IN_LRU`.
    unsafe fn enter_lru(&mut self, entry: Entry<'_>) {
        // SAFETY: the caller's promise. It is unlinked before it is condemned (entry rule 4).
        unsafe { self.lru.push(entry) };
        self.vacancies += 1;
        self.needs_timer |= self.lru.len() == 1 && self.given.idle_timeout.is_some();
        while self.lru.len() > self.limits.idle_regions {
            self.try_evict_oldest(Eviction::IdleRegions);
        }
        if entry.registered().len() > self.limits.entry_bytes {
            self.expel(entry, Eviction::Request);
        } else if self.is_shrinking {
            self.shrink_by(entry);
        }
    }

    /// Lets an entry that has just become idle go, if it helps the budget get within its lowered limits.
    #[cold]
    fn shrink_by(&mut self, entry: Entry<'_>) {
        let is_device = entry.state.load().is_device();
        let bytes = if is_device { Eviction::DeviceBytes } else { Eviction::Bytes };
        match [bytes, Eviction::Regions].into_iter().find(|it| self.exceeds_given_limits(*it)) {
            Some(cause) => _ = self.expel(entry, cause),
            None => self.is_shrinking = LIMITED.iter().any(|it| self.exceeds_given_limits(*it)),
        }
    }

    /// Whether what is not condemned exceeds the limit that has been given for `cause`, one of [`LIMITED`].
    pub(super) fn exceeds_given_limits(&self, cause: Eviction) -> bool {
        let (given, mut there) = (Bounds::new(&self.given), self.pinned);
        there -= self.leaving;
        let exceeds = |part: fn(Amount) -> usize| part(there) > part(given.soft);
        match cause {
            Eviction::Bytes => exceeds(|it| it.bytes) || exceeds(|it| it.cacheable_bytes),
            Eviction::DeviceBytes => exceeds(|it| it.device_bytes),
            Eviction::Regions => {
                there.regions - self.leaked.regions > given.soft.regions
                    || there.regions > given.hard.regions
            }
            _ => self.lru.len() > given.idle_regions,
        }
    }

    pub(crate) fn release(&mut self, reference: Reference) {
        // SAFETY: under the lock the entry stays in its tree. This gives up the reference.
        unsafe {
            let entry = reference.into_ptr().as_ref();
            self.store_of(entry);
            match entry.state.release_locked() {
                Released::Done => {}
                Released::Idle => self.enter_lru(entry),
                Released::Dead => _ = self.retire(entry),
            }
        }
    }

    /// # Safety
    /// The entry is this budget's, and its tracker counts an access of the caller's, which this ends.
    #[cfg_attr(not(feature = "key-table"), allow(dead_code))]
    pub(super) unsafe fn end_access(&mut self, entry: EntryPtr) {
        // SAFETY: the access keeps the entry in its tree, and then the lock does.
        let entry = unsafe { entry.as_ref() };
        let state = entry.state.load();
        // SAFETY: the caller's promise.
        if !entry.tracker(state).is_some_and(|tracker| unsafe { tracker.accesses.end_locked() }) {
            return;
        }
        // SAFETY: if the entry is condemned, `condemn` found accesses and made no token. Otherwise an
        // evictor may have unlinked it. Taking and dropping a reference then puts it back in the LRU.
        unsafe {
            if state.is_condemned() {
                self.list_new(Condemned::new(entry));
            } else {
                entry.state.add_reference();
                self.release(Reference::from_ptr(entry.ptr()));
            }
        }
    }

    /// Takes `entry` out of service, and tells whether it is now listed for deregistration. If it is
    /// in use, the end of its last use lists it.
    pub(crate) fn retire(&mut self, entry: Entry<'_>) -> bool {
        let store = self.store_of(entry);
        // SAFETY: the lock is held, `IN_LRU` says whether it is linked, and each verdict is followed.
        unsafe {
            let state = entry.state.load();
            if state.was_replaced() && !state.is_condemned() {
                self.ghosts.remember(store.serial, entry.region(), Fate::Replaced);
            }
            if state.in_lru() {
                self.lru.remove(entry);
            }
            loop {
                match entry.state.retire() {
                    Retired::Scan(seen) => store.hazards.promote(entry, seen),
                    Retired::NotYours => return false,
                    Retired::Condemned => return self.condemn(entry),
                }
            }
        }
    }

    /// Retires `entry`, and announces `outcome` once it has been deregistered.
    pub(super) fn revoke(&mut self, entry: Entry<'_>, outcome: Arc<Outcome>) {
        let before = entry.state.invalidate(entry.state.load(), Change::Certain);
        if !before.is_invalid() {
            self.store_of(entry).counters.invalidations.bump_shared();
        }
        // Otherwise peers could go on using a software key for as long as anyone holds the entry.
        if let Some(tracker) = entry.tracker(before) {
            tracker.revoke();
        }
        self.revocations.entry(entry.id()).or_default().push(outcome);
        self.retire(entry);
    }

    pub(super) fn is_awaited(&self, entry: Entry<'_>) -> bool {
        self.revocations.contains_key(&entry.id())
    }

    /// Whether the entry is in use. A hit or an access that is under way and is counted here will succeed.
    pub(crate) fn is_in_use(&mut self, entry: Entry<'_>) -> bool {
        let state = entry.state.load();
        if state.in_lru() {
            // SAFETY: the lock is held, and the entry is in the LRU.
            unsafe { self.store_of(entry).hazards.promote(entry, state) };
        }
        let accessed = entry.tracker(state).is_some_and(|tracker| tracker.accesses.await_end());
        accessed || entry.state.load().references() > 0
    }

    /// Evicts `entry` if it is idle, and tells whether it is now listed for deregistration. Either way
    /// it is no longer the oldest.
    pub(crate) fn try_evict(&mut self, entry: Entry<'_>, cause: Eviction) -> bool {
        let store = self.store_of(entry);
        if !entry.state.load().in_lru() {
            return false;
        }
        // SAFETY: the lock is held, the entry is in the LRU, and each verdict is followed.
        unsafe {
            let seen = entry.state.take_groups();
            store.hazards.promote(entry, seen);
            let accessed = entry.tracker(seen).is_some_and(|tracker| tracker.accesses.await_end());
            match entry.state.evict(accessed) {
                Evicted::Invalid => return self.retire(entry),
                Evicted::InUse => self.lru.remove(entry),
                Evicted::JustHit => {
                    self.lru.remove(entry);
                    self.lru.push(entry);
                }
                Evicted::Condemned => {
                    self.lru.remove(entry);
                    self.note_eviction(entry, cause);
                    return self.condemn(entry);
                }
            }
        }
        false
    }

    /// As [`Self::try_evict`], but an entry that is being hit goes too. It would stay in the LRU, where no release
    /// takes the lock and looks at the limits.
    pub(super) fn expel(&mut self, entry: Entry<'_>, cause: Eviction) -> bool {
        let is_listed = self.try_evict(entry, cause);
        if !entry.state.load().in_lru() {
            return is_listed;
        }
        self.note_eviction(entry, cause);
        self.retire(entry)
    }

    fn note_eviction(&mut self, entry: Entry<'_>, cause: Eviction) {
        let store = Store::of(entry);
        store.counters.evictions.bump();
        self.ghosts.remember(store.serial, entry.region(), Fate::Evicted(cause));
    }

    /// As [`Self::try_evict`], for the oldest entry. `None` if there is none.
    pub(super) fn try_evict_oldest(&mut self, cause: Eviction) -> Option<bool> {
        // SAFETY: an entry of the LRU is in its tree, and only the state removes any.
        let oldest = unsafe { self.lru.oldest(cause.into())?.entry.as_ref() };
        Some(self.try_evict(oldest, cause))
    }

    /// One step of evicting all that has been unused since `tick`. `None` if that is done, and otherwise
    /// whether the step was a long one.
    pub(super) fn evict_if_unused_since(&mut self, tick: u64) -> Option<bool> {
        let Oldest { entry, used, is_guess } = self.lru.oldest(Pool::Any)?;
        let is_unused = used <= tick;
        if is_unused {
            // SAFETY: as above.
            self.try_evict(unsafe { entry.as_ref() }, Eviction::IdleTimeout);
        }
        (is_unused || is_guess).then_some(is_guess)
    }

    /// Some of them may have been hit since, and be held.
    pub(crate) fn idle_entries(&self) -> usize {
        self.lru.len()
    }

    /// Ends the LRU clock's current tick, and returns it.
    pub(crate) fn end_tick(&mut self) -> u64 {
        self.lru.tick()
    }

    /// Lists the entry, unless remote accesses are under way: then the last of them does.
    ///
    /// # Safety
    /// The caller has just set `CONDEMNED`.
    unsafe fn condemn(&mut self, entry: Entry<'_>) -> bool {
        let tracker = entry.tracker(entry.state.load());
        let accessed = tracker.is_some_and(|tracker| tracker.accesses.close());
        if !accessed {
            // SAFETY: an entry is condemned once, and has neither holds nor accesses.
            self.list_new(unsafe { Condemned::new(entry) });
        }
        !accessed
    }

    fn list_new(&mut self, condemned: Condemned) {
        if !condemned.entry().state.load().is_pending() {
            self.leaving += self.limits.cost(condemned.entry());
        }
        self.list(condemned);
    }

    /// An entry that is postponed or handed back is listed more than once.
    pub(super) fn list(&mut self, condemned: Condemned) {
        if !condemned.entry().state.load().is_pending() {
            self.condemned_amount += self.limits.cost(condemned.entry());
            self.condemnations += 1;
        }
        self.condemned.push(condemned);
    }

    /// Whether one more region would cost an eviction for its number, and not for its size.
    pub(crate) fn lacks_keys(&self) -> bool {
        (FEWEST_KEYS_TO_LACK..=self.pinned.regions)
            .contains(&self.keys.min(self.limits.soft.regions))
    }

    /// Leaked keys take no place in the cache, or a few would end all caching.
    #[inline]
    pub(crate) fn soft_limit(&self) -> Amount {
        let Bounds { soft, hard, .. } = self.limits;
        Amount {
            regions: soft.regions.saturating_add(self.leaked.regions).min(hard.regions),
            ..soft
        }
    }

    /// What is pinned once the listed entries have gone.
    pub(super) fn staying(&self) -> Amount {
        let mut staying = self.pinned;
        staying -= self.condemned_amount;
        staying
    }

    pub(super) fn has_condemned(&self) -> bool {
        !self.condemned.is_empty()
    }

    pub(super) fn take_condemned(&mut self) -> Batch {
        self.condemned_amount = Amount::default();
        mem::take(&mut self.condemned)
    }

    /// Frees the room of an entry that the registrar has had, and tells those who wait for that. The
    /// result is what goes on counting, because the registrar has failed.
    pub(super) fn note_deregistered(
        &mut self,
        entry: Entry<'_>,
        failure: Option<&Arc<io::Error>>,
    ) -> Option<Amount> {
        let Store { counters, first_failed_deregistration, .. } = self.store_of(entry);
        if entry.state.load().is_pending() {
            return None;
        }
        if !self.revocations.is_empty() {
            let waiting = self.revocations.remove(&entry.id());
            let announce =
                |outcome: &Arc<Outcome>| outcome.send(failure.cloned().map_or(Ok(()), Err));
            self.wakers.extend(waiting.iter().flatten().flat_map(announce).flatten());
        }
        let (cost, len) = (self.limits.cost(entry), entry.registered().len() as u64);
        self.leaving -= cost;
        self.deregistrations += 1;
        self.vacancies += 1;
        if let Some(failure) = failure {
            counters.failed_deregistrations.bump();
            counters.leaked_bytes.set(counters.leaked_bytes.get().saturating_add(len));
            first_failed_deregistration.get_or_init(|| failure.clone());
            self.leaked += cost;
            return Some(cost);
        }
        self.pinned -= cost;
        counters.pinned_regions.add(1u64.wrapping_neg());
        counters.pinned_bytes.add(len.wrapping_neg());
        self.pinned_bytes = self.pinned_bytes.wrapping_sub(len);
        None
    }

    /// A registrar has gone, and has presumably taken along what it failed to deregister.
    pub(super) fn forget_leaks(&mut self, store: &Store, leaked: Amount) {
        self.pinned_bytes = self.pinned_bytes.wrapping_sub(store.counters.leaked_bytes.get());
        self.pinned -= leaked;
        self.leaked -= leaked;
        self.vacancies += 1;
    }
}
