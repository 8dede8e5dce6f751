//! Evaluates requests on the primary, with every shard that they need to themselves.

mod cluster;
mod expiring;
mod holding;
mod keys;
mod leases;
mod lineage;
mod puts;
mod run;
mod stepped;

pub(super) use self::cluster::raise_no_space;
pub(super) use self::puts::evaluate_puts;
pub(super) use self::run::evaluate_run;
pub(super) use self::stepped::{Progress, SteppedCall, Surroundings, needs_steps};
use super::epoch::{Epoch, Newest};
use super::mail::Outbox;
use super::shard_state::{Intake, Loans, Policy};
use super::{Call, Node};
use crate::api::{AlarmKind, AlarmRequest, Error, LeaseRequest, Once, Request, Response, Revision};
use crate::engine::meta::{Format, MetaChange};
use crate::engine::mvcc::{self, Effect};
use crate::engine::order::{Answer, Earlier, Mark, Receipt, Record};
use crate::engine::types::{Moment, Position, Seq, ShardId, ShardSet};

pub(super) struct Evaluated {
    pub result: Result<Response, Error>,
    pub revision: Revision,
    /// Nothing may be said of the result before the frontier reaches this.
    pub visible_at: Seq,
    /// If not, the result is an observation, which a quorum must confirm as it does a read.
    pub has_written: bool,
}

/// Kept by a core between evaluations, for its allocation.
pub(super) type EffectBuffer = Vec<(ShardId, Effect)>;

pub(super) struct Evaluator<'a> {
    node: &'a Node,
    epoch: &'a Epoch,
    now: Moment,
    /// Read once, so that a token can't expire between two checks. 0 while auth is off.
    unix_seconds: u64,
    shards: ShardSet,
    loans: Loans<'a>,
    numbering: Numbering<'a>,
    effects: &'a mut EffectBuffer,
    meta: Option<Box<MetaChange>>,
    /// The room that the last write was told of.
    offered_bytes: u64,
    /// What the writes that are planned and not yet applied will take of it.
    planned_bytes: u64,
}

/// Takes an evaluator's one position.
struct Numbering<'a> {
    epoch: &'a Epoch,
    /// The borrowed shards that have nothing uncommitted.
    unbounded: ShardSet,
    /// The shards that get a record, if a position is taken.
    written: ShardSet,
    /// The position before the evaluator's, and its own.
    taken: Option<(Position, Position)>,
}

impl Numbering<'_> {
    fn take(&mut self, written: ShardSet, changes_keys: bool) -> Position {
        self.take_run(written, Position::default().next(changes_keys))
    }

    /// Takes as many `seq`s and revisions as `count` holds, for one record in each shard.
    fn take_run(&mut self, written: ShardSet, count: Position) -> Position {
        assert!(self.taken.is_none(), "a request takes one position");
        self.written = self.written.union(written);
        let unbounded = self.written.iter().filter(|shard| self.unbounded.contains(*shard));
        let before = self.epoch.sequencer.take_run(unbounded, count);
        let after =
            Position { seq: Seq(before.seq.0 + count.seq.0), revision: Revision(before.revision.0 + count.revision.0) };
        self.taken.insert((before, after)).1
    }
}

/// `None` if the call can't be evaluated just now: then nothing was done.
pub(super) fn evaluate(
    node: &Node,
    epoch: &Epoch,
    now: Moment,
    call: &Call,
    effects: &mut EffectBuffer,
    out: &mut Outbox,
) -> Option<Evaluated> {
    let mut evaluator = Evaluator::begin(node, epoch, now, shards_needed(node, &call.request), effects)?;
    if evaluator.shards != node.all_shards() && !evaluator.guarded_leases(call).is_empty() {
        drop(evaluator);
        evaluator = Evaluator::begin(node, epoch, now, node.all_shards(), effects)?;
    }
    if evaluator.must_wait(&call.request) {
        return None;
    }
    if let Some(evaluated) = evaluator.screen(call, out) {
        return Some(evaluated);
    }
    let result = evaluator.run(call, out);
    if matches!(result, Err(Error::NoSpace)) && evaluator.awaits_room() {
        return None;
    }
    Some(evaluator.conclude(call, result, out))
}

/// A retry leaves one even if it changes nothing: the first attempt may yet arrive, and must not apply after the
/// client was told that nothing did.
fn must_leave_receipt(once: &Once) -> bool {
    once.retry_since.is_some()
}

/// Whatever changes a policy, or the keys of a lease, needs every shard.
fn shards_needed(node: &Node, request: &Request) -> ShardSet {
    match request {
        Request::Kv(op) => mvcc::shards_of(op, node.shards.len()),
        Request::Take(span) => mvcc::shards_of_span(span, node.shards.len()),
        Request::Expiring(expiring) => {
            mvcc::shards_of(&expiring.write, node.shards.len()).union(ShardSet::only(ShardId::META))
        }
        Request::Lease(
            LeaseRequest::Grant { .. } | LeaseRequest::KeepAlive { .. } | LeaseRequest::TimeToLive { keys: false, .. },
        ) => ShardSet::only(ShardId::META),
        _ => node.all_shards(),
    }
}

