//! Holds each node's state against the history.

use super::Cluster;
use crate::api::{KeyValue, Revision};
use crate::engine::mvcc::{Partition, Replica};
use crate::engine::types::{Position, ShardSet};

pub(super) fn inspect_all(node: &impl Replica, mut visit: impl FnMut(&Partition)) {
    ShardSet::all(node.shard_count()).iter().for_each(|shard| node.inspect(shard, &mut visit));
}

/// The oldest revision whose changes every shard still holds.
pub(super) fn oldest_held(node: &impl Replica) -> Revision {
    let mut oldest = Revision::FIRST;
    inspect_all(node, |partition| oldest = oldest.max(partition.discarded()));
    oldest
}

pub(super) fn changes(node: &impl Replica, from: Revision, to: Revision) -> Vec<KeyValue> {
    let mut changes = Vec::new();
    inspect_all(node, |partition| {
        let held = partition.changes(from, 0).map(|changed| changed.kv());
        changes.extend(held.take_while(|kv| kv.mod_revision() <= to).cloned());
    });
    changes.sort_by(|left, right| {
        (left.mod_revision(), left.sub_revision(), left.key()).cmp(&(
            right.mod_revision(),
            right.sub_revision(),
            right.key(),
        ))
    });
    changes
}

impl Cluster {
    /// What the node exposes, if it runs and serves.
    pub fn exposed(&self, place: usize) -> Option<Position> {
        self.node(place)?.served()
    }

    /// Checks what the node has exposed since the last look. It runs before the node's answers are taken.
    pub(super) fn observe(&mut self, place: usize) {
        let process = self.machines[place].process.as_mut().expect("the process runs");
        let (node, checked) = (&*process.node, process.checked);
        let Some(position) = node.served().filter(|&position| Some(position) != checked) else { return };
        assert!(Some(position) > checked, "node {place} went back from {checked:?} to {position:?}");
        assert!(position >= process.floor, "node {place} serves {position:?}, which is from before its start");
        let from = oldest_held(node).max(checked.map_or(Revision::FIRST, |checked| checked.revision.next()));
        let changes = changes(node, from, position.revision);
        let before = (position > self.history.position()).then(|| self.history.meta().clone());
        self.history.observe(self.now + self.jumped, position, node.meta(), from, changes);
        process.checked = Some(position);
        before.inspect(|before| self.check_safeguards(before));
    }

    /// Whether the node exposes the whole history, and holds nothing beyond it.
    pub fn has_caught_up(&self, place: usize) -> bool {
        let mut newest = Revision::FIRST;
        if let Some(node) = self.node(place) {
            inspect_all(&**node, |partition| newest = newest.max(partition.last_revision()));
        }
        self.exposed(place) == Some(self.history.position()) && newest <= self.history.revision()
    }

    /// Checks all that a node holds, which a snapshot may have replaced. It must have caught up.
    pub fn verify_replica(&self, place: usize) {
        let (node, revision) = (&**self.node(place).expect("the node runs"), self.history.revision());
        let from = oldest_held(node);
        assert!(from <= self.history.meta().compacted.max(Revision::FIRST), "node {place} discarded too much");
        let expected: Vec<_> = self.history.events(from, revision).iter().map(|event| event.kv.clone()).collect();
        assert_eq!(changes(node, from, revision), expected, "the history of node {place} differs");

        assert_holds_exactly(node, revision, self.history.live().collect());
    }
}

pub(super) fn assert_holds_exactly(node: &impl Replica, revision: Revision, mut keys: Vec<&KeyValue>) {
    let (expected_count, mut count) = (keys.len() as u64, 0);
    inspect_all(node, |partition| {
        count += partition.key_count();
        keys.retain(|&kv| partition.get(kv.key(), revision) != Some(kv));
    });
    assert_eq!((keys, count), (Vec::new(), expected_count), "keys are missing or left over");
}
