//! The tree's one writer: it links items, unlinks them, and recycles them after a grace period.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::{iter, mem, ptr};

use super::gc::Backlog;
use super::item::{Batch, Candidate, ItemPtr, ItemRef, Payload};
use super::limbo::Unlinked;
use super::radix::{Arenas, DEPTH, Node, NodePtr, REUSES_PER_ERA, Tree, class_of, shift_of};
use super::readers::{Drained, GracePeriod};
use super::slabs::Slabs;
use super::view::View;
use crate::Region;
use crate::sync::{AtomicPtr, Relaxed, Release, size};

/// Looking for a grace period costs a locked instruction, so it waits for this many items.
const RECYCLE_AFTER: usize = size(32, 1);
/// The most items, and nodes of a level, that one call of `recycle` frees.
const RECYCLED_AT_ONCE: usize = 64;

/// The right to change the tree inside an `O`, which must always give the same tree. Its user keeps
/// it under a lock.
pub(crate) struct Writer<P: Payload, O = Tree<P>> {
    owner: Arc<O>,
    len: usize,
    insertions: usize,
    free_items: Slabs<ItemPtr<P>>,
    /// By level.
    free_nodes: [Slabs<NodePtr>; DEPTH],
    /// Unlinked since the readers' counts last swapped roles, and before that.
    newer_limbo: Unlinked<P>,
    older_limbo: Unlinked<P>,
    /// Their grace period has passed.
    unreachable: Unlinked<P>,
    backlog: Backlog<P>,
}

impl<P: Payload, O: AsRef<Tree<P>>> Writer<P, O> {
    /// # Panics
    /// If the tree has had a writer before.
    pub(crate) fn new(owner: Arc<O>) -> Self {
        assert!(!mem::replace(&mut arenas((*owner).as_ref()).have_writer, true));
        Self {
            owner,
            len: 0,
            insertions: 0,
            free_items: Slabs::default(),
            free_nodes: Default::default(),
            newer_limbo: Unlinked::default(),
            older_limbo: Unlinked::default(),
            unreachable: Unlinked::default(),
            backlog: Backlog::default(),
        }
    }

    pub(crate) fn owner(&self) -> &Arc<O> {
        &self.owner
    }

    fn tree(&self) -> &Tree<P> {
        (*self.owner).as_ref()
    }

    pub(crate) fn view(&self) -> View<'_, P> {
        // SAFETY: recycling needs `&mut self`.
        unsafe { View::new(self.tree()) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// If true, each reader has either left or will see all that has been inserted.
    pub(crate) fn has_no_readers(&self) -> bool {
        self.tree().readers.are_absent()
    }

    /// As [`Self::has_no_readers`], for what was inserted before `drained` was made. Asked again and
    /// again, it comes true even if readers never cease.
    pub(crate) fn has_no_old_readers(&mut self, drained: &mut Drained) -> bool {
        let have_left = self.tree().readers.have_drained(drained);
        if !have_left {
            self.pass_grace_period();
        }
        have_left
    }

    /// The item that [`Self::pop_garbage`] would give, after a look at the GC stack.
    #[inline]
    pub(crate) fn peek_garbage(&mut self) -> Option<ItemRef<'_, P>> {
        self.backlog.refill(&(*self.owner).as_ref().gc);
        // SAFETY: a listed item is not recycled.
        self.backlog.first().map(|item| unsafe { item.as_ref() })
    }

