//! An interval tree of key ranges: a treap by start, in which each node knows the furthest end below it.

use bytes::Bytes;

use crate::api::Span;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum End {
    Before(Bytes),
    Open,
}

impl End {
    fn is_above(&self, key: &[u8]) -> bool {
        match self {
            Self::Before(end) => key < &**end,
            Self::Open => true,
        }
    }
}

type Tree = Option<Box<Node>>;

struct Node {
    start: Bytes,
    end: End,
    /// The greatest end in this subtree.
    reach: End,
    id: usize,
    priority: u32,
    left: Tree,
    right: Tree,
}

impl Node {
    fn rank(&self) -> (&[u8], usize) {
        (&self.start, self.id)
    }

    fn with_fresh_reach(mut self: Box<Self>) -> Tree {
        let below = [&self.left, &self.right].into_iter().flatten().map(|child| &child.reach);
        let reach = below.fold(&self.end, Ord::max);
        if *reach != self.reach {
            self.reach = reach.clone();
        }
        Some(self)
    }
}

/// The nodes below `rank`, and the others.
fn split(tree: Tree, rank: (&[u8], usize)) -> (Tree, Tree) {
    let Some(mut node) = tree else { return (None, None) };
    if node.rank() < rank {
        let (below, rest) = split(node.right.take(), rank);
        node.right = below;
        (node.with_fresh_reach(), rest)
    } else {
        let (below, rest) = split(node.left.take(), rank);
        node.left = rest;
        (below, node.with_fresh_reach())
    }
}

/// Every node of `low` must rank below every node of `high`.
fn join(low: Tree, high: Tree) -> Tree {
    match (low, high) {
        (None, only) | (only, None) => only,
        (Some(mut low), Some(high)) if low.priority > high.priority => {
            low.right = join(low.right.take(), Some(high));
            low.with_fresh_reach()
        }
        (low, Some(mut high)) => {
            high.left = join(low, high.left.take());
            high.with_fresh_reach()
        }
    }
}

fn stab<B>(mut tree: &Tree, key: &[u8], visit: &mut impl FnMut(usize) -> Option<B>) -> Option<B> {
    while let Some(node) = tree.as_ref().filter(|node| node.reach.is_above(key)) {
        if key < &*node.start {
            tree = &node.left;
            continue;
        }
        let found = stab(&node.left, key, visit).or_else(|| node.end.is_above(key).then(|| visit(node.id))?);
        if found.is_some() {
            return found;
        }
        tree = &node.right;
    }
    None
}

/// Spans of more than one key, each under an id of its own.
#[derive(Default)]
pub struct Intervals {
    root: Tree,
}

impl Intervals {
    /// A random `priority` keeps the tree shallow.
    pub fn insert(&mut self, span: &Span, id: usize, priority: u32) {
        let end =
            if span.end_bound() == std::ops::Bound::Unbounded { End::Open } else { End::Before(span.end.clone()) };
        let node = Node { start: span.key.clone(), reach: end.clone(), end, id, priority, left: None, right: None };
        let (below, above) = split(self.root.take(), node.rank());
        self.root = join(join(below, Some(Box::new(node))), above);
    }

    pub fn remove(&mut self, span: &Span, id: usize) {
        let (below, rest) = split(self.root.take(), (&span.key, id));
        self.root = join(below, split(rest, (&span.key, id + 1)).1);
    }

    /// Visits the id of each span that holds `key`, until `visit` returns something.
    pub fn find_map<B>(&self, key: &[u8], mut visit: impl FnMut(usize) -> Option<B>) -> Option<B> {
        stab(&self.root, key, &mut visit)
    }
}
