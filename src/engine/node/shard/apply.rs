//! Applies committed entries that this node did not evaluate, and tracks which entries are final.

use std::collections::VecDeque;

use super::Shard;
use crate::api::Revision;
use crate::engine::mvcc::{ArchivedEffect, Budget, Garbage, WARMED_KEYS};
use crate::engine::node::Node;
use crate::engine::node::compactions::Stated;
use crate::engine::node::image::{Head, ImageWriter, ShardImage};
use crate::engine::order::{ArchivedCommand, ArchivedRecord, Command, Ledger, PositionCell};
use crate::engine::types::{Entry, EntryKind, LogIndex, Position, Seq, ShardId, Undecodable, access, owned};

#[derive(Default)]
pub(super) struct Applier {
    applied: LogIndex,
    /// The partition holds every record up to here for good, so any that the log offers again are skipped.
    kept: Position,
    /// The applied entries that may hold a record above the exposed frontier, with the `seq` of their last.
    unsettled: VecDeque<(LogIndex, Seq)>,
    /// How many records of the next entry are applied, and how many effects of the record after those.
    begun: (usize, usize),
    /// The partition may hold changes above this, which must be undone before any entry is applied.
    undoing: Option<Position>,
    /// The partition that a snapshot replaced.
    garbage: Garbage,
    /// By the last batch applied.
    stated: Stated,
    pub ledger: Ledger,
}

impl Applier {
    /// Replaces the shard's state with a checkpoint's.
    pub fn install(node: &Node, shard: ShardId, image: ShardImage) -> Self {
        let Head { position, base, .. } = image.head;
        node.rebase(position, (shard == ShardId::META).then_some(image.meta));
        let mut slot = node.slot(shard);
        slot.receipts = image.receipts;
        let replaced = std::mem::replace(&mut slot.partition, image.partition);
        drop(slot);
        let mut applier = Self { applied: base.index, kept: position, ..Self::default() };
        replaced.discard(&mut applier.garbage);
        applier.ledger.state(position);
        applier
    }

    pub fn stated(&self) -> Position {
        self.stated.frontier
    }

    /// Takes the frontier that the log last stated as a checkpoint's would be taken: its entries become final, and
    /// the node serves nothing earlier. Returns the revision below which history may be discarded.
    pub fn skip_to_stated(&mut self, node: &Node, shard: ShardId) -> Revision {
        self.kept = self.kept.max(self.stated.frontier);
        node.raise_floor(shard, self.stated)
    }

    pub fn applied(&self) -> LogIndex {
        self.applied
    }

    pub fn set_applied(&mut self, index: LogIndex) {
        self.applied = index;
    }

    /// Records that the primary applied as it evaluated them are now committed, in the entry at `index`.
    pub fn note_committed(&mut self, index: LogIndex, last: Seq) {
        self.unsettled.push_back((index, last));
    }

    /// The last index whose records are all voided or at or below `frontier`.
    pub fn final_index(&mut self, frontier: Position) -> LogIndex {
        let settled = frontier.max(self.kept).seq;
        while self.unsettled.pop_front_if(|(_, last)| *last <= settled).is_some() {}
        self.unsettled.front().map_or(self.applied, |(index, _)| index.previous())
    }

    /// True once the whole entry is applied. Until then it must be given again.
    pub fn apply(
        &mut self,
        node: &Node,
        shard: ShardId,
        entry: &Entry,
        budget: &mut Budget,
    ) -> Result<bool, Undecodable> {
        if entry.kind != EntryKind::Command {
            return Ok(true);
        }
        Ok(match access::<Command>(&entry.data)? {
            ArchivedCommand::Begin { cut } => self.void_above(node, shard, owned(cut), budget),
            ArchivedCommand::Batch { frontier, records } => {
                self.stated = Stated { term: entry.id.term, frontier: owned(frontier) };
                self.ledger.state(self.stated.frontier);
                if shard == ShardId::META {
                    node.compactions.note_batch(self.stated, records);
                }
                self.apply_records(node, shard, entry.id.index, records, budget)
            }
        })
    }

