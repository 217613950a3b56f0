//! Configuring a cache: the builder, the environment, and the defaults.

mod named;
mod parse;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use named::Settings;

use crate::engine::{Amount, Books, Engine, Limits, Policy};
use crate::error::Cause;
use crate::monitor::{self, Watch};
use crate::{Budget, Cache, DeviceMemory, Error, Monitor, Registrar, os};

/// Configures a [`Cache`].
///
/// A setting that code leaves alone is read from the variable `PINCACHE_<NAME>` when the cache is
/// built, and else has its default. For a limit, `usize::MAX` means unlimited.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    settings: Settings,
    budget: Option<Budget>,
    devices: Option<Arc<dyn DeviceMemory>>,
}

impl Builder {
    /// Whether to keep idle registrations. When off, only requests that overlap in time share one.
    /// The default is on.
    pub fn leave_pinned(mut self, on: bool) -> Self {
        self.settings.leave_pinned = Some(on);
        self
    }

    /// Evicts idle registrations to keep at most this much host memory registered. If all are held,
    /// a request is registered without being cached.
    ///
    /// The default is the smaller of half the available memory and, unless the process is exempt
    /// from it, seven eighths of the memlock limit.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_bytes = Some(bytes);
        self
    }

    /// As [`max_bytes`](Self::max_bytes), for the number of registrations. The default is unlimited.
    pub fn max_regions(mut self, regions: usize) -> Self {
        self.settings.max_regions = Some(regions);
        self
    }

    /// Keeps at most this many idle registrations. The default is unlimited.
    pub fn max_idle_regions(mut self, regions: usize) -> Self {
        self.settings.max_idle_regions = Some(regions);
        self
    }

    /// Refuses a request rather than register more host memory than this. The default is unlimited.
    pub fn hard_max_bytes(mut self, bytes: usize) -> Self {
        self.settings.hard_max_bytes = Some(bytes);
        self
    }

    /// Refuses a request rather than have more registrations than this. The default is unlimited.
    pub fn hard_max_regions(mut self, regions: usize) -> Self {
        self.settings.hard_max_regions = Some(regions);
        self
    }

    /// Has the reaper deregister what has been idle this long. `None`, the default, and zero turn
    /// that off.
    pub fn idle_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.settings.idle_timeout = Some(timeout);
        self
    }

    /// Whether to join a request with the cached registrations that it overlaps, up to four times its
    /// own size. The default is on.
    pub fn merge(mut self, on: bool) -> Self {
        self.settings.merge = Some(on);
        self
    }

    /// Whether to cache file-backed and shared memory too. The default is off, because truncating
    /// the file replaces such pages without any monitor seeing it.
    pub fn cache_shared_mappings(mut self, on: bool) -> Self {
        self.settings.cache_shared_mappings = Some(on);
        self
    }

    /// How to notice replaced pages. The default is [`Monitor::Auto`].
    pub fn monitor(mut self, monitor: Monitor) -> Self {
        self.settings.monitor = Some(monitor);
        self
    }

    /// Whether a background thread deregisters dead entries that no call has collected. The default
    /// is on. Turn it off for a registrar that must not be called from another thread.
    pub fn reaper(mut self, on: bool) -> Self {
        self.settings.reaper = Some(on);
        self
    }

    /// Whether to print the [`Stats`](crate::Stats) on stderr when the cache closes. The default is off.
    pub fn print_stats(mut self, on: bool) -> Self {
        self.settings.print_stats = Some(on);
        self
    }

    /// Joins the budget of another cache. The five limits and the idle timeout are then that cache's,
    /// and setting one here is an error.
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.budget = Some(budget.clone());
        self
    }

    /// Lets the cache tell device memory from host memory. Without this, all is taken for host memory.
    pub fn device_memory(mut self, devices: impl DeviceMemory) -> Self {
        self.devices = Some(Arc::new(devices));
        self
    }

    /// Sets a setting from text, under the name of its method.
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
        self.settings.set(name, value).map_err(invalid)
    }

    /// Builds the cache. The first to use a monitor starts it for the whole process.
    ///
    /// # Errors
    /// A variable has a bad value, settings contradict each other, a monitor that was asked for by name
    /// cannot work, or the system refuses a thread.
    pub fn build<R: Registrar>(self, registrar: R) -> Result<Cache<R>, Error> {
        self.build_watched(registrar, monitor::attach)
    }

    pub(crate) fn build_watched<R: Registrar>(
        self,
        registrar: R,
        attach: impl FnOnce(Monitor, bool) -> Result<Box<dyn Watch>, Error>,
    ) -> Result<Cache<R>, Error> {
        let mut settings = self.settings;
        settings.fill_from_environment().map_err(invalid)?;
        settings.let_code_win(&self.settings);
        let reaper = settings.reaper.unwrap_or(true);
        let books = match self.budget {
            Some(budget) => join(budget, &self.settings)?,
            None => Arc::new(Books::new(limits(&settings)?, monitor::process_gate()?)),
        };
        if books.limits.idle_timeout.is_some() && !reaper {
            return Err(invalid(
                "idle_timeout contradicts reaper=off: only the reaper keeps time".into(),
            ));
        }
        let watch = attach(
            settings.monitor.unwrap_or_default(),
            settings.cache_shared_mappings.unwrap_or(false),
        )?;
        let policy = Policy {
            leave_pinned: settings.leave_pinned.unwrap_or(true),
            merge: settings.merge.unwrap_or(true),
            page_size: os::page_size(),
            devices: self.devices,
        };
        let registrar = Arc::new(registrar);
        let engine = Engine::open(policy, registrar.clone(), watch, books);
        Cache::start(engine, registrar, reaper, settings.print_stats.unwrap_or(false))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("settings", &self.settings).finish_non_exhaustive()
    }
}

