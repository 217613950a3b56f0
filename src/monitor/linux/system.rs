//! The [`Kernel`] that is really there.

use std::sync::atomic::Ordering::Relaxed;

use super::maps::Maps;
use super::userfaultfd::Userfaultfd;
use crate::Region;
use crate::monitor::kernel::{Kernel, Mapping, Room};
use crate::os::{mappings, raw};
use crate::sync::Typed;

/// What the last count of the mappings found. Counting reads all of them, so it is done seldom.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Census {
    room: Room,
    watches_until_next: u32,
}

// SAFETY: it is `repr(C)`, and its fields fill it.
unsafe impl bytemuck::NoUninit for Census {}

impl Census {
    fn take() -> Self {
        let (count, limit) = (mappings::count().unwrap_or(0), mappings::limit());
        let (room, next_level) = match (limit / 2, limit / 10 * 7) {
            (half, _) if count < half => (Room::Ample, half),
            (_, most) if count < most => (Room::Scarce, most),
            _ => (Room::None, count + 4096),
        };
        // A watch adds two mappings at most, and the program may be adding its own.
        Self { room, watches_until_next: ((next_level - count) / 4).clamp(256, 8192) as u32 }
    }
}

#[derive(Default)]
pub(super) struct Linux {
    pub(super) maps: Maps,
    pub(super) userfaultfd: Userfaultfd,
    census: Typed<Census>,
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
        // SAFETY: an asynchronous msync only checks that the range is mapped.
        let checked = unsafe {
            raw::call(libc::SYS_msync, [pages.addr(), pages.len(), libc::MS_ASYNC as usize])
        };
        checked == Err(libc::ENOMEM)
    }

    fn room_for_mappings(&self) -> Room {
        let count_down = |now: Census| Census {
            watches_until_next: now.watches_until_next.saturating_sub(1),
            ..now
        };
        if self.census.update(count_down).watches_until_next == 0 {
            let census = Census::take();
            self.census.update(|_| census);
        }
        self.census.get().room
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

    fn watch(&self, pages: Region) -> bool {
        self.userfaultfd.watch(pages).is_ok()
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
