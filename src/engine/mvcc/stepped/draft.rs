//! A write that has been worked out at one revision, to take effect at a later one if nothing it rests on has changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::snapshot::{Overlay, Partitions};
use super::spans::{Interval, SpanSet};
use crate::api::{Error, KeyValue, LeaseId, OpResult, Range, Revision, Stamp};
use crate::engine::mvcc::budget::meter;
use crate::engine::mvcc::cost::Cost;
use crate::engine::mvcc::{Budget, Context, Effect, Garbage, NEWEST};
use crate::engine::types::{ShardId, ShardSet};

pub struct Draft {
    /// The state that it rests on. Its own versions carry the revision after that, until they are restamped.
    pub(super) revision: Revision,
    pub(super) overlay: Overlay,
    pub effects: Vec<(ShardId, Effect)>,
    pub written: ShardSet,
    pub(super) cost: Cost,
    pub(super) keeps_values: bool,
    pub(super) room_bytes: u64,
    /// How many operations have changed a key.
    pub(super) sub_revision: u32,
    /// Every key that it compared, read or writes, present or not.
    pub footprint: Arc<SpanSet>,
    /// Whether each lease that it names exists.
    pub(super) leases: BTreeMap<LeaseId, bool>,
    /// The mark that it was drafted under. A later one above `oldest_read` would have refused one of its ranges.
    compacted: Revision,
    oldest_read: Revision,
    /// At a later revision of its own, one of its ranges would answer otherwise.
    holds_through: Revision,
    /// A range or a delete may have returned one of its own versions.
    shows_own_versions: bool,
    /// For each shard, how many of the changes after `revision` are known to miss the footprint.
    rechecked: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recheck {
    Holds,
    Conflict,
    /// The budget ran out first.
    Unfinished,
}

impl Draft {
    pub(super) fn new(context: &impl Context, footprint: Arc<SpanSet>) -> Self {
        Self {
            revision: context.newest(),
            cost: Cost::default(),
            room_bytes: context.room_bytes(),
            keeps_values: context.keeps_values(),
            overlay: Overlay::default(),
            effects: Vec::new(),
            written: ShardSet::EMPTY,
            sub_revision: 0,
            footprint,
            leases: BTreeMap::new(),
            compacted: context.compacted(),
            oldest_read: NEWEST,
            holds_through: NEWEST,
            shows_own_versions: false,
            rechecked: Vec::new(),
        }
    }

    /// A footprint that gains nothing stays the very one that the draft began with.
    pub(super) fn note_read(&mut self, interval: Interval) {
        if !self.footprint.covers(&interval) {
            Arc::make_mut(&mut self.footprint).insert(interval);
        }
    }

    pub(super) fn note_range(&mut self, range: &Range) {
        if range.revision > self.revision {
            self.holds_through = self.holds_through.min(range.revision);
        } else if range.revision.0 != 0 {
            self.oldest_read = self.oldest_read.min(range.revision.max(Revision(0)));
        }
        if range.revision.0 > 0 {
            return;
        }
        self.note_read(Interval::of(&range.span));
        if !self.overlay.stored.is_empty() {
            self.shows_own_versions |= !range.count_only;
            let below_min = [range.min_mod_revision, range.min_create_revision].map(|min| min.0.saturating_sub(1));
            let edges = below_min.map(Revision).into_iter().chain([range.max_mod_revision, range.max_create_revision]);
            self.holds_through = edges.filter(|edge| *edge > self.revision).fold(self.holds_through, Revision::min);
        }
    }

    /// False if the result rests only on the keys at the draft's revision, and changes none.
    pub fn needs_recheck(&self, is_refused: bool) -> bool {
        !self.leases.is_empty() || !(is_refused || self.written.is_empty())
    }

    /// Whether what it assumed of leases, revisions and the format is true of the newest state.
    pub fn fits(&self, context: &impl Context) -> bool {
        context.compacted() <= self.oldest_read.max(self.compacted)
            && context.newest() < self.holds_through
            && context.keeps_values() == self.keeps_values
            && self.leases.iter().all(|(lease, exists)| context.lease_exists(*lease) == *exists)
    }

    /// Whether the log and the quota have room for it.
    pub fn check_cost(&self, context: &impl Context) -> Result<(), Error> {
        self.cost.check(context.room_bytes(), self.keeps_values)
    }

    /// Looks for a change to the footprint since the draft's revision. It goes on from where the last call stopped.
    pub fn recheck(&mut self, partitions: &impl Partitions, budget: &mut Budget) -> Recheck {
        self.rechecked.resize(partitions.count(), 0);
        for (shard, rechecked) in ShardSet::all(partitions.count()).iter().zip(&mut self.rechecked) {
            let verdict = partitions.with(shard, |partition| {
                for changed in partition.changes(self.revision.next(), *rechecked) {
                    if budget.is_spent() {
                        return Recheck::Unfinished;
                    }
                    meter::touch();
                    budget.spend(1, changed.kv().key().len());
                    if self.footprint.contains(changed.kv().key()) {
                        return Recheck::Conflict;
                    }
                    *rechecked += 1;
                }
                Recheck::Holds
            });
            if verdict != Recheck::Holds {
                return verdict;
            }
        }
        Recheck::Holds
    }

    /// What is left to do to the result once the write has its revision.
    pub fn restamping(&self, revision: Revision) -> Option<Restamping> {
        let drafted = self.revision.next();
        (self.shows_own_versions && revision != drafted).then_some(Restamping { drafted, revision, done: 0 })
    }
}

/// Gives the write's own versions, where its result shows them, the revision that it took.
pub struct Restamping {
    drafted: Revision,
    revision: Revision,
    done: usize,
}

impl Restamping {
    /// True once the result is complete.
    pub fn step(&mut self, result: &mut OpResult, budget: &mut Budget) -> bool {
        for kv in key_lists(result).into_iter().flat_map(|kvs| kvs.iter_mut()).skip(self.done) {
            if budget.is_spent() {
                return false;
            }
            self.done += 1;
            budget.spend(1, 0);
            if kv.mod_revision() == self.drafted {
                let create_revision = if kv.version() == 1 { self.revision } else { kv.create_revision() };
                let stamp = Stamp { create_revision, mod_revision: self.revision, ..kv.stamp() };
                budget.spend(0, kv.key().len() + kv.value().len());
                *kv = KeyValue::new(kv.key(), kv.value(), stamp);
            }
        }
        true
    }
}

fn key_lists(result: &mut OpResult) -> Vec<&mut Vec<KeyValue>> {
    let (mut lists, mut results) = (Vec::new(), vec![result]);
    while let Some(result) = results.pop() {
        match result {
            OpResult::Range(range) => lists.push(&mut range.kvs),
            OpResult::Delete(delete) => lists.push(&mut delete.prev_kvs),
            OpResult::Txn(txn) => results.extend(txn.steps.iter_mut().map(|step| &mut step.result)),
            OpResult::Put(_) | OpResult::Add(_) => {}
        }
    }
    lists
}

impl Garbage {
    pub fn add_result(&mut self, mut result: OpResult) {
        key_lists(&mut result).into_iter().for_each(|kvs| self.add(std::mem::take(kvs)));
    }
}