    fn apply_records(
        &mut self,
        node: &Node,
        shard: ShardId,
        index: LogIndex,
        records: &[ArchivedRecord],
        budget: &mut Budget,
    ) -> bool {
        let mut slot = node.slot(shard);
        let (first_record, mut done_effects) = std::mem::take(&mut self.begun);
        let effects = records[first_record..].iter().flat_map(|record| record.effects.iter());
        let mut cold_keys = effects.skip(done_effects).filter_map(ArchivedEffect::put_key);
        let mut warm_effects = usize::from(records.len() == 1);
        for (at, record) in records.iter().enumerate().skip(first_record) {
            let position: Position = owned(&record.position);
            if position.seq <= self.kept.seq {
                continue;
            }
            for (done, effect) in record.effects.iter().enumerate().skip(std::mem::take(&mut done_effects)) {
                if warm_effects == 0 {
                    slot.partition.warm(&Vec::from_iter(cold_keys.by_ref().take(WARMED_KEYS)), true);
                    warm_effects = WARMED_KEYS;
                }
                warm_effects -= usize::from(effect.put_key().is_some());
                if !slot.partition.apply_archived_step(position.revision, effect, budget) {
                    self.begun = (at, done);
                    return false;
                }
            }
            self.ledger.record(position, owned(&record.shards));
            if let Some(receipt) = record.receipt.as_ref() {
                slot.receipts.keep(position, owned(receipt), node.settings.limits.receipt_bytes_per_shard_max);
            }
            if let Some(change) = record.meta.as_ref() {
                node.stage_meta(position.seq, owned(change.get()));
            }
            budget.spend(usize::from(record.effects.is_empty()), 0);
        }
        self.unsettled.push_back((index, records.last().map_or(Seq(0), |last| owned(&last.position.seq))));
        let counters = node.shard_counters(shard);
        counters.records.add(records.iter().map(ArchivedRecord::write_count).sum::<usize>() as u64);
        counters.batches.add(1);
        true
    }

    fn void_above(&mut self, node: &Node, shard: ShardId, cut: Position, budget: &mut Budget) -> bool {
        assert!(cut >= self.kept, "a cut keeps everything that a frontier has passed");
        if !undo_step(node, shard, cut, budget) {
            return false;
        }
        self.ledger.void_above(cut);
        let voided = self.unsettled.iter_mut().filter(|(_, last)| *last > cut.seq).map(|(_, last)| *last = cut.seq);
        node.shard_counters(shard).voids.add(u64::from(voided.count() > 0));
        true
    }
}

/// True once nothing above `kept` is left.
fn undo_step(node: &Node, shard: ShardId, kept: Position, budget: &mut Budget) -> bool {
    if shard == ShardId::META {
        node.unstage_meta_above(kept.seq);
    }
    node.slot(shard).undo_step(kept, budget)
}

impl Shard {
    pub(super) fn set_applied(&mut self, index: LogIndex) {
        self.applier.set_applied(index);
        self.node.gauges(self.id).applied_index.set(index.0);
    }

    /// One step. True if more is left to undo or to apply.
    pub(super) fn apply_committed(&mut self) -> bool {
        let budget = &mut self.node.step_budget();
        self.applier.undoing.take_if(|kept| undo_step(&self.node, self.id, *kept, budget));
        if self.applier.undoing.is_some() {
            return true;
        }
        while self.applier.applied < self.raft.commit() && self.failure.is_none() {
            if budget.is_spent() {
                return true;
            }
            let index = self.applier.applied.next();
            let entry = self.raft.entry(index).expect("only final entries leave memory");
            match self.applier.apply(&self.node, self.id, entry, budget) {
                Ok(true) => self.set_applied(index),
                Ok(false) => return true,
                Err(Undecodable) => self.fail_on_entry(index),
            }
        }
        false
    }

    /// True if more is left to free.
    pub(super) fn step_garbage(&mut self) -> bool {
        if !self.applier.garbage.is_empty() {
            self.applier.garbage.step(&mut self.node.step_budget());
        }
        !self.applier.garbage.is_empty()
    }

    /// Has what this node evaluated above its ended epoch's frontier undone. The next cut may well keep those records,
    /// so applying resumes at the first entry that holds one.
    pub(super) fn rewind(&mut self, frozen: Position) {
        self.applier.undoing = Some(frozen);
        self.applier.kept = frozen;
        self.applier.ledger.state(frozen);
        let resume_after = self.applier.final_index(frozen);
        self.applier.unsettled.clear();
        self.set_applied(resume_after);
    }

    pub(super) fn install(&mut self, image: ShardImage) {
        let Head { position, base, .. } = image.head;
        self.node.gauges(self.id).discarded_revision.set(0);
        self.applier = Applier::install(&self.node, self.id, image);
        self.upkeep.note_checkpoint(position, base);
        self.upkeep.forget_discards();
        self.set_applied(base.index);
    }

    pub(super) fn final_index(&mut self) -> LogIndex {
        self.applier.final_index(self.node.exposed.load())
    }

    /// Starts an image of the shard as of the exposed frontier.
    pub(super) fn image_writer(&mut self) -> (Head, ImageWriter) {
        let (exposed, meta) = self.node.exposed_meta();
        let index = self.applier.final_index(exposed);
        let head = Head {
            shard: self.id,
            position: exposed.max(self.applier.kept),
            base: self.raft.id_at(index).expect("only final entries leave memory"),
            configuration: self.raft.configuration_at(index).clone(),
        };
        let slot = self.node.slot(self.id);
        let writer = ImageWriter::new(&head, meta, &slot.partition, &slot.receipts);
        (head, writer)
    }
}
