//! The state word of an entry, and every transition that it can make.
//!
//! ```text
//!  63        48 47        32 31        10 9      0
//! | generation |   groups   | references | flags  |
//! ```
//!
//! A hold is either a *reference*, counted here, or a [hazard slot](super::hazard). Before a slot
//! counts as a hold, the bit of its thread's *group* is set here. So whoever takes the bits knows
//! which slots to scan, and any later slot shows as a new bit.
//!
//! The *generation* goes up each time the entry's memory is recycled. A hit asks for a hold on the
//! generation that it looked at, so it holds a stranger's entry only if that has wrapped around.
//!
//! Flags and count share the word because a hit, an evictor and a hook could otherwise each act on
//! half of the truth. Async-signal-safe, all of it.

use crate::monitor::Change;
use crate::sync::seq_cst::AtomicU64;
use crate::sync::{AcqRel, Acquire, Ordering, Relaxed, Release, SeqCst, size};
use crate::tree::{REUSES_PER_ERA, set_bits};

/// On the LRU list, where the evictor will find it.
const IN_LRU: u64 = 1 << 0;
/// Takes no new hold. Never cleared.
const INVALID: u64 = 1 << 1;
/// Has no handle: the registrar has not answered yet or, with `INVALID`, has failed.
const PENDING: u64 = 1 << 2;
/// Dies at its last release.
const TRANSIENT: u64 = 1 << 3;
/// Some of its pages were replaced, or it was revoked. `INVALID` alone may just be policy.
const GONE: u64 = 1 << 4;
/// Invalid and unheld, and one thread has taken on deregistering it.
const CONDEMNED: u64 = 1 << 5;
/// Device memory, whose identity each hit must check.
const DEVICE: u64 = 1 << 6;
/// Has a [`Tracker`](super::tracker::Tracker).
const TRACKED: u64 = 1 << 7;
/// Its own address uses the bits in which a slot keeps the generation, as a tagged pointer does. Or it
/// serves address 0, which spares the fast path of C a test for null.
const ODD_ADDRESS: u64 = 1 << 8;
/// Memory that no hook saw being mapped, so each hit must ask the monitor first.
const UNHOOKED: u64 = 1 << 9;

/// The word of an entry whose memory the tree has wiped. No living entry has it (entry rule 4).
const WIPED: u64 = 0;
/// Odd and large, so that after each wipe the generations start far from where they did before.
const GENERATIONS_PER_WIPE: u64 = 40_503;

/// Slots are for entries whose release decides nothing, and whose hit checks nothing else.
const NO_HAZARDS: u64 = INVALID | PENDING | TRANSIENT | DEVICE | ODD_ADDRESS | UNHOOKED;

const ONE_REFERENCE: u64 = 1 << 10;
const REFERENCES: u64 = ((1 << 22) - 1) * ONE_REFERENCE;
/// New references stop here, which leaves room for every slot to be promoted.
const MAX_REFERENCES: u64 = 1 << 21;
const GROUP_SHIFT: u32 = 32;
const GROUPS: u64 = ((1 << Groups::COUNT) - 1) << GROUP_SHIFT;
const ONE_GENERATION: u64 = 1 << 48;
/// Where the generation is, both in this word and in a hazard slot.
pub(super) const GENERATION_BITS: u64 = size(0xFFFF, 1) as u64 * ONE_GENERATION;
const _: () = assert!(REUSES_PER_ERA as u64 <= GENERATION_BITS / ONE_GENERATION + 1);

/// A set of thread groups, in the position that it has in the state word.
#[derive(Clone, Copy)]
pub(crate) struct Groups(u64);

impl Groups {
    pub(super) const COUNT: usize = size(16, 2);
    pub(crate) const ALL: Self = Self(GROUPS);
    pub(super) const NONE: Self = Self(0);

    pub(super) fn of_thread(id: usize) -> Self {
        Self(1 << (GROUP_SHIFT as usize + id % Self::COUNT))
    }

    pub(super) fn iter(self) -> impl Iterator<Item = usize> {
        set_bits(self.0 >> GROUP_SHIFT)
    }
}

/// How long a new entry is meant to live, shortest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lifetime {
    /// Never shared.
    Private,
    /// Shared while it is held.
    Transient,
    /// Kept after its last release.
    Cached,
}

impl Lifetime {
    fn flags(self) -> u64 {
        match self {
            Self::Cached => 0,
            Self::Transient => TRANSIENT,
            Self::Private => TRANSIENT | INVALID,
        }
    }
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

