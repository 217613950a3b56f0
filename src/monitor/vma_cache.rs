//! The VMA cache: what is known about the kernel's mappings, so that a miss in a known one needs no
//! system call.
//!
//! An item goes stale like a registration, and is guarded the same way. It is published before the
//! kernel is asked, and hooks mark it without a lock.

use std::sync::Arc;

use super::kernel::{Kernel, Kind, Mapping, Refusal};
use super::page_map::{Fact, PageMap};
use super::recent::Recent;
use crate::Region;
use crate::sync::{AcqRel, Acquire, AtomicU32, Mutex, Release, lock};
use crate::tree::{Payload, Tree, Writer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Known {
    pub(super) kind: Kind,
    /// By userfaultfd.
    pub(super) watched: bool,
    /// All of it has [`Fact::Hooked`], which spares a miss the page map.
    pub(super) hooked: bool,
}

/// The kernel has been asked again since the item was published, and gave the same answer.
const CONFIRMED: u32 = 1 << 0;
/// Part of the range may have been unmapped. Never cleared.
const STALE: u32 = 1 << 1;
const WATCHED: u32 = 1 << 2;
const HOOKED: u32 = 1 << 3;
const KIND_SHIFT: u32 = 4;

/// One mapping's flags and kind. Async-signal-safe.
#[derive(Default)]
struct Vma(AtomicU32);

// SAFETY: it is one integer.
unsafe impl Payload for Vma {
    type Warm = ();
    type Cold = ();
}

impl Vma {
    fn begin(&self, kind: Kind, watched: bool) {
        self.0.store(((kind as u32) << KIND_SHIFT) | (u32::from(watched) * WATCHED), Release);
    }

    fn confirm(&self, hooked: bool) {
        self.0.fetch_or(CONFIRMED | (u32::from(hooked) * HOOKED), AcqRel);
    }

    fn is_stale(&self) -> bool {
        self.0.load(Acquire) & STALE != 0
    }

    /// Tells whether this call was the first.
    fn mark_stale(&self) -> bool {
        self.0.fetch_or(STALE, AcqRel) & STALE == 0
    }

    fn current(&self) -> Option<Known> {
        let word = self.0.load(Acquire);
        let kind = *Kind::ALL.get((word >> KIND_SHIFT) as usize)?;
        (word & (CONFIRMED | STALE) == CONFIRMED).then_some(Known {
            kind,
            watched: word & WATCHED != 0,
            hooked: word & HOOKED != 0,
        })
    }
}

pub(super) struct VmaCache {
    tree: Arc<Tree<Vma>>,
    /// Held for a whole query, system calls included. Hooks never take it.
    writer: Mutex<Writer<Vma>>,
    pub(super) recent: Recent,
}

/// Where an answer came from.
pub(super) enum Source {
    Query,
    /// A hook saw this mapping being made.
    Hook(Region),
}

impl VmaCache {
    pub(super) fn new() -> Self {
        let tree = Arc::new(Tree::new());
        Self { writer: Mutex::new(Writer::new(tree.clone())), tree, recent: Recent::default() }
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
            let (mapping, watched) = self.recent.lookup(pages)?;
            let known = Known { kind: Kind::Private, watched, hooked: true };
            useful(known).then_some((known, Source::Hook(mapping)))
        })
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

    /// Records `mapping`, which may be a part of the kernel's, and has `watch` watch it. Tells
    /// whether it has stayed as it was around `wanted`.
    ///
    /// Any part of the mapping may be unmapped at any moment. An unmap after the item is
    /// published and watched makes it stale, and one before that shows when the kernel is asked again.
    pub(super) fn insert(
        &self,
        (kernel, pages): (&impl Kernel, &PageMap),
        wanted: Region,
        mapping: Mapping,
        watch: Option<&dyn Fn() -> Result<(), Refusal>>,
    ) -> Result<bool, Refusal> {
        let mut writer = lock(&self.writer);
        self.invalidate(mapping.region);
        // SAFETY: items leave only as garbage.
        unsafe { writer.remove_garbage() };

        let Some(vma) =
            writer.insert(mapping.region, |vma| vma.begin(mapping.kind, watch.is_some()))
        else {
            return Err(Refusal::Other);
        };
        let done = watch.map_or(Ok(()), |watch| watch());
        let done = done.map(|()| {
            let unchanged =
                |now: Mapping| now.kind == mapping.kind && now.region.covers(mapping.region);
            kernel.mapping_at(wanted.addr()).is_some_and(unchanged) && !vma.is_stale()
        });
        if done == Ok(true) {
            // Whoever takes the fact away after this goes on to make the item stale.
            vma.confirm(pages.all(Fact::Hooked, mapping.region));
        } else {
            self.invalidate(mapping.region);
        }
        done
    }

    /// Gives back the memory of what is stale.
    pub(super) fn collect(&self) {
        // SAFETY: items leave only as garbage.
        unsafe { lock(&self.writer).remove_garbage() };
    }

    /// Forgets everything, and gives the memory back.
    pub(super) fn clear(&self) {
        let mut writer = lock(&self.writer);
        self.invalidate(Region::EVERYTHING);
        // SAFETY: items leave only as garbage, and this tree is searched only under read guards.
        unsafe {
            writer.remove_garbage();
            writer.free_memory();
        }
    }
}
