//! Evaluating any operation in steps, at one revision, while the partitions go on changing above it.
//!
//! Nothing here changes a partition. A write comes out as a [`Draft`]: its whole result, the effects that are still to
//! be applied, and what must not have changed by then.

mod draft;
mod leased;
mod scan;
mod snapshot;
mod spans;

use std::sync::Arc;

use bytes::Bytes;
pub use draft::{Draft, Recheck, Restamping};
pub use leased::LeasedKeys;
pub use snapshot::Partitions;
pub use spans::SpanSet;

use self::scan::Scan;
use self::snapshot::{Cursor, NO_CHANGES, Snapshot};
use self::spans::Interval;
use super::allowance::{Allowance, TXN_VISITS_MAX, result_bytes};
use super::key_index::Direction;
use super::partition::{Writer, next_version};
use super::plan::{asked_revision, check_put, check_step, holds_for, sum};
use super::{Budget, Context, Effect, Garbage, WARMED_KEYS, shards_of_span};
use crate::api::{
    Add, AddResult, Compare, CompareTarget, Delete, DeleteResult, Error, KeyValue, LeaseId, Op, OpResult, Put,
    PutResult, Range, RangeResult, Revision, Txn, TxnResult, TxnStep,
};
use crate::engine::types::{ShardId, ShardSet};

/// A transaction that names more keys than this goes in steps, even if it has no wide span.
const KEYS_AT_ONCE_MAX: usize = 512;
/// Keeping a value copies it, however small the request is. So this counts as that many keys.
const KEPT_VALUE_KEYS: usize = KEYS_AT_ONCE_MAX / 4;

/// False if the size of `op` shows that it is quick. Only then may it be planned, or read, in one go.
#[inline]
pub fn needs_steps(op: &Op) -> bool {
    fn keys(op: &Op) -> usize {
        match op {
            Op::Put(put) if put.ignore_value => KEPT_VALUE_KEYS,
            Op::Txn(txn) => {
                let longer = [&txn.success, &txn.failure].map(|ops| ops.iter().map(keys).sum::<usize>());
                1 + txn.compare.len() + longer[0].max(longer[1])
            }
            _ => 1,
        }
    }
    op.has_wide_span() || keys(op) > KEYS_AT_ONCE_MAX
}

/// The oldest revision that `op` may read if it is evaluated at `present`.
pub fn oldest_read(op: &Op, present: Revision) -> Revision {
    match op {
        Op::Range(range) if range.revision >= Revision::FIRST => range.revision.min(present),
        Op::Txn(txn) => txn.success.iter().chain(&txn.failure).fold(present, |oldest, op| oldest_read(op, oldest)),
        _ => present,
    }
}

/// A transaction that has begun.
#[derive(Default)]
struct Frame {
    compares_held: usize,
    succeeded: Option<bool>,
    steps: Vec<TxnStep>,
}

/// A compare that has held for every key so far.
struct Comparing {
    cursors: Vec<Cursor>,
    has_found_key: bool,
}

/// How far the evaluation of one operation has got. Every step must be given that same operation.
pub struct Evaluation {
    revision: Revision,
    compacted: Revision,
    allowance: Allowance,
    result_bytes: u64,
    visits: usize,
    /// The transactions around the next thing to do, outermost first.
    frames: Vec<Frame>,
    comparing: Option<Comparing>,
    scan: Option<Scan>,
    /// Absent from a read.
    draft: Option<Box<Draft>>,
}

impl Evaluation {
    /// For a read-only operation, as of `present`.
    pub fn of_read(present: Revision, compacted: Revision) -> Self {
        Self {
            revision: present,
            compacted,
            allowance: Allowance::READ,
            result_bytes: 0,
            visits: 0,
            frames: Vec::new(),
            comparing: None,
            scan: None,
            draft: None,
        }
    }

    /// The draft's footprint starts as `footprint`.
    pub fn of_write(context: &impl Context, footprint: Arc<SpanSet>) -> Self {
        let draft = Some(Box::new(Draft::new(context, footprint)));
        Self { allowance: Allowance::WRITE, draft, ..Self::of_read(context.newest(), context.compacted()) }
    }

    /// Returns the result once it is complete. After that, or an error, there is no further step.
    pub fn step(
        &mut self,
        op: &Op,
        partitions: &impl Partitions,
        lease_exists: &dyn Fn(LeaseId) -> bool,
        budget: &mut Budget,
    ) -> Result<Option<OpResult>, Error> {
        Step { state: self, partitions, lease_exists, budget }.op(op, 0)
    }

    /// At most the size of the result, as [`Response::size_bytes`](crate::api::Response::size_bytes) counts it.
    pub fn result_bytes(&self) -> u64 {
        self.result_bytes
    }

    pub fn draft(&mut self) -> &mut Draft {
        self.draft.as_mut().expect("only a write's evaluation has a draft")
    }

