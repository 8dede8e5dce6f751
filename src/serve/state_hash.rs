//! A hash of the keys as they were at one revision. Unlike the hash of history, no compaction changes it.

use super::Service;
use super::backup::yield_once;
use crate::api::{Error, ReplicaHash, Revision};
use crate::engine::mvcc::{Budget, Hasher, Partition, Replica};
use crate::engine::types::{Caller, ShardSet};

const STEP_KEYS: usize = 1024;

impl Service {
    /// Of the present, if `asked` is no revision. It needs no quorum, and no alarm refuses it.
    pub async fn hash_state(&self, caller: &Caller, asked: Revision) -> Result<ReplicaHash, Error> {
        let node = self.node();
        let pinned = node.pin().ok_or(Error::NoPrimary)?;
        node.authorize_root(caller)?;
        let revision = if asked >= Revision::FIRST { asked } else { pinned.position.revision };
        if revision > pinned.position.revision {
            return Err(Error::FutureRevision);
        }
        pinned.meta.lineage.check(revision)?;
        let compact_revision = pinned.meta.compacted;
        let mut sum = 0_u64;
        for shard in ShardSet::all(node.shard_count()).iter() {
            let (mut hasher, mut outcome) = (Hasher::new(revision, revision), Ok(None));
            while outcome == Ok(None) {
                yield_once().await;
                node.inspect(shard, &mut |partition: &Partition| {
                    // A snapshot may have replaced the shard with one that lacks the history.
                    let is_kept = partition.discarded().max(compact_revision) <= revision;
                    outcome = if is_kept {
                        Ok(hasher.step(partition, &mut Budget::of_keys(STEP_KEYS)))
                    } else {
                        Err(Error::Compacted)
                    };
                });
            }
            sum = sum.wrapping_add(outcome?.unwrap_or_default());
        }
        Ok(ReplicaHash { hash: (sum ^ (sum >> 32)) as u32, revision, compact_revision })
    }
}
