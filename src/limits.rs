//! A budget's limits as users see them.

use std::time::Duration;

use crate::error::Cause;

/// The settings that belong to a [`Budget`](crate::Budget). Each means what the [`Builder`](crate::Builder)'s
/// method of its name says, and `usize::MAX` is unlimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// If `hard_max_bytes` is lower, that is in force.
    pub max_bytes: usize,
    /// If `hard_max_regions` is lower, that is in force.
    pub max_regions: usize,
    /// How many idle registrations are kept.
    pub max_idle_regions: usize,
    /// Beyond this much host memory, requests fail.
    pub hard_max_bytes: usize,
    /// Beyond this many registrations, requests fail.
    pub hard_max_regions: usize,
    /// As `max_bytes`, for device memory.
    pub max_device_bytes: usize,
    /// The largest registration that is cached.
    pub max_entry_bytes: usize,
    /// How long an idle registration is kept.
    pub idle_timeout: Option<Duration>,
}

impl Limits {
    /// Refuses a hard limit of zero, and a soft limit above its hard one. `unchosen` has `max_bytes` and `max_regions`
    /// if they are defaults or as they were before: those just give way to a lower hard limit.
    pub(crate) fn check(&self, unchosen: [Option<usize>; 2]) -> Result<(), Cause> {
        let pairs = [
            ("max_bytes", self.max_bytes, self.hard_max_bytes),
            ("max_regions", self.max_regions, self.hard_max_regions),
        ];
        pairs.into_iter().zip(unchosen).try_for_each(|((name, soft, hard), unchosen)| {
            Err(Cause::Setting(if hard == 0 {
                format!("hard_{name}=0 would refuse every request; for no limit say \"unlimited\"")
            } else if contradicts(soft, hard) && unchosen != Some(soft) {
                format!("{name}={soft} contradicts hard_{name}={hard}: it must not be larger")
            } else {
                return Ok(());
            }))
        })
    }

    /// Zero turns it off too.
    pub(crate) fn running_timeout(&self) -> Option<Duration> {
        self.idle_timeout.filter(|timeout| !timeout.is_zero())
    }
}

/// An unlimited soft limit just leaves it to the hard one.
pub(crate) fn contradicts(soft: usize, hard: usize) -> bool {
    soft > hard && soft != usize::MAX
}
