//! What the lock guards, and the steps that decide an entry's fate.
//!
//! An entry that is condemned here is only listed. [`Locked`](super::books::Locked) deregisters it
//! before the lock is given up for good.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use super::Engine;
use super::lru::Lru;
use super::room::{Amount, Limits};
use crate::index::state::{Evicted, Released, Retired};
use crate::index::{EntryRef, TreeWriter};
use crate::monitor::Subscription;
use crate::revocation::Outcome;
use crate::sync::Relaxed;

/// One cache's part of the ledger.
struct Account {
    engine: Arc<Engine>,
    writer: TreeWriter,
    _subscription: Option<Subscription>,
}

pub(super) struct Ledger {
    pub(super) limits: Limits,
    pub(super) lru: Lru,
    /// All that is registered or being registered, dead entries included.
    pub(super) pinned: Amount,
    /// Condemned during this turn with the lock, and the room that they take.
    pub(super) condemned: Vec<EntryRef>,
    pub(super) condemned_amount: Amount,
    /// How many deregistrations have ended.
    pub(super) deregistrations: u64,
    /// Set while a request that kept losing the room it made goes first.
    pub(super) right_of_way_taken: bool,
    pub(super) revocations: HashMap<EntryRef, Vec<Arc<Outcome>>>,
    accounts: Vec<Option<Account>>,
    /// To be dropped once the lock is free, since their destructors are user code.
    pub(super) leftovers: Vec<Box<dyn Send>>,
}

impl Ledger {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            lru: Lru::new(),
            pinned: Amount::default(),
            condemned: Vec::new(),
            condemned_amount: Amount::default(),
            deregistrations: 0,
            right_of_way_taken: false,
            revocations: HashMap::new(),
            accounts: Vec::new(),
            leftovers: Vec::new(),
        }
    }

    pub(super) fn vacant_account(&mut self) -> usize {
        self.accounts.iter().position(Option::is_none).unwrap_or_else(|| {
            self.accounts.push(None);
            self.accounts.len() - 1
        })
    }

    pub(super) fn open_account(&mut self, engine: &Arc<Engine>) {
        self.accounts[engine.account] = Some(Account {
            engine: engine.clone(),
            writer: TreeWriter::new(Arc::as_ptr(engine).cast()),
            _subscription: engine.watch.subscribe(engine.clone()),
        });
    }

    /// For an engine that is open, or still has entries.
    pub(super) fn writer(&mut self, engine: &Engine) -> &mut TreeWriter {
        &mut self.accounts[engine.account].as_mut().expect("the account is open").writer
    }

    pub(super) fn close_account_if_done(&mut self, engine: &Engine) {
        if engine.closed.load(Relaxed) && self.writer(engine).is_empty() {
            let account = self.accounts[engine.account].take();
            self.drop_later(account);
        }
    }

    pub(super) fn drop_later(&mut self, value: impl Send + 'static) {
        self.leftovers.push(Box::new(value));
    }

    /// Links an entry whose state has just gained `IN_LRU`.
    pub(super) fn enter_lru(&mut self, entry: EntryRef) {
        self.lru.push(entry);
        if self.lru.len() == 1 && self.limits.idle_timeout.is_some() {
            self.accounts.iter().flatten().for_each(|account| account.engine.wake_reaper());
        }
        while self.lru.len() > self.limits.idle_regions
            && let Some(oldest) = self.lru.oldest()
        {
            self.try_evict(oldest);
        }
    }

    /// Drops a shared hold.
    pub(super) fn release(&mut self, entry: EntryRef) {
        match entry.state.release_locked() {
            Released::Done => {}
            Released::Idle => self.enter_lru(entry),
            Released::Dead => _ = self.retire(entry),
        }
    }

    /// Takes `entry` out of service, and tells whether that condemned it. If it is held, its last
    /// release will.
    pub(super) fn retire(&mut self, entry: EntryRef) -> bool {
        if entry.state.load().in_lru() {
            self.lru.remove(entry);
        }
        loop {
            match entry.state.retire() {
                Retired::Scan(groups) => Engine::of(&entry).lanes.convert(entry, groups),
                Retired::NotYours => return false,
                Retired::Condemned => {
                    self.list_condemned(entry);
                    return true;
                }
            }
        }
    }

    /// Condemns an entry of the LRU unless it is in use, and tells whether it did. Either way the
    /// entry is no longer the oldest.
    pub(super) fn try_evict(&mut self, entry: EntryRef) -> bool {
        let engine = Engine::of(&entry);
        engine.lanes.convert(entry, entry.state.take_groups());
        match entry.state.evict() {
            Evicted::Invalid => return self.retire(entry),
            Evicted::Held => self.lru.remove(entry),
            Evicted::JustUsed => {
                self.lru.remove(entry);
                self.lru.push(entry);
            }
            Evicted::Condemned => {
                self.lru.remove(entry);
                self.list_condemned(entry);
                engine.counters.evictions.bump();
                return true;
            }
        }
        false
    }

    /// Condemns the least recently used idle entry. False means that every entry is held.
    pub(super) fn evict_oldest(&mut self) -> bool {
        while let Some(oldest) = self.lru.oldest() {
            if self.try_evict(oldest) {
                return true;
            }
        }
        false
    }

    /// Retires what is on the GC stack, and tells how many entries that condemned.
    pub(super) fn collect(&mut self, engine: &Engine) -> usize {
        engine.gc.take().filter(|entry| self.retire(*entry)).count()
    }

    pub(super) fn collect_all_caches(&mut self) {
        for place in 0..self.accounts.len() {
            let dead = self.accounts[place].as_ref().map(|account| account.engine.gc.take());
            dead.into_iter().flatten().for_each(|entry| _ = self.retire(entry));
        }
    }

    fn list_condemned(&mut self, entry: EntryRef) {
        if !entry.state.load().is_pending() {
            self.condemned_amount += Amount::of(&entry);
        }
        self.condemned.push(entry);
    }

    /// The last step of a condemned entry, after the registrar has had it.
    pub(super) fn strike_off(&mut self, entry: EntryRef, failure: Option<&Arc<io::Error>>) {
        let engine = Engine::of(&entry);
        if !entry.state.load().is_pending() {
            self.pinned -= Amount::of(&entry);
            self.deregistrations += 1;
            let bytes = &engine.counters.bytes;
            bytes.set(bytes.get().wrapping_sub(entry.region().len() as u64));
        }
        if let Some(failure) = failure {
            engine.counters.failed_deregistrations.bump();
            engine.first_failed_deregistration.get_or_init(|| failure.clone());
        }
        if !self.revocations.is_empty() {
            let waiting = self.revocations.remove(&entry).unwrap_or_default();
            waiting.iter().for_each(|outcome| outcome.announce(failure.cloned()));
        }
        let writer = self.writer(engine);
        writer.unlink(&engine.tree, entry);
        if writer.recycle(&engine.tree) {
            self.collect(engine);
        }
        self.close_account_if_done(engine);
    }
}