    /// One of the items that readers had discarded by the last [`Self::peek_garbage`] that found none
    /// left. It may have been removed already.
    pub(crate) fn pop_garbage(&mut self) -> Option<ItemRef<'_, P>> {
        // SAFETY: an overdue item is on no other list, and recycling it needs `&mut self`.
        unsafe {
            let (item, is_overdue) = self.backlog.pop()?;
            if is_overdue {
                self.unreachable.items.push(item);
            }
            Some(item.as_ref())
        }
    }

    /// Whether every item that this thread has seen marked as garbage has reached the GC stack.
    pub(crate) fn garbage_is_complete(&self) -> bool {
        self.tree().gc.is_complete()
    }

    /// Links an item for `region`, once `init` has filled its payload in. `None` if there is no memory.
    ///
    /// # Panics
    /// If `region` is empty or longer than [`MAX_LEN`](super::MAX_LEN).
    pub(crate) fn insert(
        &mut self,
        region: Region,
        init: impl FnOnce(ItemRef<'_, P>),
    ) -> Option<ItemRef<'_, P>> {
        let (class, slot) = place_of(region);
        self.stock_up()?;
        let owner = Arc::as_ptr(&self.owner).expose_provenance();
        // SAFETY: it is this tree's, and only a later call can recycle it.
        let item = unsafe { self.free_items.take(owner).as_ref() };
        self.insertions += 1;
        let was_wiped = item.region().is_empty() && item.wipes() > 0;
        if self.insertions.is_multiple_of(REUSES_PER_ERA) || was_wiped {
            self.tree().era.store(self.insertions as u64, Release);
        }
        // SAFETY: it is vacant.
        unsafe { item.set_region(region) };
        init(item);

        let tree = (*self.owner).as_ref();
        let mut parent: Option<&Node> = None;
        let mut link = tree.root(class);
        // SAFETY: the path leads from a root to a leaf, and this is the writer.
        unsafe {
            for level in (0..DEPTH).rev() {
                let node = Node::follow(link).unwrap_or_else(|| {
                    let NodePtr(node) = self.free_nodes[level].take(owner);
                    link.store(node.as_ptr().cast(), Release);
                    count_link(tree, class, parent, true);
                    node.as_ref()
                });
                parent = Some(node);
                link = node.link(level, slot);
            }
            if chain(link, *item) {
                count_link(tree, class, parent, true);
            }
        }
        self.len += 1;
        Some(item)
    }

    /// Unlinks `item`, and the nodes that this leaves empty.
    ///
    /// # Safety
    /// `item` is in this tree. From now on it is used only through read guards and the writer.
    pub(crate) unsafe fn remove(&mut self, item: ItemPtr<P>) {
        let tree = (*self.owner).as_ref();
        self.len -= 1;
        // SAFETY: the caller's promise. The path leads from a root to a leaf, and this is the writer.
        unsafe {
            let (class, slot) = place_of(item.candidate().region());
            let mut path: [Option<&Node>; DEPTH] = [None; DEPTH];
            let mut head = tree.root(class);
            for level in (0..DEPTH).rev() {
                let node = Node::follow(head).expect("a linked item has a path");
                path[level] = Some(node);
                head = node.link(level, slot);
            }
            let was_last = unchain(head, item.candidate());
            self.newer_limbo.items.push(item);
            if !was_last {
                return;
            }
            count_link(tree, class, path[0], false);
            for level in 0..DEPTH {
                let Some(node) = path[level].filter(|node| node.occupied.get() == 0) else {
                    break;
                };
                let parent = path.get(level + 1).copied().flatten();
                let link = parent.map_or(tree.root(class), |parent| parent.link(level + 1, slot));
                link.store(ptr::null_mut(), Release);
                count_link(tree, class, parent, false);
                self.newer_limbo.nodes[level].push(NodePtr(node.into()));
            }
        }
    }

    /// Frees for reuse some of what no reader can reach any more. Tells whether there is more of that.
    #[inline]
    pub(crate) fn recycle(&mut self) -> bool {
        if self.newer_limbo.items.len() >= RECYCLE_AFTER {
            self.pass_grace_period();
        }
        !self.unreachable.is_empty() && self.free_some()
    }

    fn pass_grace_period(&mut self) {
        match self.tree().readers.advance() {
            GracePeriod::Complete => self.older_limbo.take_from(&mut self.newer_limbo),
            GracePeriod::Advanced => {}
            GracePeriod::Pending => return,
        }
        self.unreachable.take_from(&mut self.older_limbo);
        mem::swap(&mut self.older_limbo, &mut self.newer_limbo);
    }

    fn free_some(&mut self) -> bool {
        let Unlinked { items, nodes } = &mut self.unreachable;
        // SAFETY: they are this tree's, and were removed a grace period ago.
        unsafe {
            for item in iter::from_fn(|| items.pop()).take(RECYCLED_AT_ONCE) {
                if !Backlog::keeps(item) {
                    P::clear(item.candidate().cold());
                    self.free_items.give_back(item);
                }
            }
            for (nodes, free) in iter::zip(nodes, &mut self.free_nodes) {
                let some = iter::from_fn(|| nodes.pop()).take(RECYCLED_AT_ONCE);
                some.for_each(|node| free.give_back(node));
            }
        }
        !self.unreachable.is_empty()
    }

    /// Removes what readers have discarded.
    ///
    /// # Safety
    /// Nothing else removes this tree's items, and they are used only through read guards and the writer.
    pub(crate) unsafe fn remove_garbage(&mut self) {
        self.peek_garbage();
        while let Some(item) = self.pop_garbage().map(|item| item.ptr()) {
            // SAFETY: an item is discarded once, and the caller's promise.
            unsafe { self.remove(item) };
        }
        while self.recycle() {}
    }

    /// Frees all of an empty tree's memory, unless a reader is at work.
    ///
    /// # Safety
    /// The tree is never searched without protection.
    pub(crate) unsafe fn free_memory(&mut self) {
        if self.is_empty() && self.has_no_readers() && self.peek_garbage().is_none() {
            [self.newer_limbo, self.older_limbo, self.unreachable] = Default::default();
            (self.free_items, self.free_nodes) = Default::default();
            let mut arenas = arenas(self.tree());
            (arenas.batches, arenas.nodes) = Default::default();
        }
    }

    /// Makes sure of an item and of a node for each level, so that an insertion cannot fail half way.
    fn stock_up(&mut self) -> Option<()> {
        let tree = (*self.owner).as_ref();
        // SAFETY: each `init` makes a whole value, in this tree's arena.
        unsafe {
            if !self.free_items.has_room() {
                self.free_items.add(|| arenas(tree).batches.make(Batch::<P>::init))?;
            }
            for (level, free) in self.free_nodes.iter_mut().enumerate() {
                if !free.has_room() {
                    free.add(|| arenas(tree).nodes[level].make(Node::init))?;
                }
            }
        }
        Some(())
    }
}

