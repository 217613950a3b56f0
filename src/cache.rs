//! The cache as users see it: a typed handle on an [`Engine`].

use std::fmt;
use std::io::Write;
use std::marker::PhantomData;
use std::ops::Deref;
use std::path::Path;
use std::slice;
use std::sync::{Arc, Mutex, PoisonError};

use crate::budget::BudgetShared;
use crate::engine::{Engine, Policy};
use crate::entry::thread_id::in_callback;
use crate::error::Cause;
use crate::monitor::{self, Watch};
use crate::notice::Notices;
use crate::os::cancel::NoCancel;
use crate::reaper::Seat;
use crate::store::Fittings;
use crate::trace::Trace;
use crate::workers::{Ticket, Workers};
use crate::{
    Access, Budget, Builder, Counters, EntryInfo, Error, Explanation, Mode, Monitor, Options,
    OwnedRegistration, Pending, Refused, Region, Registrar, Registration, RegistrationMut, Rung,
    Stats, os,
};

/// A cache of the registrations that `R` makes. Clones are the same cache.
///
/// Dropping the last clone closes it. Registrations that are still held then stay valid, and are
/// deregistered as they are released.
///
/// In a forked child an inherited cache refuses requests, and its other methods do nothing.
///
/// A cache cannot be coerced to one of another registrar type, whose handles would differ:
///
/// ```compile_fail
/// fn coerce(cache: pincache::Cache<for<'a> fn(&'a u8)>) -> pincache::Cache<fn(&'static u8)> {
///     cache
/// }
/// ```
pub struct Cache<R> {
    pub(crate) engine: Engine,
    registrar: Arc<R>,
    owner: Arc<Owner>,
    /// Invariant in `R`: a supertype could have another handle type than the engine stores.
    exactly: PhantomData<fn(R) -> R>,
}

/// Closes the cache when the last clone goes.
struct Owner {
    engine: Engine,
    budget: Budget,
    reaper: Mutex<Option<Seat>>,
    workers: Arc<Workers>,
    print_stats: bool,
}

