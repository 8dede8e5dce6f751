//! Finding the key ranges that hold a key.
//!
//! Each range is filed under its stem, the prefix that all its keys share. A key is looked up once for each length of
//! stem in use, so ranges that are far from it cost nothing. The ranges of one stem are an interval tree: a treap by
//! start, in which each node knows the furthest end below it.

use std::collections::hash_map::Entry;
use std::ops::Bound;

use bytes::Bytes;
use foldhash::HashMap;

use crate::api::Span;

/// Longer stems are cut to this, which bounds the lookups for one key.
const STEM_BYTES_MAX: usize = 127;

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

fn stem(span: &Span) -> &[u8] {
    let Bound::Excluded(end) = span.end_bound() else { return &[] };
    let shared = span.key.iter().zip(end).take_while(|(start, end)| start == end).count();
    // From `ab..` up to `ac`, every key starts with `ab`.
    let one_more = matches!((&span.key[shared..], &end[shared..]), ([start, ..], [end]) if *start + 1 == *end);
    &span.key[..STEM_BYTES_MAX.min(shared + usize::from(one_more))]
}

/// Spans of more than one key, none of them empty, each under an id of its own.
pub struct Intervals {
    /// Only looked up in, so its random order never shows.
    by_stem: HashMap<Box<[u8]>, Tree>,
    /// How many spans have a stem of each length, and a bit for each length that any has.
    counts: [usize; STEM_BYTES_MAX + 1],
    lengths: u128,
}

impl Default for Intervals {
    fn default() -> Self {
        Self { by_stem: HashMap::default(), counts: [0; _], lengths: 0 }
    }
}

impl Intervals {
    /// A random `priority` keeps the trees shallow.
    pub fn insert(&mut self, span: &Span, id: usize, priority: u32) {
        let end = if span.end_bound() == Bound::Unbounded { End::Open } else { End::Before(span.end.clone()) };
        let node = Node { start: span.key.clone(), reach: end.clone(), end, id, priority, left: None, right: None };
        let stem = stem(span);
        self.counts[stem.len()] += 1;
        self.lengths |= 1 << stem.len();
        let tree = self.by_stem.entry(stem.into()).or_default();
        let (below, above) = split(tree.take(), node.rank());
        *tree = join(join(below, Some(Box::new(node))), above);
    }

    pub fn remove(&mut self, span: &Span, id: usize) {
        let stem = stem(span);
        self.counts[stem.len()] -= 1;
        if self.counts[stem.len()] == 0 {
            self.lengths &= !(1 << stem.len());
        }
        let Entry::Occupied(mut tree) = self.by_stem.entry(stem.into()) else { unreachable!("the span was inserted") };
        let (below, rest) = split(tree.get_mut().take(), (&span.key, id));
        match join(below, split(rest, (&span.key, id + 1)).1) {
            None => tree.remove(),
            left => tree.insert(left),
        };
    }

    /// Visits the id of each span that holds `key`, until `visit` returns something.
    pub fn find_map<B>(&self, key: &[u8], mut visit: impl FnMut(usize) -> Option<B>) -> Option<B> {
        let mut lengths = self.lengths;
        while lengths != 0 {
            let tree = self.by_stem.get(key.get(..lengths.trailing_zeros() as usize)?);
            if let Some(found) = tree.and_then(|tree| stab(tree, key, &mut visit)) {
                return Some(found);
            }
            lengths &= lengths - 1;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::testing::fixture::Generator;

    #[test]
    fn it_finds_the_spans_that_a_scan_finds() {
        let mut random = Generator::new(1, 200);
        let (mut intervals, mut spans) = (Intervals::default(), BTreeMap::new());
        for _ in 0..3000 {
            let (id, span) = (random.rng.usize(..300), random.span());
            if let Some(old) = spans.remove(&id) {
                intervals.remove(&old, id);
            } else if !span.is_single_key() && !span.is_empty() {
                intervals.insert(&span, id, random.rng.u32(..));
                spans.insert(id, span);
            }
            let (key, mut found) = (random.span().key, Vec::new());
            intervals.find_map(&key, |id| {
                found.push(id);
                None::<()>
            });
            found.sort_unstable();
            assert!(found.iter().eq(spans.iter().filter(|(_, span)| span.contains(&key)).map(|(id, _)| id)));
        }
        spans.iter().for_each(|(&id, span)| intervals.remove(span, id));
        assert!(intervals.by_stem.is_empty() && intervals.lengths == 0);
    }
}
