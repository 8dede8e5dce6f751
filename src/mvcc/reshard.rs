//! Spreading a store over another number of shards.

use itertools::Itertools;

use super::history::FORGOTTEN;
use super::key_index::{Builder, Extent, Slot};
use super::partition::{Ledger, Partition};
use crate::api::KeyValue;
use crate::types::ShardId;

/// The same keys, and their history from the highest [`Partition::discarded`] on, in `shard_count` partitions. The
/// versions are shared with `sources`, not copied.
pub fn reshard(sources: &[Partition], shard_count: usize) -> Vec<Partition> {
    let mark = sources.iter().map(Partition::discarded).max().unwrap_or_default();
    let target_of = |kv: &KeyValue| ShardId::of_key(kv.key(), shard_count).index();

    let mut bases: Vec<(Builder, Ledger)> = (0..shard_count).map(|_| Default::default()).collect();
    let unchanged = sources.iter().map(|source| {
        let live = source.view(mark).live(Extent::default(), usize::MAX);
        Box::new(live.filter(|kv| kv.mod_revision() < mark))
    });
    for kv in unchanged.kmerge_by(|left, right| left.key() < right.key()) {
        let (keys, ledger) = &mut bases[target_of(kv)];
        ledger.version_bytes += kv.size_bytes();
        ledger.leases.replace(None, Some(kv));
        keys.push(Slot::new(kv.clone(), FORGOTTEN));
    }

    let mut targets: Vec<_> = bases.into_iter().map(|(keys, ledger)| Partition::assemble(keys, ledger, mark)).collect();
    let changes = sources.iter().map(|source| source.changes(mark, 0));
    for changed in changes.kmerge_by(|left, right| left.order() < right.order()) {
        targets[target_of(changed.kv())].store(changed.kv().key(), |_| changed.kv().clone());
    }
    targets
}