impl Owner {
    fn leave_reaper(&self) -> Option<Seat> {
        self.reaper.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn after_close(&self) {
        let _no_cancel = NoCancel::new();
        // Inside a callback, joining could deadlock: a worker may be waiting for this very call.
        self.workers.stop(!in_callback());
        drop(self.leave_reaper());
        self.engine.store.trace.inspect(|trace| trace.close());
        self.engine.store.end_notices();
        if self.print_stats {
            // One write, so that the lines of several processes do not mix.
            let line = format!("pincache: {}\n", self.engine.stats());
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.engine.is_forked() {
            // The thread is the parent's, so its handle means nothing here.
            std::mem::forget(self.reaper.get_mut().map(Option::take));
        } else if self.engine.abandon() {
            self.after_close();
        }
    }
}

impl Cache<()> {
    /// Starts configuring a cache.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Builds the cache. The first to use a monitor starts it for the whole process.
    ///
    /// # Errors
    /// A variable has a bad value, settings contradict each other, a monitor that was asked for by name
    /// cannot work, or the system refuses a thread.
    pub fn build<R: Registrar>(self, registrar: R) -> Result<Cache<R>, Error> {
        let _no_cancel = NoCancel::new();
        os::loader::keep_this_library_loaded();
        self.build_watched(registrar, monitor::attach)
    }

    pub(crate) fn build_watched<R: Registrar>(
        self,
        registrar: R,
        attach: impl FnOnce(Monitor, bool) -> Result<Arc<dyn Watch>, Error>,
    ) -> Result<Cache<R>, Error> {
        let (settings, budget) = self.resolve()?;
        let constraints = settings.constraints(registrar.constraints())?;
        let watch = attach(settings.monitor(), settings.cache_shared_mappings())?;
        let policy = Policy {
            leave_pinned: settings.leave_pinned(),
            merge: settings.merge(),
            has_reaper: settings.reaper() && constraints.thread.is_none(),
            max_whole_allocation: settings.max_whole_allocation(),
            longest: constraints.max_registration,
            alignment: constraints.alignment,
            allows_overlaps: constraints.allows_overlaps,
            prefaults: constraints.prefaults,
            page_size: os::page_size(),
            devices: self.devices,
        };
        let registrar = Arc::new(registrar);
        let mut seat =
            settings.reaper().then(|| budget.reaper.take_seat(&budget.shared)).transpose()?;
        let trace = settings.trace().map(|stem| open_trace(&stem, &policy, &budget)).transpose()?;
        let trace = trace.flatten();
        let fittings = Fittings {
            trace,
            notices: Notices::new(self.on_notice, || watch.rung()),
            backend: registrar.clone(),
            thread: constraints.thread,
            watch,
            doorbell: seat.as_ref().map(Seat::doorbell).unwrap_or_default(),
            is_reaped: seat.is_some(),
        };
        let flushes = policy.has_reaper && settings.flush_before_fork();
        let engine = Engine::open(policy, fittings, budget.shared.clone())
            .inspect_err(|_| _ = trace.map(Trace::close))?;
        seat.iter_mut().for_each(|seat| seat.serve(&engine, flushes));
        let owner = Owner {
            engine: engine.clone(),
            budget,
            reaper: Mutex::new(seat),
            workers: Arc::default(),
            print_stats: settings.print_stats(),
        };
        Ok(Cache { engine, registrar, owner: Arc::new(owner), exactly: PhantomData })
    }
}

fn open_trace(stem: &Path, policy: &Policy, budget: &Budget) -> Result<Option<Trace>, Error> {
    let limits = budget.limits()?;
    // The order is that of the format.
    let settings = [
        limits.max_bytes,
        limits.max_regions,
        limits.max_idle_regions,
        limits.hard_max_bytes,
        limits.hard_max_regions,
        limits.max_device_bytes,
        limits.max_entry_bytes,
        limits.idle_timeout.map_or(usize::MAX, |timeout| timeout.as_micros() as usize),
        policy.leave_pinned.into(),
        policy.merge.into(),
        policy.max_whole_allocation,
        policy.longest,
        policy.alignment,
        policy.allows_overlaps.into(),
    ];
    Trace::open(stem, Arc::as_ptr(&budget.shared).addr(), &settings)
}

impl<R: Registrar> Cache<R> {
    /// Registers `buffer` for local use, or finds that it already is.
    ///
    /// # Errors
    /// As [`acquire`](Self::acquire). Remote rights are an
    /// [`InvalidRequest`](crate::ErrorKind::InvalidRequest), since their key would outlive the borrow.
    #[inline]
    pub fn register<'buffer, T>(
        &self,
        buffer: &'buffer [T],
        access: Access,
    ) -> Result<Registration<'buffer, R>, Error> {
        self.register_with(buffer, access, Mode::Cached)
    }

