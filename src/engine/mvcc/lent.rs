//! The partitions that one request has to itself.

use std::ops::{Deref, DerefMut};

use super::key_index::Direction;
use super::partition::extent_of;
use super::{NEWEST, Partition};
use crate::api::{Error, KeyValue, Op, Revision, Span};
use crate::engine::types::{ShardId, ShardSet};

/// `partitions` are those of `shards`, in ascending order.
pub struct Lent<'a, P> {
    pub shard_count: usize,
    pub shards: ShardSet,
    pub partitions: &'a mut [P],
}

/// Every shard that `op` may read or write, whichever way its compares go.
pub fn shards_of(op: &Op, shard_count: usize) -> ShardSet {
    match op {
        Op::Range(range) => shards_of_span(&range.span, shard_count),
        Op::Delete(delete) => shards_of_span(&delete.span, shard_count),
        Op::Put(put) => ShardSet::only(ShardId::of_key(&put.key, shard_count)),
        Op::Add(add) => ShardSet::only(ShardId::of_key(&add.key, shard_count)),
        Op::Txn(txn) => {
            let compared = txn.compare.iter().map(|compare| shards_of_span(&compare.span, shard_count));
            let operated = txn.success.iter().chain(&txn.failure).map(|op| shards_of(op, shard_count));
            compared.chain(operated).fold(ShardSet::EMPTY, ShardSet::union)
        }
    }
}

/// Every shard that may hold a key of the span.
pub fn shards_of_span(span: &Span, shard_count: usize) -> ShardSet {
    if span.is_single_key() {
        ShardSet::only(ShardId::of_key(&span.key, shard_count))
    } else {
        ShardSet::all(shard_count)
    }
}

impl<P: Deref<Target = Partition>> Lent<'_, P> {
    fn rank(&self, shard: ShardId) -> usize {
        assert!(self.shards.contains(shard), "a request is lent every shard that it may touch");
        self.shards.rank(shard)
    }

    pub(super) fn shard_of(&self, key: &[u8]) -> ShardId {
        let mut shards = self.shards.iter();
        match (shards.next(), shards.next()) {
            (Some(only), None) => only,
            _ => ShardId::of_key(key, self.shard_count),
        }
    }

    pub(super) fn partition(&self, shard: ShardId) -> &Partition {
        &self.partitions[self.rank(shard)]
    }

    pub(super) fn partition_mut(&mut self, shard: ShardId) -> &mut Partition
    where
        P: DerefMut,
    {
        let rank = self.rank(shard);
        &mut self.partitions[rank]
    }

    pub(super) fn check_held(&self, revision: Revision) -> Result<(), Error> {
        let held = self.partitions.iter().all(|partition| partition.discarded() <= revision);
        if held { Ok(()) } else { Err(Error::Compacted) }
    }

    /// The span's first key in the newest state. The index passes over deleted keys a subtree at a time.
    pub fn first_live(&self, span: &Span) -> Option<&KeyValue> {
        let Some(extent) = extent_of(span) else { return self.get(&span.key, NEWEST) };
        let firsts = self.partitions.iter().filter(|_| !span.is_empty()).filter_map(|partition| {
            partition.view(NEWEST).entries(extent, Direction::Ascending, 1).find_map(|(_, live)| live)
        });
        firsts.min_by_key(|kv| kv.key())
    }

    pub(super) fn get(&self, key: &[u8], revision: Revision) -> Option<&KeyValue> {
        self.partition(self.shard_of(key)).get(key, revision)
    }
}
