//! The synchronisation primitives, from `std` or from loom, so that the models run this very code.

pub(crate) mod seq_cst;

#[cfg(pincache_loom)]
use loom as runtime;
#[cfg(not(pincache_loom))]
use std as runtime;

pub(crate) use runtime::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, fence,
};
pub(crate) use runtime::sync::{Condvar, Mutex, MutexGuard};
pub(crate) use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};

use std::sync::PoisonError;

/// `init` makes the value in place, so that a large one never passes through a small stack. `None` if
/// there is no memory.
///
/// # Safety
/// `init` writes a whole `T`.
pub(crate) unsafe fn try_box<T>(init: impl FnOnce(*mut T)) -> Option<Box<T>> {
    const { assert!(size_of::<T>() > 0) };
    // SAFETY: the layout is that of a box's `T` and is not empty, and the caller's promise.
    unsafe {
        let place = std::ptr::NonNull::new(std::alloc::alloc(std::alloc::Layout::new::<T>()))?;
        init(place.as_ptr().cast());
        Some(Box::from_raw(place.as_ptr().cast()))
    }
}

/// `None` if there is no memory.
pub(crate) fn try_collect<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    let mut list = Vec::new();
    let (fewest, _) = items.size_hint();
    list.try_reserve(fewest).ok()?;
    for item in items {
        list.try_reserve(1).ok()?;
        list.push(item);
    }
    Some(list)
}

/// Writes an array one element at a time, for the same reason as [`try_box`].
///
/// # Safety
/// `array` is writable.
pub(crate) unsafe fn fill<T, const N: usize>(array: *mut [T; N], element: impl Fn() -> T) {
    // SAFETY: the caller's promise.
    (0..N).for_each(|index| unsafe { array.cast::<T>().add(index).write(element()) });
}

/// Asks the processor to fetch the cache line of `value`.
#[inline(always)]
pub(crate) fn prefetch<T>(value: &T) {
    let address = std::ptr::from_ref(value).cast::<i8>();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it has no effect that a program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address, std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Tells the compiler that its caller's branch is seldom taken.
#[cold]
#[inline(always)]
pub(crate) fn cold_path() {}

/// Picks a size. Under loom it is tiny, so that overflow and recycling happen within a few steps.
pub(crate) const fn size(real: usize, modelled: usize) -> usize {
    if cfg!(pincache_loom) { modelled } else { real }
}

/// No user code runs under our locks, so poison carries no information.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for a thread that is a few instructions from done, but may have been preempted.
pub(crate) fn wait_until(done: impl Fn() -> bool) {
    poll(usize::MAX, done);
}

/// Asks up to `rounds` times, and tells whether `done` came true.
///
/// It spins, then yields, then sleeps: yielding alone would starve a thread of lower priority.
pub(crate) fn poll(rounds: usize, mut done: impl FnMut() -> bool) -> bool {
    for round in 0..rounds {
        match round {
            _ if done() => return true,
            _ if cfg!(pincache_loom) => nap(),
            0..16 => (0..16).for_each(|_| std::hint::spin_loop()),
            16..32 => std::thread::yield_now(),
            _ => nap(),
        }
    }
    false
}

/// Lets any other thread run.
pub(crate) fn nap() {
    if cfg!(pincache_loom) {
        runtime::thread::yield_now();
    } else {
        std::thread::sleep(std::time::Duration::from_micros(20));
    }
}

/// `len` words of zero, or `None` if there is no memory. Their pages cost nothing until written.
pub(crate) fn zeroed_words(len: usize) -> Option<Box<[AtomicU64]>> {
    if cfg!(pincache_loom) || len == 0 {
        return Some((0..len).map(|_| AtomicU64::new(0)).collect());
    }
    let layout = std::alloc::Layout::array::<AtomicU64>(len).ok()?;
    // SAFETY: the layout is that of the slice and is not empty, and zero is an `AtomicU64`.
    unsafe {
        let words = std::ptr::NonNull::new(std::alloc::alloc_zeroed(layout))?;
        Some(Box::from_raw(std::ptr::slice_from_raw_parts_mut(words.as_ptr().cast(), len)))
    }
}

/// An `UnsafeCell` for a field that threads take turns with. Loom checks that they really do.
/// Async-signal-safe.
pub(crate) struct SharedCell<T>(runtime::cell::UnsafeCell<T>);

// SAFETY: the callers of `get` and `set` order each write with all other accesses.
unsafe impl<T: Send> Sync for SharedCell<T> {}

impl<T: Copy + Default> Default for SharedCell<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Copy> SharedCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(runtime::cell::UnsafeCell::new(value))
    }

    /// For reading.
    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *const T {
        #[cfg(pincache_loom)]
        return self.0.with(|value| value);
        #[cfg(not(pincache_loom))]
        return self.0.get();
    }

    /// # Safety
    /// No other thread is writing the cell.
    #[inline(always)]
    pub(crate) unsafe fn get(&self) -> T {
        // SAFETY: the caller's promise.
        unsafe { *self.as_ptr() }
    }

    /// # Safety
    /// No other thread is using the cell.
    #[inline(always)]
    pub(crate) unsafe fn set(&self, value: T) {
        #[cfg(pincache_loom)]
        let place = self.0.with_mut(|place| place);
        #[cfg(not(pincache_loom))]
        let place = self.0.get();
        // SAFETY: the caller's promise.
        unsafe { *place = value }
    }
}

/// A statistic or a hint. It orders nothing, so loom need not explore it. Async-signal-safe.
#[derive(Default)]
pub(crate) struct Counter(std::sync::atomic::AtomicU64);

impl Counter {
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Counts one. It spares the locked instruction, so concurrent writers would lose counts.
    #[inline(always)]
    pub(crate) fn bump(&self) {
        self.set(self.get() + 1);
    }

    /// As [`Self::bump`]. It wraps around, so `amount` may be a negated one.
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Counts one, on any thread.
    pub(crate) fn bump_shared(&self) {
        self.add_shared(1);
    }

    pub(crate) fn add_shared(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}

/// A small value that is read without a lock and orders nothing else, so loom need not explore it.
///
/// For a type that fits no machine word, `atomic` would fall back to a table of spin locks, which a
/// forked child could inherit locked. Such a type does not compile here.
pub(crate) struct Typed<T>(atomic::Atomic<T>);

// Each change is one atomic step, so no panic leaves it half made.
impl<T> std::panic::RefUnwindSafe for Typed<T> {}

impl<T: bytemuck::NoUninit + Default> Default for Typed<T> {
    fn default() -> Self {
        const { assert!(atomic::Atomic::<T>::is_lock_free()) };
        Self(atomic::Atomic::new(T::default()))
    }
}

impl<T: bytemuck::NoUninit> Typed<T> {
    pub(crate) fn get(&self) -> T {
        self.0.load(Relaxed)
    }

    /// Applies `change` atomically, and returns the value before.
    pub(crate) fn update(&self, change: impl Fn(T) -> T) -> T {
        let (Ok(before) | Err(before)) =
            self.0.fetch_update(Relaxed, Relaxed, |value| Some(change(value)));
        before
    }
}