    /// It was cached, and a report or a revocation has ended that. It shows at least until it is retired.
    pub(crate) fn was_replaced(self) -> bool {
        self.is_invalid() && self.any(GONE | IN_LRU) && !self.any(PENDING | TRANSIENT)
    }

    pub(crate) fn is_condemned(self) -> bool {
        self.any(CONDEMNED)
    }

    pub(crate) fn is_device(self) -> bool {
        self.any(DEVICE)
    }

    pub(super) fn is_tracked(self) -> bool {
        self.any(TRACKED)
    }

    /// Has a handle, and may be given out.
    #[inline(always)]
    pub(crate) fn is_usable(self) -> bool {
        !self.any(INVALID | PENDING)
    }

    /// Usable, with room in the reference count.
    pub(crate) fn takes_holds(self) -> bool {
        self.is_usable() && self.references() < MAX_REFERENCES
    }

    /// Usable, and kept after its last release.
    pub(crate) fn is_cached(self) -> bool {
        !self.any(INVALID | PENDING | TRANSIENT)
    }

    #[inline(always)]
    pub(crate) fn takes_hazards(self) -> bool {
        !self.any(NO_HAZARDS)
    }

    /// Whether a scan will look at the slots of `group`.
    #[inline(always)]
    pub(crate) fn has_group(self, group: Groups) -> bool {
        self.any(group.0)
    }

    pub(crate) fn references(self) -> u64 {
        (self.0 & REFERENCES) / ONE_REFERENCE
    }

    pub(crate) fn groups(self) -> Groups {
        Groups(self.0 & GROUPS)
    }

    /// Only a hint: it overlooks hits by reference, and those before the evictor's last visit.
    pub(crate) fn was_hit(self) -> bool {
        self.any(GROUPS)
    }

    /// In the position of [`GENERATION_BITS`].
    #[inline(always)]
    pub(super) fn generation(self) -> u64 {
        self.0 & GENERATION_BITS
    }

    /// Whether this is the generation that was `seen`.
    #[inline(always)]
    fn is_still(self, seen: Self) -> bool {
        self.generation() == seen.generation() && self.0 != WIPED
    }

    /// Whether dropping one reference leaves nothing to decide.
    fn has_spare_reference(self) -> bool {
        debug_assert!(self.references() > 0);
        self.in_lru() || self.references() > 1
    }
}

/// The result of [`State::release_locked`].
#[must_use]
pub(crate) enum Released {
    /// Nothing more to do.
    Done,
    /// `IN_LRU` is now set: link the entry.
    Idle,
    /// The entry is invalid and has no reference: retire it.
    Dead,
}

/// The result of [`State::retire`].
#[must_use]
pub(crate) enum Retired {
    /// Promote the hazard slots of the groups in this reading, then retire again.
    Scan(Snapshot),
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
    /// The caller unlinks it. The end of its last use brings it back.
    InUse,
    /// A hit came during the scan. It stays in the LRU, as the newest.
    JustHit,
    /// An invalidation came first. Nothing was changed.
    Invalid,
}

pub(crate) struct State(AtomicU64);

impl Default for State {
    /// The state of memory that holds no entry: a reader with an old pointer can do nothing to it.
    fn default() -> Self {
        Self(AtomicU64::new(INVALID | CONDEMNED | GONE))
    }
}

impl State {
    /// Starts the next generation, pending and with its creator's reference. Release: a reader with
    /// an old pointer that acquires this state also sees the new descriptor.
    ///
    /// # Safety
    /// The entry is vacant, and the caller is its tree's writer.
    pub(super) unsafe fn begin(
        &self,
        lifetime: Lifetime,
        device: bool,
        fits_slot: bool,
        wipes: u64,
    ) {
        let last = match self.0.load(Relaxed) {
            WIPED => wipes.wrapping_mul(GENERATIONS_PER_WIPE * ONE_GENERATION),
            word => word,
        };
        let generation = last.wrapping_add(ONE_GENERATION) & GENERATION_BITS;
        let kind = (u64::from(device) * DEVICE) | (u64::from(!fits_slot) * ODD_ADDRESS);
        self.0.store(generation | PENDING | ONE_REFERENCE | lifetime.flags() | kind, Release);
    }