    /// Forgets how far a read has got, and so frees that memory.
    pub fn rewind(&mut self) {
        *self = Self::of_read(self.revision, self.compacted);
    }

    /// Hands over whatever may be large.
    pub fn discard(self, garbage: &mut Garbage) {
        self.scan.into_iter().for_each(|scan| scan.discard(garbage));
        self.frames.into_iter().flat_map(|frame| frame.steps).for_each(|step| garbage.add_result(step.result));
        self.draft.into_iter().for_each(|draft| garbage.add(draft.overlay.stored));
    }

    fn add_to_result(&mut self, bytes: u64) -> Result<(), Error> {
        self.result_bytes += bytes;
        self.allowance.spend(bytes)
    }

    /// `unsettled` are the visits of the compare or the scan in progress.
    fn check_visits(&self, unsettled: usize) -> Result<(), Error> {
        let is_excessive = !self.frames.is_empty() && self.visits + unsettled > TXN_VISITS_MAX;
        if is_excessive { Err(Error::TooManyKeysRead) } else { Ok(()) }
    }
}

/// Each of its methods returns `None` if the budget ran out, and goes on from there when it is next called.
struct Step<'a, P> {
    state: &'a mut Evaluation,
    partitions: &'a P,
    lease_exists: &'a dyn Fn(LeaseId) -> bool,
    budget: &'a mut Budget,
}

