//! Evaluates a run of calls that name single keys, borrowing their shards once.
//!
//! The calls are first all decided, then numbered in one step, then applied. Each must see the effects of those before
//! it, so one that may depend on an earlier call waits for the next round of the three.

use super::puts::gather_puts;
use super::{EffectBuffer, Evaluated, Evaluator, must_leave_receipt};
use crate::api::{Error, Op, OpResult, Put, PutResult, Request, Response, Revision};
use crate::engine::mvcc::Plan;
use crate::engine::node::epoch::Epoch;
use crate::engine::node::mail::Outbox;
use crate::engine::node::shard_state::warm;
use crate::engine::node::{Call, Node};
use crate::engine::types::{Moment, Position, ShardSet};

/// With this many, a few hundred keys seldom share a bit. Those that do only end a round early.
const KEY_FILTER_BITS: usize = 1 << 14;

enum Decision {
    /// It needs shards that the run lacks or keys that are held, or finds no room once the calls before it have reserved theirs.
    Alone,
    /// It was not admitted, or has been applied before.
    Answered(Evaluated),
    Planned {
        plan: Result<Plan, Error>,
        /// The shards that get a record. If there are none the call takes no number.
        recorded: ShardSet,
    },
}

/// What the calls decided so far in a round will change.
struct Changing {
    keys: [u64; KEY_FILTER_BITS / 64],
    /// Each session, with its highest call.
    sessions: Vec<(u64, u64)>,
}

fn bit_of(key: &[u8]) -> (usize, u64) {
    // The low bits of the hash choose the shard, so a run's keys share them.
    let bit = (xxhash_rust::xxh3::xxh3_64(key) >> 32) as usize % KEY_FILTER_BITS;
    (bit / 64, 1 << (bit % 64))
}

impl Changing {
    /// Notes the call, unless its outcome may depend on one that is noted already.
    fn admit(&mut self, call: &Call, op: &Op) -> bool {
        let is_blind = matches!(op, Op::Put(Put { prev_kv: false, ignore_value: false, ignore_lease: false, .. }));
        let mut reads_a_change = false;
        if !is_blind {
            op.for_each_key(&mut |key| {
                let (word, bit) = bit_of(key);
                reads_a_change |= self.keys[word] & bit != 0;
            });
        }
        if reads_a_change {
            return false;
        }
        if let Some(once) = &call.once {
            match self.sessions.iter_mut().rfind(|(session, _)| *session == once.session) {
                Some((_, highest)) if *highest >= once.call => return false,
                Some((_, highest)) => *highest = once.call,
                None => self.sessions.push((once.session, once.call)),
            }
        }
        op.for_each_key(&mut |key| {
            let (word, bit) = bit_of(key);
            self.keys[word] |= bit;
        });
        true
    }
}

fn op_of(call: &Call) -> &Op {
    let Request::Kv(op) = &call.request else { unreachable!("a run holds only calls on keys") };
    op
}

