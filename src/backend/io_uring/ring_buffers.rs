//! The side of [`Rings`](super::Rings) that one ring's thread sees.
//!
//! Only that thread may change the ring's table, so it has chores: to clear what is dead, unused or
//! wanted by others. It does them when its bell rings, and in passing at a request once they are due.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::FixedBuffers;
use super::bell::{Bell, coarse_time};
use super::copies::{Copies, Held, is_no_room};
use super::request::{ACCESS, RingRequest, note_if_uncached};
use super::roster::Roster;
use crate::backend::explained::explained;
use crate::{Cache, Options, Region};

/// Nothing announces an invalidation or another cache's need, so a ring with buffers looks this often.
const TICK: Duration = Duration::from_millis(100);
/// The coarse clock lags behind the bell's by up to this.
const CLOCK_LAG: Duration = Duration::from_millis(10);
/// Long enough for a woken thread to take the room that it has been waiting for.
const GIVE_WAY: Duration = Duration::from_millis(2);
/// A request that waits for room for its copy holds a pin, which may be what others are waiting for.
const LONGEST_WAIT_TO_COPY: Duration = Duration::from_secs(1);

/// The fixed buffers of one ring, from [`Rings::attach`](super::Rings::attach). It stays on its thread.
///
/// A thread that sleeps must also wait for this value's [descriptor](AsFd) to be readable, for instance
/// with `IORING_OP_POLL_ADD`, and then call [`maintain`](Self::maintain). Otherwise it keeps its idle
/// buffers from the other rings until its next request.
///
/// Once it and its [`RingBuffer`]s have been dropped, the ring has no table.
pub struct RingBuffers(Rc<Local>);

/// Keeps a slot of one ring's table valid. Keep it until the operation's completion arrives.
#[must_use = "dropping it releases the slot at once"]
pub struct RingBuffer {
    index: u16,
    /// `None` for a copy.
    own_pin: Option<Held>,
    local: Rc<Local>,
}

struct Local {
    table: Table,
    roster: Arc<Roster>,
    bell: Arc<Bell>,
    waker: Waker,
    next_tick: Cell<Duration>,
    /// The bell is set for the next tick, or earlier.
    is_ticking: Cell<bool>,
    /// A request has been left pending since the bell was silenced.
    has_pending: Cell<bool>,
}

enum Table {
    Copying(Box<RefCell<Copies>>),
    Pinning(Cache<FixedBuffers>),
}

impl RingBuffers {
    pub(super) fn copying(roster: Arc<Roster>, copies: Copies) -> io::Result<Self> {
        Self::new(roster, Table::Copying(Box::new(copies.into())), None)
    }

    pub(super) fn pinning(roster: Arc<Roster>, cache: Cache<FixedBuffers>) -> io::Result<Self> {
        Self::new(roster, Table::Pinning(cache.clone()), Some(cache))
    }

    fn new(
        roster: Arc<Roster>,
        table: Table,
        own: Option<Cache<FixedBuffers>>,
    ) -> io::Result<Self> {
        let bell = Arc::new(Bell::new()?);
        roster.join(bell.clone(), own);
        Ok(Self(Rc::new(Local {
            table,
            roster,
            waker: bell.clone().into(),
            bell,
            next_tick: Cell::new(coarse_time() + TICK),
            is_ticking: Cell::new(false),
            has_pending: Cell::new(false),
        })))
    }

    /// Completes `request` if that takes no waiting. Otherwise the descriptor becomes readable when it
    /// is worth another call. Where buffers are not [pinned once](super::Rings::pins_once), a miss pins here.
    ///
    /// A request waits for as long as others hold the room that it needs. After a result it is as new.
    ///
    /// # Errors
    /// As [`Cache::acquire`], but for a transient lack of room. Or the request was begun with another `Rings`,
    /// or huge pages leave no room for this ring's copy under the memlock limit.
    pub fn poll(&self, request: &mut RingRequest) -> Poll<io::Result<RingBuffer>> {
        let local = &*self.0;
        request.bind(&local.roster)?;
        if local.bell.has_recall() {
            local.do_chores();
        }
        let result = match &local.table {
            Table::Copying(copies) => {
                local.poll_copy(copies, request).map_ok(|index| (index, None))
            }
            Table::Pinning(cache) => {
                local.poll_own_pin(cache, request).map_ok(|pin| (pin.handle().index(), Some(pin)))
            }
        };
        // After the request, so that its own copy is not taken for unused.
        if coarse_time() >= local.next_tick.get() {
            local.do_chores();
        }
        local.keep_ticking();
        local.has_pending.set(local.has_pending.get() || result.is_pending());
        let result = ready!(result);
        request.reset();
        Poll::Ready(result.map(|(index, own_pin)| RingBuffer {
            index,
            own_pin,
            local: self.0.clone(),
        }))
    }