    /// As [`register`](Self::register), in any [`Mode`].
    ///
    /// # Errors
    /// As [`register`](Self::register).
    #[inline]
    pub fn register_with<'buffer, T>(
        &self,
        buffer: &'buffer [T],
        access: Access,
        mode: Mode,
    ) -> Result<Registration<'buffer, R>, Error> {
        self.acquire(Region::of(buffer), Options::new(access).mode(mode))
    }

    /// As [`register`](Self::register), with a guard through which the buffer can still be written.
    ///
    /// # Errors
    /// As [`register`](Self::register).
    #[inline]
    pub fn register_mut<'buffer, T>(
        &self,
        buffer: &'buffer mut [T],
        access: Access,
    ) -> Result<RegistrationMut<'buffer, T, R>, Error> {
        let registration = self.register(buffer, access)?.unborrowed();
        Ok(RegistrationMut::new(registration, buffer))
    }

    /// As [`register`](Self::register), with a guard that owns the buffer: a `Vec`, a `Box` or `Arc` of a
    /// slice, a `Bytes`, or whatever else keeps its elements in place when it is moved. Spare capacity is not
    /// registered. As with any slice, it is for the caller not to let a device write to one that is shared.
    ///
    /// # Errors
    /// As [`register`](Self::register), or the elements are inside `buffer` itself. The buffer comes back.
    pub fn register_owned<B: Deref<Target = [T]>, T>(
        &self,
        buffer: B,
        access: Access,
    ) -> Result<OwnedRegistration<B, R>, Refused<B>> {
        let registered = if Region::of(slice::from_ref(&buffer)).overlaps(Region::of(&buffer)) {
            Err(Cause::InlineBuffer.into())
        } else {
            self.register(&buffer, access).map(Registration::unborrowed)
        };
        match registered {
            Ok(registration) => Ok(OwnedRegistration::new(registration, buffer)),
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    /// Registers any range with any rights.
    ///
    /// # Safety
    /// A peer can use remote rights on every page of the registration, and goes on being able to
    /// after the release, until the cache deregisters. The caller must see to it that peers touch
    /// only memory that Rust code is not using, or end their access with [`Mode::Bypass`] or
    /// [`Registration::revoke`]. Without remote rights there is nothing to uphold.
    ///
    /// # Errors
    /// As [`acquire`](Self::acquire).
    #[inline]
    pub unsafe fn register_raw(
        &self,
        region: Region,
        access: Access,
        mode: Mode,
    ) -> Result<Registration<'static, R>, Error> {
        // SAFETY: the caller's promise.
        self.acquire(region, unsafe { Options::new(access).mode(mode).allow_remote() })
    }

    /// The general request: registers `region` as `options` say, or finds that it already is.
    ///
    /// # Errors
    /// The range is empty, wraps, is unmapped or is too large; the registrar fails; there is no room
    /// even after evicting all that is idle; the cache is closed or was inherited through `fork`; or the
    /// call comes from inside a registrar of the same budget. See [`ErrorKind`](crate::ErrorKind).
    #[inline]
    pub fn acquire(
        &self,
        region: Region,
        options: Options,
    ) -> Result<Registration<'static, R>, Error> {
        // SAFETY: the engine gives holds on completed entries, and its registrar is an `R`.
        self.engine.request(region, options).map(|hold| unsafe { Registration::new(hold) })
    }

    /// The first step of [`acquire`](Self::acquire), for a wrapper whose own fast path must need no stack
    /// frame. It takes only the commonest hits, and none at address 0, so `None` says nothing of the request.
    /// Follow it with `acquire` or `begin` on the same thread, which may have something of this call to finish.
    #[inline(always)]
    pub fn acquire_fast(
        &self,
        region: Region,
        options: Options,
    ) -> Option<Registration<'static, R>> {
        // SAFETY: as in `acquire`.
        self.engine.fast_request(region, options).map(|hold| unsafe { Registration::new(hold) })
    }

    /// As [`acquire`](Self::acquire), but never calls the registrar or waits for it. A hit is ready at
    /// once, and a miss is left to a thread of the cache's own. Drop the result to prefetch.
    ///
    /// The program may free the buffer at any time after dropping the result.
    ///
    /// ```
    /// # use pincache::{Access, Cache, Error, Options, Region, Registrar};
    /// # fn demo<R: Registrar>(cache: Cache<R>, buffer: &[u8], poll_network: fn()) -> Result<(), Error> {
    /// let pending = cache.begin(Region::of(buffer), Options::new(Access::LOCAL_READ));
    /// while !pending.is_ready() {
    ///     poll_network();
    /// }
    /// let registration = pending.wait()?;
    /// # Ok(())
    /// # }
    /// ```
    #[inline]
    pub fn begin(&self, region: Region, options: Options) -> Pending<Registration<'static, R>> {
        self.begin_unless_miss(region, options).unwrap_or_else(|| {
            self.begin_miss(region, options)
                .unwrap_or_else(|error| Pending::ready(Err(error), Registration::release_later))
        })
    }

    /// Not part of the API. It is for the C library, which refuses misses while memory is short.
    #[doc(hidden)]
    #[inline(always)]
    pub fn begin_unless_miss(
        &self,
        region: Region,
        options: Options,
    ) -> Option<Pending<Registration<'static, R>>> {
        let hit = self.engine.hit(region, options).transpose()?;
        // SAFETY: as in `acquire`.
        let hit = hit.map(|hold| unsafe { Registration::new(hold) });
        Some(Pending::ready(hit, Registration::release_later))
    }

    #[inline(never)]
    fn begin_miss(
        &self,
        region: Region,
        options: Options,
    ) -> Result<Pending<Registration<'static, R>>, Error> {
        let _no_cancel = NoCancel::new();
        let (witness, engine) = (self.engine.witness(region, &options)?, self.engine.clone());
        let ticket = Ticket::new(witness.id(), witness.is_shared);
        let mut is_first = true;
        let attempt = move |ticket: &Ticket| {
            if std::mem::take(&mut is_first) {
                engine.prefault(region, options.access, &witness);
            }
            if ticket.is_abandoned() && !witness.is_valid() {
                return Err((Cause::Unmapped(region).into(), None));
            }
            let hold = engine.attempt(region, &options, Some(&witness));
            // SAFETY: as in `acquire`.
            hold.map(|hold| unsafe { Registration::new(hold) })
                .map_err(|error| engine.failure(&options, error))
        };
        Pending::begin(self.background(), ticket, attempt, Registration::release_later)
    }

    pub(crate) fn background(&self) -> (&Arc<Workers>, &Arc<BudgetShared>) {
        (&self.owner.workers, &self.engine.budget)
    }

    /// A registration that covers `region` with at least these rights, if there is one. It never
    /// registers.
    #[inline]
    pub fn find(&self, region: Region, access: Access) -> Option<Registration<'static, R>> {
        // SAFETY: as in `acquire`.
        self.engine.find(region, access).map(|hold| unsafe { Registration::new(hold) })
    }

    /// Declares that the pages of `region` are about to be replaced, or have been. No later request
    /// gets a registration that overlaps it now. Holders keep theirs until they release them.
    ///
    /// It is async-signal-safe and may be called inside `free()`: it does not allocate, lock, wait or
    /// call the registrar. The reaper, [`collect`](Self::collect) or a miss deregisters.
    ///
    /// Pages that a registration has only for [alignment](crate::Constraints::alignment), and does not serve, do not count.
    pub fn invalidate(&self, region: Region) {
        self.engine.invalidate(region);
    }

    /// Deregisters the least recently used idle registration of this cache's budget, and tells
    /// whether there was one.
    pub fn evict_one(&self) -> bool {
        self.engine.evict_one()
    }

    /// Deregisters all of this cache that is not held, and tells how many registrations that were.
    pub fn flush(&self) -> usize {
        self.engine.flush()
    }

    /// Deregisters all that has been invalidated, or freed on a device, and is not held. Tells how many
    /// registrations that were. If another thread is already at it, this waits for it.
    pub fn collect(&self) -> usize {
        self.engine.catch_up();
        self.engine.collect()
    }

    /// Deregisters everything, and makes the cache and its clones refuse requests. Prefetches that have
    /// not begun are dropped.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) while a registration is held or being made: the cache stays
    /// usable. [`Deregistration`](crate::ErrorKind::Deregistration) if the registrar ever failed to
    /// deregister: the cache is closed all the same.
    pub fn close(&self) -> Result<(), Error> {
        if in_callback() {
            return Err(Cause::Reentrant.into());
        }
        let _no_cancel = NoCancel::new();
        if !self.engine.is_forked() {
            self.owner.workers.end_prefetches();
        }
        if self.engine.close()? {
            self.owner.after_close();
        } else {
            // The thread that has closed it may not have got this far. No handler may run after this returns,
            // even if the failure of that thread's last flush of a trace then goes untold.
            self.engine.store.end_notices();
        }
        self.engine.check_deregistrations()
    }

    /// Whether [`acquire`](Self::acquire) would hit just now and, if not, why and what to change.
    ///
    /// It registers nothing, counts nothing and leaves the LRU order alone. It takes a lock, and may begin
    /// to watch the pages, or make a concurrent `close` fail as busy, as a miss does.
    /// Remote rights need no [`allow_remote`](Options::allow_remote).
    ///
    /// # Errors
    /// As `acquire`, for what it would refuse without trying.
    pub fn explain(&self, region: Region, options: Options) -> Result<Explanation, Error> {
        self.engine.explain(region, options)
    }

    /// The counters. It takes no lock, and its time does not depend on the number of registrations. While
    /// misses are under way, `misses` is ahead of their reasons.
    pub fn counters(&self) -> Counters {
        self.engine.catch_up();
        self.engine.store.read_counters()
    }

    /// The counters, and what the registrations are doing. This visits every entry, without a lock, so it is
    /// exact only while no other thread uses the cache.
    pub fn stats(&self) -> Stats {
        self.engine.catch_up();
        self.engine.stats()
    }

    /// Lists the registrations by address. If memory runs out, the list lacks some.
    pub fn entries(&self) -> Vec<EntryInfo> {
        self.engine.catch_up();
        let mut entries = Vec::new();
        self.engine.for_each_registration(|entry| {
            if entries.try_reserve(1).is_ok() {
                entries.push(entry);
            }
        });
        entries.sort_unstable_by_key(|entry| (entry.region.addr(), entry.region.len()));
        entries
    }

    /// How replaced pages are noticed now. It can step down when another library patches libc.
    pub fn rung(&self) -> Rung {
        let _no_cancel = NoCancel::new();
        self.engine.watch.rung()
    }

    /// Why the cache is on its [`rung`](Self::rung), in words for a person.
    pub fn rung_reason(&self) -> String {
        let _no_cancel = NoCancel::new();
        self.engine.watch.reason()
    }

    /// This cache's budget: its limits, and what other caches can join.
    pub fn budget(&self) -> Budget {
        self.owner.budget.clone()
    }

    /// The registrar that the cache was built with.
    pub fn registrar(&self) -> &R {
        &self.registrar
    }
}

