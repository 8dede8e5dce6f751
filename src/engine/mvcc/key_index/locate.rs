//! Finds many keys at once. Each step is taken for all of them before the next, so that their cache misses overlap.

use std::hint::black_box;

use smallvec::SmallVec;

use super::{Body, KeyIndex, Node, Slot};
use crate::engine::mvcc::sorted::{Probe, WARMED_KEYS, is_same_key};

/// The child or slot taken at each level, a byte each, with the root's lowest. It is only a guess: no key was read to
/// make it, and the tree may have changed since.
#[derive(Clone, Copy, Default)]
pub struct Path(u64);

pub type Located<'a> = SmallVec<[(Path, Option<&'a Slot>); WARMED_KEYS]>;

impl Node {
    #[inline]
    fn probe(&self, key: &[u8]) -> Probe<'_> {
        match &self.body {
            Body::Leaf(slots) => slots.probe(key),
            Body::Branch(separators, _) => separators.probe(key),
        }
    }
}

impl KeyIndex {
    /// For each key, the slot that it has if it has one, and the way there.
    pub fn locate<'a>(&'a self, keys: &[&[u8]]) -> Located<'a> {
        let mut located: Located<'_> = keys.iter().map(|_| (Path::default(), None)).collect();
        let mut nodes: SmallVec<[&Node; WARMED_KEYS]> = keys.iter().map(|_| &self.root).collect();
        let mut probes: SmallVec<[Probe<'_>; WARMED_KEYS]> = keys.iter().map(|key| self.root.probe(key)).collect();
        let (nodes, probes) = (nodes.as_mut_slice(), probes.as_mut_slice());
        for shift in (0..).step_by(8) {
            for stride in Probe::STRIDES {
                probes.iter_mut().for_each(|probe| probe.step(stride));
            }
            let mut has_reached_leaves = true;
            for (((node, probe), key), (path, slot)) in nodes.iter_mut().zip(&*probes).zip(keys).zip(&mut located) {
                let at = match &node.body {
                    Body::Leaf(slots) => {
                        let at = slots.guess(*probe, key);
                        *slot = slots.items().get(at);
                        at
                    }
                    Body::Branch(separators, children) => {
                        let at = separators.guess_count_through(*probe, key);
                        (*node, has_reached_leaves) = (&children[at], false);
                        at
                    }
                };
                path.0 |= (at as u64).unbounded_shl(shift);
            }
            if has_reached_leaves {
                break;
            }
            black_box(nodes.iter().fold(0, |sum, node| sum ^ node.width() as u64 ^ node.live));
            probes.iter_mut().zip(&*nodes).zip(keys).for_each(|((probe, node), key)| *probe = node.probe(key));
        }
        located
    }

    /// The slot of `key`, if the path leads to it and it is live. It must be left live, since no count is changed.
    #[inline]
    pub fn live_at(&mut self, Path(mut path): Path, key: &[u8]) -> Option<&mut Slot> {
        let mut node = &mut self.root;
        loop {
            let at = usize::from(path as u8);
            match &mut node.body {
                Body::Branch(_, children) => (node, path) = (children.get_mut(at)?, path >> 8),
                Body::Leaf(slots) => {
                    return slots
                        .items_mut()
                        .get_mut(at)
                        .filter(|slot| slot.is_live() && is_same_key(slot.kv.key(), key));
                }
            }
        }
    }
}
