//! Tells a ring's thread that it has work: a timerfd for one that sleeps, and a word for one that is busy.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::time::{Duration, Instant};
use std::{io, process, ptr};

use crossbeam_utils::CachePadded;

pub(super) struct Bell {
    timer: OwnedFd,
    /// When the timer expires, or did. The lock keeps a later time from replacing an earlier one.
    due: Mutex<Option<Instant>>,
    /// How many idle bytes the ring has been asked to give back.
    recalled: CachePadded<AtomicUsize>,
    /// A forked child shares the timer, so only this process may set it.
    owner: u32,
}

impl Bell {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: it takes no pointer, and nobody else owns the new descriptor.
        let timer = unsafe {
            match libc::timerfd_create(
                libc::CLOCK_MONOTONIC,
                libc::TFD_CLOEXEC | libc::TFD_NONBLOCK,
            ) {
                ..0 => return Err(io::Error::last_os_error()),
                fd => OwnedFd::from_raw_fd(fd),
            }
        };
        Ok(Self {
            timer,
            due: Mutex::new(None),
            recalled: Default::default(),
            owner: process::id(),
        })
    }

    pub(super) fn ring(&self) {
        // Zero would disarm it.
        self.ring_within(Duration::from_nanos(1));
    }

    pub(super) fn ring_within(&self, delay: Duration) {
        let Some(mut due) = self.lock() else { return };
        let wanted = Instant::now() + delay;
        if due.is_none_or(|due| wanted < due) {
            *due = Some(wanted);
            self.set_timer(delay);
        }
    }

    /// Look for work after this, or a ring may be lost.
    pub(super) fn silence(&self) {
        let Some(mut due) = self.lock() else { return };
        if due.take().is_some() {
            self.set_timer(Duration::ZERO);
        }
    }

    /// Sleeps until it rings, or at most for `timeout`. It may return early.
    pub(super) fn wait(&self, timeout: Duration) {
        let mut timer =
            libc::pollfd { fd: self.timer.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: one `pollfd`, a time and no signal mask.
        unsafe { libc::ppoll(&mut timer, 1, &timespec(timeout), ptr::null()) };
    }

    pub(super) fn recall(&self, bytes: usize) {
        let _ = self.recalled.fetch_update(AcqRel, Acquire, |sum| Some(sum.saturating_add(bytes)));
    }

    pub(super) fn has_recall(&self) -> bool {
        self.recalled.load(Relaxed) > 0
    }

    pub(super) fn take_recall(&self) -> usize {
        self.recalled.swap(0, AcqRel)
    }

    fn lock(&self) -> Option<MutexGuard<'_, Option<Instant>>> {
        (process::id() == self.owner)
            .then(|| self.due.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// This also makes the descriptor unreadable until then.
    fn set_timer(&self, delay: Duration) {
        let once =
            libc::itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(delay) };
        // SAFETY: it reads `once`. With a valid timer and time it cannot fail.
        unsafe { libc::timerfd_settime(self.timer.as_raw_fd(), 0, &once, ptr::null_mut()) };
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}

fn timespec(time: Duration) -> libc::timespec {
    libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() }
}

/// Unlike `Instant::now` it makes no system call, whatever the machine's clock source.
pub(super) fn coarse_time() -> Duration {
    let mut now = timespec(Duration::ZERO);
    // SAFETY: it writes `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
