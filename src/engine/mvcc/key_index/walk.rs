//! Visiting the key index's slots in order.

use std::slice;

use smallvec::SmallVec;

use super::{Body, Children, Extent, KeyIndex, Node, Slot};
use crate::engine::mvcc::budget::meter;
use crate::engine::mvcc::history::Place;
use crate::engine::mvcc::sorted::warm;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Ascending,
    Descending,
}

impl Direction {
    pub(super) fn next<I: DoubleEndedIterator>(self, items: &mut I) -> Option<I::Item> {
        match self {
            Self::Ascending => items.next(),
            Self::Descending => items.next_back(),
        }
    }
}

pub struct Walk<'a, 'k> {
    leaf: slice::Iter<'a, Slot>,
    /// The children still to be visited at each level above the leaf.
    path: SmallVec<[(&'a [Node], Children<'k>); 4]>,
    cutoff: Place,
    direction: Direction,
    /// How many versions to load into the cache at a time, and how many of those are still ahead.
    stride: usize,
    warmed: usize,
}

impl KeyIndex {
    /// The extent's slots, less some of those that have been deletions since before `cutoff`.
    pub fn walk<'a, 'k>(&'a self, extent: Extent<'k>, cutoff: Place, direction: Direction) -> Walk<'a, 'k> {
        let mut walk = Walk { leaf: [].iter(), path: SmallVec::new(), cutoff, direction, stride: 0, warmed: 0 };
        walk.enter(&self.root, extent);
        walk
    }
}

impl<'a, 'k> Walk<'a, 'k> {
    /// For a caller that will read the versions of about `count` slots or more.
    pub fn reading(self, count: usize) -> Self {
        Self { stride: count, ..self }
    }

    fn enter(&mut self, node: &'a Node, extent: Extent<'k>) {
        match &node.body {
            _ if node.live == 0 && node.recounted < self.cutoff => {}
            Body::Leaf(slots) => self.leaf = slots.items()[extent.slots(slots)].iter(),
            Body::Branch(separators, children) => self.path.push((children, extent.children(separators))),
        }
    }

    /// Moves on until there is a slot, if there is any, and warms the next ones.
    fn advance(&mut self) -> Option<()> {
        while self.leaf.len() == 0 {
            let (children, within) = self.path.last_mut()?;
            match (*children, within.take_from(self.direction)) {
                (children, Some((at, extent))) => self.enter(&children[at], extent),
                (_, None) => drop(self.path.pop()),
            }
        }
        let (ahead, count) = (self.leaf.as_slice(), self.stride.min(self.leaf.len()));
        warm(if self.direction == Direction::Ascending { &ahead[..count] } else { &ahead[ahead.len() - count..] });
        self.warmed = if count == 0 { ahead.len() } else { count };
        Some(())
    }
}

impl<'a> Iterator for Walk<'a, '_> {
    type Item = &'a Slot;

    #[inline]
    fn next(&mut self) -> Option<&'a Slot> {
        if self.warmed == 0 {
            self.advance()?;
        }
        meter::touch();
        self.warmed -= 1;
        self.direction.next(&mut self.leaf)
    }
}
