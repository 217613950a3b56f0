//! Requests that are made later than they were asked for: in the background, or once there is room.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Engine;
use crate::budget::{BudgetGuard, BudgetShared};
use crate::entry::state::Lifetime;
use crate::entry::{Descriptor, Reference, thread_id};
use crate::error::Cause;
use crate::store::hold::Hold;
use crate::sync::{nap, size};
use crate::tree::Drained;
use crate::{Error, Mode, Options, Region};

/// Not every way in which room comes free is announced: another budget may give back a device's keys.
const LONGEST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_millis(10);
/// How many naps a request takes for invalidations to end, before it does without caching: about 0.15 s.
const NAPS_FOR_READERS: usize = size(2000, 1);

/// An error, with the budget in which to wait for room if that is what the request wants now.
pub(crate) type Failure = (Error, Option<Arc<BudgetShared>>);

/// A pending entry that is never registered, and is there to be invalidated.
///
/// An ordinary miss relies on its caller to keep the buffer. A queued one cannot, and a discard may be
/// reported *before* its pages go. The witness hears that report, so that the old pages are not cached.
pub(crate) struct Witness {
    /// `None` only while it is dropped.
    hold: Option<Hold>,
    /// No report comes when device memory is freed.
    pub(super) was_on_host: bool,
    /// An earlier request for the same is still under way, and has the same witness.
    pub(crate) is_shared: bool,
}

impl Witness {
    pub(crate) fn is_valid(&self) -> bool {
        self.hold.as_ref().is_some_and(|hold| !hold.entry().state.load().is_invalid())
    }

    /// The same for requests that share it.
    pub(crate) fn id(&self) -> Option<usize> {
        Some(self.hold.as_ref()?.entry().id())
    }
}

/// It may be dropped by a progress thread, or while the process exits.
impl Drop for Witness {
    fn drop(&mut self) {
        self.hold.take().into_iter().for_each(Hold::release_later);
    }
}

impl Engine {
    /// A registrar never waits, since it may be what the others are waiting for.
    pub(super) fn should_wait(&self, options: &Options, error: &Error) -> bool {
        options.waits_for_room && error.awaits_releases() && !thread_id::in_callback()
    }

    pub(crate) fn failure(&self, options: &Options, error: Error) -> Failure {
        let budget = self.should_wait(options, &error).then(|| self.budget.clone());
        (error, budget)
    }

    /// For a request that is about to be left to another thread.
    pub(crate) fn witness(&self, region: Region, options: &Options) -> Result<Witness, Error> {
        if self.store.thread.is_some() {
            return Err(Cause::OtherThread(region).into());
        }
        let pages = if options.is_exact { region } else { self.pages_of(region)? };
        let access = options.access.as_witness([options.is_exact, options.vouches]);
        let was_on_host = self.is_on_host(region);
        let is_shareable = options.mode == Mode::Cached;
        let descriptor = Descriptor { region: pages, access, identity: None };
        let mut budget = self.budget.lock().ok_or(Cause::Forked)?;
        budget.postpone_deregistrations();
        let state = budget.state();
        let entries = state.entries(&self.store).filter(|_| is_shareable);
        let earlier = entries.and_then(|entries| {
            entries.find_covering(pages, |entry| {
                let seen = entry.state.load();
                (entry.descriptor(seen) == descriptor && !seen.is_transient())
                    .then(|| Reference::acquire(*entry, seen))?
            })
        });
        let is_shared = earlier.is_some();
        let lifetime = if is_shareable { Lifetime::Cached } else { Lifetime::Transient };
        let reference = match earlier {
            Some(earlier) => earlier,
            None => state.publish(&self.store, descriptor, 1, lifetime)?.into(),
        };
        Ok(Witness { hold: Some(reference.into()), was_on_host, is_shared })
    }

    /// Whether each report since `witness` was made either missed its pages or has found the caller's
    /// entry too.
    #[cold]
    pub(super) fn has_seen_nothing(&self, budget: &mut BudgetGuard<'_>, witness: &Witness) -> bool {
        let mut drained = Drained::default();
        let is_settled = (0..NAPS_FOR_READERS).any(|_| {
            let have_left = budget.state().has_no_old_readers(&self.store, &mut drained);
            if !have_left {
                budget.unlocked(nap);
            }
            have_left
        });
        is_settled && witness.is_valid()
    }
}

/// Paces the attempts of one request that waits for room.
#[derive(Default)]
pub(crate) struct RoomWait {
    /// The budget's vacancies, and the time, before the last attempt.
    last: Option<(u64, Instant)>,
    attempts: u32,
}

impl RoomWait {
    /// Returns when another attempt has a chance, or `is_cancelled` has come true and the budget's waits
    /// were interrupted. The first call returns at once, since a vacancy may have gone by unseen.
    pub(crate) fn wait(&mut self, budget: &BudgetShared, is_cancelled: impl Fn() -> bool) {
        if let Some((seen, began)) = self.last.filter(|_| !is_cancelled()) {
            // A failed list gives back what it got, which is a vacancy too, so it could go round at once.
            let backoff = began.elapsed().min(LONGEST_BACKOFF / 8) * self.attempts.min(8);
            if self.attempts > 2 && !cfg!(pincache_loom) {
                std::thread::sleep(backoff);
            }
            budget.await_vacancy(seen, LONGEST_WAIT);
        }
        self.attempts = self.attempts.saturating_add(1);
        self.last = Some((budget.vacancies(), Instant::now()));
    }
}
