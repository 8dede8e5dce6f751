//! Writes to keys, and compaction.

use super::Evaluator;
use crate::api::{Delete, DeleteResult, Error, LeaseId, Op, OpResult, Response, Revision, Span};
use crate::engine::meta::{Format, MetaChange};
use crate::engine::mvcc::{self, Lent, Plan};
use crate::engine::node::epoch::Epoch;
use crate::engine::node::shard_state::Loan;

pub(super) struct Context<'a> {
    epoch: &'a Epoch,
    compacted: Revision,
    newest: Revision,
    format: Format,
    room_bytes: u64,
}

impl mvcc::Context for Context<'_> {
    /// The answer holds until the evaluator ends, because a revoke needs the shards that it has borrowed.
    fn lease_exists(&self, lease: LeaseId) -> bool {
        self.epoch.newest.read().meta.leases.get(lease).is_some()
    }

    fn compacted(&self) -> Revision {
        self.compacted
    }

    fn newest(&self) -> Revision {
        self.newest
    }

    fn keeps_values(&self) -> bool {
        self.format >= Format::V2
    }

    fn room_bytes(&self) -> u64 {
        self.room_bytes
    }
}

impl<'a> Evaluator<'a> {
    #[inline]
    pub(super) fn lent(&mut self) -> Lent<'_, Loan<'a>> {
        Lent { shard_count: self.node.shards.len(), shards: self.shards, partitions: &mut self.loans }
    }

    pub(super) fn run_op(&mut self, op: &Op) -> Result<OpResult, Error> {
        let newest = self.epoch.sequencer.newest().revision;
        let plan = self.plan_op(op, newest)?;
        let revision = if plan.written.is_empty() { newest } else { self.numbering.take(plan.written, true).revision };
        Ok(self.apply_op(op, plan, revision))
    }

    /// `newest` is the sequencer's revision, read since the shards were borrowed.
    #[inline]
    pub(super) fn context_for(&mut self, op: &Op, newest: Revision) -> Result<Context<'a>, Error> {
        self.policy().check_sound()?;
        self.policy().lineage.check_op(op)?;
        let room_bytes = if op.may_store() { self.room_bytes()? } else { 0 };
        let (compacted, format) = (self.policy().compacted, self.policy().format);
        Ok(Context { epoch: self.epoch, compacted, newest, format, room_bytes })
    }

    #[inline]
    pub(super) fn plan_op(&mut self, op: &Op, newest: Revision) -> Result<Plan, Error> {
        let context = self.context_for(op, newest)?;
        mvcc::plan(op, &self.lent(), &context).inspect(|plan| self.planned_bytes += plan.memory_bytes)
    }

    #[inline]
    pub(super) fn apply_op(&mut self, op: &Op, plan: Plan, revision: Revision) -> OpResult {
        self.planned_bytes -= plan.memory_bytes;
        let mut lent = Lent { shard_count: self.node.shards.len(), shards: self.shards, partitions: &mut self.loans };
        let result = plan.apply(op, &mut lent, revision, self.effects);
        if self.planned_bytes == 0 {
            self.loans.iter_mut().for_each(|loan| self.node.count_growth(&mut loan.0));
        }
        result
    }

    pub(super) fn take_first(&mut self, span: &Span) -> Result<OpResult, Error> {
        self.policy().check_sound()?;
        let Some(key) = self.lent().first_live(span).map(|kv| kv.key().to_vec()) else {
            return Ok(OpResult::Delete(DeleteResult::default()));
        };
        self.run_op(&Op::Delete(Delete { span: Span::key(key), prev_kv: true }))
    }

    pub(super) fn compact(&mut self, revision: Revision) -> Result<Response, Error> {
        self.policy().check_sound()?;
        let compacted = self.policy().compacted;
        // As in etcd, revision 0 may be compacted until another has been. That changes nothing.
        if revision < compacted || (revision == compacted && compacted >= Revision::FIRST) {
            return Err(Error::Compacted);
        }
        self.policy().lineage.check(revision)?;
        if revision > self.epoch.sequencer.newest().revision {
            return Err(Error::FutureRevision);
        }
        self.write_meta(MetaChange::Compact(revision));
        Ok(Response::Done)
    }
}
