//! What a request leaves in the trace.
//!
//! A traced cache makes every hit take the general path, and hands out only counted references, whose
//! release leaves the fast path too. So a cache that is not traced pays nothing on either.

use super::Engine;
use crate::store::Store;
use crate::store::hold::Hold;
use crate::trace::{Kind, Trace, request_terms};
use crate::{MissReason, Options, Region};

impl Engine {
    /// Gives the hold to hand out.
    #[inline(always)]
    pub(super) fn traced(
        &self,
        kind: Kind,
        (region, options): (Region, &Options),
        miss: Option<MissReason>,
        hold: Hold,
    ) -> Hold {
        match self.store.trace {
            Some(trace) => record(trace, kind, request_terms(options, miss), region, hold),
            None => hold,
        }
    }
}

#[cold]
fn record(trace: Trace, kind: Kind, terms: u32, region: Region, hold: Hold) -> Hold {
    let hold = hold.by_reference();
    let (entry, store) = (hold.entry(), Store::of(hold.entry()));
    if store.news_of_trace().is_some() {
        store.doorbell.ring();
    }
    if let Some(identity) = entry.identity(entry.state.load()) {
        trace.note(Kind::Allocation, identity.device.into(), entry.region(), identity.id);
    }
    trace.note(kind, terms, region, entry.id() as u64);
    hold
}
