//! Condemned entries on their way to the registrar. They are queued through their own links, so giving
//! registrations back needs no memory.

use std::sync::Arc;
use std::{io, iter};

use crate::entry::{Condemned, Entry, EntryPtr};
use crate::os::exit;
use crate::store::Store;

/// It owns the tokens of its entries, and with them their links (entry rule 4).
#[derive(Default)]
pub(super) struct Batch {
    first: Option<EntryPtr>,
    last: Option<EntryPtr>,
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub(super) fn push(&mut self, condemned: Condemned) {
        let entry = condemned.entry();
        // SAFETY: the batch has the tokens of both entries.
        unsafe {
            entry.cold().newer.set(None);
            match self.last.replace(entry.ptr()) {
                Some(last) => last.as_ref().cold().newer.set(self.last),
                None => self.first = self.last,
            }
        }
    }

    pub(super) fn pop(&mut self) -> Option<Condemned> {
        // SAFETY: the batch has the entry's token, and hands it on.
        unsafe {
            let entry = self.first?.as_ref();
            self.first = entry.cold().newer.get();
            self.last = self.first.and(self.last);
            Some(Condemned::new(entry))
        }
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        // SAFETY: the batch has their tokens.
        unsafe {
            iter::successors(self.first, |entry| entry.as_ref().cold().newer.get())
                .map(|entry| entry.as_ref())
        }
    }

    /// Deregisters from the front, up to and including the first that fails. Gives their number, and that
    /// failure. With `stops_at_exit` it also ends once `exit` has begun.
    ///
    /// # Safety
    /// The caller pops those entries before it calls this again.
    pub(super) unsafe fn deregister(&self, stops_at_exit: bool) -> (usize, Option<Arc<io::Error>>) {
        let mut done = 0;
        for entry in self.entries() {
            let store = Store::of(entry);
            // SAFETY: an entry that is not pending has a handle, which the token owns (entry rule 3).
            let unpin = || unsafe { store.unpin(entry) };
            let result = match () {
                () if entry.state.load().is_pending() => Some(Ok(())),
                () if stops_at_exit => exit::unless_exiting(unpin),
                () => Some(unpin()),
            };
            let Some(result) = result else { break };
            store.unpins.bump();
            done += 1;
            if let Err(error) = result {
                return (done, Some(Arc::new(error)));
            }
        }
        (done, None)
    }
}
