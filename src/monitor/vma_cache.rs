//! The VMA cache: what is known about the kernel's mappings, so that a miss in a known one needs no
//! system call.
//!
//! An item goes stale like a registration, and is guarded the same way. It is published before the
//! kernel is asked, and hooks mark it without a lock.

use std::cmp::Reverse;
use std::sync::Arc;

use super::kernel::{Kernel, Kind, Mapping};
use super::recent::{Recent, RecentMapping};
use crate::Region;
use crate::sync::{AcqRel, Acquire, AtomicU32, Mutex, Release, lock};
use crate::tree::{ItemPtr, Payload, Tree, Writer};

/// glibc reserves its arenas in aligned blocks of this size, and grows them with `mprotect`.
const ARENA_ALIGNMENT: usize = 64 << 20;
const MAX_HINTS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Known {
    pub(super) kind: Kind,
    /// By userfaultfd.
    pub(super) watched: bool,
}

/// The kernel has been asked again since the item was published, and gave the same answer.
const CONFIRMED: u32 = 1 << 0;
/// Part of the range may have been unmapped. Never cleared.
const STALE: u32 = 1 << 1;
const WATCHED: u32 = 1 << 2;
const KIND_SHIFT: u32 = 3;

/// One mapping's flags and kind. Async-signal-safe.
#[derive(Default)]
struct Vma(AtomicU32);

impl Payload for Vma {
    type Warm = ();
    type Cold = ();
}

impl Vma {
    fn begin(&self, Known { kind, watched }: Known) {
        self.0.store(((kind as u32) << KIND_SHIFT) | (u32::from(watched) * WATCHED), Release);
    }

    fn confirm(&self) {
        self.0.fetch_or(CONFIRMED, AcqRel);
    }

    fn is_stale(&self) -> bool {
        self.0.load(Acquire) & STALE != 0
    }

    /// Tells whether this call was the first.
    fn mark_stale(&self) -> bool {
        self.0.fetch_or(STALE, AcqRel) & STALE == 0
    }

    fn was_watched(&self) -> bool {
        self.0.load(Acquire) & WATCHED != 0
    }

    fn current(&self) -> Option<Known> {
        let word = self.0.load(Acquire);
        let kind = *Kind::ALL.get((word >> KIND_SHIFT) as usize)?;
        (word & (CONFIRMED | STALE) == CONFIRMED)
            .then_some(Known { kind, watched: word & WATCHED != 0 })
    }
}

struct Updates {
    writer: Writer<Vma>,
    /// Stale items that stay in the tree. Unmapping one page makes the item of a whole mapping stale,
    /// but hooks still need to know that the rest of it is probably watched.
    hints: Vec<ItemPtr<Vma>>,
}

pub(super) struct VmaCache {
    tree: Arc<Tree<Vma>>,
    /// Held for a whole query, system calls included. Hooks never take it.
    updates: Mutex<Updates>,
    recent: Recent,
}

/// Where an answer came from.
#[derive(PartialEq, Eq)]
pub(super) enum Source {
    Query,
    Hook,
}

impl VmaCache {
    pub(super) fn new() -> Self {
        let tree = Arc::new(Tree::new());
        let updates = Updates { writer: Writer::new(tree.clone()), hints: Vec::new() };
        Self { tree, updates: Mutex::new(updates), recent: Recent::new() }
    }

    /// What is known of a mapping that covers `pages`, and `useful` accepts. Async-signal-safe.
    #[inline(always)]
    pub(super) fn lookup(
        &self,
        pages: Region,
        useful: impl Fn(Known) -> bool,
    ) -> Option<(Known, Source)> {
        let accept = |vma: &Vma| vma.current().filter(|known| useful(*known));
        let queried = self.tree.read().view().find_covering(pages, |item| accept(&item));
        queried.map(|known| (known, Source::Query)).or_else(|| {
            let covering = self
                .recent
                .iter()
                .filter(|mapping| mapping.is_current() && mapping.region().covers(pages));
            let mut known = covering
                .map(|mapping| Known { kind: Kind::Private, watched: mapping.is_watched() });
            Some((known.find(|known| useful(*known))?, Source::Hook))
        })
    }

