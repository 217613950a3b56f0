//! How much a cache may keep here, and what sets that.

use std::fs;
use std::path::Path;

use anyhow::Result;
use pincache::{Cache, Monitor};
use serde::Serialize;

use crate::memlock::Memlock;
use crate::settings;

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
        // An option may have overridden a bad variable for the monitor.
        let limits = Cache::builder().monitor(Monitor::External).build_budget()?.limits()?;
        let in_force = limits.max_bytes.min(limits.hard_max_bytes) as u64;
        let max_bytes = Some(in_force).filter(|bytes| *bytes < BOUNDLESS as u64);
        let cgroup_bytes = cgroup_limit();
        let is_limit = |bytes: Option<u64>| bytes == max_bytes;
        let max_bytes_origin = if max_bytes == Some(limits.hard_max_bytes as u64) {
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
