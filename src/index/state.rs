//! The state word of an entry, and every transition that it can make.
//!
//! ```text
//!  63            32 31            8 7      0
//! |  holder groups  |  shared holds | flags  |
//! ```
//!
//! A hold is either counted here (*shared*) or written in a thread's own slot (see
//! `engine::lanes`). Before a slot counts as a hold, its thread's *group* bit is set here, so whoever
//! takes the bits knows which slots to look at, and any later slot hold shows as a new bit.
//!
//! Without the ledger's lock a thread may only add a hold, drop a hold that is not the deciding one,
//! or invalidate. Every transition that decides an entry's fate is made under the lock.

use crate::sync::{AcqRel, Acquire, AtomicU64, Relaxed, Release, SeqCst, seq_cst_order};

/// On the LRU list, where the evictor will find it. Without this flag an entry has a shared hold.
const IN_LRU: u64 = 1 << 0;
/// Takes no new hold. Never cleared.
const INVALID: u64 = 1 << 1;
/// Has no handle: the registrar has not answered yet or, with `INVALID`, has failed.
const PENDING: u64 = 1 << 2;
/// Dies at its last release.
const TRANSIENT: u64 = 1 << 3;
/// Its pages were replaced, or it was revoked. `INVALID` alone may just be policy.
const GONE: u64 = 1 << 4;
/// Invalid and unheld, and one thread has taken on deregistering it.
const CONDEMNED: u64 = 1 << 5;
/// Device memory, whose identity each hit must check.
const DEVICE: u64 = 1 << 6;

/// Slots are for entries whose release decides nothing, and whose hit checks nothing else.
const NO_SLOT_HOLDS: u64 = INVALID | PENDING | TRANSIENT | DEVICE;

const ONE_HOLD: u64 = 1 << 8;
const HOLDS: u64 = 0xFF_FFFF * ONE_HOLD;
/// New holds stop here, which leaves room for every slot hold to be converted.
const MAX_HOLDS: u64 = 1 << 23;
const GROUP_SHIFT: u32 = 32;
const GROUPS: u64 = u64::MAX << GROUP_SHIFT;

/// A set of thread groups, in the position that it has in the state word.
#[derive(Clone, Copy)]
pub(crate) struct Groups(u64);

impl Groups {
    pub(crate) const COUNT: usize = crate::sync::size(32, 2);

    pub(crate) fn of_seat(seat: usize) -> Self {
        Self(1 << (GROUP_SHIFT as usize + seat % Self::COUNT))
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        super::tree::set_bits(self.0 >> GROUP_SHIFT)
    }
}

/// How long a new entry is meant to live, shortest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Life {
    /// Never shared.
    Private,
    /// Shared while it is held.
    Transient,
    /// Kept after its last release.
    Cached,
}

impl Life {
    fn flags(self) -> u64 {
        match self {
            Self::Cached => 0,
            Self::Transient => TRANSIENT,
            Self::Private => TRANSIENT | INVALID,
        }
    }
}

/// How sure an invalidation is that the pages went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// They have gone, or are about to.
    Certain,
    /// They may have. The address may also have a new owner by now, whose keys must keep working.
    Possible,
}

/// One reading of the state word.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot(u64);

impl Snapshot {
    #[inline(always)]
    fn any(self, flags: u64) -> bool {
        self.0 & flags != 0
    }

    pub(crate) fn in_lru(self) -> bool {
        self.any(IN_LRU)
    }

    pub(crate) fn is_invalid(self) -> bool {
        self.any(INVALID)
    }

    pub(crate) fn is_pending(self) -> bool {
        self.any(PENDING)
    }

    pub(crate) fn is_transient(self) -> bool {
        self.any(TRANSIENT)
    }

    pub(crate) fn is_gone(self) -> bool {
        self.any(GONE)
    }

    pub(crate) fn is_condemned(self) -> bool {
        self.any(CONDEMNED)
    }

    pub(crate) fn is_device(self) -> bool {
        self.any(DEVICE)
    }

    /// Has a handle, and may be given out.
    #[inline(always)]
    pub(crate) fn is_usable(self) -> bool {
        !self.any(INVALID | PENDING)
    }

    /// Usable, with room in the shared count.
    pub(crate) fn takes_holds(self) -> bool {
        self.is_usable() && self.shared_holds() < MAX_HOLDS
    }