    /// Whether anything in `region` is watched, or was until lately. Only a hint. Async-signal-safe.
    pub(super) fn hints_at_watch(&self, region: Region) -> bool {
        let mut found = self
            .recent
            .iter()
            .any(|mapping| mapping.is_watched() && mapping.region().overlaps(region));
        if !found {
            self.tree.read().view().for_each_overlapping(region, |vma| found |= vma.was_watched());
        }
        found
    }

    /// Notes a private mapping that a hook has seen being made. Async-signal-safe.
    pub(super) fn note_fresh(&self, pages: Region, readable: bool, watched: bool) {
        if let Some(mapping) = RecentMapping::new(pages, readable, watched) {
            self.recent.add(mapping);
        }
    }

    /// Marks all that overlaps `region` as stale. Async-signal-safe.
    pub(super) fn invalidate(&self, region: Region) {
        let guard = self.tree.read();
        self.recent.invalidate(region);
        guard.view().for_each_overlapping(region, |vma| {
            if !vma.is_stale() {
                // SAFETY: one call sets the flag, and it stays set.
                unsafe { guard.discard(vma, || vma.mark_stale()) };
            }
        });
    }

    /// Records `mapping` and, given `watch`, watches all of it, since watching a part would split it.
    /// Tells whether the page at `addr`, which the caller keeps mapped, is now as asked.
    ///
    /// Any other part of the mapping may be unmapped at any moment. An unmap after the item is
    /// published and watched makes it stale, and one before that shows when the kernel is asked again.
    pub(super) fn insert(
        &self,
        kernel: &impl Kernel,
        addr: usize,
        mapping: Mapping,
        watch: bool,
    ) -> bool {
        let mut updates = lock(&self.updates);
        // A watched neighbour below suggests that this mapping grew out of a reservation.
        let has_grown =
            self.hints_at_watch(Region::new(mapping.region.addr().saturating_sub(1), 1));
        self.invalidate(mapping.region);
        updates.remove_stale(mapping.region);

        let known = Known { kind: mapping.kind, watched: watch };
        let Some(vma) = updates.writer.insert(mapping.region, |vma| vma.begin(known)) else {
            return false;
        };
        let done = !watch || kernel.watch(mapping.region);
        let unchanged =
            |now: Mapping| now.kind == mapping.kind && now.region.covers(mapping.region);
        if done && kernel.mapping_at(addr).is_some_and(unchanged) {
            vma.confirm();
        } else {
            self.invalidate(mapping.region);
        }
        if done && watch && mapping.kind == Kind::Private {
            watch_reservation(kernel, mapping.region.end(), has_grown);
        }
        done
    }
}

impl Updates {
    /// Removes the stale items, but for the hints that are still of use once `renewed` is known again.
    fn remove_stale(&mut self, renewed: Region) {
        let Self { writer, hints } = self;
        hints.extend(writer.take_garbage().map(|vma| vma.ptr()));
        // SAFETY: an item is discarded once, and stays in the tree until it leaves the hints.
        unsafe {
            let is_useless = |hint: &mut ItemPtr<Vma>| {
                !hint.as_ref().was_watched() || renewed.covers(hint.as_ref().region())
            };
            hints.extract_if(.., is_useless).for_each(|hint| writer.remove(hint));
            if hints.len() > MAX_HINTS {
                hints.sort_by_key(|hint| Reverse(hint.as_ref().region().len()));
                hints.drain(MAX_HINTS / 2..).for_each(|hint| writer.remove(hint));
            }
        }
        writer.recycle(|vma| hints.push(vma.ptr()));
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