    /// As [`poll`](Self::poll), but blocks. It waits for room for at most `patience`, which other rings
    /// need some of to give back what is idle.
    ///
    /// # Errors
    /// As `poll`, or there is still no room: [`WouldBlock`](io::ErrorKind::WouldBlock) if it is only held.
    pub fn acquire(&self, region: Region, patience: Duration) -> io::Result<RingBuffer> {
        let (mut request, mut has_slept) = (RingRequest::new(region), false);
        let result = loop {
            if let Poll::Ready(result) = self.poll(&mut request) {
                break result;
            }
            let waited = request.wait.as_ref().map(|wait| wait.since.elapsed());
            if let Some(wait) = request.wait.take_if(|_| waited >= Some(patience)) {
                break Err(wait.error);
            }
            self.0.bell.wait(waited.map_or(TICK, |waited| TICK.min(patience - waited)));
            self.maintain();
            has_slept = true;
        };
        // The bell may have rung for one of the caller's other requests.
        if has_slept {
            self.0.bell.ring();
        }
        result
    }

    /// Gives back what is dead, unused or wanted by other rings, and makes the descriptor unreadable.
    /// Call it when that is readable, and then poll the pending requests.
    pub fn maintain(&self) {
        let local = &*self.0;
        local.bell.silence();
        local.is_ticking.set(false);
        local.do_chores();
        let is_empty = match &local.table {
            Table::Copying(copies) => copies.borrow().is_empty(),
            Table::Pinning(cache) => cache.registrar().is_empty(),
        };
        // A caller that polled first may just have had its wake-up silenced.
        if local.has_pending.take() || !is_empty {
            local.keep_ticking();
        }
    }
}

impl Local {
    fn poll_copy(
        &self,
        copies: &RefCell<Copies>,
        request: &mut RingRequest,
    ) -> Poll<io::Result<u16>> {
        let cache = &self.roster.cache;
        ready!(request.poll_pin(&self.roster, &mut Context::from_waker(&self.waker)))?;
        let Some(pinned) = &request.pinned else { return Poll::Pending };
        let error = loop {
            let lent = copies.borrow_mut().lend(pinned, cache.registrar());
            match lent {
                Err(error) if is_no_room(&error) => {
                    if cache.collect() == 0 && !cache.evict_one() {
                        break error;
                    }
                }
                result => return Poll::Ready(result),
            }
        };
        let error = explained(
            error,
            "the memlock limit has no room for this ring's copy of the buffer: \
            the kernel charges a whole huge page for any part of one, and again for each ring",
        );
        if request.wait.as_ref().is_some_and(|wait| wait.since.elapsed() > LONGEST_WAIT_TO_COPY) {
            return Poll::Ready(Err(error));
        }
        self.retry_within(request.lacks_room(&self.roster, error))
    }

    fn poll_own_pin(
        &self,
        cache: &Cache<FixedBuffers>,
        request: &mut RingRequest,
    ) -> Poll<io::Result<Held>> {
        // Or this ring would at once take back the room that it was asked for.
        if request.wait.is_none() && self.roster.is_short() {
            if let Some(hit) = cache.find(request.region, ACCESS) {
                return Poll::Ready(Ok(hit));
            }
            let now = Instant::now();
            let until = *request.gives_way.get_or_insert_with(|| {
                self.roster.wake();
                now + GIVE_WAY
            });
            if now < until {
                return self.retry_within(until - now);
            }
        }
        match cache.acquire(request.region, Options::new(ACCESS)) {
            Err(error) if error.is_transient() => {
                self.retry_within(request.lacks_room(&self.roster, error.into()))
            }
            Err(error) => Poll::Ready(Err(error.into())),
            Ok(pinned) => Poll::Ready(Ok(note_if_uncached(pinned, &self.roster))),
        }
    }

    fn retry_within<T>(&self, delay: Duration) -> Poll<T> {
        self.bell.ring_within(delay);
        Poll::Pending
    }

    fn keep_ticking(&self) {
        if !self.is_ticking.replace(true) {
            self.bell.ring_within(TICK);
        }
    }

    fn do_chores(&self) {
        let (now, recalled) = (coarse_time(), self.bell.take_recall());
        let is_tick = now >= self.next_tick.get();
        if is_tick {
            self.next_tick.set(now + TICK - CLOCK_LAG);
        }
        match &self.table {
            Table::Copying(copies) => copies.borrow_mut().sweep(recalled, is_tick),
            Table::Pinning(cache) => {
                if cache.collect() > 0 && self.roster.is_short() {
                    self.roster.wake();
                }
            }
        }
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        // While the statistics still include it. A failure shows there.
        if let Table::Pinning(cache) = &self.table {
            let _ = cache.close();
        }
        self.roster.leave(&self.bell);
    }
}

/// Readable when it is time to call [`maintain`](RingBuffers::maintain). Do not read from it.
impl AsFd for RingBuffers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.bell.as_fd()
    }
}

impl fmt::Debug for RingBuffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RingBuffers").finish_non_exhaustive()
    }
}

impl RingBuffer {
    /// The value for a submission's `buf_index`, on the ring that it came from.
    pub fn index(&self) -> u16 {
        self.index
    }
}

impl Drop for RingBuffer {
    fn drop(&mut self) {
        drop(self.own_pin.take());
        if let Table::Copying(copies) = &self.local.table {
            copies.borrow_mut().end_use(self.index, !self.local.roster.is_short());
        }
    }
}

impl fmt::Debug for RingBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RingBuffer").field("index", &self.index).finish_non_exhaustive()
    }
}
