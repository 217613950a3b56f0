//! One cache's view of the process's monitors: its rung, and which memory it may cache there.

use std::sync::Arc;

use super::fast_path::FastPathCheck;
use super::kernel::{Kernel, Kind, Mapping};
use super::listeners::{Listener, Subscription};
use super::observer::Observer;
use super::rung::Rung;
use super::status::{HOOKS, READING, USERFAULTFD};
use super::vma_cache::{Known, Source};
use super::watch::{Coverage, Watch};
use crate::Region;
use crate::sync::{AtomicUsize, Relaxed, size};

/// Busy threads can keep events coming for seconds, so every wait for them is bounded. A request on
/// the second rung gives up after about 0.3 ms, and registers without caching.
const POLLS_FOR_A_REQUEST: usize = size(36, 2);
/// A software key has no such way out, so it waits for about 0.15 s.
const POLLS_FOR_A_KEY: usize = size(2000, usize::MAX);

pub(super) struct MonitorClient<K: 'static> {
    observer: &'static Observer<K>,
    /// The monitors that worked, of those asked for, when the cache was built.
    monitors: u64,
    cache_shared_mappings: bool,
    reason: String,
    /// The lowest and the highest address that [`Watch::distrust`] has been given without hooks.
    distrusted: (AtomicUsize, AtomicUsize),
}

/// The monitors that a cache can rely on at one moment.
#[derive(Clone, Copy)]
struct ActiveMonitors {
    hooks: bool,
    userfaultfd: bool,
}

impl<K: Kernel> MonitorClient<K> {
    pub(super) fn new(
        observer: &'static Observer<K>,
        hooks: bool,
        userfaultfd: bool,
        cache_shared_mappings: bool,
        reason: String,
    ) -> Self {
        let monitors = (u64::from(hooks) * HOOKS) | (u64::from(userfaultfd) * USERFAULTFD);
        let distrusted = (AtomicUsize::new(usize::MAX), AtomicUsize::new(0));
        Self { observer, monitors, cache_shared_mappings, reason, distrusted }
    }

    /// It first checks whether another library has patched libc.
    fn active(&self) -> ActiveMonitors {
        self.active_among(self.observer.working())
    }

    fn active_among(&self, working: u64) -> ActiveMonitors {
        let working = working & self.monitors;
        let hooks = working & HOOKS != 0;
        ActiveMonitors {
            hooks,
            userfaultfd: working & USERFAULTFD != 0
                && (hooks || self.observer.kernel.counts_events()),
        }
    }

    fn caches(&self, kind: Kind, active: ActiveMonitors) -> bool {
        match kind {
            Kind::Private | Kind::ProgramData => active.hooks || active.userfaultfd,
            Kind::Shared => self.cache_shared_mappings && (active.hooks || active.userfaultfd),
            Kind::SystemV => self.cache_shared_mappings && active.hooks,
            Kind::Reserved => false,
        }
    }

    #[inline(always)]
    fn lookup_with(&self, active: ActiveMonitors, pages: Region) -> Option<Coverage> {
        if !active.userfaultfd && self.observer.is_unhooked_heap(pages) {
            return Some(Coverage::Unwatchable);
        }
        let (lowest, highest) = &self.distrusted;
        if !active.hooks
            && lowest.load(Relaxed) < pages.end()
            && pages.addr() < highest.load(Relaxed)
        {
            return None;
        }
        // An unwatched mapping may have changed unseen unless there are hooks. And if it should be
        // watched, a query must see to that.
        let is_enough = |known: Known| {
            known.watched
                || (active.hooks && !(active.userfaultfd && self.caches(known.kind, active)))
        };
        let (known, source) = self.observer.vmas.lookup(pages, is_enough)?;
        if source == Source::Hook && known.watched {
            self.observer.expect_fresh_memory();
        }
        Some(if self.caches(known.kind, active) {
            Coverage::Watched
        } else {
            Coverage::Unwatchable
        })
    }

