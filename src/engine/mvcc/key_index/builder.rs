//! Building the key index bottom up, with no search.

use super::{KeyIndex, Node, Separator, Slot, WIDTH_PACKED, separator};
use crate::engine::mvcc::sorted::Keyed;

/// Builds an index from slots that arrive in key order.
#[derive(Default)]
pub struct Builder {
    /// Each full leaf, with the separator after it.
    leaves: Vec<(Node, Separator)>,
    open: Vec<Slot>,
    slots: u64,
}

impl Builder {
    pub fn last_key(&self) -> Option<&[u8]> {
        self.open.last().map(Slot::key)
    }

    /// The slot's key must be above [`Builder::last_key`].
    pub fn push(&mut self, slot: Slot) {
        if self.open.len() == WIDTH_PACKED {
            let full = std::mem::replace(&mut self.open, Vec::with_capacity(WIDTH_PACKED));
            let after = separator(full[WIDTH_PACKED - 1].key(), slot.key());
            self.leaves.push((Node::leaf(full), after));
        }
        self.open.push(slot);
        self.slots += 1;
    }

    pub fn finish(self) -> KeyIndex {
        let mut level = self.leaves;
        level.push((Node::leaf(self.open), Separator::default()));
        while level.len() > 1 {
            let parents = level.len().div_ceil(WIDTH_PACKED);
            let mut rest = level.into_iter();
            let parent = |left: usize| {
                let width = rest.len().div_ceil(left);
                let (children, mut separators): (Vec<_>, Vec<_>) = rest.by_ref().take(width).unzip();
                let after = separators.pop().expect("every parent gets children");
                (Node::branch(separators, children), after)
            };
            level = (1..=parents).rev().map(parent).collect();
        }
        KeyIndex { root: level.remove(0).0, slots: self.slots, ..KeyIndex::default() }
    }
}