impl<P: Partitions> Step<'_, P> {
    fn op(&mut self, op: &Op, depth: usize) -> Result<Option<OpResult>, Error> {
        Ok(match op {
            _ if self.budget.is_spent() => None,
            Op::Range(range) => self.range(range)?.map(OpResult::Range),
            Op::Put(put) => Some(OpResult::Put(self.put(put)?)),
            Op::Delete(delete) => self.delete(delete)?.map(OpResult::Delete),
            Op::Add(add) => Some(OpResult::Add(self.add(add)?)),
            Op::Txn(txn) => self.txn(txn, depth)?.map(OpResult::Txn),
        })
    }

    fn txn(&mut self, txn: &Txn, depth: usize) -> Result<Option<TxnResult>, Error> {
        if self.state.frames.len() == depth {
            self.state.frames.push(Frame::default());
        }
        let succeeded = loop {
            let frame = &mut self.state.frames[depth];
            match (frame.succeeded, txn.compare.get(frame.compares_held)) {
                (Some(succeeded), _) => break succeeded,
                (None, None) => frame.succeeded = Some(true),
                (None, Some(compare)) => match self.compare(compare)? {
                    Some(true) => self.state.frames[depth].compares_held += 1,
                    Some(false) => self.state.frames[depth].succeeded = Some(false),
                    None => return Ok(None),
                },
            }
        };
        let ops = if succeeded { &txn.success } else { &txn.failure };
        while let Some(op) = ops.get(self.state.frames[depth].steps.len()) {
            check_step(op, self.state.compacted)?;
            let Some(result) = self.op(op, depth + 1)? else { return Ok(None) };
            let after_change = self.state.draft.as_ref().is_some_and(|draft| !draft.written.is_empty());
            self.state.frames[depth].steps.push(TxnStep { after_change, result });
            self.budget.spend_seek();
        }
        let Frame { steps, .. } = self.state.frames.pop().expect("the transaction has a frame");
        Ok(Some(TxnResult { succeeded, steps }))
    }

    /// Compares see the state before the outermost transaction. A span with no keys acts as one missing key.
    fn compare(&mut self, compare: &Compare) -> Result<Option<bool>, Error> {
        let state = &mut *self.state;
        let snapshot = Snapshot { partitions: self.partitions, revision: state.revision, overlay: &NO_CHANGES };
        let mut comparing = state.comparing.take().unwrap_or_else(|| {
            let interval = Interval::of(&compare.span);
            let shards = shards_of_span(&compare.span, self.partitions.count());
            let cursors = shards.iter().map(|shard| Cursor::new(Some(shard), interval.clone())).collect();
            state.draft.iter_mut().for_each(|draft| draft.note_read(interval.clone()));
            Comparing { cursors, has_found_key: false }
        });
        let compared_bytes = if let CompareTarget::Value(value) = &compare.target { value.len() } else { 0 };
        let mut holds = true;
        while let Some(cursor) = comparing.cursors.last_mut().filter(|_| holds) {
            if self.budget.is_spent() {
                state.comparing = Some(comparing);
                return Ok(None);
            }
            // Most compares that fail do so at once, so the walk starts short.
            let (visits, keys_max) = (cursor.visits, cursor.visits.max(WARMED_KEYS));
            snapshot.walk(cursor, Direction::Ascending, keys_max, self.budget, |kv, budget| {
                budget.spend(0, compared_bytes.min(kv.value().len()));
                comparing.has_found_key = true;
                holds &= holds_for(compare, Some(kv));
            })?;
            state.visits += cursor.visits - visits;
            state.check_visits(0)?;
            comparing.cursors.pop_if(|cursor| cursor.is_done());
        }
        Ok(Some(holds && (comparing.has_found_key || holds_for(compare, None))))
    }

    fn range(&mut self, range: &Range) -> Result<Option<RangeResult>, Error> {
        if self.state.scan.is_none() {
            self.state.draft.iter_mut().for_each(|draft| draft.note_range(range));
        }
        let past = asked_revision(range, self.state.revision, self.state.compacted)?;
        Ok(self.scan(range, past)?.map(|(result, _)| result))
    }

    /// Reads a past revision, or else the present with the operation's own changes.
    fn scan(&mut self, range: &Range, past: Option<Revision>) -> Result<Option<(RangeResult, ShardSet)>, Error> {
        let state = &mut *self.state;
        let overlay = state.draft.as_ref().filter(|_| past.is_none()).map_or(&NO_CHANGES, |draft| &draft.overlay);
        let snapshot = Snapshot { partitions: self.partitions, revision: past.unwrap_or(state.revision), overlay };
        let scan = state.scan.get_or_insert_with(|| Scan::new(range, &snapshot));
        let is_complete = scan.step(range, &snapshot, self.budget)?;
        let (visits, result_bytes) = (scan.visits(), scan.result_bytes());
        state.check_visits(visits)?;
        // With no limit nothing is displaced, so a result that is too large already will stay so.
        if is_complete || (range.limit <= 0 && result_bytes > state.allowance.result_bytes) {
            state.add_to_result(result_bytes)?;
            state.visits += visits;
        }
        Ok(state.scan.take_if(|_| is_complete).map(Scan::into_result))
    }

    fn delete(&mut self, Delete { span, prev_kv }: &Delete) -> Result<Option<DeleteResult>, Error> {
        let range = Range { span: span.clone(), count_only: !prev_kv, ..Range::default() };
        if self.state.scan.is_none() {
            self.state.draft().note_range(&range);
        }
        let Some((found, shards)) = self.scan(&range, None)? else { return Ok(None) };
        if found.count > 0 {
            let draft = self.state.draft();
            let effect = Effect::Delete { sub_revision: draft.sub_revision, span: range.span };
            draft.effects.extend(shards.iter().map(|shard| (shard, effect.clone())));
            draft.cost.add_delete(span);
            draft.written = draft.written.union(shards);
            draft.sub_revision += 1;
            draft.overlay.delete(Interval::of(span));
        }
        Ok(Some(DeleteResult { deleted: found.count, prev_kvs: found.kvs }))
    }

    /// The version that a put of `key` replaces.
    fn replaced(&mut self, key: &Bytes) -> Result<Option<KeyValue>, Error> {
        let draft = self.state.draft();
        draft.note_read(Interval::of_key(key));
        Snapshot { partitions: self.partitions, revision: draft.revision, overlay: &draft.overlay }.get(key)
    }

    fn put(&mut self, put: &Put) -> Result<PutResult, Error> {
        let replaced = self.replaced(&put.key)?;
        let leases = &mut self.state.draft().leases;
        let lease_exists = |lease| *leases.entry(lease).or_insert_with(|| (self.lease_exists)(lease));
        check_put(put, lease_exists, || replaced.is_some())?;
        let prev_kv = replaced.clone().filter(|_| put.prev_kv);
        self.state.add_to_result(prev_kv.as_ref().map_or(0, result_bytes))?;
        self.store(put, replaced.as_ref())?;
        Ok(PutResult { prev_kv })
    }

    fn add(&mut self, add: &Add) -> Result<AddResult, Error> {
        let replaced = self.replaced(&add.key)?;
        let value = sum(add, replaced.as_ref())?;
        let put = Put { key: add.key.clone(), value: value.to_string().into(), ignore_lease: true, ..Put::default() };
        self.store(&put, replaced.as_ref())?;
        Ok(AddResult { value })
    }

    fn store(&mut self, put: &Put, replaced: Option<&KeyValue>) -> Result<(), Error> {
        let draft = self.state.draft();
        let kept = replaced.filter(|_| put.ignore_value);
        let value = kept.map_or(&put.value[..], KeyValue::value);
        let lease = replaced.filter(|_| put.ignore_lease).map_or(put.lease, KeyValue::lease);
        let writer = Writer { revision: draft.revision.next(), sub_revision: draft.sub_revision };
        draft.overlay.store(&put.key, next_version(writer, &put.key, value, lease, replaced));
        self.budget.spend(1, put.key.len() + value.len());

        draft.cost.add_put(put.key.len() + put.value.len(), kept.map_or(0, |kept| kept.value().len()));
        let shard = ShardId::of_key(&put.key, self.partitions.count());
        draft.effects.push((shard, Effect::of_put(writer, put, lease, kept, draft.keeps_values)));
        draft.written.insert(shard);
        draft.sub_revision += 1;
        // Its copies of kept values must not pile up before it is refused.
        draft.cost.check(draft.room_bytes, draft.keeps_values)
    }
}
