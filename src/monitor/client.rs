//! One cache's view of the process's monitors: its rung, and which memory it may cache there.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::fast_path::FastPathCheck;
use super::kernel::{Kernel, Kind, Mapping, Refusal};
use super::listeners::{Lease, Listener, Subscription};
use super::observer::Observer;
use super::page_map::Fact;
use super::rung::Rung;
use super::status::{
    BRK_UNSEEN, DISCARDS_UNSEEN, FORKS, HOOKS, PROVING, READING, UNPROVEN, USERFAULTFD,
};
use super::vma_cache::{Known, Source};
use super::watch::{Claim, Coverage, Watch};
use crate::Region;
use crate::hull::Hull;
use crate::sync::size;

/// Busy threads can keep events coming for seconds, so every wait for them is bounded. A request on
/// the second rung gives up after about 0.3 ms, and registers without caching.
const POLLS_FOR_A_REQUEST: usize = size(36, 2);
/// A software key has no such way out, so it waits for about 0.15 s.
#[cfg_attr(not(feature = "key-table"), allow(dead_code))]
const POLLS_FOR_A_KEY: usize = size(2000, usize::MAX);
/// Above this size a registration costs so much more than a watch that no hit is risked to save one.
const THROWAWAY_MAPPING: usize = 1 << 20;

pub(super) struct MonitorClient<K: 'static> {
    observer: &'static Observer<K>,
    /// The monitors that worked, of those asked for, when the cache was built.
    monitors: u64,
    userfaultfd_suffices: bool,
    cache_shared_mappings: bool,
    reason: String,
    /// It is here until the subscription takes it over.
    unclaimed_lease: Mutex<Option<Lease>>,
    /// Dead once the cache is closed.
    lease: Option<Weak<dyn Send + Sync>>,
    /// What [`Watch::distrust`] has been given without hooks.
    distrusted: Hull,
}

/// What the ladder has found for one cache.
#[derive(Default)]
pub(super) struct Choice {
    pub(super) hooks: bool,
    pub(super) userfaultfd: bool,
    /// It may be relied on without the hooks.
    pub(super) userfaultfd_suffices: bool,
    pub(super) reason: String,
    pub(super) lease: Option<Lease>,
}

/// The monitors that a cache can rely on at one moment.
#[derive(Clone, Copy)]
struct ActiveMonitors {
    hooks: bool,
    userfaultfd: bool,
    /// The hooks see the heap change.
    brk: bool,
    /// The program answers for what they cannot see of shared memory.
    trusts_shared: bool,
}

impl ActiveMonitors {
    fn vouched(self, vouches: bool) -> Self {
        Self { trusts_shared: self.trusts_shared || vouches, ..self }
    }

    fn rung(self) -> Rung {
        match (self.hooks, self.userfaultfd) {
            (true, true) => Rung::HooksAndUserfaultfd,
            (false, true) => Rung::Userfaultfd,
            (true, false) => Rung::Hooks,
            (false, false) => Rung::Unwatched,
        }
    }
}

impl<K: Kernel> MonitorClient<K> {
    pub(super) fn new(
        observer: &'static Observer<K>,
        Choice { hooks, userfaultfd, userfaultfd_suffices, reason, lease }: Choice,
        cache_shared_mappings: bool,
    ) -> Self {
        let monitors = (u64::from(hooks) * HOOKS) | (u64::from(userfaultfd) * USERFAULTFD);
        Self {
            observer,
            monitors,
            cache_shared_mappings,
            reason,
            userfaultfd_suffices,
            lease: lease.as_ref().map(Arc::downgrade),
            unclaimed_lease: Mutex::new(lease),
            distrusted: Hull::default(),
        }
    }

    /// It first checks whether another library has patched libc.
    fn active(&self) -> ActiveMonitors {
        self.active_among(self.observer.working())
    }

