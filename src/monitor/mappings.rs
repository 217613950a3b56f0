//! What is known about mappings: their kind, and whether userfaultfd watches them.
//!
//! This knowledge goes stale like a registration, and is kept the same way: as entries of a VMA tree
//! that are published before the kernel is asked, and invalidated from hooks without a lock.

use std::cmp::Reverse;
use std::ptr;

use super::kernel::{Kernel, Kind, Mapping};
use super::recent::{Recent, Record};
use crate::index::entry::Key;
use crate::index::state::{Change, Life};
use crate::index::{Entry, EntryRef, GcStack, Tree, TreeWriter};
use crate::sync::{Mutex, lock};
use crate::{Access, Region};

/// glibc reserves its arenas in aligned blocks of this size, and grows them with `mprotect`.
const ARENA_ALIGNMENT: usize = 64 << 20;
const MAX_HINTS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Known {
    pub(super) kind: Kind,
    pub(super) watched: bool,
}

impl Known {
    const KINDS: [Kind; 5] =
        [Kind::Private, Kind::ProgramData, Kind::Shared, Kind::SystemV, Kind::Reserved];

    /// An entry has no field of its own for this, and no use for access rights.
    fn as_access(self) -> Access {
        Access::from_stored((self.kind as u16) << 1 | u16::from(self.watched))
    }

    fn of(entry: &Entry) -> Self {
        let bits = entry.access().stored();
        Self { kind: Self::KINDS[(bits >> 1) as usize], watched: bits & 1 != 0 }
    }
}

struct Learner {
    writer: TreeWriter,
    /// Invalid entries that stay in the tree. Unmapping one page drops the knowledge of a whole
    /// mapping, but hooks still need to know that the rest of it is probably watched.
    hints: Vec<EntryRef>,
}

pub(super) struct Mappings {
    tree: Tree,
    stale: GcStack,
    /// Held for a whole lesson, system calls included. Hooks never take it.
    learner: Mutex<Learner>,
    pub(super) recent: Recent,
}

/// Where a piece of knowledge came from.
#[derive(PartialEq, Eq)]
pub(super) enum Source {
    Learned,
    Hook,
}

impl Mappings {
    pub(super) fn new() -> Self {
        Self {
            tree: Tree::new(),
            stale: GcStack::new(),
            learner: Mutex::new(Learner {
                writer: TreeWriter::new(ptr::null()),
                hints: Vec::new(),
            }),
            recent: Recent::new(),
        }
    }

    /// What is known of a mapping that covers `pages`, and `useful` accepts.
    #[inline(always)]
    pub(super) fn recall(
        &self,
        pages: Region,
        useful: impl Fn(Known) -> bool,
    ) -> Option<(Known, Source)> {
        let learned = {
            let _walk = self.tree.walk();
            let accept = |entry: &Entry| entry.state.load().is_usable() && useful(Known::of(entry));
            self.tree
                .find_covering(pages.addr(), pages.end(), accept)
                .map(|entry| Known::of(&entry))
        };
        learned.map(|known| (known, Source::Learned)).or_else(|| {
            let covering = self
                .recent
                .iter()
                .filter(|record| record.is_current() && record.region().covers(pages));
            let mut known =
                covering.map(|record| Known { kind: Kind::Private, watched: record.is_watched() });
            Some((known.find(|known| useful(*known))?, Source::Hook))
        })
    }

    /// Whether anything in `region` is watched, or was until lately. Only a hint.
    pub(super) fn hints_at_watch(&self, region: Region) -> bool {
        let mut found = self
            .recent
            .iter()
            .any(|record| record.is_watched() && record.region().overlaps(region));
        if !found {
            let _walk = self.tree.walk();
            self.tree.for_each_overlapping(region, |entry| found |= Known::of(&entry).watched);
        }
        found
    }

    pub(super) fn note_fresh(&self, pages: Region, readable: bool, watched: bool) {
        if let Some(record) = Record::new(pages, readable, watched) {
            self.recent.add(record);
        }
    }

    /// Drops all knowledge that overlaps `region`. Safe in a hook.
    pub(super) fn forget(&self, region: Region) {
        let _walk = self.tree.walk();
        self.recent.forget(region);
        self.tree.for_each_overlapping(region, |entry| {
            if !entry.state.invalidate(Change::Possible).is_invalid() {
                self.stale.push(entry);
            }
        });
    }

    /// Remembers `mapping` and, given `watch`, watches all of it, since watching a part would split it.
    /// Tells whether the page at `addr`, which the caller keeps mapped, is now as asked.
    ///
    /// Any other part of the mapping may be unmapped at any moment. An unmap after the entry is
    /// published and watched invalidates it, and one before that shows when the kernel is asked again.
    pub(super) fn learn(
        &self,
        kernel: &impl Kernel,
        addr: usize,
        mapping: Mapping,
        watch: bool,
    ) -> bool {
        let mut learner = lock(&self.learner);
        // A watched neighbour below suggests that this mapping grew out of a reservation.
        let has_grown =
            self.hints_at_watch(Region::new(mapping.region.addr().saturating_sub(1), 1));
        self.forget(mapping.region);
        self.tidy(&mut learner, mapping.region);

        let known = Known { kind: mapping.kind, watched: watch };
        let key = Key { region: mapping.region, access: known.as_access(), identity: None };
        let entry = learner.writer.publish(&self.tree, key, Life::Cached);
        let done = !watch || kernel.watch(mapping.region);
        let unchanged =
            |now: Mapping| now.kind == mapping.kind && now.region.covers(mapping.region);
        if done && kernel.mapping_at(addr).is_some_and(unchanged) {
            let _ = entry.state.complete(Life::Cached, false);
        } else {
            self.forget(mapping.region);
        }
        if done && watch && mapping.kind == Kind::Private {
            watch_reservation(kernel, mapping.region.end(), has_grown);
        }
        done
    }

    /// Unlinks stale knowledge, but for the hints that are still of use once `relearned` is known.
    fn tidy(&self, Learner { writer, hints }: &mut Learner, relearned: Region) {
        hints.extend(self.stale.take());
        let mut unlink = |entry: EntryRef| writer.unlink(&self.tree, entry);
        let useless =
            |hint: &mut EntryRef| !Known::of(hint).watched || relearned.covers(hint.region());
        hints.extract_if(.., useless).for_each(&mut unlink);
        if hints.len() > MAX_HINTS {
            hints.sort_by_key(|hint| Reverse(hint.region().len()));
            hints.drain(MAX_HINTS / 2..).for_each(unlink);
        }
        // Entries are unlinked only after they have left the stack, so none of these is on it.
        let _ = writer.recycle(&self.tree);
    }
}

/// Watches the reservation at `end`, if the mapping before it is likely to grow into it.
///
/// Memory that is not watched when it is first touched never merges with a watched neighbour, and no
/// hook sees `mprotect`. So each step of growth would add a mapping.
fn watch_reservation(kernel: &impl Kernel, end: usize, has_grown: bool) {
    let is_arena =
        |rest: Region| rest.len() < ARENA_ALIGNMENT && rest.end().is_multiple_of(ARENA_ALIGNMENT);
    if let Some(next) = kernel.mapping_at(end)
        && next.kind == Kind::Reserved
        && (has_grown || is_arena(next.region))
    {
        kernel.watch(next.region);
    }
}
