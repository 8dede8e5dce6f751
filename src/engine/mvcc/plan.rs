//! The first pass over an operation, which changes nothing: it chooses a transaction's path, makes every check, finds
//! the shards that will be written and answers the reads. For a read-only operation it is the only pass.

use std::cmp::Ordering;
use std::convert::identity;
use std::ops::Deref;

use itertools::Itertools;

use super::allowance::{Allowance, FRAMING_BYTES, result_bytes};
use super::cost::Cost;
use super::partition::extent_of;
use super::range::{asked_revision, read_range};
use super::{Lent, Partition};
use crate::api::{
    Add, AddResult, Compare, CompareOperator, CompareTarget, Delete, DeleteResult, Error, KeyValue, LeaseId, Op,
    OpResult, Put, PutResult, Range, RangeResult, Revision, Stamp, Txn, TxnResult, TxnStep,
};
use crate::engine::types::{ShardId, ShardSet};

/// Answers a read-only operation as of `present`, though the partitions may hold later revisions.
pub fn read<P: Deref<Target = Partition>>(
    op: &Op,
    lent: &Lent<P>,
    present: Revision,
    compacted: Revision,
) -> Result<OpResult, Error> {
    read_counting(op, lent, present, compacted, &mut 0)
}

/// As [`read`], and adds to `visits` how many keys of spans it looked at.
pub fn read_counting<P: Deref<Target = Partition>>(
    op: &Op,
    lent: &Lent<P>,
    present: Revision,
    compacted: Revision,
    visits: &mut usize,
) -> Result<OpResult, Error> {
    debug_assert!(op.is_read_only());
    lent.check_held(present)?;
    let setting = Setting { seen: present, present, compacted, lease_exists: &|_| false };
    let mut planner = Planner::new(lent, setting, Allowance::READ);
    let result = planner.op(op);
    *visits += Allowance::READ.visits - planner.allowance.visits;
    result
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
    /// At most this many keys have changed so far, and their new versions add at most this much to a result.
    changed_keys: u64,
    stored_bytes: u64,
    /// The lowest start of the open-ended deletes so far. Validation lets no other change precede a put of its key.
    deleted_from: Option<&'a [u8]>,
    pub written: ShardSet,
    pub cost: Cost,
}

impl<'a, P: Deref<Target = Partition>> Planner<'a, P> {
    pub fn new(lent: &'a Lent<'a, P>, setting: Setting<'a>, allowance: Allowance) -> Self {
        Self {
            lent,
            setting,
            allowance,
            changed_keys: 0,
            stored_bytes: 0,
            deleted_from: None,
            written: ShardSet::EMPTY,
            cost: Cost::default(),
        }
    }

    /// The result, but for what writes return and what ranges see of the operation's own changes.
    pub fn op(&mut self, op: &'a Op) -> Result<OpResult, Error> {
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
        if asked.is_some() || self.written.is_empty() {
            return read_range(range, self.lent, asked.unwrap_or(self.setting.seen), &mut self.allowance);
        }
        // It will be read again after the changes. That can return only what they store, and the keys found here
        // if the limit is raised by as many as they may displace.
        self.allowance.spend(self.stored_bytes)?;
        let limit = if range.limit > 0 { range.limit.saturating_add_unsigned(self.changed_keys) } else { 0 };
        read_range(&Range { limit, ..range.clone() }, self.lent, self.setting.seen, &mut self.allowance)
    }

    fn note_stored(&mut self, key: &[u8], value_bytes: usize, kept_bytes: usize) {
        self.cost.add_put(key.len() + value_bytes, kept_bytes);
        self.written.insert(self.lent.shard_of(key));
        self.changed_keys += 1;
        self.stored_bytes += (key.len() + value_bytes) as u64 + FRAMING_BYTES;
    }

    fn note_deleted(&mut self, shard: ShardId, keys: u64) {
        if keys > 0 {
            self.written.insert(shard);
            self.changed_keys += keys;
        }
    }

