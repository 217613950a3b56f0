//! How much a cache may keep here, and what sets that.

use std::fs;
use std::path::Path;

use anyhow::Result;
use pincache::{Access, Builder, Cache, Mode, Monitor, Region};
use serde::Serialize;

use super::witness::NoPins;
use crate::memlock::Memlock;
use crate::settings;

/// The largest page size, and so the precision of `max_bytes`.
const STEP: usize = 64 << 10;
/// A limit of this many bytes or more counts as none. Version 1 of cgroups has no other way to say so.
const BOUNDLESS: usize = 1 << 46;

#[derive(Serialize)]
pub struct Limits {
    pub max_bytes: Option<u64>,
    #[serde(skip)]
    pub max_bytes_origin: String,
    pub cgroup_bytes: Option<u64>,
    pub mappings: Option<u64>,
    pub max_mappings: Option<u64>,
}

impl Limits {
    pub fn find(memlock: &Memlock) -> Result<Self> {
        let max_bytes = largest_kept(Cache::builder())?;
        let cgroup_bytes = cgroup_limit();
        let is_limit =
            |bytes: Option<u64>| bytes.map(|bytes| bytes - bytes % STEP as u64) == max_bytes;
        let mut hard_alone = settings::defaults();
        hard_alone.set(
            "hard_max_bytes",
            settings::given("hard_max_bytes").as_deref().unwrap_or("unlimited"),
        )?;
        let max_bytes_origin = if max_bytes.is_some() && largest_kept(hard_alone)? == max_bytes {
            format!("from {}", settings::variable("hard_max_bytes"))
        } else if settings::given("max_bytes").is_some() {
            format!("from {}", settings::variable("max_bytes"))
        } else if max_bytes.is_none() {
            "the default, since no limit could be read".into()
        } else if is_limit(memlock.in_force().map(|limit| limit - limit / 8)) {
            "the default: seven eighths of the memlock limit".into()
        } else if is_limit(cgroup_bytes.map(|limit| limit / 2)) {
            "the default: half the cgroup's limit".into()
        } else {
            "the default: half the available memory".into()
        };
        let maps = fs::read("/proc/self/maps").ok();
        Ok(Self {
            max_bytes,
            max_bytes_origin,
            cgroup_bytes,
            mappings: maps.map(|maps| maps.iter().filter(|&&byte| byte == b'\n').count() as u64),
            max_mappings: number_in(Path::new("/proc/sys/vm/max_map_count")),
        })
    }
}

/// The largest range that stays cached under the builder's limits on bytes, or `None` if any does.
fn largest_kept(builder: Builder) -> Result<Option<u64>> {
    // The external monitor inspects nothing, so the ranges need not exist.
    let cache = builder
        .monitor(Monitor::External)
        .leave_pinned(true)
        .max_regions(usize::MAX)
        .max_idle_regions(usize::MAX)
        .idle_timeout(None)
        .print_stats(false)
        .build(NoPins)?;
    let is_kept = |steps: usize| {
        let region = Region::new(STEP, steps * STEP);
        // SAFETY: `NoPins` gives nobody access to the memory.
        drop(unsafe { cache.register_raw(region, Access::LOCAL_READ, Mode::Cached) });
        cache.flush() > 0
    };
    let (mut kept, mut too_large) = (0, BOUNDLESS / STEP);
    if is_kept(too_large) {
        return Ok(None);
    }
    while too_large - kept > 1 {
        let middle = kept.midpoint(too_large);
        *(if is_kept(middle) { &mut kept } else { &mut too_large }) = middle;
    }
    Ok(Some((kept * STEP) as u64))
}

/// The tightest memory limit of this process's control groups and their ancestors, in either version.
fn cgroup_limit() -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let file = match controllers {
            "" => "memory.max",
            _ if controllers.split(',').any(|name| name == "memory") => "memory.limit_in_bytes",
            _ => return None,
        };
        let mount = Path::new("/sys/fs/cgroup").join(controllers);
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| number_in(&mount.join(group).join(file))).min()
    };
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    groups.lines().filter_map(limit_of).min().filter(|&limit| limit < BOUNDLESS as u64)
}

fn number_in(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}
