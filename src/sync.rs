//! The synchronisation primitives, from `std` or from loom, so that the models run this very code.

#[cfg(pincache_loom)]
use loom as runtime;
#[cfg(not(pincache_loom))]
use std as runtime;

pub(crate) use runtime::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
pub(crate) use runtime::sync::{Condvar, Mutex, MutexGuard};
pub(crate) use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use std::sync::PoisonError;

/// Picks a size. Under loom it is tiny, so that overflow and recycling happen within a few steps.
pub(crate) const fn size(real: usize, modelled: usize) -> usize {
    if cfg!(pincache_loom) { modelled } else { real }
}

/// Stands between a `SeqCst` write and a `SeqCst` read. The language already orders the two; loom
/// does so only across a fence.
#[inline(always)]
pub(crate) fn seq_cst_order() {
    #[cfg(pincache_loom)]
    loom::sync::atomic::fence(SeqCst);
}

/// No user code runs under our locks, so poison carries no information.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for a thread that is a few instructions from done, but may have been preempted.
pub(crate) fn wait_until(done: impl Fn() -> bool) {
    let mut round = 0;
    while !done() {
        back_off(round);
        round += 1;
    }
}

/// Spins, then yields, then sleeps: yielding alone would starve a thread of lower priority.
pub(crate) fn back_off(round: usize) {
    match round {
        _ if cfg!(pincache_loom) => runtime::thread::yield_now(),
        0..16 => (0..16).for_each(|_| std::hint::spin_loop()),
        16..32 => std::thread::yield_now(),
        _ => std::thread::sleep(std::time::Duration::from_micros(20)),
    }
}

/// A field whose accesses are kept apart by the rules in [`crate::index::entry`]. Loom checks that
/// they are.
pub(crate) struct RuledCell<T>(runtime::cell::UnsafeCell<T>);

// SAFETY: every user follows a rule that orders each write with all other accesses.
unsafe impl<T: Send> Sync for RuledCell<T> {}

impl<T: Copy> RuledCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(runtime::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *const T {
        #[cfg(pincache_loom)]
        return self.0.with(|value| value);
        #[cfg(not(pincache_loom))]
        return self.0.get();
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> T {
        // SAFETY: the field's rule excludes a concurrent write.
        unsafe { *self.as_ptr() }
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: T) {
        #[cfg(pincache_loom)]
        let place = self.0.with_mut(|place| place);
        #[cfg(not(pincache_loom))]
        let place = self.0.get();
        // SAFETY: the field's rule excludes any concurrent access.
        unsafe { *place = value }
    }
}

/// A statistic or a hint. It orders nothing, so loom need not explore it.
#[derive(Default)]
pub(crate) struct Counter(std::sync::atomic::AtomicU64);

impl Counter {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// For a counter with one writer at a time, which spares the locked instruction.
    #[inline(always)]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Counts one, for a counter with one writer at a time.
    #[inline(always)]
    pub(crate) fn bump(&self) {
        self.set(self.get() + 1);
    }

    /// Counts one, on any thread.
    pub(crate) fn bump_shared(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}