    /// Usable, and kept after its last release.
    pub(crate) fn is_cached(self) -> bool {
        !self.any(INVALID | PENDING | TRANSIENT)
    }

    #[inline(always)]
    pub(crate) fn takes_slot_holds(self) -> bool {
        !self.any(NO_SLOT_HOLDS)
    }

    pub(crate) fn shared_holds(self) -> u64 {
        (self.0 & HOLDS) / ONE_HOLD
    }

    pub(crate) fn groups(self) -> Groups {
        Groups(self.0 & GROUPS)
    }
}

/// The result of [`State::release_locked`].
#[must_use]
pub(crate) enum Released {
    /// Nothing more to do.
    Done,
    /// `IN_LRU` is now set: link the entry.
    Idle,
    /// The entry is invalid and has no shared hold: retire it.
    Dead,
}

/// The result of [`State::retire`].
#[must_use]
pub(crate) enum Retired {
    /// Convert these groups' slot holds to shared ones, then retire again.
    Scan(Groups),
    /// The last release will retire it again, or another thread is deregistering it.
    NotYours,
    /// The caller deregisters it.
    Condemned,
}

/// The result of [`State::evict`].
#[must_use]
pub(crate) enum Evicted {
    /// The caller unlinks and deregisters it.
    Condemned,
    /// The caller unlinks it. Its last release brings it back.
    Held,
    /// A hit came during the scan. It stays in the LRU, as the newest.
    JustUsed,
    /// An invalidation came first. Nothing was changed.
    Invalid,
}

pub(crate) struct State(AtomicU64);

impl State {
    /// The state of memory that holds no entry: a reader with an old pointer can do nothing to it.
    pub(super) fn vacant() -> Self {
        Self(AtomicU64::new(INVALID | CONDEMNED | GONE))
    }

    /// Begins a new life, pending and held by its creator. Release: a reader with an old pointer
    /// that acquires this state also sees the new range.
    pub(super) fn begin(&self, life: Life, device: bool) {
        let device = if device { DEVICE } else { 0 };
        self.0.store(PENDING | ONE_HOLD | life.flags() | device, Release);
    }

    #[inline(always)]
    pub(crate) fn load(&self) -> Snapshot {
        Snapshot(self.0.load(Acquire))
    }

    /// Applies `step` atomically. It gives the new word, or `None` to leave it, and a verdict.
    #[inline(always)]
    fn transition<V>(&self, step: impl Fn(Snapshot) -> (Option<u64>, V)) -> V {
        let mut current = self.0.load(Acquire);
        loop {
            let (next, verdict) = step(Snapshot(current));
            let Some(next) = next else { return verdict };
            match self.0.compare_exchange(current, next, SeqCst, Acquire) {
                Ok(_) => return verdict,
                Err(seen) => current = seen,
            }
        }
    }

    /// The registrar has answered. Publishes the handle, and tells the new state. If that has
    /// `IN_LRU`, which needs `into_lru`, the caller links the entry.
    #[must_use]
    pub(crate) fn complete(&self, life: Life, into_lru: bool) -> Snapshot {
        self.transition(|now| {
            debug_assert!(now.is_pending());
            let mut next = Snapshot(now.0 & !PENDING | life.flags());
            if into_lru && next.is_cached() {
                next.0 |= IN_LRU;
            }
            (Some(next.0), next)
        })
    }

    /// Whether the slot that the caller has just written is a hold.
    ///
    /// The caller writes its slot and then reads this word; a retirer or evictor takes the groups from
    /// this word and then reads their slots. All four are `SeqCst`, so one sees the other.
    #[inline(always)]
    #[must_use]
    pub(crate) fn confirm_slot_hold(&self, group: Groups) -> bool {
        seq_cst_order();
        self.0.load(SeqCst) & (INVALID | group.0) == group.0 || self.join(group)
    }

    #[cold]
    fn join(&self, group: Groups) -> bool {
        self.transition(|now| {
            let allowed = now.takes_slot_holds();
            (allowed.then_some(now.0 | group.0), allowed)
        })
    }

    /// Takes a shared hold if the entry is usable or, given `pending_too`, may become so.
    #[inline]
    #[must_use]
    pub(crate) fn try_hold(&self, pending_too: bool) -> bool {
        self.hold_unless(if pending_too { INVALID } else { INVALID | PENDING })
    }

