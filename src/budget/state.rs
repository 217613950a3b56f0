//! What the budget's lock guards. Nothing here drops the lock or runs user code.

use std::sync::Arc;
use std::{io, iter};

use super::batch::Batch;
use super::limits::Amount;
use super::registry::Registry;
use crate::entry::state::Lifetime;
use crate::entry::{Condemned, Descriptor, Entry, PendingEntry, Reference, Registered};
use crate::error::Cause;
use crate::monitor::Subscription;
use crate::os::thread::ThreadId;
use crate::store::{Arbiter, Fittings, Store, When};
use crate::tree::{Drained, View, Writer};
use crate::{Counters, Error, Limits, Region};

/// A push that is running takes nanoseconds, so one that outlasts this many looks has been preempted.
const GLANCES: usize = crate::sync::size(64, 1);

/// One cache's part of the budget. Dropping it can drop the registrar, so never do that under the lock.
pub(super) struct Member {
    /// Its tree's writer, which keeps the store alive.
    writer: Writer<Registered, Store>,
    phase: Phase,
    /// Condemned by a thread that was not to call the registrar. They are collected like its garbage.
    postponed: Batch,
    /// Something has been postponed since the closing thread last looked. Another thread may have taken it.
    has_postponed: bool,
    leaked: Amount,
    _subscription: Option<Subscription>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// It takes no new entries. The closing thread will remove it, so that the registrar is dropped
    /// before that thread returns, and not later by a user of another cache.
    Closing(ThreadId),
    /// Holds have outlived the cache. Whoever deregisters the last entry removes it.
    Orphaned,
}

/// When the process's mappings are next counted.
#[derive(Default)]
pub(super) struct Schedule {
    pub(super) misses: usize,
    pub(super) interval: usize,
    pub(super) last_count: usize,
}

pub(crate) struct BudgetState {
    pub(crate) registry: Registry,
    members: Vec<Option<Box<Member>>>,
    /// How many there have ever been. It wraps around.
    members_made: u16,
    /// The counters of those that have left.
    past: Counters,
    /// While a request that kept losing the room it made has this, no new miss begins.
    pub(super) starvation_lock_taken: bool,
    /// Something has happened that a thread in [`wait`](super::BudgetGuard::wait) may be waiting for.
    pub(super) changed: bool,
    pub(super) mapping_counts: Schedule,
    /// How many entries have ever been postponed.
    pub(super) postponements: u64,
}

