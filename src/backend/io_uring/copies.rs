//! One ring's copies of the side ring's slots, each at the index that it has there.
//!
//! A copy keeps its pages pinned, so it holds the registration until it has been cleared. That keeps
//! the pages counted, and the side ring from reusing the slot: an index never means two things.

use std::os::fd::BorrowedFd;
use std::{io, mem};

use super::calls::{EMPTY_SLOT, copy_slot, set_slot};
use super::{FixedBuffers, explain_update};
use crate::Registration;
use crate::backend::explained::explained;

pub(super) type Held = Registration<'static, FixedBuffers>;

pub(super) struct Copies {
    table: FixedBuffers,
    slots: Vec<Option<SlotCopy>>,
    /// Counts the uses that have ended, and so orders them.
    clock: u64,
    clock_at_last_tick: u64,
}

struct SlotCopy {
    original: Held,
    users: usize,
    last_used: u64,
}

impl Copies {
    pub(super) fn new(ring: BorrowedFd<'_>, slots: u16, side: &FixedBuffers) -> io::Result<Self> {
        let table = FixedBuffers::new(ring, slots)?;
        // A trial, so that a ring which takes no copies fails here and not at each request.
        copy_slot((&side.ring, 0), (&table.ring, 0))
            .and_then(|()| set_slot(&table.ring, 0, EMPTY_SLOT, 0))
            .or_else(|error| if is_no_room(&error) { Ok(()) } else { Err(error) })
            .map_err(|error| {
                explained(
                    error,
                    "cannot copy buffers into this ring: it must allow that, and be \
                    set up with the same user and privileges as the `Rings`",
                )
            })?;
        let slots = (0..slots).map(|_| None).collect();
        Ok(Self { table, slots, clock: 0, clock_at_last_tick: 0 })
    }

    /// Begins a use of the copy of `original`, which it makes if there is none.
    pub(super) fn lend(&mut self, original: &Held, side: &FixedBuffers) -> io::Result<u16> {
        let index = original.handle().index();
        match &mut self.slots[usize::from(index)] {
            Some(copy) => copy.users += 1,
            empty => {
                self.table.check_owner()?;
                let crowded = || io::Error::other("the registration has too many holders");
                let original = original.try_clone().ok_or_else(crowded)?;
                copy_slot((&side.ring, index), (&self.table.ring, index))
                    .map_err(explain_update)?;
                *empty = Some(SlotCopy { original, users: 1, last_used: 0 });
            }
        }
        Ok(index)
    }

    pub(super) fn end_use(&mut self, index: u16, may_stay: bool) {
        let Some(copy) = &mut self.slots[usize::from(index)] else { return };
        self.clock += 1;
        copy.last_used = self.clock;
        copy.users -= 1;
        if copy.users == 0 && !(may_stay && copy.original.is_cached()) {
            self.clear(index.into());
        }
    }

    /// Clears the idle copies that are dead, and the oldest until they make `recalled` bytes. At a tick
    /// it also clears those that have not been used since the previous one.
    pub(super) fn sweep(&mut self, mut recalled: usize, is_tick: bool) {
        let unused =
            if is_tick { mem::replace(&mut self.clock_at_last_tick, self.clock) } else { 0 };
        let mut candidates = Vec::new();
        for (index, copy) in self.slots.iter().enumerate() {
            let Some(copy) = copy.as_ref().filter(|copy| copy.users == 0) else { continue };
            let must_go = copy.last_used <= unused || !copy.original.is_cached();
            if must_go || recalled > 0 {
                candidates.push((copy.last_used, index, must_go, copy.original.region().len()));
            }
        }
        // Oldest first, since the order of the releases is the order in which the cache evicts.
        candidates.sort_unstable();
        for (_, index, must_go, len) in candidates {
            if must_go || recalled > 0 {
                self.clear(index);
                recalled = recalled.saturating_sub(len);
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.iter().all(Option::is_none)
    }

    /// A copy that cannot be cleared stays, and so goes on counting.
    fn clear(&mut self, index: usize) {
        let clear = |()| set_slot(&self.table.ring, index as u16, EMPTY_SLOT, 0);
        // ENXIO: the ring's owner has removed the table, and the copy with it.
        let failure = self.table.check_owner().and_then(clear).err();
        if failure.is_none_or(|error| error.raw_os_error() == Some(libc::ENXIO))
            && let Some(copy) = self.slots[index].take()
        {
            copy.original.release_later();
        }
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        self.sweep(usize::MAX, false);
        self.slots.drain(..).flatten().for_each(mem::forget);
    }
}

/// Only a kernel that charges huge pages to each ring says this of a copy, unless it is out of memory.
pub(super) fn is_no_room(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOMEM)
}
