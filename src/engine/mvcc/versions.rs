//! A partition as a plain list of versions, which is how backups and etcd's files hold a store.

use super::Partition;
use super::key_index::{Direction, Extent};
use crate::api::{Error, KeyValue, Revision};

/// What visiting a key costs of a step's bytes, whether or not it is listed.
const VISIT_BYTES: usize = 64;

impl Partition {
    /// Adds a version, or a deletion, exactly as it is stamped. Calls come in the order that watchers see.
    pub fn adopt(&mut self, kv: &KeyValue) {
        assert!(self.last_revision() <= kv.mod_revision(), "a partition's revisions never fall");
        self.store(kv.key(), |_| kv.clone());
    }
}

/// Lists the older versions that were live at `compacted`, then every change from `compacted` up to `revision`.
///
/// It keeps its place by key and by count, so between steps the partition may discard up to `compacted`, or be
/// replaced by a later snapshot of itself.
pub struct Versions {
    revision: Revision,
    compacted: Revision,
    /// The first key not visited, until all are.
    next_key: Option<Vec<u8>>,
    listed_changes: u64,
}

impl Versions {
    pub fn new(revision: Revision, compacted: Revision) -> Self {
        Self { revision, compacted, next_key: (compacted > Revision::FIRST).then(Vec::new), listed_changes: 0 }
    }

    /// Appends about `bytes_max` of versions, or one more. True once all are listed.
    pub fn step(&mut self, partition: &Partition, bytes_max: usize, listed: &mut Vec<KeyValue>) -> Result<bool, Error> {
        if partition.discarded > self.compacted {
            return Err(Error::Compacted);
        }
        let mut bytes = 0;
        let mut visit = |kv: Option<&KeyValue>| {
            let has_room = bytes <= bytes_max;
            bytes += VISIT_BYTES + kv.map_or(0, |kv| kv.key().len() + kv.value().len());
            listed.extend(kv.filter(|_| has_room).cloned());
            has_room
        };
        if let Some(start) = self.next_key.take() {
            let rest = Extent { start: Some(&start), end: None };
            for (key, kv) in partition.view(self.compacted).entries(rest, Direction::Ascending, bytes_max / VISIT_BYTES)
            {
                if !visit(kv.filter(|kv| kv.mod_revision() < self.compacted)) {
                    self.next_key = Some(key.to_vec());
                    return Ok(false);
                }
            }
        }
        let changes = partition.changes(self.compacted, self.listed_changes).map(|changed| changed.kv());
        for kv in changes.take_while(|kv| kv.mod_revision() <= self.revision) {
            if !visit(Some(kv)) {
                return Ok(false);
            }
            self.listed_changes += 1;
        }
        Ok(true)
    }
}