impl BudgetState {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            registry: Registry::new(limits),
            members: Vec::new(),
            members_made: 0,
            past: Counters::default(),
            starvation_lock_taken: false,
            changed: false,
            mapping_counts: Schedule::default(),
            postponements: 0,
        }
    }

    /// Has the waiting threads look again, once the lock is free.
    pub(super) fn notify(&mut self) {
        self.changed = true;
    }

    /// Makes the store of a new cache. `budget` is the one that this is the state of.
    pub(super) fn add_member(
        &mut self,
        budget: Arc<dyn Arbiter>,
        fittings: Fittings,
    ) -> Arc<Store> {
        let place = self.members.iter().position(Option::is_none).unwrap_or_else(|| {
            self.members.push(None);
            self.members.len() - 1
        });
        self.members_made = self.members_made.wrapping_add(1);
        let store = Store::new(fittings, budget, (place, self.members_made), self.registry.clock());
        self.members[place] = Some(Box::new(Member {
            writer: Writer::new(store.clone()),
            phase: Phase::Open,
            postponed: Batch::default(),
            has_postponed: false,
            leaked: Amount::default(),
            _subscription: store.watch.subscribe(store.clone()),
        }));
        store
    }

    pub(crate) fn is_open(&self, store: &Store) -> bool {
        member(&self.members, store).is_some_and(|member| member.phase == Phase::Open)
    }

    pub(super) fn open_stores(&self) -> impl Iterator<Item = &Arc<Store>> {
        let open = self.members.iter().flatten().filter(|member| member.phase == Phase::Open);
        open.map(|member| member.writer.owner())
    }

    /// Those of all the caches that the budget has had.
    pub(crate) fn counters(&self) -> Counters {
        let mut sum = self.past;
        self.members.iter().flatten().for_each(|it| sum.add(it.writer.owner().read_counters()));
        Counters { peak_bytes: self.registry.peak_bytes, ..sum }
    }

    pub(crate) fn close(&mut self, store: &Store) {
        if let Some(member) = member_mut(&mut self.members, store) {
            member.phase = Phase::Closing(ThreadId::current());
            // Requests that wait for room must learn of it.
            self.registry.vacancies += 1;
        }
    }

    /// Removes a closing member, or else leaves that to the deregistration of its last entry.
    pub(super) fn orphan(&mut self, store: &Store) -> Option<Box<Member>> {
        member_mut(&mut self.members, store)?.phase = Phase::Orphaned;
        self.remove_if_done(store.member)
    }

    fn remove_if_done(&mut self, place: usize) -> Option<Box<Member>> {
        self.members[place]
            .take_if(|member| member.phase == Phase::Orphaned && member.writer.is_empty())
            .inspect(|member| {
                let store = member.writer.owner();
                self.registry.forget_leaks(store, member.leaked);
                self.past.add(store.read_counters().in_the_past());
            })
    }

    /// Takes the condemned entries that this thread is to deregister, and postpones the others.
    pub(super) fn take_condemned(&mut self, deregisters: When) -> Batch {
        let (mut all, mut taken) = (self.registry.take_condemned(), Batch::default());
        while let Some(condemned) = all.pop() {
            let store = Store::of(condemned.entry());
            let is_in_doubt = (deregisters == When::Later || store.thread.is_some())
                && !condemned.entry().state.load().is_pending();
            let member = is_in_doubt.then(|| member_mut(&mut self.members, store)).flatten();
            let postpones = |member: &&mut Member| match member.phase {
                Phase::Open => deregisters == When::Later || !store.is_at_home(),
                Phase::Closing(closer) => closer != ThreadId::current(),
                Phase::Orphaned => false,
            };
            match member.filter(postpones) {
                Some(member) => {
                    match store.thread {
                        Some(_) => {}
                        None if self.registry.is_awaited(condemned.entry()) => {
                            store.doorbell.ring_urgently();
                        }
                        None => store.doorbell.ring_for_dead(condemned.entry().registered().len()),
                    }
                    member.postponed.push(condemned);
                    member.has_postponed = true;
                    self.postponements += 1;
                    self.registry.vacancies += 1;
                }
                None => taken.push(condemned),
            }
        }
        taken
    }

    /// Lists what has been postponed for the thread that closes `store`, and tells whether it must wait again.
    pub(super) fn resume_for_closing(&mut self, store: &Store) -> bool {
        member_mut(&mut self.members, store).is_some_and(|member| {
            iter::from_fn(|| member.postponed.pop()).for_each(|it| self.registry.list(it));
            std::mem::take(&mut member.has_postponed)
        })
    }

    /// Lists one postponed entry of any cache, if this thread may deregister one.
    pub(super) fn resume_any(&mut self) -> bool {
        let resumed = self.members.iter_mut().flatten().find_map(|member| member.resume());
        resumed.map(|condemned| self.registry.list(condemned)).is_some()
    }

    /// `None` once the store has left the budget.
    pub(crate) fn entries(&self, store: &Store) -> Option<View<'_, Registered>> {
        member(&self.members, store).map(Member::view)
    }

    /// Visits the entries of `store` that overlap `region`, with the means to act on them.
    #[inline]
    pub(crate) fn for_each_overlapping(
        &mut self,
        store: &Store,
        region: Region,
        mut visit: impl FnMut(&mut Registry, Entry<'_>),
    ) {
        if let Some(view) = member(&self.members, store).map(Member::view) {
            view.for_each_overlapping(region, |entry| visit(&mut self.registry, entry));
        }
    }

    /// Links a pending entry.
    pub(crate) fn publish(
        &mut self,
        store: &Store,
        descriptor: Descriptor,
        alignment: usize,
        lifetime: Lifetime,
    ) -> Result<PendingEntry, Error> {
        let member = member_mut(&mut self.members, store).filter(|it| it.phase == Phase::Open);
        let writer = &mut member.ok_or_else(|| Error::from(Cause::Closed))?.writer;
        // SAFETY: it is a store's writer, and a member is removed only when its tree is empty.
        let new = unsafe { PendingEntry::publish(writer, descriptor, alignment, lifetime) };
        new.ok_or_else(|| Cause::NoMemory(descriptor.region).into())
    }

    /// Makes a pending entry usable, and wakes those who wait for it.
    ///
    /// # Safety
    /// The entry has its handle.
    pub(crate) unsafe fn complete(&mut self, new: PendingEntry, lifetime: Lifetime) -> Reference {
        // SAFETY: the caller's promise, and the token.
        unsafe { self.registry.complete(new.entry(), lifetime) };
        self.notify();
        new.into()
    }

    /// Gives up the caller's own new entry. The batch that removes it wakes those who wait for it.
    pub(crate) fn abandon(&mut self, new: Reference) {
        self.registry.retire(new.entry());
        self.registry.release(new);
    }

    /// If true, each invalidation has either ended or will see all that has been published.
    pub(crate) fn has_no_readers(&self, store: &Store) -> bool {
        member(&self.members, store).is_none_or(|member| member.writer.has_no_readers())
    }

    /// The same for what was published before `drained` was made.
    pub(crate) fn has_no_old_readers(&mut self, store: &Store, drained: &mut Drained) -> bool {
        member_mut(&mut self.members, store).is_none_or(|it| it.writer.has_no_old_readers(drained))
    }

    /// Looks at the store's GC stack, and tells whether any dead entry waits to be collected.
    #[inline]
    pub(super) fn find_garbage(&mut self, store: &Store) -> bool {
        member_mut(&mut self.members, store).is_some_and(Member::find_garbage)
    }

    /// Retires one of the entries that [`Self::find_garbage`] has found, and tells whether that listed it.
    pub(super) fn collect_one(&mut self, store: &Store) -> Option<bool> {
        member_mut(&mut self.members, store)?.collect_one(&mut self.registry)
    }

    /// Retires one dead entry of any cache. False means that there is none.
    pub(super) fn collect_any(&mut self) -> bool {
        let mut members = self.members.iter_mut().flatten();
        members
            .any(|member| member.find_garbage() && member.collect_one(&mut self.registry).is_some())
    }

    /// Takes the next entry off the GC stack if there is nothing left to do for it.
    pub(super) fn skip_condemned_garbage(&mut self, store: &Store) -> bool {
        member_mut(&mut self.members, store).is_some_and(|member| {
            member.find_garbage()
                && member
                    .writer
                    .peek_garbage()
                    .is_some_and(|entry| entry.state.load().is_condemned())
                && member.writer.pop_garbage().is_some()
        })
    }

    /// False while another thread may have marked an entry that it has not pushed yet.
    pub(super) fn garbage_is_complete(&self, store: &Store) -> bool {
        member(&self.members, store)
            .is_none_or(|member| (0..GLANCES).any(|_| member.writer.garbage_is_complete()))
    }

    /// Frees the memory of some removed entries, and tells whether there is more to free.
    pub(super) fn recycle(&mut self, store: &Store) -> bool {
        member_mut(&mut self.members, store).is_some_and(|member| member.writer.recycle())
    }

    pub(super) fn wake_reapers(&self) {
        self.members.iter().flatten().for_each(|member| member.writer.owner().doorbell.ring());
    }

    /// The last step of an entry, after the registrar has had it. It may be its member's last too.
    pub(super) fn finish_deregistration(
        &mut self,
        condemned: Condemned,
        failure: Option<&Arc<io::Error>>,
    ) -> Option<Box<Member>> {
        let entry = condemned.entry();
        let leaked = self.registry.note_deregistered(entry, failure);
        let store = Store::of(entry);
        let place = store.member;
        let Member { writer, leaked: members, .. } = member_mut(&mut self.members, store)?;
        leaked.inspect(|leaked| *members += *leaked);
        // SAFETY: the token is the right to remove the entry, and is not used again.
        unsafe { writer.remove(entry.ptr()) };
        writer.recycle();
        self.remove_if_done(place)
    }
}

