//! What the monitors need from the system.

use super::patches::Patches;
use crate::Region;

/// The kinds of mapping that differ in how their pages can be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Private and anonymous.
    Private,
    /// The `brk` heap.
    Heap,
    /// The main thread's stack.
    Stack,
    /// The executable's data segment: file-backed, but the file cannot be truncated while it runs.
    ProgramData,
    /// File-backed or shared, so truncation can replace its pages unseen.
    Shared,
    /// As `Shared`, and only hooks see it being detached.
    SystemV,
    /// Private and anonymous but unreadable: a reservation, which may stand for a device's memory.
    Reserved,
    /// As `Shared`, but it has no file that could be truncated.
    SharedAnonymous,
}

impl Kind {
    /// By discriminant.
    pub(super) const ALL: [Self; 8] = [
        Self::Private,
        Self::Heap,
        Self::Stack,
        Self::ProgramData,
        Self::Shared,
        Self::SystemV,
        Self::Reserved,
        Self::SharedAnonymous,
    ];

    /// Whether the kernel made it for the program, so that no allocator passes it between threads by
    /// inline system calls.
    pub(super) fn is_the_kernels(self) -> bool {
        matches!(self, Self::Heap | Self::Stack | Self::ProgramData)
    }
}

/// One of the kernel's mappings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// All of it.
    pub region: Region,
    /// Its kind.
    pub kind: Kind,
}

/// A report from userfaultfd.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The range's pages are about to be discarded. It stays mapped, and watched.
    Discarding(Region),
    /// The range has been unmapped, or moved from.
    Unmapped(Region),
    /// A watched mapping has been moved here.
    Arrived(Region),
}

/// Why pages are not watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// userfaultfd does not take this kind of mapping.
    Kind,
    /// Anything else, such as that another userfaultfd owns them.
    Other,
}

/// How many more mappings the process can have, of those that the kernel allows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u16)]
pub enum Room {
    /// Watching may split mappings.
    #[default]
    Ample,
    /// It may only keep new ones from merging.
    Scarce,
    /// The rest are the program's.
    None,
    /// Even the watches that exist must go.
    Overdrawn,
}

/// The system calls behind the monitors. Async-signal-safe, all but `count_mappings_if_due`.
pub trait Kernel: Patches + Send + Sync + 'static {
    /// The mapping that contains `addr`, if there is one and the system tells.
    fn mapping_at(&self, addr: usize) -> Option<Mapping>;

    /// Whether part of `pages` is certainly unmapped.
    fn has_hole(&self, pages: Region) -> bool;

    /// Notes a new border of a watch, which may add mappings. `None` while they need counting.
    fn note_border(&self) -> Option<Room> {
        Some(Room::Ample)
    }

    /// Does what [`Self::note_border`] has found to be due.
    fn count_mappings_if_due(&self) {}

    /// The address at which the System V segment that has `addr` was attached.
    fn segment_start(&self, _addr: usize) -> Option<usize> {
        None
    }

    /// Writes to the page at `addr` without changing it, and tells whether it could.
    fn write_to(&self, addr: usize) -> bool;

    /// False once the program has closed the descriptor.
    fn has_userfaultfd(&self) -> bool {
        true
    }

    /// Has the reader end every watch.
    fn dismiss_reader(&self) {}

    /// Has userfaultfd report on what is mapped in `pages`.
    ///
    /// # Errors
    /// Any part of it is refused.
    fn watch(&self, pages: Region) -> Result<(), Refusal>;

    /// Undoes `watch`. Older kernels let this end another userfaultfd's watch too.
    fn unwatch(&self, pages: Region) -> bool;

    /// Whether a call has changed, or is changing, a watched mapping and its event is not yet read.
    /// `None` if the kernel does not tell.
    fn has_unread_event(&self) -> Option<bool>;

    /// Whether `has_unread_event` stays true until the last of several events has been read. Without
    /// that, userfaultfd is sound only together with the hooks.
    fn counts_events(&self) -> bool {
        true
    }
}
