//! What the monitors need from the system.

use super::patches::Patches;
use crate::Region;

/// The kinds of mapping that differ in how their pages can be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Private and anonymous.
    Private,
    /// The executable's data segment: file-backed, but the file cannot be truncated while it runs.
    ProgramData,
    /// File-backed or shared, so truncation can replace its pages unseen.
    Shared,
    /// As `Shared`, and only hooks see it being detached.
    SystemV,
    /// Private and anonymous but unreadable: a reservation, which may stand for a device's memory.
    Reserved,
}

impl Kind {
    /// By discriminant.
    pub(super) const ALL: [Self; 5] =
        [Self::Private, Self::ProgramData, Self::Shared, Self::SystemV, Self::Reserved];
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
    /// The range has been unmapped, or moved from or to.
    Unmapped(Region),
}

/// The system calls behind the monitors. Async-signal-safe, all but `may_watch_more`.
pub trait Kernel: Patches + Send + Sync + 'static {
    /// The mapping that contains `addr`, if there is one and the system tells.
    fn mapping_at(&self, addr: usize) -> Option<Mapping>;

    /// Whether part of `pages` is certainly unmapped.
    fn has_hole(&self, pages: Region) -> bool;

    /// False once the process has so many mappings that watching must not add to them.
    fn may_watch_more(&self) -> bool;

    /// Has userfaultfd report on what is mapped in `pages`. Fails if another one owns any of it.
    fn watch(&self, pages: Region) -> bool;

    /// Undoes `watch`. Older kernels let this end another userfaultfd's watch too.
    fn unwatch(&self, pages: Region);

    /// Whether a call has changed, or is changing, a watched mapping and its event is not yet read.
    /// `None` if the kernel does not tell.
    fn has_unread_event(&self) -> Option<bool>;

    /// Whether `has_unread_event` stays true until the last of several events has been read. Without
    /// that, userfaultfd is sound only together with the hooks.
    fn counts_events(&self) -> bool {
        true
    }
}
