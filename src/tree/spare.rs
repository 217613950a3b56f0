//! Lists of the items and nodes that are not in the tree. They are linked through fields that only the
//! writer uses, so removing an item needs no memory.

use crate::sync::SharedCell;

pub(super) trait Linked: Copy {
    /// # Safety
    /// The tree lives for `'t`.
    unsafe fn link<'t>(self) -> &'t SharedCell<Option<Self>>;
}

pub(super) struct Stack<T> {
    top: Option<T>,
    /// It means nothing while the stack is empty.
    bottom: Option<T>,
    len: usize,
}

impl<T> Default for Stack<T> {
    fn default() -> Self {
        Self { top: None, bottom: None, len: 0 }
    }
}

impl<T: Linked + 'static> Stack<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// # Safety
    /// `value` is in no chain and on no stack, and this stack belongs to the writer of its tree.
    pub(super) unsafe fn push(&mut self, value: T) {
        self.take_from(&mut Self { top: Some(value), bottom: Some(value), len: 1 });
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let top = self.top?;
        // SAFETY: the link is this stack's, by the promise of `push`.
        self.top = unsafe { top.link().get() };
        self.len -= 1;
        Some(top)
    }

    #[cfg(pincache_loom)]
    pub(super) fn iter(&self) -> impl Iterator<Item = T> {
        // SAFETY: as in `pop`.
        std::iter::successors(self.top, |value| unsafe { value.link().get() })
    }

    /// Puts all of `other` on top.
    pub(super) fn take_from(&mut self, other: &mut Self) {
        let Self { top: Some(top), bottom: Some(bottom), len } = std::mem::take(other) else {
            return;
        };
        // SAFETY: as in `pop`.
        unsafe { bottom.link().set(self.top) };
        if self.top.replace(top).is_none() {
            self.bottom = Some(bottom);
        }
        self.len += len;
    }
}