fn invalid(message: String) -> Error {
    Cause::Setting(message).into()
}

fn join(budget: Budget, in_code: &Settings) -> Result<Arc<Books>, Error> {
    if budget.0.is_forked() {
        return Err(Cause::Forked.into());
    }
    match in_code.first_budget_setting() {
        Some(name) => Err(invalid(format!(
            "{name} contradicts a shared budget: set it on the cache that the budget came from"
        ))),
        None => Ok(budget.0),
    }
}

fn limits(settings: &Settings) -> Result<Limits, Error> {
    let idle_timeout = settings.idle_timeout.flatten().filter(|timeout| !timeout.is_zero());
    let (soft_bytes, hard_bytes) =
        pair("max_bytes", settings.max_bytes, settings.hard_max_bytes, os::default_max_bytes)?;
    let (soft_regions, hard_regions) =
        pair("max_regions", settings.max_regions, settings.hard_max_regions, || usize::MAX)?;
    Ok(Limits {
        soft: Amount { bytes: soft_bytes, regions: soft_regions },
        hard: Amount { bytes: hard_bytes, regions: hard_regions },
        idle_regions: settings.max_idle_regions.unwrap_or(usize::MAX),
        idle_timeout,
    })
}

/// A soft limit and its hard limit.
fn pair(
    name: &str,
    soft: Option<usize>,
    hard: Option<usize>,
    default: fn() -> usize,
) -> Result<(usize, usize), Error> {
    match (soft, hard.unwrap_or(usize::MAX)) {
        (_, 0) => Err(invalid(format!(
            "hard_{name}=0 would refuse every request; for no limit say \"unlimited\""
        ))),
        (Some(soft), hard) if soft > hard && soft != usize::MAX => Err(invalid(format!(
            "{name}={soft} contradicts hard_{name}={hard}: it must not be larger"
        ))),
        (soft, hard) => Ok((soft.unwrap_or_else(default).min(hard), hard)),
    }
}