    /// Release, since the kernel interrupts every processor that could still see the old page.
    #[cfg(pincache_loom)]
    pub(super) fn zero(&self) {
        self.0.store(WIPED, Release);
    }

    #[inline(always)]
    pub(crate) fn load(&self) -> Snapshot {
        Snapshot(self.0.load(Acquire))
    }

    /// Applies `step` atomically. It gives the new word, or `None` to leave it, and a verdict.
    #[inline(always)]
    fn transition<V>(&self, order: Ordering, step: impl Fn(Snapshot) -> (Option<u64>, V)) -> V {
        self.transition_from(self.load(), order, step)
    }

    /// As [`Self::transition`], for a caller that has just read the word.
    #[inline(always)]
    fn transition_from<V>(
        &self,
        Snapshot(mut current): Snapshot,
        order: Ordering,
        step: impl Fn(Snapshot) -> (Option<u64>, V),
    ) -> V {
        loop {
            let (next, verdict) = step(Snapshot(current));
            let Some(next) = next else { return verdict };
            match self.0.compare_exchange(current, next, order, Acquire) {
                Ok(_) => return verdict,
                Err(seen) => current = seen,
            }
        }
    }

    /// Keeps a pending entry off the fast path for good.
    pub(crate) fn set_unhooked(&self) {
        self.0.fetch_or(UNHOOKED, AcqRel);
    }

    /// Publishes the tracker, and tells the state before.
    #[cfg_attr(not(feature = "key-table"), allow(dead_code))]
    pub(super) fn set_tracked(&self) -> Snapshot {
        Snapshot(self.0.fetch_or(TRACKED, AcqRel))
    }

    /// Publishes the handle, and tells the new state. If that has `IN_LRU`, which needs `into_lru`,
    /// the caller links the entry.
    ///
    /// # Safety
    /// The caller has the budget's lock and the creator's reference, and has written the handle.
    #[must_use]
    pub(crate) unsafe fn complete(&self, lifetime: Lifetime, into_lru: bool) -> Snapshot {
        self.transition(AcqRel, |now| {
            debug_assert!(now.is_pending());
            let mut next = Snapshot(now.0 & !PENDING | lifetime.flags());
            if into_lru && next.is_cached() {
                next.0 |= IN_LRU;
            }
            (Some(next.0), next)
        })
    }

    /// Whether the slot that the caller has just filled is a hold on the generation of `seen`.
    ///
    /// The caller writes its slot and then reads this word; a retirer or evictor takes the groups from
    /// this word and then reads their slots. All four are `SeqCst`, so one sees the other.
    #[inline(always)]
    #[must_use]
    pub(crate) fn confirm_hazard(&self, seen: Snapshot, group: Groups) -> bool {
        let now = Snapshot(self.0.load(SeqCst));
        now.0 == seen.0 | group.0 || self.join(now, seen, group)
    }

    /// As [`Self::confirm_hazard`], for a `seen` that has the caller's group. False proves nothing.
    #[inline(always)]
    #[must_use]
    pub(crate) fn is_unchanged(&self, seen: Snapshot) -> bool {
        self.0.load(SeqCst) == seen.0
    }

    /// The word has changed, or lacks the group.
    #[cold]
    #[inline(never)]
    fn join(&self, now: Snapshot, seen: Snapshot, group: Groups) -> bool {
        self.transition_from(now, AcqRel, |now| {
            let allowed = now.takes_hazards() && now.is_still(seen);
            ((allowed && !now.any(group.0)).then_some(now.0 | group.0), allowed)
        })
    }

    /// Adds a reference if the entry is valid and still as `seen`: of that generation, and neither
    /// pending nor of a kind that takes no slots, unless it was then too.
    #[inline]
    #[must_use]
    pub(super) fn try_reference(&self, seen: Snapshot) -> bool {
        let refused = INVALID | (NO_HAZARDS & !seen.0);
        self.transition_from(seen, AcqRel, |now| {
            let allowed =
                !now.any(refused) && now.is_still(seen) && now.references() < MAX_REFERENCES;
            (allowed.then_some(now.0 + ONE_REFERENCE), allowed)
        })
    }

    /// Adds a reference whatever the state, unless there are too many. The caller's own hold shows to
    /// whoever could condemn the entry until this does.
    ///
    /// # Safety
    /// The caller holds the entry.
    #[must_use]
    pub(super) unsafe fn try_share(&self) -> bool {
        self.transition(AcqRel, |now| {
            let allowed = now.references() < MAX_REFERENCES;
            (allowed.then_some(now.0 + ONE_REFERENCE), allowed)
        })
    }

