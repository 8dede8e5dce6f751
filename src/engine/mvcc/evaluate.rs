//! Evaluating a write to a few single keys: planning it, which may fail, and then applying the plan, which cannot.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;

use super::allowance::Allowance;
use super::partition::Writer;
use super::plan::{Planner, Setting};
use super::selection::select_key;
use super::{Effect, Lent, NEWEST, Partition};
use crate::api::{Delete, DeleteResult, Error, KeyValue, LeaseId, Op, OpResult, Put, Revision};
use crate::engine::types::{ShardId, ShardSet};

/// What evaluation needs to know of the store beyond its keys.
pub trait Context {
    fn lease_exists(&self, lease: LeaseId) -> bool;

    fn compacted(&self) -> Revision;

    fn newest(&self) -> Revision;

    /// True if every member can apply [`Effect::KeepValue`].
    fn keeps_values(&self) -> bool;

    /// How much the partitions may grow before the store is over its quota.
    fn room_bytes(&self) -> u64;
}

/// An operation that has passed every check. It holds while no key that the operation reads changes.
pub struct Plan {
    result: OpResult,
    /// The shards whose keys will change. Each gets at least one effect, and no other does.
    pub written: ShardSet,
    /// The most that its puts add to the partitions.
    pub memory_bytes: u64,
    keeps_values: bool,
}

/// Decides what `op` does to the newest state, and changes nothing. It has passed [`validate`](super::validate), and
/// [needs no steps](super::needs_steps).
#[inline]
pub fn plan<P: Deref<Target = Partition>>(op: &Op, lent: &Lent<P>, context: &impl Context) -> Result<Plan, Error> {
    let lease_exists = &|lease| context.lease_exists(lease);
    let setting = Setting { seen: NEWEST, present: context.newest(), compacted: context.compacted(), lease_exists };
    let mut planner = Planner::new(lent, setting, Allowance::WRITE);
    let (result, keeps_values) = (planner.op(op)?, context.keeps_values());
    planner.cost.check(context.room_bytes(), keeps_values)?;
    Ok(Plan { result, written: planner.written, memory_bytes: planner.cost.memory_bytes, keeps_values })
}

impl Plan {
    /// Makes the changes of `op`, if it has any, in `revision`, and appends them to `effects`.
    #[inline]
    pub fn apply<P: DerefMut<Target = Partition>>(
        mut self,
        op: &Op,
        lent: &mut Lent<P>,
        revision: Revision,
        effects: &mut Vec<(ShardId, Effect)>,
    ) -> OpResult {
        if !self.written.is_empty() {
            PlanApplier {
                lent,
                writer: Writer { revision, sub_revision: 0 },
                effects,
                keeps_values: self.keeps_values,
            }
            .op(op, &mut self.result);
        }
        self.result
    }
}

struct PlanApplier<'a, 'l, P> {
    lent: &'a mut Lent<'l, P>,
    /// Its sub-revision counts the operations so far that changed a key.
    writer: Writer,
    effects: &'a mut Vec<(ShardId, Effect)>,
    keeps_values: bool,
}

impl<P: DerefMut<Target = Partition>> PlanApplier<'_, '_, P> {
    /// Follows the path that the planner chose, and completes its result.
    fn op(&mut self, op: &Op, result: &mut OpResult) {
        match (op, result) {
            (Op::Range(range), OpResult::Range(result)) => {
                if self.writer.sub_revision > 0 && range.revision.0 <= 0 {
                    *result = select_key(range, self.lent.get(&range.span.key, NEWEST));
                }
            }
            (Op::Put(put), OpResult::Put(result)) => result.prev_kv = self.put(put),
            (Op::Add(add), OpResult::Add(result)) => {
                let value = Bytes::from(result.value.to_string());
                self.put(&Put { key: add.key.clone(), value, ignore_lease: true, ..Put::default() });
            }
            (Op::Delete(delete), OpResult::Delete(result)) => *result = self.delete(delete),
            (Op::Txn(txn), OpResult::Txn(result)) => {
                let ops = if result.succeeded { &txn.success } else { &txn.failure };
                for (op, step) in ops.iter().zip(&mut result.steps) {
                    self.op(op, &mut step.result);
                }
            }
            _ => unreachable!("a planner's result has the shape of its operation"),
        }
    }

    fn put(&mut self, put: &Put) -> Option<KeyValue> {
        let shard = self.lent.shard_of(&put.key);
        let partition = self.lent.partition_mut(shard);
        let kept = if put.ignore_value || put.ignore_lease { partition.get(&put.key, NEWEST) } else { None };
        let lease = kept.filter(|_| put.ignore_lease).map_or(put.lease, KeyValue::lease);
        let kept = kept.filter(|_| put.ignore_value).cloned();
        let value = kept.as_ref().map_or(&put.value[..], KeyValue::value);
        let replaced = partition.put(self.writer, &put.key, value, lease).filter(|_| put.prev_kv).cloned();
        self.effects.push((shard, Effect::of_put(self.writer, put, lease, kept.as_ref(), self.keeps_values)));
        self.writer.sub_revision += 1;
        replaced
    }

    fn delete(&mut self, Delete { span, prev_kv }: &Delete) -> DeleteResult {
        let shard = self.lent.shard_of(&span.key);
        let Some(deleted) = self.lent.partition_mut(shard).delete_key(self.writer, &span.key) else {
            return DeleteResult::default();
        };
        let prev_kvs = if *prev_kv { vec![deleted.clone()] } else { Vec::new() };
        self.effects.push((shard, Effect::Delete { sub_revision: self.writer.sub_revision, span: span.clone() }));
        self.writer.sub_revision += 1;
        DeleteResult { deleted: 1, prev_kvs }
    }
}
