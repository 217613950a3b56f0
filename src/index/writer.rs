//! The VMA tree's one writer: it links, unlinks and recycles.

use std::sync::PoisonError;
use std::{iter, mem, ptr};

use super::entry::{Batch, Key};
use super::state::Life;
use super::tree::{Arenas, DEPTH, Node, class_of, shift_of};
use super::walkers::Ended;
use super::{Entry, EntryRef, Tree};
use crate::sync::{AtomicPtr, Relaxed, Release, size};

/// Recycling costs a locked instruction, so it waits for this many entries.
const RECYCLE_AFTER: usize = size(32, 1);

/// Entries and nodes that are not in the tree. Nodes are empty, and listed by level.
#[derive(Default)]
pub(crate) struct Unlinked {
    entries: Vec<EntryRef>,
    nodes: [Vec<*const Node>; DEPTH],
}

impl Unlinked {
    fn take_from(&mut self, other: &mut Self) {
        self.entries.append(&mut other.entries);
        for (mine, theirs) in iter::zip(&mut self.nodes, &mut other.nodes) {
            mine.append(theirs);
        }
    }
}

/// Serves one tree, which every call must pass again, and sits under its user's lock.
pub(crate) struct TreeWriter {
    owner: *const (),
    len: usize,
    free: Unlinked,
    /// Unlinked, but a walk may still be on them.
    newer_limbo: Unlinked,
    older_limbo: Unlinked,
}

// SAFETY: the pointers lead to `Sync` types that outlive the writer's use.
unsafe impl Send for TreeWriter {}

impl TreeWriter {
    /// Every entry will carry `owner`.
    pub(crate) fn new(owner: *const ()) -> Self {
        Self {
            owner,
            len: 0,
            free: Unlinked::default(),
            newer_limbo: Unlinked::default(),
            older_limbo: Unlinked::default(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Links a new entry, pending and held by the caller.
    pub(crate) fn publish(&mut self, tree: &Tree, key: Key, life: Life) -> EntryRef {
        let entry = self.vacant_entry(tree);
        entry.begin(key, life);
        let (class, slot) = place_of(&entry);

        let mut parent: Option<&Node> = None;
        let mut link = &tree.roots[class];
        for level in (0..DEPTH).rev() {
            let node = Node::follow(link).unwrap_or_else(|| {
                let node = self.empty_node(tree, level);
                link.store(ptr::from_ref(node).cast_mut().cast(), Release);
                count_link(tree, class, parent, true);
                node
            });
            parent = Some(node);
            link = node.link(level, slot);
        }
        let head = EntryRef::follow(link);
        entry.links().previous_in_chain.set(None);
        // Release on both: a reader with an old pointer to `entry` can arrive at `head` this way.
        entry.links().next_in_chain.store(head.map_or(ptr::null_mut(), EntryRef::as_ptr), Release);
        link.store(entry.as_ptr(), Release);
        match head {
            Some(head) => head.links().previous_in_chain.set(Some(entry)),
            None => count_link(tree, class, parent, true),
        }
        self.len += 1;
        entry
    }

    /// Unlinks `entry`, and the nodes that this leaves empty.
    pub(crate) fn unlink(&mut self, tree: &Tree, entry: EntryRef) {
        let (class, slot) = place_of(&entry);
        let mut path: [Option<&Node>; DEPTH] = [None; DEPTH];
        let mut head = &tree.roots[class];
        for level in (0..DEPTH).rev() {
            let node = Node::follow(head).expect("a linked entry has a path");
            path[level] = Some(node);
            head = node.link(level, slot);
        }
        unchain(head, entry);
        self.newer_limbo.entries.push(entry);
        self.len -= 1;
        if !head.load(Relaxed).is_null() {
            return;
        }

        count_link(tree, class, path[0], false);
        for level in 0..DEPTH {
            let Some(node) = path[level].filter(|node| node.occupied.get() == 0) else {
                break;
            };
            let parent = path.get(level + 1).copied().flatten();
            let link = parent.map_or(&tree.roots[class], |parent| parent.link(level + 1, slot));
            link.store(ptr::null_mut(), Release);
            count_link(tree, class, parent, false);
            self.newer_limbo.nodes[level].push(node);
        }
    }

    /// Frees for reuse what no walk can reach any more, and tells whether it looked.
    ///
    /// If so, empty the GC stack before the next `publish`: an ended walk may have pushed one of
    /// these entries.
    #[must_use]
    pub(crate) fn recycle(&mut self, tree: &Tree) -> bool {
        if self.newer_limbo.entries.len() < RECYCLE_AFTER {
            return false;
        }
        match tree.walkers.advance() {
            Ended::All => {
                self.free.take_from(&mut self.older_limbo);
                self.free.take_from(&mut self.newer_limbo);
            }
            Ended::Older => {
                self.free.take_from(&mut self.older_limbo);
                mem::swap(&mut self.older_limbo, &mut self.newer_limbo);
            }
            Ended::Unknown => {}
        }
        true
    }

    fn vacant_entry(&mut self, tree: &Tree) -> EntryRef {
        loop {
            if let Some(entry) = self.free.entries.pop() {
                return entry;
            }
            self.add_batch(tree);
        }
    }

    #[cold]
    fn add_batch(&mut self, tree: &Tree) {
        let batch = memory(tree).batches.keep(Batch::vacant(self.owner));
        // SAFETY: the tree's arena owns the batch.
        self.free.entries.extend(unsafe { Batch::entries(batch) }.rev());
    }

    fn empty_node<'t>(&mut self, tree: &'t Tree, level: usize) -> &'t Node {
        let node = self.free.nodes[level]
            .pop()
            .unwrap_or_else(|| memory(tree).nodes.keep(Node::new()).as_ptr());
        // SAFETY: the tree's arena owns the node.
        unsafe { &*node }
    }
}

fn memory(tree: &Tree) -> std::sync::MutexGuard<'_, Arenas> {
    tree.memory.lock().unwrap_or_else(PoisonError::into_inner)
}

fn place_of(entry: &Entry) -> (usize, usize) {
    let region = entry.region();
    let class = class_of(region.len());
    (class, region.addr() >> shift_of(class))
}

/// Accounts for a link that was set or cleared in `node`, or in the root if there is no node.
fn count_link(tree: &Tree, class: usize, node: Option<&Node>, set: bool) {
    match node {
        Some(node) if set => node.occupied.set(node.occupied.get() + 1),
        Some(node) => node.occupied.set(node.occupied.get() - 1),
        None => tree.classes.store(tree.classes.load(Relaxed) ^ (1 << class), Release),
    }
}

/// Leaves the entry's own link alone, for a reader that is standing on it.
fn unchain(head: &AtomicPtr<()>, entry: EntryRef) {
    let before = entry.links().previous_in_chain.get();
    if let Some(after) = entry.next_in_chain() {
        after.links().previous_in_chain.set(before);
    }
    let link = before.as_ref().map_or(head, |before| &before.links().next_in_chain);
    link.store(entry.links().next_in_chain.load(Relaxed), Release);
}