    /// Drops a reference, unless that decides the entry's fate: then the caller still has it, and
    /// must use [`Self::release_locked`].
    ///
    /// # Safety
    /// The caller has a reference.
    #[inline]
    #[must_use]
    pub(super) unsafe fn try_release(&self) -> bool {
        self.transition(AcqRel, |now| {
            let spare = now.has_spare_reference();
            (spare.then_some(now.0 - ONE_REFERENCE), spare)
        })
    }

    /// # Safety
    /// The caller has the budget's lock, gives up a reference, and does as the verdict says.
    pub(crate) unsafe fn release_locked(&self) -> Released {
        self.transition(AcqRel, |now| {
            let next = now.0 - ONE_REFERENCE;
            if now.has_spare_reference() {
                (Some(next), Released::Done)
            } else if now.is_cached() {
                (Some(next | IN_LRU), Released::Idle)
            } else {
                (Some(next | INVALID), Released::Dead)
            }
        })
    }

    /// Adds a reference whatever the state. Relaxed: handing it to another thread publishes it.
    ///
    /// # Safety
    /// The caller has the budget's lock, and the entry is not condemned.
    pub(crate) unsafe fn add_reference(&self) {
        self.0.fetch_add(ONE_REFERENCE, Relaxed);
    }

    /// Undoes [`Self::add_reference`].
    ///
    /// # Safety
    /// The caller still has the lock and that reference. It may have become the last one, so the
    /// entry is in the LRU, or the caller goes on to retire it.
    pub(super) unsafe fn remove_reference(&self) {
        self.0.fetch_sub(ONE_REFERENCE, AcqRel);
    }

    /// Refuses new holds, from any context, and tells the state before. Whoever finds that valid
    /// pushes the entry on the GC stack, or retires it. `seen` is a recent reading.
    #[must_use]
    pub(crate) fn invalidate(&self, seen: Snapshot, change: Change) -> Snapshot {
        self.transition_from(seen, AcqRel, |now| {
            // A delayed report that finds the entry pending is about the address's last owner.
            let gone = change.is_loss() && !(change == Change::Delayed && now.is_pending());
            let next = now.0 | INVALID | (u64::from(gone) * GONE);
            ((next != now.0).then_some(next), now)
        })
    }

    /// Takes the entry out of service. It may be repeated.
    ///
    /// # Safety
    /// The caller has the budget's lock, has unlinked the entry from the LRU, and does as the verdict
    /// says.
    pub(crate) unsafe fn retire(&self) -> Retired {
        // `SeqCst`: see `confirm_hazard`.
        self.transition(SeqCst, |now| {
            let next = now.0 & !(IN_LRU | GROUPS) | INVALID;
            if now.any(CONDEMNED) {
                (None, Retired::NotYours)
            } else if now.any(GROUPS) {
                (Some(next), Retired::Scan(now))
            } else if now.any(REFERENCES) {
                (Some(next), Retired::NotYours)
            } else {
                (Some(next | CONDEMNED), Retired::Condemned)
            }
        })
    }

    /// The first step of an eviction: clears the groups, and tells the state before.
    ///
    /// # Safety
    /// The caller has the budget's lock, and goes on to promote those groups' hazard slots.
    #[must_use]
    pub(crate) unsafe fn take_groups(&self) -> Snapshot {
        // `SeqCst`: see `confirm_hazard`.
        self.transition(SeqCst, |now| (now.any(GROUPS).then_some(now.0 & !GROUPS), now))
    }

    /// The second step: condemns the entry only if nobody holds it and it is not being `accessed`.
    ///
    /// # Safety
    /// The caller has the budget's lock, the entry is in the LRU, and it does as the verdict says.
    pub(crate) unsafe fn evict(&self, accessed: bool) -> Evicted {
        self.transition(AcqRel, |now| {
            debug_assert!(now.in_lru());
            if now.is_invalid() {
                (None, Evicted::Invalid)
            } else if accessed || now.any(REFERENCES) {
                (Some(now.0 & !IN_LRU), Evicted::InUse)
            } else if now.any(GROUPS) {
                (None, Evicted::JustHit)
            } else {
                (Some(now.0 & !IN_LRU | INVALID | CONDEMNED), Evicted::Condemned)
            }
        })
    }
}
