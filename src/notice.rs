//! What a cache tells the program of its own accord.

use std::sync::atomic::AtomicBool;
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
    /// The last rung that was told, or `None` if nobody listens. Its holder tells the changes, and others leave
    /// that to it. Only a closing cache waits for it.
    pub(crate) rung: Option<Mutex<Rung>>,
    pub(crate) knows_of_stopped_trace: AtomicBool,
    /// From then on only failed deregistrations are told, of holds that outlive the cache.
    pub(crate) is_closed: AtomicBool,
}

impl Notices {
    pub(crate) fn new(handler: Option<NoticeHandler>, rung: impl FnOnce() -> Rung) -> Self {
        let is_heard = handler.is_some() || cfg!(feature = "tracing");
        Self {
            handler,
            rung: is_heard.then(|| Mutex::new(rung())),
            knows_of_stopped_trace: AtomicBool::new(!is_heard),
            is_closed: AtomicBool::new(false),
        }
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