/// Gives `conclude` each call's place and what became of it, in order: `None` if it must be evaluated alone. False if
/// the calls can't be evaluated just now, and then nothing was done.
pub(in crate::engine::node) fn evaluate_run<'c>(
    (node, epoch, now): (&Node, &Epoch, Moment),
    shards: ShardSet,
    calls: impl Iterator<Item = &'c Call> + Clone,
    effects: &mut EffectBuffer,
    out: &mut Outbox,
    mut conclude: impl FnMut(usize, Option<Evaluated>),
) -> bool {
    let Some(mut evaluator) = Evaluator::begin(node, epoch, now, shards, effects) else { return false };
    if node.is_applying(shards) {
        return false;
    }
    if shards.len() == 1
        && let Some(last) = gather_puts(calls.clone()).and_then(|batch| evaluator.put_all(batch, out))
    {
        for (place, later) in (0..calls.count() as i64).rev().enumerate() {
            let (result, revision) =
                (Ok(Response::Kv(OpResult::Put(PutResult::default()))), Revision(last.revision.0 - later));
            conclude(place, Some(Evaluated { result, revision, visible_at: last.seq, has_written: true }));
        }
        return true;
    }
    let held = evaluator.held_spans();
    warm(&evaluator.loans, shards, node.shards.len(), calls.clone().map(op_of), true);
    let mut calls = calls.enumerate().peekable();
    let mut decided = Vec::with_capacity(calls.size_hint().0);
    while calls.peek().is_some() {
        let mut changing = Changing { keys: [0; _], sessions: Vec::new() };
        let mut position = epoch.sequencer.newest();
        let (mut count, mut written) = (Position::default(), ShardSet::EMPTY);
        while let Some((place, call)) = calls.next_if(|(_, call)| changing.admit(call, op_of(call))) {
            let is_held = held.as_ref().is_some_and(|held| held.0.is_written_by(op_of(call)));
            let decision = if is_held { Decision::Alone } else { evaluator.decide(call, position) };
            if let Decision::Planned { plan, recorded } = &decision
                && !recorded.is_empty()
            {
                (count, written) = (count.next(changes_keys(plan)), written.union(*recorded));
            }
            decided.push((place, call, decision));
        }
        if !written.is_empty() {
            let unbounded = written.iter().filter(|shard| evaluator.numbering.unbounded.contains(*shard));
            position = epoch.sequencer.take_run(unbounded, count);
        }
        for (place, call, decision) in decided.drain(..) {
            conclude(place, evaluator.carry_out(call, decision, &mut position, out));
        }
    }
    true
}

fn changes_keys(plan: &Result<Plan, Error>) -> bool {
    plan.as_ref().is_ok_and(|plan| !plan.written.is_empty())
}

impl Evaluator<'_> {
    #[inline]
    fn decide(&mut self, call: &Call, newest: Position) -> Decision {
        if self.shards != self.node.all_shards() && !self.guarded_leases(call).is_empty() {
            return Decision::Alone;
        }
        if let Err(error) = self.admit(call) {
            let (revision, visible_at) = (newest.revision, newest.seq);
            return Decision::Answered(Evaluated { result: Err(error), revision, visible_at, has_written: false });
        }
        if let Some(recalled) = call.once.as_ref().and_then(|once| self.recall(call, once)) {
            return Decision::Answered(recalled);
        }
        let home = std::mem::take(&mut self.numbering.written);
        let plan = self.plan_op(op_of(call), newest.revision);
        let recorded = match &plan {
            Err(Error::NoSpace) => return Decision::Alone,
            Ok(plan) if !plan.written.is_empty() => plan.written.union(home),
            _ if call.once.as_ref().is_some_and(must_leave_receipt) => home,
            _ => ShardSet::EMPTY,
        };
        Decision::Planned { plan, recorded }
    }

    /// `position` is that of the run's calls so far, and moves on if this one takes a number.
    #[inline]
    fn carry_out(
        &mut self,
        call: &Call,
        decision: Decision,
        position: &mut Position,
        out: &mut Outbox,
    ) -> Option<Evaluated> {
        let (plan, recorded) = match decision {
            Decision::Alone => return None,
            Decision::Answered(evaluated) => {
                return Some(Evaluated { visible_at: evaluated.visible_at.max(position.seq), ..evaluated });
            }
            Decision::Planned { plan, recorded } => (plan, recorded),
        };
        let before = *position;
        if !recorded.is_empty() {
            *position = before.next(changes_keys(&plan));
            (self.numbering.written, self.numbering.taken) = (recorded, Some((before, *position)));
        }
        let result = plan.map(|plan| Response::Kv(self.apply_op(op_of(call), plan, position.revision)));
        Some(match &call.once {
            // Later calls of the run have their numbers already, and may change what this one saw.
            _ if recorded.is_empty() => {
                Evaluated { result, revision: position.revision, visible_at: position.seq, has_written: false }
            }
            Some(once) => self.finish_once(call, once, result, out),
            None => self.finish(result, None, out),
        })
    }
}