    /// Takes a shared hold where a slot hold would be allowed.
    #[inline]
    #[must_use]
    pub(crate) fn try_overflow_hold(&self) -> bool {
        self.hold_unless(NO_SLOT_HOLDS)
    }

    /// Takes a shared hold even on a retired entry, while it is registered and has its pages.
    #[cfg(feature = "key-table")]
    #[must_use]
    pub(crate) fn try_hold_intact(&self) -> bool {
        self.hold_unless(GONE | PENDING | CONDEMNED)
    }

    #[inline]
    fn hold_unless(&self, refused: u64) -> bool {
        self.transition(|now| {
            let allowed = !now.any(refused) && now.shared_holds() < MAX_HOLDS;
            (allowed.then_some(now.0 + ONE_HOLD), allowed)
        })
    }

    /// Drops a shared hold, unless that decides the entry's fate: then the caller still has it, and
    /// must use [`Self::release_locked`].
    #[inline]
    #[must_use]
    pub(crate) fn try_release(&self) -> bool {
        self.transition(|now| {
            debug_assert!(now.shared_holds() > 0);
            let undecisive = now.in_lru() || now.shared_holds() > 1;
            (undecisive.then_some(now.0 - ONE_HOLD), undecisive)
        })
    }

    /// Drops a shared hold, under the lock.
    pub(crate) fn release_locked(&self) -> Released {
        self.transition(|now| {
            debug_assert!(now.shared_holds() > 0);
            let next = now.0 - ONE_HOLD;
            if now.in_lru() || now.shared_holds() > 1 {
                (Some(next), Released::Done)
            } else if now.is_cached() {
                (Some(next | IN_LRU), Released::Idle)
            } else {
                (Some(next | INVALID), Released::Dead)
            }
        })
    }

    /// Counts a slot hold that the caller, under the lock, is about to mark as converted. The mark
    /// publishes the count.
    pub(crate) fn adopt_hold(&self) {
        self.0.fetch_add(ONE_HOLD, Relaxed);
    }

    /// Undoes [`Self::adopt_hold`], because the holder let go first.
    pub(crate) fn disown_hold(&self) {
        self.0.fetch_sub(ONE_HOLD, AcqRel);
    }

    /// Refuses new holds, from any context, and tells the state before. Whoever finds that valid
    /// pushes the entry on the GC stack, or retires it.
    #[must_use]
    pub(crate) fn invalidate(&self, change: Change) -> Snapshot {
        let flags = match change {
            Change::Certain => INVALID | GONE,
            Change::Possible => INVALID,
        };
        self.transition(|now| ((now.0 & flags != flags).then_some(now.0 | flags), now))
    }

    /// Takes the entry out of service, under the lock. It may be repeated. The caller has already
    /// unlinked it from the LRU.
    pub(crate) fn retire(&self) -> Retired {
        let verdict = self.transition(|now| {
            let next = now.0 & !(IN_LRU | GROUPS) | INVALID;
            if now.any(CONDEMNED) {
                (None, Retired::NotYours)
            } else if now.any(GROUPS) {
                (Some(next), Retired::Scan(now.groups()))
            } else if now.any(HOLDS) {
                (Some(next), Retired::NotYours)
            } else {
                (Some(next | CONDEMNED), Retired::Condemned)
            }
        });
        seq_cst_order();
        verdict
    }

    /// The first step of an eviction, under the lock: the caller converts these groups' slot holds.
    #[must_use]
    pub(crate) fn take_groups(&self) -> Groups {
        let groups =
            self.transition(|now| (now.any(GROUPS).then_some(now.0 & !GROUPS), now.groups()));
        seq_cst_order();
        groups
    }

    /// The second step: condemns the entry only if nobody holds it.
    pub(crate) fn evict(&self) -> Evicted {
        self.transition(|now| {
            debug_assert!(now.in_lru());
            if now.is_invalid() {
                (None, Evicted::Invalid)
            } else if now.any(HOLDS) {
                (Some(now.0 & !IN_LRU), Evicted::Held)
            } else if now.any(GROUPS) {
                (None, Evicted::JustUsed)
            } else {
                (Some(now.0 & !IN_LRU | INVALID | CONDEMNED), Evicted::Condemned)
            }
        })
    }
}
