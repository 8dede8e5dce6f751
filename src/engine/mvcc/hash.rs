//! A hash of the store's contents, for comparing replicas.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::key_index::{Direction, Extent};
use super::{Budget, Partition};
use crate::api::{KeyValue, Revision, Stamp};

/// Sums a hash of each key as it was at `compacted` and of each later change up to `revision`. The shards' sums,
/// added with wrapping, are the same whatever the shard count and however far discarding has got below `compacted`.
pub struct Hasher {
    revision: Revision,
    compacted: Revision,
    sum: u64,
    /// The first key not hashed, until all are.
    next_key: Option<Vec<u8>>,
    hashed_changes: u64,
}

fn hash(kv: &KeyValue) -> u64 {
    let Stamp { create_revision, mod_revision, version, lease } = kv.stamp();
    let numbers = [create_revision.0, mod_revision.0, version, lease.0].map(i64::to_le_bytes);
    [numbers.as_flattened(), kv.key(), kv.value()].into_iter().fold(0, |seed, part| xxh3_64_with_seed(part, seed))
}

impl Hasher {
    pub fn new(revision: Revision, compacted: Revision) -> Self {
        Self { revision, compacted, sum: 0, next_key: Some(Vec::new()), hashed_changes: 0 }
    }

    /// Returns the partition's sum once it is complete.
    pub fn step(&mut self, partition: &Partition, budget: &mut Budget) -> Option<u64> {
        if let Some(start) = self.next_key.take() {
            let rest = Extent { start: Some(&start), end: None };
            for (key, kv) in partition.view(self.compacted).entries(rest, Direction::Ascending, budget.keys_left()) {
                if budget.is_spent() {
                    self.next_key = Some(key.to_vec());
                    return None;
                }
                self.add(kv, budget);
            }
        }
        for changed in partition.changes(self.compacted.next(), self.hashed_changes) {
            if changed.kv().mod_revision() > self.revision {
                break;
            }
            if budget.is_spent() {
                return None;
            }
            self.add(Some(changed.kv()), budget);
            self.hashed_changes += 1;
        }
        Some(self.sum)
    }

    fn add(&mut self, kv: Option<&KeyValue>, budget: &mut Budget) {
        self.sum = self.sum.wrapping_add(kv.map_or(0, hash));
        budget.spend(1, kv.map_or(0, |kv| kv.key().len() + kv.value().len()));
    }
}
