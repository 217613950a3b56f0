//! The items and nodes that have left the tree together, and wait to be recycled.

use std::iter;

use super::item::{ItemPtr, Payload};
use super::radix::{DEPTH, NodePtr};
use super::spare::Stack;

/// Nodes are empty, and listed by level.
pub(super) struct Unlinked<P> {
    pub(super) items: Stack<ItemPtr<P>>,
    pub(super) nodes: [Stack<NodePtr>; DEPTH],
}

impl<P> Default for Unlinked<P> {
    fn default() -> Self {
        Self { items: Stack::default(), nodes: Default::default() }
    }
}

impl<P: Payload> Unlinked<P> {
    pub(super) fn is_empty(&self) -> bool {
        self.items.len() == 0 && self.nodes.iter().all(|nodes| nodes.len() == 0)
    }

    pub(super) fn take_from(&mut self, other: &mut Self) {
        self.items.take_from(&mut other.items);
        for (mine, theirs) in iter::zip(&mut self.nodes, &mut other.nodes) {
            mine.take_from(theirs);
        }
    }
}
