//! The first pass over an operation, which changes nothing: it chooses a transaction's path, makes every check, finds
//! the shards that will be written and answers the reads. For a read-only operation it is the only pass.

use std::cmp::Ordering;
use std::ops::Deref;

use super::partition::extent_of;
use super::range::{READ_RESULT_BYTES_MAX, asked_revision, read_range, result_bytes, spend};
use super::{Lent, Partition};
use crate::api::{
    Add, AddResult, Compare, CompareOperator, CompareTarget, Delete, DeleteResult, Error, KeyValue, LeaseId, Op,
    OpResult, Put, PutResult, Range, Revision, Stamp, Txn, TxnResult, TxnStep,
};
use crate::types::ShardSet;

/// The most that an operation which may write can return, measured on the state before it. It is lower than a read's
/// limit because the result may have to be copied to the node that forwarded the request.
pub const WRITE_RESULT_BYTES_MAX: u64 = 512 << 20;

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
    Rehearsal::new(lent, setting, READ_RESULT_BYTES_MAX).op(op)
}

pub(super) struct Setting<'a> {
    /// The state that the operation sees.
    pub seen: Revision,
    /// The highest revision that a range may name.
    pub present: Revision,
    pub compacted: Revision,
    pub lease_exists: &'a dyn Fn(LeaseId) -> bool,
}

pub(super) struct Rehearsal<'a, P> {
    lent: &'a Lent<'a, P>,
    setting: Setting<'a>,
    room_bytes: u64,
    /// The lowest start of the open-ended deletes so far. Validation lets no other change precede a put of its key.
    deleted_from: Option<&'a [u8]>,
    pub written: ShardSet,
}

impl<'a, P: Deref<Target = Partition>> Rehearsal<'a, P> {
    pub fn new(lent: &'a Lent<'a, P>, setting: Setting<'a>, room_bytes: u64) -> Self {
        Self { lent, setting, room_bytes, deleted_from: None, written: ShardSet::EMPTY }
    }

    /// The result, but for what writes return and what ranges see of the operation's own changes.
    pub fn op(&mut self, op: &'a Op) -> Result<OpResult, Error> {
        match op {
            Op::Range(range) => {
                let asked = asked_revision(range, self.setting.present, self.setting.compacted)?;
                read_range(range, self.lent, asked.unwrap_or(self.setting.seen), &mut self.room_bytes)
                    .map(OpResult::Range)
            }
            Op::Put(put) => self.put(put).map(|()| OpResult::Put(PutResult::default())),
            Op::Delete(delete) => self.delete(delete).map(|()| OpResult::Delete(DeleteResult::default())),
            Op::Add(add) => self.add(add).map(|value| OpResult::Add(AddResult { value })),
            Op::Txn(txn) => self.txn(txn).map(OpResult::Txn),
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
            spend(&mut self.room_bytes, bytes)?;
        }
        self.written.insert(self.lent.shard_of(&put.key));
        Ok(())
    }

    fn add(&mut self, add: &Add) -> Result<i64, Error> {
        let stored: i64 = match self.replaced(&add.key) {
            Some(kv) => {
                str::from_utf8(kv.value()).ok().and_then(|text| text.parse().ok()).ok_or(Error::NotAnInteger)?
            }
            None => 0,
        };
        self.written.insert(self.lent.shard_of(&add.key));
        stored.checked_add(add.delta).ok_or(Error::IntegerOverflow)
    }

    /// A key that is live now will be deleted by this operation or an earlier one, so its shard is surely written.
    fn delete(&mut self, delete: &'a Delete) -> Result<(), Error> {
        let Delete { span, prev_kv } = delete;
        if *prev_kv {
            let mut live = self.lent.live(span, self.setting.seen);
            live.try_for_each(|kv| spend(&mut self.room_bytes, result_bytes(kv)))?;
        }
        let Some(extent) = extent_of(span) else {
            if self.lent.get(&span.key, self.setting.seen).is_some() {
                self.written.insert(self.lent.shard_of(&span.key));
            }
            return Ok(());
        };
        for shard in ShardSet::all(self.lent.shard_count).iter() {
            if self.lent.partition(shard).view(self.setting.seen).live(extent, 0).next().is_some() {
                self.written.insert(shard);
            }
        }
        if extent.end.is_none() && self.deleted_from.is_none_or(|start| *span.key < *start) {
            self.deleted_from = Some(&span.key);
        }
        Ok(())
    }

    fn txn(&mut self, txn: &'a Txn) -> Result<TxnResult, Error> {
        let succeeded = txn.compare.iter().all(|compare| self.holds(compare));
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

    fn holds(&self, compare: &Compare) -> bool {
        let mut live = self.lent.live(&compare.span, self.setting.seen);
        holds_for(compare, live.next()) && live.all(|kv| holds_for(compare, Some(kv)))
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