#[cfg(pincache_loom)]
impl<R> Cache<R> {
    pub(crate) fn flushes(&self) -> Option<Arc<crate::fork::FlushRequests>> {
        self.owner.reaper.lock().ok()?.as_ref()?.flushes()
    }
}

impl<R> Clone for Cache<R> {
    fn clone(&self) -> Self {
        Self {
            engine: self.engine.clone(),
            registrar: self.registrar.clone(),
            owner: self.owner.clone(),
            exactly: PhantomData,
        }
    }
}

impl<R> fmt::Debug for Cache<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("rung", &self.engine.watch.rung()).finish_non_exhaustive()
    }
}

// The cache catches its callbacks' panics, so none leaves it half changed.
impl<R: std::panic::RefUnwindSafe> std::panic::UnwindSafe for Cache<R> {}
impl<R: std::panic::RefUnwindSafe> std::panic::RefUnwindSafe for Cache<R> {}

#[cfg(all(test, not(pincache_loom)))]
mod tests {
    use super::*;
    use crate::{RegisterError, Request};

    struct Nothing;

    impl Registrar for Nothing {
        type Handle = ();

        fn register(&self, _: &Request<'_>) -> Result<(), RegisterError> {
            Ok(())
        }

        fn deregister(&self, (): ()) -> std::io::Result<()> {
            Ok(())
        }
    }

    /// The models cannot show it: their one slot is the stray's, so no fast hit follows.
    #[test]
    fn a_stray_is_released_by_a_request_that_would_be_a_fast_hit() {
        let mut builder = Cache::builder();
        builder.set("monitor", "external").unwrap();
        let cache = builder.build(Nothing).unwrap();
        let (page, read) = (|n: usize| Region::new(n << 16, 1), Options::new(Access::LOCAL_READ));
        (0..2).for_each(|_| drop(cache.acquire(page(1), read).unwrap()));
        assert!(cache.acquire_fast(page(1), read).is_some());

        let stranger = cache.engine.request(page(2), read).unwrap();
        // SAFETY: it is this thread's record, and has no stray.
        unsafe { cache.engine.store.hazards.own().unwrap().leave_stray(stranger.into_raw()) };
        drop(cache.acquire(page(1), read).unwrap());
        assert!(cache.acquire_fast(page(1), read).is_some());
        cache.close().unwrap();
    }
}