impl Member {
    fn is_of(&self, store: &Store) -> bool {
        std::ptr::eq(&**self.writer.owner(), store)
    }

    fn view(&self) -> View<'_, Registered> {
        self.writer.view()
    }

    #[inline]
    fn find_garbage(&mut self) -> bool {
        let found = self.writer.peek_garbage().is_some() || self.can_resume();
        if !found {
            self.writer.owner().doorbell.forget_dead_bytes();
        }
        found
    }

    #[inline]
    fn can_resume(&self) -> bool {
        let store = self.writer.owner();
        // While a cache closes, a single-threaded registrar is the closing thread's.
        !self.postponed.is_empty()
            && (store.thread.is_none() || self.phase == Phase::Open && store.is_at_home())
    }

    fn resume(&mut self) -> Option<Condemned> {
        self.can_resume().then(|| self.postponed.pop())?
    }

    fn collect_one(&mut self, registry: &mut Registry) -> Option<bool> {
        match self.resume() {
            Some(condemned) => {
                registry.list(condemned);
                Some(true)
            }
            None => Some(registry.retire(self.writer.pop_garbage()?)),
        }
    }
}

/// `None` once the store has left the budget, even if another has taken its place.
fn member<'a>(members: &'a [Option<Box<Member>>], store: &Store) -> Option<&'a Member> {
    members.get(store.member)?.as_deref().filter(|member| member.is_of(store))
}

fn member_mut<'a>(members: &'a mut [Option<Box<Member>>], store: &Store) -> Option<&'a mut Member> {
    members.get_mut(store.member)?.as_deref_mut().filter(|member| member.is_of(store))
}
