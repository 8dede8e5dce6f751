//! Evaluates a call on the primary in steps: a write that may be long, or the listing of a lease's keys.
//!
//! It begins with every shard borrowed, at the newest revision, and most calls end in that same step. A longer one
//! goes on reading at that revision while other writes pass it. Then it borrows every shard again, makes sure that
//! nothing it rests on has changed, and takes its number.

use std::mem::{replace, take};
use std::sync::Arc;

use super::{Evaluated, Evaluator, must_leave_receipt};
use crate::api::{Error, LeaseInfo, LeaseRequest, Op, OpResult, Request, Response};
use crate::engine::mvcc::{self, Budget, Evaluation, Garbage, LeasedKeys, Recheck, Restamping, SpanSet};
use crate::engine::node::epoch::Epoch;
use crate::engine::node::holds::HeldSpans;
use crate::engine::node::mail::Outbox;
use crate::engine::node::visibility::Pin;
use crate::engine::node::{Call, Node};
use crate::engine::order::ANSWER_BYTES_MAX;
use crate::engine::types::{Moment, Position};

/// After this many conflicts a transaction holds its spans.
const CONFLICTS_MAX: u32 = 2;
/// Checking a draft may take this many steps, and two for each that drafting took. If it needs more, other writes are
/// arriving faster than it can look at them.
const RECHECK_STEPS_MIN: usize = 8;

pub(in crate::engine::node) fn needs_steps(request: &Request) -> bool {
    match request {
        Request::Kv(op) => mvcc::needs_steps(op),
        _ => matches!(request, Request::Lease(LeaseRequest::TimeToLive { keys: true, .. })),
    }
}

/// What one step works with.
pub(in crate::engine::node) struct Surroundings<'a> {
    pub node: &'a Arc<Node>,
    pub now: Moment,
    pub call: &'a Call,
    pub budget: &'a mut Budget,
    pub garbage: &'a mut Garbage,
    pub out: &'a mut Outbox,
}

pub(in crate::engine::node) enum Progress {
    Unfinished,
    /// Another write holds what it needs, or the primary is handing over.
    Blocked,
    Done(Evaluated),
    EpochEnded,
}

/// The state that a call reads: the newest when it began.
struct Basis {
    position: Position,
    _pin: Pin,
}

struct Attempt {
    basis: Basis,
    evaluation: Evaluation,
    recheck_steps_left: usize,
}

#[derive(Default)]
enum Stage {
    #[default]
    Unbegun,
    Listing(Basis, LeaseInfo, LeasedKeys),
    Drafting(Attempt),
    Drafted(Attempt, Result<OpResult, Error>),
    Restamping(Restamping, Evaluated),
}

pub(in crate::engine::node) struct SteppedCall {
    epoch: Arc<Epoch>,
    stage: Stage,
    conflicts: u32,
    /// Of all its attempts so far.
    footprint: Arc<SpanSet>,
    held: Option<Arc<HeldSpans>>,
}

impl Basis {
    /// Only an answer that changes nothing can be given as of an earlier state.
    fn observe(&self, result: Result<Response, Error>) -> Progress {
        let Position { seq, revision } = self.position;
        Progress::Done(Evaluated { result, revision, visible_at: seq, has_written: false })
    }
}

impl<'a> Surroundings<'a> {
    fn op(&self) -> &'a Op {
        let Request::Kv(op) = &self.call.request else { unreachable!("only an operation on keys is drafted") };
        op
    }
}

impl SteppedCall {
    pub fn new(epoch: Arc<Epoch>) -> Self {
        Self { epoch, stage: Stage::Unbegun, conflicts: 0, footprint: Arc::default(), held: None }
    }

    pub fn is_numbered(&self) -> bool {
        matches!(self.stage, Stage::Restamping(..))
    }

    /// Forgets the attempt in progress.
    pub fn rewind(&mut self, garbage: &mut Garbage) {
        match take(&mut self.stage) {
            Stage::Unbegun => {}
            Stage::Listing(_, _, keys) => keys.discard(garbage),
            Stage::Drafting(attempt) => attempt.evaluation.discard(garbage),
            Stage::Drafted(attempt, result) => {
                attempt.evaluation.discard(garbage);
                result.into_iter().for_each(|result| garbage.add_result(result));
            }
            Stage::Restamping(_, evaluated) => {
                if let Ok(Response::Kv(result)) = evaluated.result {
                    garbage.add_result(result);
                }
            }
        }
    }