    /// Tells whether the page at `addr` may be cached.
    fn add_mapping(&self, active: ActiveMonitors, addr: usize, mapping: Mapping) -> bool {
        let Observer { kernel, vmas, .. } = self.observer;
        let caches = self.caches(mapping.kind, active);
        if caches && active.userfaultfd {
            let watched = kernel.may_watch_more() && vmas.insert(kernel, addr, mapping, true);
            if watched {
                self.observer.expect_fresh_memory();
            }
            // Before Linux 6.7 userfaultfd refuses the data segment, which a program has no cause to unmap.
            return watched || (mapping.kind == Kind::ProgramData && active.hooks);
        }
        // A reservation is not recorded, because no hook sees the `mprotect` that ends it.
        if active.hooks && mapping.kind != Kind::Reserved {
            vmas.insert(kernel, addr, mapping, false);
        }
        caches
    }
}

impl<K: Kernel> Watch for MonitorClient<K> {
    fn fast_path_check(&self) -> FastPathCheck {
        let check = FastPathCheck::of_process(self.observer.status);
        if self.monitors & HOOKS == 0 {
            return check.never_passing();
        }
        let reading = if self.monitors & USERFAULTFD == 0 { 0 } else { READING };
        check.requiring(self.monitors, reading, self.observer.kernel.canary())
    }

    fn subscribe(&self, listener: Arc<dyn Listener>) -> Option<Subscription> {
        (self.monitors != 0).then(|| self.observer.listeners.subscribe(listener))
    }

    fn catch_up(&self) -> bool {
        let active = self.active();
        if !active.userfaultfd {
            return active.hooks;
        }
        if active.hooks {
            // There is no need to ask the kernel. If an unmap's event is still unread, the address can be
            // in use again only through a hook, which has invalidated it.
            self.observer.status.wait_for_reader();
            return true;
        }
        self.observer.await_events(POLLS_FOR_A_REQUEST)
    }

    /// Every listener hears the reader, whichever rung its cache is on.
    fn await_delayed_reports(&self) {
        if self.observer.status.has(USERFAULTFD) {
            self.observer.await_events(POLLS_FOR_A_KEY);
        }
    }

    fn lookup(&self, pages: Region) -> Option<Coverage> {
        // `catch_up` has just looked for patches.
        self.lookup_with(self.active_among(self.observer.status.load()), pages)
    }

    fn query(&self, pages: Region) -> Coverage {
        let active = self.active();
        let kernel = &self.observer.kernel;
        let mut addr = pages.addr();
        while addr < pages.end() {
            let Some(mapping) = kernel.mapping_at(addr) else {
                break;
            };
            let part = Region::between(addr, mapping.region.end().min(pages.end()));
            let cacheable = match self.lookup_with(active, part) {
                Some(coverage) => coverage == Coverage::Watched,
                None => self.add_mapping(active, addr, mapping),
            };
            if !cacheable {
                break;
            }
            addr = part.end();
        }
        match () {
            () if addr == pages.end() => Coverage::Watched,
            () if kernel.has_hole(pages) => Coverage::Unmapped,
            () => Coverage::Unwatchable,
        }
    }

    /// Without hooks, `SHM_REMAP` ends a watch unseen. The program may say so before it happens,
    /// and a neighbour's miss may record the mapping again in between. So misses there always query.
    fn distrust(&self, region: Region) {
        if !self.active_among(self.observer.status.load()).hooks {
            self.observer.vmas.invalidate(region);
            self.distrusted.0.fetch_min(region.addr(), Relaxed);
            self.distrusted.1.fetch_max(region.end(), Relaxed);
        }
    }

    fn rung(&self) -> Rung {
        match self.active() {
            ActiveMonitors { hooks: true, userfaultfd: true } => Rung::HooksAndUserfaultfd,
            ActiveMonitors { hooks: false, userfaultfd: true } => Rung::Userfaultfd,
            ActiveMonitors { hooks: true, userfaultfd: false } => Rung::Hooks,
            ActiveMonitors { hooks: false, userfaultfd: false } => Rung::Unwatched,
        }
    }

    fn reason(&self) -> String {
        let lost = self.monitors & !self.observer.working();
        let mut reason = self.reason.clone();
        if lost & HOOKS != 0 {
            reason += "; since then another library has patched libc, which bypasses the hooks";
        }
        if lost & USERFAULTFD != 0 {
            reason += "; since then the userfaultfd descriptor was closed or stopped working";
        }
        reason
    }
}