    /// The version that a put of `key` would replace.
    fn replaced(&self, key: &[u8]) -> Option<&'a KeyValue> {
        self.lent.get(key, self.setting.seen).filter(|_| self.deleted_from.is_none_or(|start| key < start))
    }

    fn put(&mut self, put: &Put) -> Result<(), Error> {
        if put.lease != LeaseId::NONE && !(self.setting.lease_exists)(put.lease) {
            return Err(Error::LeaseNotFound);
        }
        if (put.ignore_value || put.ignore_lease) && self.replaced(&put.key).is_none() {
            return Err(Error::KeyNotFound);
        }
        if put.prev_kv {
            let bytes = self.replaced(&put.key).map_or(0, result_bytes);
            self.allowance.spend(bytes)?;
        }
        let kept = if put.ignore_value { self.replaced(&put.key) } else { None };
        // A result is charged for a kept value where a range finds it in the state before.
        self.note_stored(&put.key, put.value.len(), kept.map_or(0, |kept| kept.value().len()));
        Ok(())
    }

    fn add(&mut self, add: &Add) -> Result<i64, Error> {
        let stored: i64 = match self.replaced(&add.key) {
            Some(kv) => {
                str::from_utf8(kv.value()).ok().and_then(|text| text.parse().ok()).ok_or(Error::NotAnInteger)?
            }
            None => 0,
        };
        self.note_stored(&add.key, "-9223372036854775808".len(), 0);
        stored.checked_add(add.delta).ok_or(Error::IntegerOverflow)
    }

    /// A key that is live now will be deleted by this operation or an earlier one, so its shard is surely written.
    fn delete(&mut self, delete: &'a Delete) -> Result<(), Error> {
        let Delete { span, prev_kv } = delete;
        self.cost.add_delete(span);
        if *prev_kv {
            for kv in self.lent.live(span, self.setting.seen) {
                self.allowance.visit()?;
                self.allowance.spend(result_bytes(kv))?;
            }
        }
        let Some(extent) = extent_of(span) else {
            self.note_deleted(
                self.lent.shard_of(&span.key),
                self.lent.get(&span.key, self.setting.seen).is_some().into(),
            );
            return Ok(());
        };
        for shard in ShardSet::all(self.lent.shard_count).iter() {
            let (live, _) = self.lent.partition(shard).view(self.setting.seen).count(extent, &mut { usize::MAX });
            self.note_deleted(shard, live);
        }
        if extent.end.is_none() && self.deleted_from.is_none_or(|start| *span.key < *start) {
            self.deleted_from = Some(&span.key);
        }
        Ok(())
    }

    fn txn(&mut self, txn: &'a Txn) -> Result<TxnResult, Error> {
        let succeeded =
            txn.compare.iter().map(|compare| self.holds(compare)).process_results(|mut held| held.all(identity))?;
        let ops = if succeeded { &txn.success } else { &txn.failure };
        let mut steps = Vec::with_capacity(ops.len());
        for op in ops {
            // Only inside a transaction, etcd compares a negative revision with its mark, which starts at -1.
            if let Op::Range(Range { revision: Revision(revision @ ..0), .. }) = op
                && (*revision < -1 || self.setting.compacted.0 > 0)
            {
                return Err(Error::Compacted);
            }
            let result = self.op(op)?;
            steps.push(TxnStep { after_change: !self.written.is_empty(), result });
        }
        Ok(TxnResult { succeeded, steps })
    }

    /// A span with no keys acts as one missing key.
    fn holds(&mut self, compare: &Compare) -> Result<bool, Error> {
        let mut is_empty = true;
        for kv in self.lent.live(&compare.span, self.setting.seen) {
            self.allowance.visit()?;
            if !holds_for(compare, Some(kv)) {
                return Ok(false);
            }
            is_empty = false;
        }
        Ok(!is_empty || holds_for(compare, None))
    }
}

fn holds_for(compare: &Compare, kv: Option<&KeyValue>) -> bool {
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
