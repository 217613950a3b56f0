//! How much memory this process may pin.

use std::{fmt, fs};

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use linux_raw_sys::general::CAP_IPC_LOCK;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde::Serialize;

/// `RLIMIT_MEMLOCK`, with `None` for unlimited.
#[derive(Serialize)]
pub struct Memlock {
    pub soft_bytes: Option<u64>,
    pub hard_bytes: Option<u64>,
    /// The process has `CAP_IPC_LOCK`, so the kernel does not apply the limit.
    pub exempt: bool,
}

impl Memlock {
    pub fn current() -> Result<Self> {
        let (soft, hard) =
            getrlimit(Resource::RLIMIT_MEMLOCK).context("cannot read the memlock limit")?;
        let finite = |limit| (limit != RLIM_INFINITY).then_some(limit);
        Ok(Self {
            soft_bytes: finite(soft),
            hard_bytes: finite(hard),
            exempt: has_ipc_lock().unwrap_or(false),
        })
    }

    /// The limit that the kernel applies.
    pub fn in_force(&self) -> Option<u64> {
        self.soft_bytes.filter(|_| !self.exempt)
    }
}

fn has_ipc_lock() -> Option<bool> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let capabilities = status.lines().find_map(|line| line.strip_prefix("CapEff:"))?;
    let capabilities = u64::from_str_radix(capabilities.trim(), 16).ok()?;
    // The capability counts only in the initial user namespace, which maps every id to itself.
    let initial_namespace = fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    Some(initial_namespace && capabilities & (1 << CAP_IPC_LOCK) != 0)
}

impl fmt::Display for Memlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |limit: Option<u64>| {
            limit.map_or("unlimited".into(), |bytes| HumanBytes(bytes).to_string())
        };
        write!(f, "{} (hard limit {})", show(self.soft_bytes), show(self.hard_bytes))?;
        if self.exempt {
            write!(f, ", not applied: this process has CAP_IPC_LOCK")?;
        }
        Ok(())
    }
}