    /// After [`Progress::Done`] or [`Progress::EpochEnded`] it has only to be rewound.
    pub fn step(&mut self, around: &mut Surroundings) -> Progress {
        let (node, epoch, effects) = (around.node, self.epoch.clone(), &mut Vec::new());
        if epoch.is_ended() {
            return Progress::EpochEnded;
        }
        match &mut self.stage {
            Stage::Listing(basis, info, keys) => match keys.step(&**node, around.budget).transpose() {
                Some(keys) => basis.observe(keys.map(|keys| Response::Lease(LeaseInfo { keys, ..take(info) }))),
                None => Progress::Unfinished,
            },
            Stage::Drafting(_) => self.draft(None, around),
            Stage::Restamping(restamping, evaluated) => {
                let Ok(Response::Kv(result)) = &mut evaluated.result else { unreachable!("a refusal shows no key") };
                if !restamping.step(result, around.budget) {
                    return Progress::Unfinished;
                }
                let result = replace(&mut evaluated.result, Ok(Response::Done));
                Progress::Done(Evaluated { result, ..*evaluated })
            }
            Stage::Unbegun | Stage::Drafted(..) => {
                let evaluator = Evaluator::begin(node, &epoch, around.now, node.all_shards(), effects);
                match evaluator.filter(|_| !node.is_applying(node.all_shards())) {
                    Some(evaluator) if matches!(self.stage, Stage::Unbegun) => self.begin(evaluator, around),
                    Some(evaluator) => self.commit(evaluator, around),
                    None => Progress::Blocked,
                }
            }
        }
    }

    fn begin(&mut self, mut evaluator: Evaluator, around: &mut Surroundings) -> Progress {
        if let Some(evaluated) = evaluator.screen(around.call, around.out) {
            return Progress::Done(evaluated);
        }
        let position = self.epoch.sequencer.newest();
        let basis = |oldest| Basis { position, _pin: around.node.pin_revision(oldest) };
        if let Request::Lease(LeaseRequest::TimeToLive { id, .. }) = around.call.request {
            let info = evaluator.describe(&self.epoch.newest.read(), id);
            self.stage = Stage::Listing(basis(position.revision), info, LeasedKeys::new(id, position.revision));
            drop(evaluator);
            return self.step(around);
        }
        let context = match evaluator.context_for(around.op(), position.revision) {
            Ok(context) => context,
            Err(error) => return refuse(evaluator, error, around),
        };
        if self.conflicts >= CONFLICTS_MAX {
            self.held = None;
            self.held = evaluator.hold_spans(self.footprint.clone());
            if self.held.is_none() {
                return Progress::Blocked;
            }
        }
        self.stage = Stage::Drafting(Attempt {
            basis: basis(mvcc::oldest_read(around.op(), position.revision)),
            evaluation: Evaluation::of_write(&context, self.footprint.clone()),
            recheck_steps_left: RECHECK_STEPS_MIN,
        });
        self.draft(Some(evaluator), around)
    }

    fn draft(&mut self, mut evaluator: Option<Evaluator>, around: &mut Surroundings) -> Progress {
        let Stage::Drafting(attempt) = &mut self.stage else { unreachable!("drafting has begun") };
        let (op, lease_exists) = (around.op(), &|lease| self.epoch.newest.read().meta.leases.get(lease).is_some());
        let stepped = match &mut evaluator {
            Some(evaluator) => attempt.evaluation.step(op, &evaluator.lent(), lease_exists, around.budget),
            None => attempt.evaluation.step(op, &**around.node, lease_exists, around.budget),
        };
        attempt.recheck_steps_left += 2;
        let Some(result) = stepped.transpose() else { return Progress::Unfinished };
        let leaves_receipt = around.call.once.as_ref().is_some_and(must_leave_receipt);
        let lacks_room = matches!(result, Err(Error::NoSpace));
        if !leaves_receipt && !lacks_room && !attempt.evaluation.draft().needs_recheck(result.is_err()) {
            return attempt.basis.observe(result.map(Response::Kv));
        }
        let Stage::Drafting(attempt) = take(&mut self.stage) else { unreachable!("drafting has begun") };
        self.stage = Stage::Drafted(attempt, result);
        evaluator.map_or(Progress::Unfinished, |evaluator| self.commit(evaluator, around))
    }

