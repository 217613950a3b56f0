//! The [`Kernel`] that is really there.

use std::sync::OnceLock;

use super::maps::{self, Maps};
use super::userfaultfd::Userfaultfd;
use crate::Region;
use crate::monitor::kernel::{Kernel, Mapping};
use crate::os::raw;
use crate::sync::Typed;

/// The mappings are counted once in this many new watches, since counting reads all of them.
const WATCHES_PER_COUNT: u16 = 1024;

/// Whether the process has many mappings, as of the last count.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
struct Crowding {
    watches_since_count: u16,
    crowded: bool,
    _padding: u8,
}

// SAFETY: it is `repr(C)`, and its fields fill it.
unsafe impl bytemuck::NoUninit for Crowding {}

#[derive(Default)]
pub(super) struct Linux {
    pub(super) maps: OnceLock<Maps>,
    pub(super) userfaultfd: OnceLock<Userfaultfd>,
    crowding: Typed<Crowding>,
}

impl Kernel for Linux {
    fn mapping_at(&self, addr: usize) -> Option<Mapping> {
        self.maps.get()?.mapping_at(addr)
    }

    fn has_hole(&self, pages: Region) -> bool {
        // SAFETY: an asynchronous msync only checks that the range is mapped.
        let checked = unsafe {
            raw::call(libc::SYS_msync, [pages.addr(), pages.len(), libc::MS_ASYNC as usize])
        };
        checked == Err(libc::ENOMEM)
    }

    fn may_watch_more(&self) -> bool {
        let before = self.crowding.update(|now| Crowding {
            watches_since_count: (now.watches_since_count + 1) % WATCHES_PER_COUNT,
            ..now
        });
        if before.watches_since_count == WATCHES_PER_COUNT - 1 {
            let crowded = maps::is_crowded();
            self.crowding.update(|now| Crowding { crowded, ..now });
        }
        !self.crowding.get().crowded
    }

    fn watch(&self, pages: Region) -> bool {
        self.userfaultfd.get().is_some_and(|userfaultfd| userfaultfd.watch(pages).is_ok())
    }

    fn unwatch(&self, pages: Region) {
        if let Some(userfaultfd) = self.userfaultfd.get() {
            userfaultfd.unwatch(pages);
        }
    }

    fn has_unread_event(&self) -> Option<bool> {
        self.userfaultfd.get()?.has_unread_event()
    }

    fn counts_events(&self) -> bool {
        self.userfaultfd.get().is_some_and(|userfaultfd| userfaultfd.counts_events)
    }
}
