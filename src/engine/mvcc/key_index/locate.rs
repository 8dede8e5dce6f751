//! Finds many keys at once, ahead of their use. Each step is taken for all of them before the next, so that their cache
//! misses overlap. The way to each is remembered, so that its use needs no second search.

use std::cell::Cell;

use smallvec::SmallVec;

use super::{Body, KeyIndex, Node, Slot};
use crate::engine::mvcc::sorted::{WARMED_KEYS, is_same_key};
use crate::prefetch::prefetch;

/// Several times the keys of a run, so that few of those push each other out.
const PATHS_KEPT: usize = 2048;
/// The bits of a key's hash that are kept with its path.
const TAG: u64 = 0xffff << 48;

/// For keys that were located lately: the child or slot taken at each level, a byte each, with the root's lowest. A path
/// is only a guess. No key was read to make it, and the tree may have changed since.
pub(super) struct Paths(Box<[Cell<u64>; PATHS_KEPT]>);

impl Default for Paths {
    fn default() -> Self {
        Self(Box::new([const { Cell::new(0) }; PATHS_KEPT]))
    }
}

impl Paths {
    #[inline]
    fn cell_and_tag(&self, key: &[u8]) -> (&Cell<u64>, u64) {
        // The low bits of the hash choose the shard.
        let hash = xxhash_rust::xxh3::xxh3_64(key);
        (&self.0[(hash >> 32) as usize % PATHS_KEPT], hash & TAG)
    }

    #[inline]
    fn keep(&self, key: &[u8], path: u64) {
        let (cell, tag) = self.cell_and_tag(key);
        cell.set(tag | path & !TAG);
    }

    #[inline]
    fn recall(&self, key: &[u8]) -> Option<impl Iterator<Item = usize> + use<>> {
        let (cell, tag) = self.cell_and_tag(key);
        (cell.get() & TAG == tag).then(|| cell.get().to_le_bytes().into_iter().map(usize::from))
    }
}

impl Node {
    #[inline]
    fn prefetch_heads(&self) {
        match &self.body {
            Body::Leaf(slots) => slots.prefetch_heads(),
            Body::Branch(separators, _) => separators.prefetch_heads(),
        }
    }
}

impl KeyIndex {
    /// Starts loading the keys' newest versions, each with `value_bytes` of its value.
    pub fn locate(&self, keys: &[&[u8]], value_bytes: usize) {
        let mut ways = SmallVec::<[(&Node, u64); WARMED_KEYS]>::from_elem((&self.root, 0), keys.len());
        let mut shift = 0;
        while ways.first().is_some_and(|(node, _)| matches!(node.body, Body::Branch(..))) {
            for ((node, path), key) in ways.iter_mut().zip(keys) {
                let Body::Branch(separators, children) = &node.body else { unreachable!("leaves are at one depth") };
                let at = separators.guess_count_through(key);
                (*node, *path) = (&children[at], *path | (at as u64).unbounded_shl(shift));
                prefetch(*node);
            }
            ways.iter().for_each(|(node, _)| node.prefetch_heads());
            shift += 8;
        }
        let mut found = SmallVec::<[Option<&Slot>; WARMED_KEYS]>::from_elem(None, keys.len());
        for (((node, path), key), found) in ways.iter().zip(keys).zip(&mut found) {
            let Body::Leaf(slots) = &node.body else { unreachable!("leaves are at one depth") };
            let at = slots.guess(key);
            *found = slots.items().get(at).inspect(|slot| prefetch(*slot));
            self.paths.keep(key, path | (at as u64).unbounded_shl(shift));
        }
        for (slot, key) in found.iter().zip(keys) {
            slot.inspect(|slot| slot.kv.prefetch(key.len() + value_bytes));
        }
    }

    /// The slot of `key`, if the way to it is remembered.
    #[inline]
    pub(super) fn located(&self, key: &[u8]) -> Option<&Slot> {
        let mut node = &self.root;
        for at in self.paths.recall(key)? {
            match &node.body {
                Body::Branch(_, children) => node = children.get(at)?,
                Body::Leaf(slots) => return slots.items().get(at).filter(|slot| is_same_key(slot.kv.key(), key)),
            }
        }
        None
    }

    /// The same, if the key is live. It must be left live, since no count is changed.
    #[inline]
    pub fn located_live(&mut self, key: &[u8]) -> Option<&mut Slot> {
        let mut node = &mut self.root;
        for at in self.paths.recall(key)? {
            match &mut node.body {
                Body::Branch(_, children) => node = children.get_mut(at)?,
                Body::Leaf(slots) => {
                    let slot = slots.items_mut().get_mut(at);
                    return slot.filter(|slot| slot.is_live() && is_same_key(slot.kv.key(), key));
                }
            }
        }
        None
    }
}