/// The shard that keeps a call's receipt. It depends on the request alone, so every attempt looks in the same one.
fn home_of(node: &Node, request: &Request, borrowed: ShardSet) -> ShardId {
    let needed = if borrowed.len() == 1 { borrowed } else { shards_needed(node, request) };
    needed.iter().next().expect("a write needs a shard")
}

impl<'a> Evaluator<'a> {
    pub fn begin(
        node: &'a Node,
        epoch: &'a Epoch,
        now: Moment,
        shards: ShardSet,
        effects: &'a mut EffectBuffer,
    ) -> Option<Self> {
        Self::begin_even_if_paused(node, epoch, now, shards, effects).filter(|_| epoch.is_evaluating())
    }

    /// For the coordinator, which is what pauses an epoch.
    pub fn begin_even_if_paused(
        node: &'a Node,
        epoch: &'a Epoch,
        now: Moment,
        shards: ShardSet,
        effects: &'a mut EffectBuffer,
    ) -> Option<Self> {
        let loans = node.borrow(shards);
        let mut unbounded = ShardSet::EMPTY;
        for (shard, loan) in shards.iter().zip(&loans) {
            if loan.0.intake.as_ref().filter(|intake| intake.term == epoch.term)?.bounds.is_empty() {
                unbounded.insert(shard);
            }
        }
        let numbering = Numbering { epoch, unbounded, written: ShardSet::EMPTY, taken: None };
        let mut evaluator = Self {
            node,
            epoch,
            now,
            unix_seconds: 0,
            shards,
            loans,
            numbering,
            effects,
            meta: None,
            offered_bytes: 0,
            planned_bytes: 0,
        };
        if evaluator.policy().auth.is_enabled() {
            evaluator.unix_seconds = node.host.unix_seconds();
        }
        (!epoch.is_ended()).then_some(evaluator)
    }

    fn intakes(&self) -> impl Iterator<Item = &Intake> {
        self.loans.iter().filter_map(|loan| loan.0.intake.as_ref())
    }

    pub fn policy(&self) -> &Policy {
        &self.intakes().next().expect("an evaluator has an open shard").policy
    }

    /// What becomes of a call that is not admitted, or has been applied before.
    fn screen(&mut self, call: &Call, out: &mut Outbox) -> Option<Evaluated> {
        match self.admit(call) {
            Ok(()) => self.recall(call, call.once.as_ref()?),
            Err(error) => Some(self.finish(Err(error), None, out)),
        }
    }

    /// Queues the records of a call that has passed [`Self::screen`] and been run.
    fn conclude(&mut self, call: &Call, result: Result<Response, Error>, out: &mut Outbox) -> Evaluated {
        let Some(once) = &call.once else { return self.finish(result, None, out) };
        if self.numbering.taken.is_none() && must_leave_receipt(once) {
            self.numbering.take(ShardSet::EMPTY, false);
        }
        self.finish_once(call, once, result, out)
    }

    /// Refusals that leave no receipt, because they say nothing about an earlier attempt.
    fn admit(&self, call: &Call) -> Result<(), Error> {
        if self.policy().auth.is_enabled() {
            self.policy().auth.authorize(&call.caller, &call.request, self.unix_seconds)?;
            self.node.note_token_use(&self.policy().auth, &call.caller);
            self.authorize_leased_keys(call)?;
        }
        self.check_backlog()
    }

    fn check_backlog(&self) -> Result<(), Error> {
        let share_bytes = self.node.settings.limits.backlog_bytes_max / self.node.shards.len();
        if self.intakes().any(|intake| intake.backlog_bytes > share_bytes) {
            return Err(Error::TooManyRequests);
        }
        Ok(())
    }

    fn recall(&mut self, call: &Call, once: &Once) -> Option<Evaluated> {
        let home = home_of(self.node, &call.request, self.shards);
        let (result, revision) =
            match self.loans[self.shards.rank(home)].0.receipts.find(once, || Mark::of(&call.request, once)) {
                Earlier::NeverApplied => {
                    self.numbering.written.insert(home);
                    return None;
                }
                Earlier::Applied(position, answer) => (answer.to_result(), position.revision),
                Earlier::Refused(error) => (Err(error), Revision::default()),
            };
        self.node.counters.retries_deduplicated.add(1);
        Some(Evaluated { result, revision, visible_at: self.epoch.sequencer.newest().seq, has_written: false })
    }

