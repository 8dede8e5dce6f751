//! Evaluates a batch of plain puts for one shard as it stands: its bytes become one record, with one `seq` and a revision
//! for each put. If any put might fare otherwise than the rest, nothing is done, and they are evaluated as a run.

use super::{EffectBuffer, Evaluator};
use crate::api::{FirstAttempts, Puts, Revision};
use crate::engine::meta::Format;
use crate::engine::mvcc::{Budget, Effect, version_bytes_max};
use crate::engine::node::epoch::Epoch;
use crate::engine::node::mail::Outbox;
use crate::engine::node::{Node, PutBatch};
use crate::engine::order::{Answer, Mark, Receipt};
use crate::engine::types::{Moment, Position, Seq, ShardId, ShardSet};

/// Returns the position of the last put, or `None` if nothing was done.
pub(in crate::engine::node) fn evaluate_puts(
    (node, epoch, now): (&Node, &Epoch, Moment),
    batch: PutBatch,
    effects: &mut EffectBuffer,
    out: &mut Outbox,
) -> Option<Position> {
    let (shard, count) = (only_shard(&batch.puts, node.shards.len())?, batch.puts.lengths.len());
    let mut evaluator = Evaluator::begin(node, epoch, now, ShardSet::only(shard), effects)?;
    if count > node.settings.limits.step_keys || !evaluator.admits_all(&batch) {
        return None;
    }
    let numbers = Position { seq: Seq(1), revision: Revision(count as i64) };
    let position = evaluator.numbering.take_run(ShardSet::only(shard), numbers);
    let receipt = batch.attempts.map(|attempts| receipt_of(attempts, &batch.puts));
    let (state, effect) = (&mut *evaluator.loans[0].0, Effect::Puts(batch.puts));
    state.partition.apply_step(position.revision, &effect, &mut Budget::endless());
    node.count_growth(state);
    if let Some(receipt) = &receipt {
        state.receipts.keep(position, receipt.clone(), node.settings.limits.receipt_bytes_per_shard_max);
    }
    evaluator.effects.push((shard, effect));
    evaluator.queue_records(receipt.map(|receipt| (shard, receipt)), out)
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
