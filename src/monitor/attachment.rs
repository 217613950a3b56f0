//! One cache's view of the process's monitors: its rung, and which memory it may cache there.

use std::sync::Arc;

use super::gate::Sentinel;
use super::kernel::{Kernel, Kind, Mapping};
use super::mappings::{Known, Source};
use super::observer::Observer;
use super::status::{HOOKS, READING, USERFAULTFD};
use super::{Coverage, Gate, Listener, Rung, Subscription, Watch};
use crate::Region;

pub(crate) struct Attachment<K: 'static> {
    observer: &'static Observer<K>,
    /// The monitors that worked, of those asked for, when the cache was built.
    monitors: u64,
    cache_shared_mappings: bool,
    reason: String,
}

/// The monitors that a cache can rely on at one moment.
#[derive(Clone, Copy)]
struct Sight {
    hooks: bool,
    userfaultfd: bool,
}

impl<K: Kernel> Attachment<K> {
    pub(crate) fn new(
        observer: &'static Observer<K>,
        hooks: bool,
        userfaultfd: bool,
        cache_shared_mappings: bool,
        reason: String,
    ) -> Self {
        let monitors = (u64::from(hooks) * HOOKS) | (u64::from(userfaultfd) * USERFAULTFD);
        Self { observer, monitors, cache_shared_mappings, reason }
    }

    /// Looks for a peer's patch first.
    fn sight(&self) -> Sight {
        self.sight_with(self.observer.working())
    }

    fn sight_with(&self, working: u64) -> Sight {
        let working = working & self.monitors;
        let hooks = working & HOOKS != 0;
        Sight {
            hooks,
            userfaultfd: working & USERFAULTFD != 0
                && (hooks || self.observer.kernel.counts_events()),
        }
    }

    fn caches(&self, kind: Kind, sight: Sight) -> bool {
        match kind {
            Kind::Private | Kind::ProgramData => sight.hooks || sight.userfaultfd,
            Kind::Shared => self.cache_shared_mappings && (sight.hooks || sight.userfaultfd),
            Kind::SystemV => self.cache_shared_mappings && sight.hooks,
            Kind::Reserved => false,
        }
    }

    #[inline(always)]
    fn recall_in(&self, sight: Sight, pages: Region) -> Option<Coverage> {
        // Only hooks keep knowledge of an unwatched mapping current.
        let settles_it = |known: Known| {
            known.watched || (sight.hooks && !(sight.userfaultfd && self.caches(known.kind, sight)))
        };
        let (known, source) = self.observer.mappings.recall(pages, settles_it)?;
        if source == Source::Hook && known.watched {
            self.observer.expect_fresh_memory();
        }
        Some(if self.caches(known.kind, sight) { Coverage::Watched } else { Coverage::Unwatchable })
    }

    /// Tells whether the page at `addr` may be cached.
    fn learn_mapping(&self, sight: Sight, addr: usize, mapping: Mapping) -> bool {
        let Observer { kernel, mappings, .. } = self.observer;
        let caches = self.caches(mapping.kind, sight);
        if caches && sight.userfaultfd {
            let watched = kernel.may_watch_more() && mappings.learn(kernel, addr, mapping, true);
            if watched {
                self.observer.expect_fresh_memory();
            }
            // Before Linux 6.7 userfaultfd refuses the data segment, which a program has no cause to unmap.
            return watched || (mapping.kind == Kind::ProgramData && sight.hooks);
        }
        // No hook sees the `mprotect` that ends a reservation.
        if sight.hooks && mapping.kind != Kind::Reserved {
            mappings.learn(kernel, addr, mapping, false);
        }
        caches
    }
}

impl<K: Kernel> Watch for Attachment<K> {
    fn gate(&self) -> Gate {
        let gate = Gate::of_process(self.observer.status);
        if self.monitors & HOOKS == 0 {
            return gate.shut();
        }
        let reading = if self.monitors & USERFAULTFD == 0 { 0 } else { READING };
        let sentinels: [Sentinel; 2] = self.observer.kernel.sentinels();
        gate.requiring(self.monitors, reading, sentinels)
    }

    fn subscribe(&self, listener: Arc<dyn Listener>) -> Option<Subscription> {
        (self.monitors != 0).then(|| self.observer.listeners.subscribe(listener))
    }

    fn catch_up(&self) -> bool {
        let sight = self.sight();
        if !sight.userfaultfd {
            return sight.hooks;
        }
        // In this order: an event that has been read is either handled, or has the flag up.
        let all_read = sight.hooks || self.observer.all_events_get_read();
        self.observer.status.wait_for_reader();
        all_read
    }

    fn recall(&self, pages: Region) -> Option<Coverage> {
        // `catch_up` has just looked for patches.
        self.recall_in(self.sight_with(self.observer.status.load()), pages)
    }

    fn learn(&self, pages: Region) -> Coverage {
        let sight = self.sight();
        let kernel = &self.observer.kernel;
        let mut addr = pages.addr();
        while addr < pages.end() {
            let Some(mapping) = kernel.mapping_at(addr) else {
                break;
            };
            let part = Region::between(addr, mapping.region.end().min(pages.end()));
            let cacheable = match self.recall_in(sight, part) {
                Some(coverage) => coverage == Coverage::Watched,
                None => self.learn_mapping(sight, addr, mapping),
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

    /// Without hooks, `SHM_REMAP` ends a watch unseen. With them the knowledge is right, and worth keeping.
    fn distrust(&self, region: Region) {
        if !self.sight().hooks {
            self.observer.mappings.forget(region);
        }
    }

    fn rung(&self) -> Rung {
        match self.sight() {
            Sight { hooks: true, userfaultfd: true } => Rung::HooksAndUserfaultfd,
            Sight { hooks: false, userfaultfd: true } => Rung::Userfaultfd,
            Sight { hooks: true, userfaultfd: false } => Rung::Hooks,
            Sight { hooks: false, userfaultfd: false } => Rung::Unwatched,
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
