//! Which shared anonymous memory has no other mapping.
//!
//! It has no file that could be truncated. But through a second mapping its pages can be removed unseen,
//! and `fork`, `mremap` and `remap_file_pages` can make one. So it is trusted from the moment that a hook
//! sees it being mapped until the first such call.
//!
//! Async-signal-safe, all of it.

use super::kernel::Kernel;
use super::listeners::Change;
use super::observer::Observer;
use super::page_map::Fact;
use crate::Region;
use crate::sync::{AcqRel, Acquire};

/// In the word that counts such calls: the low half has those under way, and the high half all.
const UNDER_WAY: u64 = 0xFFFF_FFFF;
const ONE_CALL: u64 = 1 << 32 | 1;

impl<K: Kernel> Observer<K> {
    /// Runs a call that may give a new shared anonymous mapping, and that has reported it.
    pub fn mapping_shared(&self, call: impl FnOnce() -> Option<Region>) {
        let before = self.sharings.load(Acquire);
        let Some(pages) = call().filter(|_| before & UNDER_WAY == 0) else { return };
        self.pages.insert(Fact::Unshared, pages);
        // A read-modify-write, so that a call that begins after it is sure to find the mark and remove it.
        if self.sharings.fetch_add(0, AcqRel) != before {
            self.pages.remove(Fact::Unshared, pages);
        }
    }

    /// Ask once the entry is published and the VMA cache has been looked at. That look and a call's report
    /// are ordered, so a call that this does not see will find the entry.
    pub(super) fn is_unshared(&self, pages: Region) -> bool {
        self.sharings.load(Acquire) & UNDER_WAY == 0
            && [Fact::Unshared, Fact::Hooked].iter().all(|fact| self.pages.all(*fact, pages))
    }

    /// Comes before a call that may give any shared mapping a second one.
    pub fn begin_sharing(&self) {
        self.sharings.fetch_add(ONE_CALL, AcqRel);
        let Some(_inside) = self.enter_hook() else { return };
        for run in self.pages.runs(Fact::Unshared, Region::EVERYTHING) {
            // In this order, since another thread that finds no mark goes ahead with its call at once.
            self.report_unmapped(run, Change::Possible);
            self.pages.remove(Fact::Unshared, run);
        }
    }

    /// It saturates, for a fork that began before there was an observer.
    pub fn end_sharing(&self) {
        let _ = self
            .sharings
            .fetch_update(AcqRel, Acquire, |word| (word & UNDER_WAY != 0).then(|| word - 1));
    }
}
