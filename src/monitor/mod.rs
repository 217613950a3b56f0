//! The monitors, which tell caches that pages were replaced. They know only address ranges.
//!
//! One [`Observer`](observer::Observer) serves the whole process. libc hooks and the userfaultfd
//! reader report to it, and it passes the news to every [`Listener`]. A cache reaches it through a
//! [`Watch`], which knows the rung that the cache is on. All of that speaks to the system through
//! [`Kernel`](kernel::Kernel), so that loom can drive it; `linux/` is the real thing.

// Where libc cannot be hooked, the observer's side of the hooks has no caller.
#![cfg_attr(any(not(target_env = "gnu"), target_feature = "crt-static"), allow(dead_code))]

mod client;
pub(crate) mod exclusion;
mod fast_path;
mod forecast;
mod fresh;
mod health;
mod in_flight;
pub(crate) mod kernel;
#[cfg(not(pincache_loom))]
mod linux;
mod listeners;
#[cfg(pincache_loom)]
pub(crate) mod modelled;
pub(crate) mod observer;
mod page_map;
pub(crate) mod patches;
mod recent;
mod retreat;
mod rung;
mod segments;
mod sharing;
mod status;
mod vma_cache;
mod watch;
mod watching;

pub(crate) use fast_path::FastPathCheck;
#[cfg(not(pincache_loom))]
pub(crate) use linux::ladder::{attach, process_check};
pub(crate) use listeners::{Change, Listener, Subscription};
#[cfg(pincache_loom)]
pub(crate) use modelled::{attach, process_check};
pub use rung::{Monitor, Rung};
pub(crate) use watch::{Claim, Coverage, Watch};
