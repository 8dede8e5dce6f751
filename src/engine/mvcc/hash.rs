//! A hash of the store's contents, for comparing replicas.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Partition;
use super::key_index::{Direction, Extent};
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

/// A unit of budget is a key, or this many bytes of a value.
const BYTES_PER_UNIT: usize = 1024;

impl Hasher {
    pub fn new(revision: Revision, compacted: Revision) -> Self {
        Self { revision, compacted, sum: 0, next_key: Some(Vec::new()), hashed_changes: 0 }
    }

    /// Hashes about `budget` small keys, and returns the partition's sum once it is complete.
    pub fn step(&mut self, partition: &Partition, budget: usize) -> Option<u64> {
        let mut budget = budget.max(1);
        if let Some(start) = self.next_key.take() {
            let rest = Extent { start: Some(&start), end: None };
            for (key, kv) in partition.view(self.compacted).entries(rest, Direction::Ascending, budget) {
                if budget == 0 {
                    self.next_key = Some(key.to_vec());
                    return None;
                }
                self.add(kv, &mut budget);
            }
        }
        for changed in partition.changes(self.compacted.next(), self.hashed_changes) {
            if changed.kv().mod_revision() > self.revision {
                break;
            }
            if budget == 0 {
                return None;
            }
            self.add(Some(changed.kv()), &mut budget);
            self.hashed_changes += 1;
        }
        Some(self.sum)
    }

    fn add(&mut self, kv: Option<&KeyValue>, budget: &mut usize) {
        self.sum = self.sum.wrapping_add(kv.map_or(0, hash));
        *budget = budget.saturating_sub(1 + kv.map_or(0, |kv| kv.value().len()) / BYTES_PER_UNIT);
    }
}
