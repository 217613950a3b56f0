//! The builder, and the one declaration of each setting.
//!
//! A row gives its method, its name for `set`, its variable, its MCA parameter, and its row in the
//! manual, which `make generated` rewrites.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::declare::{Setting, settings};
use super::parse::{ALIGNMENT, BYTES, COUNT, FILE, MONITOR, SWITCH, TIMEOUT};
use crate::error::Cause;
use crate::notice::NoticeHandler;
use crate::{Budget, DeviceMemory, Error, Monitor, Notice, os};

settings! {
    leave_pinned(on: bool) in Cache, SWITCH, "on",
        "Keep idle registrations. When off, only requests that overlap in time share one.";

    /// The default is the least of half the available memory, half the control group's limit and,
    /// unless the process is exempt from it, seven eighths of the memlock limit.
    max_bytes(bytes: usize) in Budget, BYTES, { os::default_max_bytes() },
        "Evict idle registrations to keep at most this much host memory registered. If all are held, \
         register without caching.";

    max_regions(regions: usize) in Budget, COUNT, "unlimited",
        "Evict idle registrations to keep at most this many. If all are held, register without caching.";

    max_idle_regions(regions: usize) in Budget, COUNT, "unlimited",
        "Keep at most this many idle registrations.";

    hard_max_bytes(bytes: usize) in Budget, BYTES, "unlimited",
        "Refuse a request rather than register more host memory than this, even with concurrent misses.";

    hard_max_regions(regions: usize) in Budget, COUNT, "unlimited",
        "Refuse a request rather than have more registrations than this, even with concurrent misses.";

    /// `None` and zero turn it off.
    idle_timeout(timeout: Option<Duration>) in Budget, TIMEOUT, "off",
        "Have the reaper deregister what has been idle this long, or about a quarter longer.";

    merge(on: bool) in Cache, SWITCH, "on",
        "Join a request with the cached registrations that it largely overlaps and, when keys run short, with those next to it.";

    cache_shared_mappings(on: bool) in Cache, SWITCH, "off",
        "Also cache file-backed memory and all shared memory, whose pages truncation or another process can replace unseen.";

    monitor(monitor: Monitor) in Cache, MONITOR, "auto",
        "How to notice that pages were replaced.";

    /// The caches of a budget share one. With it off, only [`begin`](crate::Cache::begin) starts a thread.
    reaper(on: bool) in Cache, SWITCH, "on",
        "Have a thread deregister dead entries when no call does. It sleeps while there are none, and no device memory is cached.";

    print_stats(on: bool) in Cache, SWITCH, "off",
        "Print the statistics on stderr when the cache closes.";

    /// A registrar may keep registered pages out of a child, as libibverbs does after `ibv_fork_init`.
    /// With the reaper off nothing is deregistered: call [`flush`](crate::Cache::flush) before a fork.
    flush_before_fork(on: bool) in Cache, SWITCH, "on",
        "Have the reaper deregister all that is idle or dead before a fork, so that the child gets those pages.";

    max_whole_allocation(bytes: usize) in Cache, BYTES, "unlimited",
        "Register a device allocation whole if it is no larger than this, and otherwise only the range asked for.";

    max_device_bytes(bytes: usize) in Budget, BYTES, "unlimited",
        "Evict idle registrations to keep at most this much device memory registered. If all are held, \
         register without caching.";

    /// Only the hard limits count the larger ones.
    max_entry_bytes(bytes: usize) in Budget, BYTES, "unlimited",
        "Cache no registration that is larger than this, so that large messages do not push out the small ones.";

    /// See [`Constraints::max_registration`](crate::Constraints::max_registration).
    max_registration(bytes: usize) in Cache, BYTES, "unlimited",
        "Never ask the registrar for more than this at once.";

    /// See [`Constraints::alignment`](crate::Constraints::alignment).
    alignment(bytes: usize) in Cache, ALIGNMENT, "1",
        "Round registrations out to multiples of this. Host memory is rounded to pages in any case.";

    /// See [`Constraints::allow_overlaps`](crate::Constraints::allow_overlaps).
    allow_overlaps(on: bool) in Cache, SWITCH, "on",
        "Let registrations overlap. When off, one that is in the way is deregistered first, or fails the request while it is held.";

    /// See [`Constraints::prefault`](crate::Constraints::prefault).
    prefault(on: bool) in Cache, SWITCH, "on",
        "Have lists and background requests fault large buffers in first. Turn it off for a registrar that pins nothing.";

    /// See [`Constraints::single_thread`](crate::Constraints::single_thread).
    single_thread(on: bool) in Cache, SWITCH, "off",
        "Call the registrar only on the thread that creates the cache.";

    /// A cache that is given a [`budget`](Self::budget), or whose code sets one of a budget's settings, stays out of it.
    process_budget(on: bool) in Cache, SWITCH, "off",
        "Share one budget with the other caches of this process that have this on. It takes its limits from the environment.";

    /// The caches of a process that name the same file share it. It has addresses and lengths, and never the contents of a buffer.
    trace(file: Option<PathBuf>) in Cache, FILE, "off",
        "Record requests and invalidations for `pincache advise`, in a file of this name with the host and the process id appended.";
}

/// Configures a [`Cache`](crate::Cache).
///
/// A setting that code leaves alone is read from the variable `PINCACHE_<NAME>` when the cache is
/// built, and else has its default. For a limit, `usize::MAX` means unlimited.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    pub(super) settings: Settings,
    pub(super) budget: Option<Budget>,
    pub(crate) devices: Option<Arc<dyn DeviceMemory>>,
    pub(crate) on_notice: Option<NoticeHandler>,
}

impl Builder {
    /// Joins a budget. The limits and the idle timeout are then that budget's, and setting one here is an
    /// error.
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.budget = Some(budget.clone());
        self
    }

    /// Unsets what [belongs to the budget](Setting::belongs_to_budget), so that the settings which built
    /// one cache can build others that [join](Self::budget) it.
    pub fn without_budget_settings(mut self) -> Self {
        self.settings.unset_those_of_the_budget();
        self
    }

    /// Lets the cache tell device memory from host memory. Without this, all is taken for host memory.
    pub fn device_memory(mut self, devices: impl DeviceMemory) -> Self {
        self.devices = Some(Arc::new(devices));
        self
    }

    /// Has `handler` called with each [`Notice`]. With the feature `tracing` they also go to that crate, under
    /// the target `pincache`.
    ///
    /// It is called as the [`Registrar`](crate::Registrar) is, and under the same rules: on any thread, and never
    /// from inside `free()` or a hit. A change of rung, or the end of a trace, is told by the next miss or
    /// [`collect`](crate::Cache::collect), or by the reaper.
    ///
    /// ```
    /// let builder = pincache::Cache::builder().on_notice(|notice| eprintln!("pincache: {notice}"));
    /// ```
    pub fn on_notice(mut self, handler: impl Fn(&Notice<'_>) + Send + Sync + 'static) -> Self {
        self.on_notice = Some(Arc::new(handler));
        self
    }

    /// Sets a setting from text, under the name of its method. [`Setting::all`] lists them.
    ///
    /// ```
    /// let mut builder = pincache::Cache::builder();
    /// builder.set("max_bytes", "1.5 GiB")?;
    /// builder.set("idle_timeout", "off")?;
    /// assert!(builder.set("merge", "maybe").is_err());
    /// # Ok::<(), pincache::Error>(())
    /// ```
    ///
    /// # Errors
    /// The name is unknown or the value is bad. The builder is then unchanged.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        Ok(self.settings.set(name, value).map_err(Cause::Setting)?)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
