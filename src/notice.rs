//! What a cache tells the program of its own accord.

use std::sync::{Arc, Mutex};
use std::{fmt, io};

use crate::{Region, Rung};

/// Something that deserves a line in the program's log, which `Display` gives. See
/// [`Builder::on_notice`](crate::Builder::on_notice).
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice<'a> {
    /// The registrar failed to deregister, so the key may still work and the pages stay pinned.
    #[non_exhaustive]
    DeregistrationFailed {
        /// The registered range.
        region: Region,
        /// The registrar's.
        error: &'a io::Error,
    },
    /// The cache has stepped down, or up again.
    #[non_exhaustive]
    RungChanged {
        /// The rung of the last such notice, or the one that the cache was built on.
        from: Rung,
        /// The one in force.
        to: Rung,
        /// As [`Cache::rung_reason`](crate::Cache::rung_reason).
        reason: &'a str,
    },
    /// The trace file takes no more. What it has stays readable.
    #[non_exhaustive]
    TraceStopped {
        /// Such as a full disk.
        error: &'a io::Error,
    },
}

pub(crate) type NoticeHandler = Arc<dyn Fn(&Notice<'_>) + Send + Sync>;

/// Who hears one cache's notices, and what they have heard.
pub(crate) struct Notices {
    pub(crate) handler: Option<NoticeHandler>,
    /// `None` if nobody listens. It is only ever tried: its holder announces, and others leave that to it.
    pub(crate) announced: Option<Mutex<Announced>>,
}

pub(crate) struct Announced {
    pub(crate) rung: Rung,
    pub(crate) trace_has_stopped: bool,
}

impl Notices {
    pub(crate) fn new(handler: Option<NoticeHandler>, rung: impl FnOnce() -> Rung) -> Self {
        let is_heard = handler.is_some() || cfg!(feature = "tracing");
        let announced = || Mutex::new(Announced { rung: rung(), trace_has_stopped: false });
        Self { handler, announced: is_heard.then(announced) }
    }
}

impl fmt::Display for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DeregistrationFailed { region, error } => {
                write!(f, "the registrar failed to deregister {region}: {error}")
            }
            Self::RungChanged { from, to, reason } => {
                write!(f, "the rung has changed from {from} to {to}: {reason}")
            }
            Self::TraceStopped { error } => write!(f, "the trace has stopped: {error}"),
        }
    }
}

#[cfg(feature = "tracing")]
impl Notice<'_> {
    pub(crate) fn pass_to_tracing(&self) {
        use tracing::{error, warn};
        match self {
            Self::DeregistrationFailed { region, error } => {
                error!(target: "pincache", addr = region.addr(), len = region.len(), %error, "{self}");
            }
            Self::RungChanged { from, to, .. } => {
                warn!(target: "pincache", from = from.name(), to = to.name(), "{self}");
            }
            Self::TraceStopped { error } => warn!(target: "pincache", %error, "{self}"),
        }
    }
}
