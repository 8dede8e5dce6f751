//! The first pass over an operation that names a few single keys. It changes nothing: it chooses a transaction's path,
//! makes every check, finds the shards that will be written and answers the reads. For a read it is the only pass.
//!
//! Any other operation goes [in steps](super::stepped), by the same rules, which are at the end of this file.

use std::cmp::Ordering;
use std::ops::Deref;

use super::allowance::{Allowance, FRAMING_BYTES, result_bytes};
use super::cost::Cost;
use super::selection::select_key;
use super::{Lent, Partition};
use crate::api::{
    Add, AddResult, Compare, CompareOperator, CompareTarget, Delete, DeleteResult, Error, KeyValue, LeaseId, Op,
    OpResult, Put, PutResult, Range, RangeResult, Revision, Stamp, Txn, TxnResult, TxnStep,
};
use crate::engine::types::ShardSet;

/// Answers a read-only operation as of `present`, though the partitions may hold later revisions.
pub fn read<P: Deref<Target = Partition>>(
    op: &Op,
    lent: &Lent<P>,
    present: Revision,
    compacted: Revision,
) -> Result<OpResult, Error> {
    debug_assert!(op.is_read_only());
    lent.check_held(present)?;
    let setting = Setting { seen: present, present, compacted, lease_exists: &|_| false };
    Planner::new(lent, setting, Allowance::READ).op(op)
}

pub(super) struct Setting<'a> {
    /// The state that the operation sees.
    pub seen: Revision,
    /// The highest revision that a range may name.
    pub present: Revision,
    pub compacted: Revision,
    pub lease_exists: &'a dyn Fn(LeaseId) -> bool,
}

pub(super) struct Planner<'a, P> {
    lent: &'a Lent<'a, P>,
    setting: Setting<'a>,
    allowance: Allowance,
    /// The most that the versions stored so far add to a result.
    stored_bytes: u64,
    pub written: ShardSet,
    pub cost: Cost,
}

impl<'a, P: Deref<Target = Partition>> Planner<'a, P> {
    pub fn new(lent: &'a Lent<'a, P>, setting: Setting<'a>, allowance: Allowance) -> Self {
        Self { lent, setting, allowance, stored_bytes: 0, written: ShardSet::EMPTY, cost: Cost::default() }
    }

    /// The result, but for what writes return and what ranges see of the operation's own changes.
    pub fn op(&mut self, op: &Op) -> Result<OpResult, Error> {
        match op {
            Op::Range(range) => self.range(range).map(OpResult::Range),
            Op::Put(put) => self.put(put).map(|()| OpResult::Put(PutResult::default())),
            Op::Delete(delete) => self.delete(delete).map(|()| OpResult::Delete(DeleteResult::default())),
            Op::Add(add) => self.add(add).map(|value| OpResult::Add(AddResult { value })),
            Op::Txn(txn) => self.txn(txn).map(OpResult::Txn),
        }
    }

    fn range(&mut self, range: &Range) -> Result<RangeResult, Error> {
        let asked = asked_revision(range, self.setting.present, self.setting.compacted)?;
        match asked {
            Some(past) => self.lent.check_held(past)?,
            // It will be read again after the changes, and may then return what they store.
            None => self.allowance.spend(self.stored_bytes)?,
        }
        let result = select_key(range, self.lent.get(&range.span.key, asked.unwrap_or(self.setting.seen)));
        self.allowance.spend(result.kvs.first().map_or(0, result_bytes))?;
        Ok(result)
    }

    fn note_stored(&mut self, key: &[u8], value_bytes: usize, kept_bytes: usize) {
        self.cost.add_put(key.len() + value_bytes, kept_bytes);
        self.written.insert(self.lent.shard_of(key));
        self.stored_bytes += (key.len() + value_bytes) as u64 + FRAMING_BYTES;
    }

