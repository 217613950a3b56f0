//! What the rings of one [`Rings`](super::Rings) share, and how one asks the others for room.

use std::process;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam_utils::CachePadded;

use super::FixedBuffers;
use super::bell::Bell;
use crate::{Cache, Counters, Region, Stats};

pub(super) struct Roster {
    /// It pins for every ring if its table can be copied, and otherwise only has the budget.
    pub(super) cache: Cache<FixedBuffers>,
    /// Unlike the address, never that of an earlier roster.
    pub(super) id: u64,
    members: CachePadded<Mutex<Members>>,
    /// How many requests wait for room. A ring that misses a change gets the recall that follows it.
    shortages: CachePadded<AtomicUsize>,
    /// In a forked child the lock may be held by a thread that is not there.
    owner: u32,
}

#[derive(Default)]
struct Members {
    present: Vec<Member>,
    /// The counters of the caches that have left.
    past: Counters,
}

struct Member {
    bell: Arc<Bell>,
    /// Used only under the lock, so that the last clone is always the one on the ring's thread.
    own_cache: Option<Cache<FixedBuffers>>,
}

/// While one exists, the rings keep nothing idle to themselves.
pub(super) struct Shortage(Arc<Roster>);

impl Drop for Shortage {
    fn drop(&mut self) {
        self.0.shortages.fetch_sub(1, Relaxed);
    }
}

impl Roster {
    pub(super) fn new(cache: Cache<FixedBuffers>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            cache,
            id: NEXT_ID.fetch_add(1, Relaxed),
            members: Default::default(),
            shortages: Default::default(),
            owner: process::id(),
        }
    }

    pub(super) fn join(&self, bell: Arc<Bell>, own_cache: Option<Cache<FixedBuffers>>) {
        if let Some(mut members) = self.lock() {
            members.present.push(Member { bell, own_cache });
        }
    }

    pub(super) fn leave(&self, bell: &Arc<Bell>) {
        let Some(mut members) = self.lock() else { return };
        let Members { present, past } = &mut *members;
        let leaving = present.extract_if(.., |member| Arc::ptr_eq(&member.bell, bell));
        leaving
            .filter_map(|it| it.own_cache)
            .for_each(|cache| past.add(cache.counters().in_the_past()));
    }

    pub(super) fn is_short(&self) -> bool {
        self.shortages.load(Relaxed) > 0
    }

    pub(super) fn declare_shortage(self: &Arc<Self>) -> Shortage {
        self.shortages.fetch_add(1, Relaxed);
        self.recall_all();
        Shortage(self.clone())
    }

    pub(super) fn recall_all(&self) {
        self.recall(usize::MAX);
        self.wake();
    }

    /// Asks each ring for `bytes`, at its next request or tick.
    pub(super) fn recall(&self, bytes: usize) {
        self.for_each_member(|member| member.bell.recall(bytes));
    }

    pub(super) fn wake(&self) {
        self.for_each_member(|member| member.bell.ring());
    }

    pub(super) fn invalidate(&self, region: Region) {
        self.cache.invalidate(region);
        self.for_each_member(|member| member.own_cache.iter().for_each(|it| it.invalidate(region)));
        self.wake();
    }

    pub(super) fn stats(&self) -> Stats {
        let mut sum = self.cache.stats();
        let Some(members) = self.lock() else { return sum };
        add_counters(&mut sum, members.past);
        for stats in members.present.iter().flat_map(|it| &it.own_cache).map(Cache::stats) {
            add_counters(&mut sum, stats.counters());
            add_usage(&mut sum, stats);
        }
        sum
    }

    fn for_each_member(&self, visit: impl FnMut(&Member)) {
        self.lock().iter().flat_map(|members| &members.present).for_each(visit);
    }

    fn lock(&self) -> Option<MutexGuard<'_, Members>> {
        let lock = || self.members.lock().unwrap_or_else(PoisonError::into_inner);
        (process::id() == self.owner).then(lock)
    }
}

fn add_counters(sum: &mut Stats, more: Counters) {
    let mut counters = sum.counters();
    counters.add(more);
    sum.set_counters(counters);
}

fn add_usage(sum: &mut Stats, more: Stats) {
    let sums = [&mut sum.held, &mut sum.idle, &mut sum.dead, &mut sum.uncached];
    for (sum, (_, more)) in sums.into_iter().zip(more.classes()) {
        sum.entries += more.entries;
        sum.bytes += more.bytes;
    }
}
