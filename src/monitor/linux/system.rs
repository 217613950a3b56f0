//! The [`Kernel`] that is really there.

use std::sync::atomic::Ordering::Relaxed;

use super::census::Census;
use super::maps::Maps;
use super::userfaultfd::Userfaultfd;
use crate::Region;
use crate::monitor::kernel::{Kernel, Mapping, Refusal, Room};
use crate::os::{has_hole, raw};

#[derive(Default)]
pub(super) struct Linux {
    pub(super) maps: Maps,
    pub(super) userfaultfd: Userfaultfd,
    census: Census,
}

impl Linux {
    /// Async-signal-safe.
    pub(super) fn close_descriptors(&self) {
        self.maps.query.close();
        self.userfaultfd.fd.close();
    }
}

impl Kernel for Linux {
    fn mapping_at(&self, addr: usize) -> Option<Mapping> {
        self.maps.mapping_at(addr)
    }

    fn has_hole(&self, pages: Region) -> bool {
        has_hole(pages)
    }

    fn note_border(&self) -> Option<Room> {
        self.census.note_border()
    }

    fn count_mappings_if_due(&self) {
        self.census.count_if_due();
    }

    fn segment_start(&self, addr: usize) -> Option<usize> {
        self.maps.area_from(addr).and_then(|area| area.region.addr().checked_sub(area.offset))
    }

    /// The kernel adds zero to the page's first word, atomically. A bad page is an error, not a signal.
    fn write_to(&self, addr: usize) -> bool {
        let operation = (libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG) as usize;
        // The comparison says whether to wake a sleeper on that word, and is as unlikely as can be.
        let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0x5a7) as usize;
        let args = [raw::address_of(&mut 0u32), operation, 0, 0, addr, add_zero];
        // SAFETY: it changes no byte, and a futex may wake early at any time.
        unsafe { raw::call(libc::SYS_futex, args) }.is_ok()
    }

    fn has_userfaultfd(&self) -> bool {
        self.userfaultfd.fd.get_tagged().is_some()
    }

    fn dismiss_reader(&self) {
        self.userfaultfd.dismiss_reader();
    }

    fn watch(&self, pages: Region) -> Result<(), Refusal> {
        // Ending this watch would end the bell's own, and the reader could never be woken.
        if pages.overlaps(self.userfaultfd.bell()) {
            return Err(Refusal::Other);
        }
        match self.userfaultfd.watch(pages) {
            Ok(_) => Ok(()),
            Err(libc::EINVAL | libc::EPERM) => Err(Refusal::Kind),
            Err(_) => Err(Refusal::Other),
        }
    }

    fn unwatch(&self, pages: Region) -> bool {
        self.userfaultfd.unwatch(pages).is_ok()
    }

    fn has_unread_event(&self) -> Option<bool> {
        self.userfaultfd.has_unread_event()
    }

    fn counts_events(&self) -> bool {
        self.userfaultfd.counts_events.load(Relaxed)
    }
}
