//! The writer's free items or nodes, kept by *slab* as in a kernel's allocator.
//!
//! An unprotected search may read one at any time, so their addresses are never given back. Their pages
//! are: an empty slab is *wiped*, and then reads as zeros, which is a vacant item or an empty node.

use std::ptr::NonNull;

use super::spare::{Linked, Stack};
use crate::sync::size;

/// The slabs that became empty last are not wiped, so that steady churn faults no page in.
const SPARED: usize = size(8, 1);

/// What a wipe takes from a value, and its slab puts back.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) slab: usize,
    pub(super) wipes: usize,
    /// The exposed address of what owns the tree.
    pub(super) owner: usize,
}

/// A pointer to an item or a node.
pub(super) trait Unit: Linked + 'static {
    /// What units are made in: a batch of items, or one node. All zeros is one.
    type Value;

    /// Labels `value`, and gives its units.
    ///
    /// # Safety
    /// It is a value of the writer's tree, of which no unit is in use.
    unsafe fn label(
        value: NonNull<Self::Value>,
        label: Label,
    ) -> impl DoubleEndedIterator<Item = Self>;

    /// # Safety
    /// The unit is in use.
    unsafe fn slab(self) -> usize;

    /// What the kernel does to a discarded page.
    ///
    /// # Safety
    /// No unit of its slab is in use.
    #[cfg(pincache_loom)]
    unsafe fn zero(self) {}
}

struct Slab<U: Unit> {
    values: NonNull<[U::Value]>,
    /// Empty, although there is room, in a slab that is new or wiped.
    free: Stack<U>,
    in_use: usize,
    wipes: usize,
}

pub(super) struct Slabs<U: Unit> {
    slabs: Vec<Slab<U>>,
    /// It has the capacity for all of them, so that giving a unit back needs no memory.
    with_room: Vec<usize>,
    /// The newest is first.
    spared: [Option<usize>; SPARED],
}

// SAFETY: the values belong to the tree, which the writer keeps alive.
unsafe impl<U: Unit + Send> Send for Slabs<U> {}

impl<U: Unit> Default for Slabs<U> {
    fn default() -> Self {
        Self { slabs: Vec::new(), with_room: Vec::new(), spared: [None; SPARED] }
    }
}

impl<U: Unit> Slabs<U> {
    pub(super) fn has_room(&self) -> bool {
        !self.with_room.is_empty()
    }

    /// `None` if there is no memory.
    ///
    /// # Safety
    /// `make` gives new values of the writer's tree, at least one.
    #[cold]
    pub(super) unsafe fn add(
        &mut self,
        make: impl FnOnce() -> Option<NonNull<[U::Value]>>,
    ) -> Option<()> {
        self.slabs.try_reserve(1).ok()?;
        self.with_room.try_reserve(self.slabs.len() + 1).ok()?;
        let values = make()?;
        self.with_room.push(self.slabs.len());
        self.slabs.push(Slab { values, free: Stack::default(), in_use: 0, wipes: 0 });
        Some(())
    }

    /// # Panics
    /// Unless there is room.
    #[inline]
    pub(super) fn take(&mut self, owner: usize) -> U {
        let index = *self.with_room.last().expect("there is room");
        let slab = &mut self.slabs[index];
        if slab.free.len() == 0 {
            slab.list_units(Label { slab: index, wipes: slab.wipes, owner });
        }
        slab.in_use += 1;
        if slab.free.len() == 1 {
            self.with_room.pop();
        }
        slab.free.pop().expect("a slab has units")
    }

    /// # Safety
    /// `unit` came from [`Self::take`], and no protected reader can reach it any more.
    #[inline]
    pub(super) unsafe fn give_back(&mut self, unit: U) {
        // SAFETY: the caller's promise.
        let index = unsafe { unit.slab() };
        let slab = &mut self.slabs[index];
        if slab.free.len() == 0 {
            self.with_room.push(index);
        }
        // SAFETY: as above.
        unsafe { slab.free.push(unit) };
        slab.in_use -= 1;
        if slab.in_use == 0 && !self.spared.contains(&Some(index)) {
            self.spared.rotate_right(1);
            if let Some(oldest) = self.spared[0].replace(index) {
                self.slabs[oldest].wipe_if_empty();
            }
        }
    }
}

impl<U: Unit> Slab<U> {
    #[cold]
    fn list_units(&mut self, label: Label) {
        for index in (0..self.values.len()).rev() {
            // SAFETY: the slab is new or wiped, so its units are in no chain and on no stack.
            unsafe {
                let value = self.values.cast::<U::Value>().add(index);
                U::label(value, label).rev().for_each(|unit| self.free.push(unit));
            }
        }
    }

    #[cold]
    fn wipe_if_empty(&mut self) {
        if self.in_use > 0 {
            return;
        }
        let _units = std::mem::take(&mut self.free);
        self.wipes += 1;
        // SAFETY: no unit is in use, and any of the pages may read as zeros.
        unsafe {
            #[cfg(pincache_loom)]
            _units.iter().for_each(|unit| unit.zero());
            #[cfg(not(pincache_loom))]
            crate::os::discard(crate::Region::new(
                self.values.addr().get(),
                self.values.len() * size_of::<U::Value>(),
            ));
        }
    }
}
