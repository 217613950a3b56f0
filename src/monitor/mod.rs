//! The monitors, which tell caches that pages were replaced.
//!
//! One [`Observer`] serves the whole process. libc hooks and the userfaultfd reader report to it, and
//! it passes the news to every [`Listener`]. A cache reaches it through a [`Watch`], which knows the
//! rung that the cache is on. All of that speaks to the system through [`Kernel`], so that loom can
//! drive it; `linux/` is the real thing.

// Where libc cannot be hooked, the observer's side of the hooks has no caller.
#![cfg_attr(any(not(target_env = "gnu"), target_feature = "crt-static"), allow(dead_code))]

pub(crate) mod attachment;
mod gate;
pub(crate) mod kernel;
#[cfg(not(pincache_loom))]
mod linux;
mod listeners;
mod mappings;
pub(crate) mod observer;
mod recent;
pub(crate) mod status;

use std::fmt;
use std::sync::Arc;

pub(crate) use gate::Gate;
#[cfg(doc)]
use kernel::Kernel;
#[cfg(not(pincache_loom))]
pub(crate) use linux::{attach, process_gate};
pub(crate) use listeners::{Listener, Subscription};
#[cfg(doc)]
use observer::Observer;

use crate::Region;
#[cfg(pincache_loom)]
pub(crate) use crate::model::{attach, process_gate};

/// How a cache is to notice that pages were replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Monitor {
    /// The best [`Rung`] whose self-test passes in this process.
    #[default]
    Auto,
    /// Hooks in libc alone, which miss raw system calls but leave the mappings as they are.
    Hooks,
    /// userfaultfd alone, which patches nothing but costs a system call on each hit.
    Userfaultfd,
    /// Nothing: the program calls [`Cache::invalidate`](crate::Cache::invalidate) itself, and any kind
    /// of memory is cached.
    External,
}

impl Monitor {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "auto" => Ok(Self::Auto),
            "hooks" => Ok(Self::Hooks),
            "userfaultfd" | "uffd" => Ok(Self::Userfaultfd),
            "external" => Ok(Self::External),
            _ => Err("auto, hooks, userfaultfd or external"),
        }
    }
}

impl fmt::Display for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Hooks => "hooks",
            Self::Userfaultfd => "userfaultfd",
            Self::External => "external",
        })
    }
}

/// How a cache does notice that pages were replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rung {
    /// Hooks see libc's calls at once, and the kernel reports the rest.
    HooksAndUserfaultfd,
    /// The kernel reports all but `shmdt`, `SHM_REMAP`, guard pages and `remap_file_pages`. A hit costs
    /// a system call.
    Userfaultfd,
    /// Hooks see libc's calls, and nothing sees raw system calls.
    Hooks,
    /// Nothing works, so host memory is registered anew for each request.
    Unwatched,
    /// The program reports.
    External,
}

impl Rung {
    /// `hooks+userfaultfd`, `userfaultfd`, `hooks`, `none` or `external`, as `Display` prints it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::HooksAndUserfaultfd => "hooks+userfaultfd",
            Self::Userfaultfd => "userfaultfd",
            Self::Hooks => "hooks",
            Self::Unwatched => "none",
            Self::External => "external",
        }
    }
}

impl fmt::Display for Rung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Whether a cache would hear of it if a range's pages were replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coverage {
    Watched,
    Unwatchable,
    Unmapped,
}

/// What a cache asks of its monitor.
pub(crate) trait Watch: Send + Sync {
    /// While the gate is open, a hit need not call [`Self::catch_up`].
    fn gate(&self) -> Gate;

    fn subscribe(&self, listener: Arc<dyn Listener>) -> Option<Subscription>;

    /// Waits briefly until all that has been replaced has been reported. False means that the cache's
    /// host entries cannot be trusted for this request.
    #[must_use]
    fn catch_up(&self) -> bool;

    /// The coverage of `pages`, if it is known without a lock or a system call. Publish the entry first.
    fn recall(&self, pages: Region) -> Option<Coverage>;

    /// Starts watching `pages`, if it can. Publish the entry first.
    fn learn(&self, pages: Region) -> Coverage;

    /// The program says that `region` has changed, perhaps in a way that went unseen. Safe in a hook.
    fn distrust(&self, _region: Region) {}

    fn rung(&self) -> Rung;

    fn reason(&self) -> String;
}

/// Takes the program's word for everything.
pub(crate) struct External(pub(crate) Gate);

impl Watch for External {
    fn gate(&self) -> Gate {
        self.0
    }

    fn subscribe(&self, _: Arc<dyn Listener>) -> Option<Subscription> {
        None
    }

    fn catch_up(&self) -> bool {
        true
    }

    fn recall(&self, _: Region) -> Option<Coverage> {
        Some(Coverage::Watched)
    }

    fn learn(&self, _: Region) -> Coverage {
        Coverage::Watched
    }

    fn rung(&self) -> Rung {
        Rung::External
    }

    fn reason(&self) -> String {
        "monitor=external was asked for: the program reports what it frees".into()
    }
}
