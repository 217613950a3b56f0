//! A request on its way to a ring, and how it waits for room.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::copies::Held;
use super::roster::{Roster, Shortage};
use crate::{Access, Options, Pending, Region};

/// The kernel pins for writing in any case, so one set of rights serves all requests.
pub(super) const ACCESS: Access = Access::LOCAL_READ.union(Access::LOCAL_WRITE);

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// A request for a fixed buffer, which [`RingBuffers::poll`](super::RingBuffers::poll) completes. It
/// can be sent to the ring's thread.
///
/// Keep the memory mapped for as long as the request. Dropping it gives up, and does not wait.
#[must_use = "it does nothing until it is polled"]
pub struct RingRequest {
    pub(super) region: Region,
    /// The roster that it has been used with.
    roster: Option<u64>,
    pending: Option<Pending<Held>>,
    pub(super) pinned: Option<Held>,
    pub(super) wait: Option<Box<Wait>>,
    /// Until then it leaves the room to the requests that were waiting before it.
    pub(super) gives_way: Option<Instant>,
}

/// The state of a request that has found no room.
pub(super) struct Wait {
    pub(super) error: io::Error,
    pub(super) since: Instant,
    next_recall: Instant,
    _shortage: Shortage,
}

impl RingRequest {
    /// A request for `region`, to read or to write.
    pub fn new(region: Region) -> Self {
        Self { region, roster: None, pending: None, pinned: None, wait: None, gives_way: None }
    }

    /// A slot means nothing to the rings of another roster.
    pub(super) fn bind(&mut self, roster: &Roster) -> io::Result<()> {
        if *self.roster.get_or_insert(roster.id) == roster.id {
            return Ok(());
        }
        Err(io::Error::new(io::ErrorKind::InvalidInput, "the request belongs to another `Rings`"))
    }

    /// Has the shared cache pin the region. The result is in `pinned`.
    pub(super) fn poll_pin(
        &mut self,
        roster: &Arc<Roster>,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while self.pinned.is_none() {
            // The first attempt must not wait, since nobody would have asked the rings for room.
            let options = Options::new(ACCESS);
            let options = if self.wait.is_some() { options.wait_for_room() } else { options };
            let pending =
                self.pending.get_or_insert_with(|| roster.cache.begin(self.region, options));
            let result = ready!(Pin::new(pending).poll(context));
            (self.pending, self.wait) = (None, self.wait.take().filter(|_| result.is_err()));
            match result {
                Ok(pinned) => self.pinned = Some(note_if_uncached(pinned, roster)),
                Err(error) if error.is_transient() && self.wait.is_none() => {
                    self.lacks_room(roster, error.into());
                }
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Asks the rings for room, and tells when another attempt is due.
    pub(super) fn lacks_room(&mut self, roster: &Arc<Roster>, error: io::Error) -> Duration {
        let now = Instant::now();
        let Some(wait) = &mut self.wait else {
            let (next_recall, _shortage) = (now + SHORTEST_PAUSE, roster.declare_shortage());
            self.wait = Some(Box::new(Wait { error, since: now, next_recall, _shortage }));
            return SHORTEST_PAUSE;
        };
        wait.error = error;
        // Not at each attempt, or two rings that wait would wake each other without end.
        if now >= wait.next_recall {
            wait.next_recall = now + ((now - wait.since) / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            roster.recall_all();
        }
        wait.next_recall - now
    }

    /// Makes it as new.
    pub(super) fn reset(&mut self) {
        *self = Self::new(self.region);
    }
}

/// A soft limit shows only in this: with nothing to evict, the cache registers without caching. Asking
/// for a multiple lets the next few misses be cached.
pub(super) fn note_if_uncached(pinned: Held, roster: &Roster) -> Held {
    if !pinned.is_cached() {
        roster.recall(pinned.region().len().saturating_mul(4));
    }
    pinned
}

impl Drop for RingRequest {
    fn drop(&mut self) {
        self.pinned.take().into_iter().for_each(Held::release_later);
    }
}

impl fmt::Debug for RingRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RingRequest").field("region", &self.region).finish_non_exhaustive()
    }
}
