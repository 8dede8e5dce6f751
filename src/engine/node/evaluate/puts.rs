//! Evaluates a batch of plain puts for one shard as it stands: its bytes become one record, with one `seq` and a revision
//! for each put. If any put might fare otherwise than the rest, nothing is done, and they are evaluated as a run.

use super::{EffectBuffer, Evaluator};
use crate::api::{FirstAttempts, Once, Puts, Revision};
use crate::engine::meta::Format;
use crate::engine::mvcc::{Budget, Effect, version_bytes_max};
use crate::engine::node::epoch::Epoch;
use crate::engine::node::mail::Outbox;
use crate::engine::node::{Call, Node, PutBatch};
use crate::engine::order::{Answer, Mark, Receipt};
use crate::engine::types::{Moment, Position, Seq, ShardId, ShardSet};

/// On average. Copying a larger put costs more than a record of its own does.
const GATHERED_PUT_BYTES_MAX: usize = 1 << 10;

/// Returns the position of the last put, or `None` if nothing was done.
pub(in crate::engine::node) fn evaluate_puts(
    (node, epoch, now): (&Node, &Epoch, Moment),
    batch: PutBatch,
    effects: &mut EffectBuffer,
    out: &mut Outbox,
) -> Option<Position> {
    let shard = only_shard(&batch.puts, node.shards.len())?;
    Evaluator::begin(node, epoch, now, ShardSet::only(shard), effects)?.put_all(batch, out)
}

/// Copies calls into a batch, if they are small plain puts of one caller, and a session's first attempts or of none.
pub(super) fn gather_puts<'c>(calls: impl Iterator<Item = &'c Call> + Clone) -> Option<PutBatch> {
    let first = calls.clone().next()?;
    let mut attempts = first.once.map(|Once { session, .. }| FirstAttempts { session, ..FirstAttempts::default() });
    let (mut count, mut bytes) = (0, 0);
    for call in calls.clone() {
        let (key, value) = call.request.as_plain_put().filter(|_| call.caller == first.caller)?;
        (count, bytes) = (count + 1, bytes + key.len() + value.len());
        match (&mut attempts, call.once) {
            (None, None) => {}
            (Some(attempts), Some(Once { session, call, done_below, retry_since: None }))
                if session == attempts.session && attempts.calls.last() < Some(&call) =>
            {
                attempts.calls.push(call);
                attempts.done_below = attempts.done_below.max(done_below);
            }
            _ => return None,
        }
    }
    if count < 2 || bytes > count * GATHERED_PUT_BYTES_MAX {
        return None;
    }
    let (mut lengths, mut data) = (Vec::with_capacity(count), Vec::with_capacity(bytes));
    for (key, value) in calls.filter_map(|call| call.request.as_plain_put()) {
        lengths.push([key.len() as u32, value.len() as u32]);
        data.extend_from_slice(key);
        data.extend_from_slice(value);
    }
    Some(PutBatch { caller: first.caller.clone(), puts: Puts { lengths, data: data.into() }, attempts })
}

/// `None` if there are several, or a key is empty.
fn only_shard(puts: &Puts, shard_count: usize) -> Option<ShardId> {
    let mut shards = puts.iter().map(|(key, _)| (!key.is_empty()).then(|| ShardId::of_key(key, shard_count)));
    let first = shards.next()?;
    first.filter(|_| shards.all(|shard| shard == first))
}

fn receipt_of(FirstAttempts { session, done_below, calls }: FirstAttempts, puts: &Puts) -> Receipt {
    let marks = puts.iter().map(|(key, value)| Mark::of_put(key, value, false));
    let mut marked = Vec::with_capacity(calls.len());
    marked.extend(calls.iter().copied().zip(marks));
    Receipt { session, call: calls[0], done_below, answer: Answer::Puts(marked) }
}

impl Evaluator<'_> {
    /// It has borrowed the puts' shard and no other. Returns the position of the last, or `None` if nothing was done.
    pub(super) fn put_all(&mut self, batch: PutBatch, out: &mut Outbox) -> Option<Position> {
        let (node, shard, count) = (self.node, self.shards.iter().next()?, batch.puts.lengths.len());
        if count > node.settings.limits.step_keys || !self.admits_all(&batch) {
            return None;
        }
        let position = self.numbering.take_run(self.shards, Position { seq: Seq(1), revision: Revision(count as i64) });
        let receipt = batch.attempts.map(|attempts| receipt_of(attempts, &batch.puts));
        let (state, effect) = (&mut *self.loans[0].0, Effect::Puts(batch.puts));
        state.partition.apply_step(position.revision, &effect, &mut Budget::endless());
        node.count_growth(state);
        if let Some(receipt) = &receipt {
            state.receipts.keep(position, receipt.clone(), node.settings.limits.receipt_bytes_per_shard_max);
        }
        self.effects.push((shard, effect));
        self.queue_records(receipt.map(|receipt| (shard, receipt)), out)
    }

    fn admits_all(&mut self, PutBatch { caller, puts, attempts }: &PutBatch) -> bool {
        let policy = self.policy();
        if policy.auth.is_enabled() {
            if policy.auth.authorize_puts(caller, puts.iter().map(|(key, _)| key), self.unix_seconds).is_err() {
                return false;
            }
            self.node.note_token_use(&policy.auth, caller);
        }
        let memory_bytes: u64 = puts.lengths.iter().map(|[key, value]| version_bytes_max((key + value) as usize)).sum();
        policy.format >= Format::V2
            && policy.check_sound().is_ok()
            && self.check_backlog().is_ok()
            && attempts.as_ref().is_none_or(|attempts| self.loans[0].0.receipts.are_all_new(attempts))
            && !self.node.is_applying(self.shards)
            && self.held_spans().is_none()
            && self.room_bytes().is_ok_and(|room_bytes| memory_bytes <= room_bytes)
    }
}