    /// Numbers the draft, if all that it rests on still holds.
    fn commit(&mut self, mut evaluator: Evaluator, around: &mut Surroundings) -> Progress {
        let Stage::Drafted(attempt, result) = &mut self.stage else { unreachable!("drafting is done") };
        let draft = attempt.evaluation.draft();
        let is_held = self.held.as_ref().is_some_and(|held| Arc::ptr_eq(&held.0, &draft.footprint));
        match if is_held { Recheck::Holds } else { draft.recheck(&evaluator.lent(), around.budget) } {
            Recheck::Holds => {}
            Recheck::Conflict => return self.start_again(1, around),
            Recheck::Unfinished if attempt.recheck_steps_left == 0 => return self.start_again(CONFLICTS_MAX, around),
            Recheck::Unfinished => {
                attempt.recheck_steps_left -= 1;
                return Progress::Unfinished;
            }
        }
        if self.held.is_none() && evaluator.must_wait(&around.call.request) {
            return Progress::Blocked;
        }
        if let Some(evaluated) = evaluator.screen(around.call, around.out) {
            return Progress::Done(evaluated);
        }
        let allowed = match evaluator.context_for(around.op(), self.epoch.sequencer.newest().revision) {
            Ok(context) if !draft.fits(&context) => return self.start_again(1, around),
            Ok(context) if matches!(result, Err(Error::NoSpace)) && draft.check_cost(&context).is_ok() => {
                return self.start_again(0, around);
            }
            context => {
                context.and_then(|context| result.as_ref().map_err(|error| *error).and(draft.check_cost(&context)))
            }
        };
        if let Err(error) = allowed {
            return refuse(evaluator, error, around);
        }
        let Stage::Drafted(attempt, Ok(result)) = take(&mut self.stage) else { unreachable!("the draft is allowed") };
        self.number(evaluator, attempt.evaluation, result, around)
    }

    fn number(
        &mut self,
        mut evaluator: Evaluator,
        mut evaluation: Evaluation,
        mut result: OpResult,
        around: &mut Surroundings,
    ) -> Progress {
        let fits_receipt = evaluation.result_bytes() <= ANSWER_BYTES_MAX as u64;
        let (draft, mut restamping) = (evaluation.draft(), None);
        if !draft.written.is_empty() {
            let revision = evaluator.numbering.take(draft.written, true).revision;
            evaluator.effects.append(&mut draft.effects);
            evaluator.apply_effects(revision, around.budget, around.out);
            restamping = draft.restamping(revision);
        }
        evaluation.discard(around.garbage);
        self.held = None;
        if around.call.once.is_some() && fits_receipt {
            restamping.iter_mut().for_each(|restamping| _ = restamping.step(&mut result, &mut Budget::endless()));
            return Progress::Done(evaluator.conclude(around.call, Ok(Response::Kv(result)), around.out));
        }
        // A receipt that can't hold the result tells a retry so.
        let evaluated = evaluator.conclude(around.call, Err(Error::ReceiptLapsed), around.out);
        let evaluated = Evaluated { result: Ok(Response::Kv(result)), ..evaluated };
        let Some(restamping) = restamping else { return Progress::Done(evaluated) };
        self.stage = Stage::Restamping(restamping, evaluated);
        Progress::Unfinished
    }

    fn start_again(&mut self, conflicts: u32, around: &mut Surroundings) -> Progress {
        if let Stage::Drafted(attempt, _) = &mut self.stage {
            self.footprint = attempt.evaluation.draft().footprint.clone();
        }
        self.conflicts += conflicts;
        around.node.counters.transaction_conflicts.add(1);
        self.rewind(around.garbage);
        Progress::Unfinished
    }
}

fn refuse(mut evaluator: Evaluator, error: Error, around: &mut Surroundings) -> Progress {
    if error == Error::NoSpace && evaluator.awaits_room() {
        return Progress::Blocked;
    }
    Progress::Done(evaluator.conclude(around.call, Err(error), around.out))
}
