//! Values that stand for a right to an entry. Unlike a borrow, they outlast the budget's lock.
//!
//! None has a destructor, since giving one up can take that lock. Losing one leaks the entry.

use super::descriptor::Descriptor;
use super::payload::{Candidate, Entry, EntryPtr, Registered};
use super::state::{Lifetime, Snapshot};
use crate::tree::{Tree, Writer};

/// One count in an entry's state word.
#[must_use]
pub(crate) struct Reference(EntryPtr);

impl Reference {
    /// Counts a reference, if `candidate` is valid and still what it was when it was `seen`.
    #[inline]
    pub(crate) fn acquire(candidate: Candidate<'_>, seen: Snapshot) -> Option<Self> {
        candidate.state.try_reference(seen).then(|| Self(candidate.ptr()))
    }

    /// Another reference, unless there are too many.
    ///
    /// # Safety
    /// The caller holds `entry`.
    pub(crate) unsafe fn share(entry: Entry<'_>) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { entry.state.try_share() }.then(|| Self(entry.ptr()))
    }

    /// # Safety
    /// The caller owns one count of `entry`, and gives it to the result.
    #[inline(always)]
    pub(crate) unsafe fn from_ptr(entry: EntryPtr) -> Self {
        Self(entry)
    }

    /// The caller takes over the count.
    #[inline(always)]
    pub(crate) fn into_ptr(self) -> EntryPtr {
        self.0
    }

    #[inline(always)]
    pub(crate) fn entry(&self) -> Entry<'_> {
        // SAFETY: an entry with a reference is not condemned, and so stays in its tree.
        unsafe { self.0.as_ref() }
    }

    /// Gives the reference up without a lock, or returns it if its end decides the entry's fate.
    #[inline]
    pub(crate) fn try_release(self) -> Result<(), Self> {
        // SAFETY: this is a reference, and on success it is gone.
        if unsafe { self.entry().state.try_release() } { Ok(()) } else { Err(self) }
    }
}

/// The reference of an entry's creator, and with it the right to give the entry its handle.
#[must_use]
pub(crate) struct PendingEntry(Reference);

impl PendingEntry {
    /// Links a new entry, unless there is no memory.
    ///
    /// # Safety
    /// The writer's owner is a store, and the caller keeps the writer until the entry has been removed.
    pub(crate) unsafe fn publish<O: AsRef<Tree<Registered>>>(
        writer: &mut Writer<Registered, O>,
        descriptor: Descriptor,
        alignment: usize,
        lifetime: Lifetime,
    ) -> Option<Self> {
        // SAFETY: the writer is inserting the entry.
        let begin = |entry: Entry<'_>| unsafe { entry.begin(descriptor, alignment, lifetime) };
        Some(Self(Reference(writer.insert(descriptor.region, begin)?.ptr())))
    }

    pub(crate) fn entry(&self) -> Entry<'_> {
        self.0.entry()
    }
}

impl From<PendingEntry> for Reference {
    fn from(pending: PendingEntry) -> Self {
        pending.0
    }
}

/// The right, and the duty, to deregister an entry and remove it from its tree.
#[must_use]
pub(crate) struct Condemned(EntryPtr);

impl Condemned {
    /// # Safety
    /// The entry is condemned, nothing uses its handle any more, and it has no other token.
    pub(crate) unsafe fn new(entry: Entry<'_>) -> Self {
        Self(entry.ptr())
    }

    pub(crate) fn entry(&self) -> Entry<'_> {
        // SAFETY: only this token's owner removes the entry.
        unsafe { self.0.as_ref() }
    }
}