    fn run(&mut self, call: &Call, out: &mut Outbox) -> Result<Response, Error> {
        match &call.request {
            Request::Kv(op) => self.run_op(op).map(Response::Kv),
            Request::Take(_) | Request::Expiring(_) if self.policy().format < Format::V2 => Err(Error::Unsupported),
            Request::Take(span) => self.take_first(span).map(Response::Kv),
            Request::Expiring(expiring) => self.run_expiring(expiring).map(Response::Kv),
            Request::Compact { revision, .. } => self.compact(*revision),
            Request::Lease(request) => self.run_lease(request, out),
            Request::Member(request) => self.run_member(request).map(Response::Members),
            Request::Alarm(AlarmRequest::Raise(alarm)) => self.set_alarm(*alarm, true),
            Request::Alarm(AlarmRequest::Disarm(alarm)) => self.set_alarm(*alarm, false),
            Request::Auth(request) => self.run_auth(request),
            Request::MovePrimary { target } => self.check_successor(*target),
            Request::Alarm(AlarmRequest::List) | Request::Status | Request::Hash { .. } => Err(Error::Unsupported),
        }
    }

    /// How much a write may store.
    fn room_bytes(&mut self) -> Result<u64, Error> {
        if self.policy().alarms.is_raised(AlarmKind::NoSpace) {
            return Err(Error::NoSpace);
        }
        self.offered_bytes =
            self.node.room_bytes(self.loans.iter().map(|loan| &*loan.0)).saturating_sub(self.planned_bytes);
        Ok(self.offered_bytes)
    }

    /// True if a write that was refused for want of room is to be evaluated again shortly.
    fn awaits_room(&mut self) -> bool {
        let (offered_bytes, is_making_room) =
            (self.offered_bytes, self.node.is_making_room(self.now, self.policy().compacted));
        self.room_bytes().is_ok_and(|room_bytes| is_making_room || room_bytes > offered_bytes)
    }

    /// Numbers and applies a change to the state other than keys. `keyed` are the shards where it also changes keys.
    fn change_meta(&mut self, newest: &mut Newest, change: MetaChange, keyed: ShardSet) -> Position {
        let position = self.numbering.take(keyed.union(ShardSet::only(ShardId::META)), !keyed.is_empty());
        newest.meta.apply(&change);
        if !change.is_about_leases() {
            assert_eq!(self.shards, self.node.all_shards(), "every policy changes at once");
            for intake in self.loans.iter_mut().filter_map(|loan| loan.0.intake.as_mut()) {
                intake.policy = Policy::of(&newest.meta);
            }
        }
        self.node.stage_meta(position.seq, change.clone());
        self.meta = Some(Box::new(change));
        position
    }

    pub fn write_meta(&mut self, change: MetaChange) {
        let epoch = self.epoch;
        self.change_meta(&mut epoch.newest.write(), change, ShardSet::EMPTY);
    }

    fn finish_once(
        &mut self,
        call: &Call,
        once: &Once,
        result: Result<Response, Error>,
        out: &mut Outbox,
    ) -> Evaluated {
        let receipt = self.numbering.taken.map(|(_, position)| {
            let Once { session, call: number, done_below, .. } = *once;
            let mark = (self.policy().format >= Format::V2).then(|| Mark::of(&call.request, once));
            let receipt = Receipt { session, call: number, done_below, answer: Answer::of(&result, mark) };
            let home = home_of(self.node, &call.request, self.shards);
            let bytes_max = self.node.settings.limits.receipt_bytes_per_shard_max;
            self.loans[self.shards.rank(home)].0.receipts.keep(position, receipt.clone(), bytes_max);
            (home, receipt)
        });
        self.finish(result, receipt, out)
    }

    fn finish(
        &mut self,
        result: Result<Response, Error>,
        receipt: Option<(ShardId, Receipt)>,
        out: &mut Outbox,
    ) -> Evaluated {
        let written = self.queue_records(receipt, out);
        let position = written.unwrap_or_else(|| self.epoch.sequencer.newest());
        Evaluated { result, revision: position.revision, visible_at: position.seq, has_written: written.is_some() }
    }

    /// Queues what was last numbered in each shard that it wrote. The evaluator may then take another position.
    pub fn queue_records(&mut self, mut receipt: Option<(ShardId, Receipt)>, out: &mut Outbox) -> Option<Position> {
        let (before, position) = self.numbering.taken.take()?;
        let written = std::mem::take(&mut self.numbering.written);
        for shard in written.iter() {
            let mut record = Record::new(position, written);
            match self.effects.as_slice() {
                [(of, _)] if *of == shard => record.effects.extend(self.effects.pop().map(|(_, effect)| effect)),
                _ => record.effects.extend(self.effects.extract_if(.., |(of, _)| *of == shard).map(|(_, of)| of)),
            }
            record.meta = self.meta.take_if(|_| shard == ShardId::META);
            record.receipt = receipt.take_if(|(home, _)| *home == shard).map(|(_, receipt)| receipt);
            let intake = self.loans[self.shards.rank(shard)].0.intake.as_mut().expect("an evaluator's shards are open");
            if intake.queue(before, record, &self.node.settings.limits) {
                out.wake(self.node.identity.owner_of(shard));
            }
            self.numbering.unbounded.remove(shard);
        }
        assert!(self.effects.is_empty(), "every effect is in a written shard");
        Some(position)
    }
}
