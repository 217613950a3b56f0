//! What a request would do, in words that say what to change.

use std::fmt;

use crate::reason::{Eviction, Fate};
use crate::{Limits, MissReason, Mode, Rung};

/// The answer of [`Cache::explain`](crate::Cache::explain). `Display` says it for a person, with the
/// limit that is in the way and what to change.
#[derive(Clone, Debug)]
pub struct Explanation {
    miss: Option<MissReason>,
    finding: Finding,
    limits: Limits,
    full_at: Full,
}

/// The settings, with their values, that a new entry would have to evict for.
pub(crate) type Full = [Option<(&'static str, usize)>; 5];

/// What is known beyond the reason.
#[derive(Clone, Debug)]
pub(crate) enum Finding {
    Nothing,
    Fate(Fate),
    Mode(Mode),
    Rung(Rung, String),
    /// The monitor cannot vouch for anything just now.
    Busy,
    Exact,
    /// It alone exceeds `hard_max_bytes`.
    NeverFits,
    /// It exceeds `max_entry_bytes`.
    Oversize,
    /// It alone exceeds this soft limit.
    Exceeds(Eviction),
}

impl Explanation {
    pub(crate) fn new(
        miss: Option<MissReason>,
        finding: Finding,
        limits: Limits,
        full_at: Full,
    ) -> Self {
        Self { miss, finding, limits, full_at }
    }

    /// Why the request would miss, or `None` if it would hit.
    pub fn miss(&self) -> Option<MissReason> {
        self.miss
    }

    /// The setting behind `cause` and its value, if it is a limit.
    fn limit(&self, cause: Eviction) -> Option<String> {
        let limits = &self.limits;
        let lower = |name: &str, soft: usize, hard: usize| {
            format!("{}{name}={}", if hard <= soft { "hard_" } else { "" }, soft.min(hard))
        };
        Some(match cause {
            Eviction::Bytes => lower("max_bytes", limits.max_bytes, limits.hard_max_bytes),
            Eviction::Regions => lower("max_regions", limits.max_regions, limits.hard_max_regions),
            Eviction::DeviceBytes => format!("max_device_bytes={}", limits.max_device_bytes),
            Eviction::IdleRegions => format!("max_idle_regions={}", limits.max_idle_regions),
            Eviction::IdleTimeout => format!("idle_timeout={:?}", limits.idle_timeout?),
            _ => return None,
        })
        // One that has been lifted since is not worth naming.
        .filter(|limit| !limit.ends_with(&format!("={}", usize::MAX)))
    }

    fn eviction(&self, f: &mut fmt::Formatter<'_>, cause: Eviction) -> fmt::Result {
        // Oversize entries can fill the hard limit while the soft one has room.
        let Limits { max_bytes, hard_max_bytes, .. } = self.limits;
        let may_be_hard = max_bytes < hard_max_bytes && hard_max_bytes != usize::MAX;
        f.write_str("its registration was evicted ")?;
        f.write_str(match cause {
            Eviction::Exhaustion => {
                "because the registrar was exhausted. Raise the memlock limit (ulimit -l) or the \
                 device's number of keys."
            }
            Eviction::Mappings => "because the process had too many mappings. Raise vm.max_map_count.",
            Eviction::Overlap => {
                "for a request that overlapped it, since overlaps are not allowed. Ask once for the whole \
                 buffer, with all the rights that it needs."
            }
            Eviction::Request => {
                "by flush, evict_one, a lower max_entry_bytes or a fork (see flush_before_fork)."
            }
            _ => match self.limit(cause) {
                Some(soft) if may_be_hard && matches!(cause, Eviction::Bytes) => {
                    return write!(f, "for a limit, which is now {soft} or hard_max_bytes={hard_max_bytes}.");
                }
                Some(limit) => return write!(f, "for a limit, which is now {limit}."),
                None => "for a limit that has been lifted since.",
            },
        })
    }

    /// What the limits mean for the next request, which could be cached.
    fn room(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Eviction::{Bytes, DeviceBytes, IdleRegions, IdleTimeout, Regions};
        let cause = match self.finding {
            Finding::Fate(Fate::Evicted(cause) | Fate::CrowdedOut(cause)) => Some(cause),
            _ => None,
        };
        let full_at: Vec<_> =
            self.full_at.iter().flatten().map(|(name, value)| format!("{name}={value}")).collect();
        if !full_at.is_empty() {
            let is_hard = full_at.iter().any(|limit| limit.starts_with("hard_"));
            return write!(
                f,
                " The budget is full at {}, so unless freed buffers make room it would evict others or, if they \
                 are held, {}. Raise {} if these buffers are used again and not freed in between.",
                full_at.join(" and "),
                if is_hard { "fail" } else { "not be cached" },
                if full_at.len() == 1 { "that" } else { "each" },
            );
        }
        match cause.filter(|cause| self.limit(*cause).is_some()) {
            Some(Bytes | DeviceBytes | Regions) => {
                f.write_str(" There is room now, so the limit is too low only if this recurs.")
            }
            Some(IdleRegions | IdleTimeout) => f.write_str(" Raise it if this recurs."),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use MissReason::*;
        let Some(reason) = self.miss else { return f.write_str("It would hit.") };
        write!(f, "It would miss ({reason}): ")?;
        let limit = |cause: &Eviction| self.limit(*cause).unwrap_or_else(|| "a limit".into());
        match (reason, &self.finding) {
            (_, Finding::Fate(Fate::Evicted(cause))) => self.eviction(f, *cause),
            (_, Finding::Fate(Fate::CrowdedOut(_))) => f.write_str("last time held registrations had all the room."),
            (_, Finding::NeverFits) => write!(
                f,
                "it would fail, since it alone exceeds hard_max_bytes={}. Raise that, or ask for smaller ranges.",
                self.limits.hard_max_bytes
            ),
            (_, Finding::Exceeds(Eviction::Regions)) => f.write_str("max_regions=0 lets nothing be cached. Raise it."),
            (_, Finding::Busy) => f.write_str(
                "the monitor is busy just now, with a fork or with other threads' unmaps, so it would not be cached. \
                 That passes by itself.",
            ),
            (_, Finding::Exact) => f.write_str(
                "an exact request needs a registration with its very bounds, and there has been none.",
            ),
            (_, Finding::Exceeds(cause)) => write!(
                f,
                "it alone exceeds {}, and is never cached. Raise that, or ask for smaller ranges.",
                limit(cause)
            ),
            (_, Finding::Oversize) => write!(
                f,
                "it exceeds max_entry_bytes={}, and is never cached. Raise that, or ask for smaller ranges.",
                self.limits.max_entry_bytes
            ),
            (_, Finding::Rung(Rung::Unwatched, why)) => {
                write!(f, "no monitor works, so no host memory is cached: {why}")
            }
            (_, Finding::Rung(rung, why)) => write!(
                f,
                "the {rung} rung cannot watch this memory, so it is not cached. It may be unreadable, \
                 belong to another userfaultfd, or not come from libc, or the process may be short of \
                 mappings. Use memory from malloc or mmap. The cache is on that rung because: {why}"
            ),
            (_, Finding::Mode(mode)) => {
                write!(f, "the mode {mode:?} always registers anew. Use the default mode.")
            }
            (Bypass, _) => f.write_str("leave_pinned is off, so nothing idle is kept. Turn it on."),
            (Replaced, _) => f.write_str(
                "its registration lost its pages, or was invalidated or revoked. Keep the buffer between \
                 uses, or have the allocator keep freed memory.",
            ),
            (MoreRights, _) => f.write_str(
                "it is cached, but with other rights or attributes. Ask for the same from the first request on.",
            ),
            (SharedMapping, _) => f.write_str(
                "the memory is shared or backed by a file, where pages can be replaced unseen. If nothing \
                 truncates it or punches holes in it, vouch for it or turn cache_shared_mappings on.",
            ),
            _ => f.write_str("no registration has covered all of it, as far as the cache remembers."),
        }?;
        if matches!(reason, FirstUse | Evicted | Replaced | MoreRights) {
            self.room(f)
        } else {
            Ok(())
        }
    }
}
