//! What a shard's log entries hold. These types are the disk and peer format.

use rkyv::{Archive, Deserialize, Serialize};
use smallvec::SmallVec;

use super::Receipt;
use crate::engine::meta::MetaChange;
use crate::engine::mvcc::{ArchivedEffect, Effect};
use crate::engine::types::{Position, ShardSet};

#[derive(Archive, Serialize)]
pub enum Command {
    /// Opens an epoch, and voids the shard's earlier records above `cut`.
    Begin { cut: Position },
    /// Records in `seq` order, with a frontier that the primary had published when it sealed them.
    Batch { frontier: Position, records: Vec<Record> },
}

/// The effects on one shard of one request, or of one batch of plain puts.
#[derive(Archive, Serialize, Deserialize)]
pub struct Record {
    pub position: Position,
    /// Every shard that holds a record with this position.
    pub shards: ShardSet,
    pub effects: SmallVec<[Effect; 1]>,
    /// Only in the meta shard.
    pub meta: Option<Box<MetaChange>>,
    /// Only in the first shard that the request borrowed.
    pub receipt: Option<Receipt>,
}

impl ArchivedRecord {
    /// As [`Record::write_count`].
    pub fn write_count(&self) -> usize {
        if let [ArchivedEffect::Puts(puts)] = self.effects.as_slice() { puts.lengths.len() } else { 1 }
    }
}

impl Record {
    /// How many requests it stands for.
    pub fn write_count(&self) -> usize {
        if let [Effect::Puts(puts)] = self.effects.as_slice() { puts.lengths.len() } else { 1 }
    }

    pub fn new(position: Position, shards: ShardSet) -> Self {
        Self { position, shards, effects: SmallVec::new(), meta: None, receipt: None }
    }

    /// About how much the record adds to a log entry.
    pub fn size_bytes(&self) -> usize {
        let effect_bytes = |effect: &Effect| match effect {
            Effect::Put { key, value, .. } => key.len() + value.len(),
            Effect::KeepValue { key, .. } => key.len(),
            Effect::Delete { span, .. } => span.key.len() + span.end.len(),
            Effect::DeleteLeased { .. } => 0,
            Effect::Puts(puts) => size_of_val(puts.lengths.as_slice()) + puts.data.len(),
        };
        size_of::<ArchivedRecord>()
            + self
                .effects
                .iter()
                .map(|effect| size_of::<rkyv::Archived<Effect>>() + effect_bytes(effect))
                .sum::<usize>()
            + self.meta.as_deref().map_or(0, MetaChange::size_bytes)
            + self.receipt.as_ref().map_or(0, |receipt| receipt.answer.size_bytes())
    }
}