fn arenas<P: Payload>(tree: &Tree<P>) -> MutexGuard<'_, Arenas<P>> {
    tree.memory.lock().unwrap_or_else(PoisonError::into_inner)
}

fn place_of(region: Region) -> (usize, usize) {
    let class = class_of(region.len());
    (class, region.addr() >> shift_of(class))
}

/// Accounts for a link that was set or cleared in `node`, or in the root if there is no node.
///
/// # Safety
/// The caller is the writer.
unsafe fn count_link<P: Payload>(tree: &Tree<P>, class: usize, node: Option<&Node>, set: bool) {
    let Some(Node { occupied, .. }) = node else {
        return tree.note_classes(tree.classes.load(Relaxed) ^ (1 << class), class);
    };
    // SAFETY: the count belongs to the writer.
    unsafe { occupied.set(if set { occupied.get() + 1 } else { occupied.get() - 1 }) };
}

/// Puts `item` first in the chain at `head`, and tells whether that was empty.
///
/// # Safety
/// The caller is the writer, and `head` is a link of a leaf.
unsafe fn chain<P: Payload>(head: &AtomicPtr<()>, item: Candidate<'_, P>) -> bool {
    let first = head.load(Relaxed);
    // Release on both: a reader with an old pointer to `item` can arrive at `first` this way.
    item.links().next_in_chain.store(first, Release);
    head.store(item.ptr().as_raw().as_ptr(), Release);
    // SAFETY: the backward links belong to the writer, and `first` is null or an item.
    unsafe {
        item.links().previous_in_chain.set(None);
        if let Some(first) = ItemPtr::<P>::from_raw(first) {
            first.candidate().links().previous_in_chain.set(Some(item.ptr()));
        }
    }
    first.is_null()
}

/// Takes `item` out of the chain at `head`, and tells whether that is now empty. The item keeps its
/// own link, for a reader that is standing on it.
///
/// # Safety
/// The caller is the writer, and `item` is in that chain.
unsafe fn unchain<P: Payload>(head: &AtomicPtr<()>, item: Candidate<'_, P>) -> bool {
    let next = item.links().next_in_chain.load(Relaxed);
    // SAFETY: the backward links belong to the writer, and both neighbours are items.
    unsafe {
        let before = item.links().previous_in_chain.get();
        if let Some(after) = ItemPtr::<P>::from_raw(next) {
            after.candidate().links().previous_in_chain.set(before);
        }
        let link = before.map_or(head, |before| &before.candidate().links().next_in_chain);
        link.store(next, Release);
        before.is_none() && next.is_null()
    }
}