    fn get(&self, key: &[u8]) -> Option<&'a KeyValue> {
        self.lent.get(key, self.setting.seen)
    }

    fn put(&mut self, put: &Put) -> Result<(), Error> {
        check_put(put, self.setting.lease_exists, || self.get(&put.key).is_some())?;
        if put.prev_kv {
            let bytes = self.get(&put.key).map_or(0, result_bytes);
            self.allowance.spend(bytes)?;
        }
        let kept = if put.ignore_value { self.get(&put.key) } else { None };
        // A result is charged for a kept value where a range finds it in the state before.
        self.note_stored(&put.key, put.value.len(), kept.map_or(0, |kept| kept.value().len()));
        Ok(())
    }

    fn add(&mut self, add: &Add) -> Result<i64, Error> {
        self.note_stored(&add.key, "-9223372036854775808".len(), 0);
        sum(add, self.get(&add.key))
    }

    /// A key that is live now will be deleted by this operation or an earlier one, so its shard is surely written.
    fn delete(&mut self, Delete { span, prev_kv }: &Delete) -> Result<(), Error> {
        self.cost.add_delete(span);
        let Some(kv) = self.get(&span.key) else { return Ok(()) };
        self.written.insert(self.lent.shard_of(&span.key));
        self.allowance.spend(if *prev_kv { result_bytes(kv) } else { 0 })
    }

    fn txn(&mut self, txn: &Txn) -> Result<TxnResult, Error> {
        let succeeded = txn.compare.iter().all(|compare| holds_for(compare, self.get(&compare.span.key)));
        let ops = if succeeded { &txn.success } else { &txn.failure };
        let mut steps = Vec::with_capacity(ops.len());
        for op in ops {
            check_step(op, self.setting.compacted)?;
            let result = self.op(op)?;
            steps.push(TxnStep { after_change: !self.written.is_empty(), result });
        }
        Ok(TxnResult { succeeded, steps })
    }
}

/// The past revision that the range asks for, if any.
pub(super) fn asked_revision(range: &Range, present: Revision, compacted: Revision) -> Result<Option<Revision>, Error> {
    match range.revision {
        Revision(..=0) => Ok(None),
        revision if revision > present => Err(Error::FutureRevision),
        revision if revision < compacted => Err(Error::Compacted),
        revision => Ok(Some(revision)),
    }
}

/// Only inside a transaction, etcd compares a negative revision with its mark, which starts at -1.
pub(super) fn check_step(op: &Op, compacted: Revision) -> Result<(), Error> {
    match op {
        Op::Range(Range { revision: Revision(revision @ ..0), .. }) if *revision < -1 || compacted.0 > 0 => {
            Err(Error::Compacted)
        }
        _ => Ok(()),
    }
}

#[inline]
pub(super) fn check_put(
    put: &Put,
    lease_exists: impl FnOnce(LeaseId) -> bool,
    key_exists: impl FnOnce() -> bool,
) -> Result<(), Error> {
    if put.lease != LeaseId::NONE && !lease_exists(put.lease) {
        return Err(Error::LeaseNotFound);
    }
    if (put.ignore_value || put.ignore_lease) && !key_exists() { Err(Error::KeyNotFound) } else { Ok(()) }
}

pub fn sum(add: &Add, stored: Option<&KeyValue>) -> Result<i64, Error> {
    let parse = |kv: &KeyValue| str::from_utf8(kv.value()).ok()?.parse::<i64>().ok();
    stored.map_or(Some(0), parse).ok_or(Error::NotAnInteger)?.checked_add(add.delta).ok_or(Error::IntegerOverflow)
}

pub(super) fn holds_for(compare: &Compare, kv: Option<&KeyValue>) -> bool {
    let stamp = kv.map_or_else(Stamp::default, KeyValue::stamp);
    let ordering: Ordering = match (&compare.target, kv) {
        (CompareTarget::Version(version), _) => stamp.version.cmp(version),
        (CompareTarget::Create(revision), _) => stamp.create_revision.cmp(revision),
        (CompareTarget::Mod(revision), _) => stamp.mod_revision.cmp(revision),
        (CompareTarget::Lease(lease), _) => stamp.lease.cmp(lease),
        (CompareTarget::Value(value), Some(kv)) => kv.value().cmp(value),
        (CompareTarget::Value(_), None) => return false,
    };
    match compare.operator {
        CompareOperator::Equal => ordering.is_eq(),
        CompareOperator::Greater => ordering.is_gt(),
        CompareOperator::Less => ordering.is_lt(),
        CompareOperator::NotEqual => ordering.is_ne(),
    }
}