    fn is_closed(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.strong_count() == 0)
    }

    /// The monitors that work. Those of a closed cache may have stopped, which is no loss to report.
    fn reportable(&self) -> u64 {
        if self.is_closed() {
            return self.monitors;
        }
        self.observer.check_userfaultfd();
        self.observer.working()
    }

    fn active_among(&self, working: u64) -> ActiveMonitors {
        let brk_unseen = working & BRK_UNSEEN != 0;
        let working = working & self.monitors;
        let hooks = working & HOOKS != 0;
        ActiveMonitors {
            hooks,
            brk: hooks && !brk_unseen,
            userfaultfd: working & USERFAULTFD != 0 && (hooks || self.userfaultfd_suffices),
            trusts_shared: self.cache_shared_mappings,
        }
    }

    fn caches(&self, kind: Kind, active: ActiveMonitors) -> bool {
        match kind {
            Kind::Private | Kind::Stack | Kind::ProgramData => active.hooks || active.userfaultfd,
            Kind::Heap => active.brk || active.userfaultfd,
            Kind::Shared => active.trusts_shared && (active.hooks || active.userfaultfd),
            Kind::SharedAnonymous => active.hooks || (active.trusts_shared && active.userfaultfd),
            Kind::SystemV => active.trusts_shared && active.hooks,
            Kind::Reserved => false,
        }
    }

    /// The coverage of memory that is not cached.
    fn refusal(&self, kind: Kind, active: ActiveMonitors) -> Coverage {
        let is_shared = matches!(kind, Kind::Shared | Kind::SharedAnonymous | Kind::SystemV);
        let lacks_trust = !active.trusts_shared && self.caches(kind, active.vouched(true));
        if is_shared && lacks_trust { Coverage::Shared } else { Coverage::Unwatchable }
    }

    #[inline(always)]
    fn lookup_with(&self, active: ActiveMonitors, pages: Region) -> Option<Coverage> {
        if !active.hooks && self.distrusted.get().overlaps(pages) {
            return None;
        }
        // An unwatched mapping may have changed unseen unless there are hooks. And if it should be
        // watched, a query must see to that.
        let is_enough = |known: Known| {
            known.watched
                || (active.hooks && !(active.userfaultfd && self.caches(known.kind, active)))
        };
        let (known, source) = self.observer.vmas.lookup(pages, is_enough)?;
        if let (Source::Hook(mapping), true) = (source, known.watched) {
            self.observer.forecast.note_miss(Some(mapping));
        }
        let cacheable =
            self.caches(known.kind, active) && self.can_vouch_for(active, known.kind, pages);
        Some(match (cacheable, known.hooked) {
            (true, true) => Coverage::Watched,
            (true, false) => Coverage::WatchedLate,
            (false, _) => self.refusal(known.kind, active),
        })
    }

    /// Memory that no hook saw being mapped may be unmapped and mapped again with no hook seeing that
    /// either. Only the kernel can tell whether that has just happened.
    #[inline(always)]
    fn can_vouch_for(&self, active: ActiveMonitors, kind: Kind, pages: Region) -> bool {
        let Observer { kernel, status, pages: map, .. } = self.observer;
        if kind == Kind::SharedAnonymous
            && !active.trusts_shared
            && !self.observer.is_unshared(pages)
        {
            false
        } else if active.userfaultfd {
            kernel.counts_events() || map.all(Fact::Hooked, pages)
        } else {
            !status.has(DISCARDS_UNSEEN) && map.all(Fact::Hooked, pages)
        }
    }

    /// Tells whether `wanted`, which lies in `mapping`, may be cached.
    fn add_mapping(
        &self,
        active: ActiveMonitors,
        wanted: Region,
        mapping: Mapping,
        is_kept: bool,
    ) -> bool {
        let Observer { kernel, vmas, pages, segments, .. } = self.observer;
        // Detaching a segment is reported only if it is listed here, so no other may be recorded.
        let is_segment = mapping.kind == Kind::SystemV;
        let list = |start| segments.insert(Region::between(start, mapping.region.end()));
        if is_segment
            && !(self.caches(mapping.kind, active)
                && kernel.segment_start(wanted.addr()).is_some_and(list))
        {
            return false;
        }
        if (mapping.kind.is_the_kernels() || is_segment) && active.hooks {
            pages.insert(Fact::Hooked, mapping.region);
        }
        let cacheable =
            self.caches(mapping.kind, active) && self.can_vouch_for(active, mapping.kind, wanted);
        if cacheable && active.userfaultfd {
            // userfaultfd refuses some kinds: read-only files, and on older kernels more. The program
            // asked for those to be cached, or has no cause to unmap them, so the hooks will do.
            let hooks_will_do = match mapping.kind {
                Kind::Private | Kind::Heap | Kind::Stack => false,
                Kind::SharedAnonymous => active.trusts_shared,
                _ => true,
            };
            return match self.observer.watch_for_miss(wanted, mapping) {
                Err(Refusal::Kind) => {
                    hooks_will_do && active.hooks && pages.all(Fact::Hooked, wanted)
                }
                result => result.is_ok_and(|is_whole| is_whole || is_kept),
            };
        }
        // Only hooks keep this record true, and they do not report the `mprotect` that ends a reservation.
        if active.hooks && mapping.kind != Kind::Reserved && pages.all(Fact::Hooked, wanted) {
            let _ = vmas.insert((kernel, pages), wanted, mapping, None);
        }
        cacheable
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
        if self.monitors == 0 {
            return None;
        }
        let mut subscription = self.observer.listeners.subscribe(listener);
        subscription.lease =
            self.unclaimed_lease.lock().unwrap_or_else(PoisonError::into_inner).take();
        Some(subscription)
    }

    fn catch_up(&self, pages: Region) -> bool {
        let active = self.active();
        if self.observer.status.has(FORKS) {
            return false;
        } else if !active.userfaultfd {
            return active.hooks;
        }
        // Before the page map is read, since the reader changes it.
        self.observer.status.wait_for_reader();
        // If hooked memory's unmap has an unread event, the hook that mapped it again has invalidated it.
        (active.hooks && self.observer.pages.all(Fact::Hooked, pages))
            || self.observer.await_events(POLLS_FOR_A_REQUEST)
    }

    fn needs_catch_up(&self, pages: Region) -> bool {
        self.monitors & HOOKS != 0 && !self.observer.pages.all(Fact::Hooked, pages)
    }

    /// Every listener hears the reader, whichever rung its cache is on.
    fn await_delayed_reports(&self) {
        if self.observer.status.has(USERFAULTFD) {
            self.observer.await_events(POLLS_FOR_A_KEY);
        }
    }

    fn is_settled(&self, pages: Region) -> bool {
        !self.observer.has_hooks_inside() && !self.observer.announced.get().overlaps(pages)
    }

    fn lookup(&self, pages: Region, claim: Claim) -> Option<Coverage> {
        // `catch_up` has just looked for patches.
        self.lookup_with(
            self.active_among(self.observer.status.load()).vouched(claim.vouches),
            pages,
        )
    }

    fn query(&self, pages: Region, claim: Claim) -> Coverage {
        let active = self.active().vouched(claim.vouches);
        let kernel = &self.observer.kernel;
        let (mut addr, mut refusal) = (pages.addr(), Coverage::Unwatchable);
        while addr < pages.end() {
            let Some(mapping) = kernel.mapping_at(addr) else {
                break;
            };
            let part = Region::between(addr, mapping.region.end().min(pages.end()));
            let cacheable = match self.lookup_with(active, part) {
                Some(coverage) => matches!(coverage, Coverage::Watched | Coverage::WatchedLate),
                None => self.add_mapping(active, part, mapping, claim.keeps),
            };
            if !cacheable {
                refusal = self.refusal(mapping.kind, active);
                // valgrind takes the search for a hole for a read of all the pages.
                if part.end() == pages.end() {
                    return refusal;
                }
                break;
            }
            addr = part.end();
        }
        match () {
            () if addr == pages.end() => Coverage::WatchedLate,
            () if kernel.has_hole(pages) => Coverage::Unmapped,
            () => refusal,
        }
    }

    fn is_first_request(&self, pages: Region) -> Option<bool> {
        // Hooks alone watch for nothing.
        let costs = self.active_among(self.observer.status.load()).userfaultfd;
        let Observer { vmas, forecast, .. } = self.observer;
        let (mapping, is_first) =
            costs.then(|| vmas.recent.is_first_request(pages, THROWAWAY_MAPPING))??;
        forecast.note_throwaway(mapping, is_first);
        Some(is_first)
    }

    fn maintain(&self) {
        if self.monitors != 0 {
            self.observer.vmas.collect();
        }
        if self.observer.status.has(self.monitors & USERFAULTFD) {
            self.observer.kernel.count_mappings_if_due();
        }
    }

    /// Without hooks, `SHM_REMAP` ends a watch unseen. The program may say so before it happens, and a
    /// neighbour's miss may record the mapping again in between. So misses there then always query.
    fn distrust(&self, region: Region) {
        self.observer.announced.add(region);
        self.observer.vmas.invalidate(region);
        if !self.active_among(self.observer.status.load()).hooks {
            self.distrusted.add(region);
        }
    }

    fn rung(&self) -> Rung {
        self.active_among(self.reportable()).rung()
    }

    fn settled_rung(&self) -> Option<Rung> {
        let status = self.observer.status.load();
        (status & (PROVING | UNPROVEN) == 0 && !self.is_closed())
            .then(|| self.active_among(status).rung())
    }

    fn reason(&self) -> String {
        let lost = self.monitors & !self.reportable();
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
