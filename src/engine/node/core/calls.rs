//! Decides where each call is answered, and sends the answer back to where it came from.

use super::barrier::Reader;
use super::jobs::Work;
use super::open_call::{Next, OpenCall, Origin, Released};
use super::roll_call::needs_roll_call;
use super::runs::joins_runs;
use super::{Core, Seen};
use crate::api::{Error, LeaseRequest, MemberRequest, Op, Outcome, Reply, Request, Response, Revision};
use crate::engine::meta::Format;
use crate::engine::mvcc;
use crate::engine::node::evaluate::{self, Evaluated, SteppedCall};
use crate::engine::node::mail::CoordinatorEvent;
use crate::engine::node::message::Note;
use crate::engine::node::{Answer, Call, PutAnswers, PutBatch, Ticket};
use crate::engine::types::Moment;

enum Route {
    /// From this node's state, once it has reached the revision.
    Local(Revision),
    /// From this node's state, once it has reached a confirmed frontier.
    Confirmed,
    Primary,
}

/// The revision that a read which needs no quorum waits for. `None` if any part of it is linearizable.
fn local_revision(op: &Op) -> Option<Revision> {
    match op {
        Op::Range(range) => (range.serializable || range.min_revision >= Revision::FIRST).then_some(range.min_revision),
        // With no operation to say otherwise, the compares are linearizable.
        Op::Txn(txn) => txn.success.iter().chain(&txn.failure).map(local_revision).reduce(|a, b| Some(a?.max(b?)))?,
        Op::Put(_) | Op::Delete(_) | Op::Add(_) => None,
    }
}

fn route_of(request: &Request) -> Route {
    match request {
        Request::Status | Request::Hash { .. } | Request::Member(MemberRequest::List { linearizable: false }) => {
            Route::Local(Revision::default())
        }
        Request::Lease(LeaseRequest::TimeToLive { .. }) => Route::Primary,
        _ if !request.is_read_only() => Route::Primary,
        Request::Kv(op) => local_revision(op).map_or(Route::Confirmed, Route::Local),
        _ => Route::Confirmed,
    }
}

/// True of the calls that a long write can hold up.
fn writes_keys(request: &Request) -> bool {
    matches!(request, Request::Kv(_) | Request::Lease(LeaseRequest::Revoke { .. })) && !request.is_read_only()
}

impl Core {
    /// Takes calls that arrived together, and returns the answers that are known at once. Each other call is answered
    /// exactly once, in an [`Output::Replies`](crate::engine::node::Output). `now` must have been read after the calls
    /// arrived, because a renewed lease counts from it.
    pub fn submit(&mut self, now: Moment, calls: impl IntoIterator<Item = (Ticket, Call)>) -> Vec<Answer> {
        self.set_time(now);
        if self.seen.standing.draining.is_some() {
            return calls.into_iter().map(|(ticket, _)| (ticket, Err(Error::Stopped))).collect();
        }
        self.take_calls(calls.into_iter().map(|(ticket, call)| (Origin::Client(ticket), call)));
        std::mem::take(&mut self.out.answers)
    }

    /// Takes the puts whole if it can, with tickets from `first` on. If not it does nothing, and the caller submits them
    /// as calls.
    pub fn submit_puts(&mut self, now: Moment, first: Ticket, batch: PutBatch) -> bool {
        self.set_time(now);
        let (standing, count) = (&self.seen.standing, batch.puts.lengths.len());
        let has_room = self.open_calls + count <= self.node.settings.limits.calls_per_core_max;
        let Some(epoch) = standing.epoch.as_ref().filter(|_| has_room && standing.draining.is_none()) else {
            return false;
        };
        let setting = (&*self.node, &**epoch, self.now);
        let Some(last) = evaluate::evaluate_puts(setting, batch, &mut self.effects, &mut self.out) else {
            return false;
        };
        self.open_calls += count;
        self.await_frontier_for_puts(PutAnswers { first, count, header: self.node.header_at(last.revision) }, last.seq);
        true
    }

    pub(super) fn take_calls(&mut self, calls: impl IntoIterator<Item = (Origin, Call)>) {
        let deadline = self.now + self.node.settings.request_timeout;
        calls.into_iter().for_each(|(origin, call)| self.take_call(OpenCall { origin, call, deadline }));
        self.run_gathered();
    }

    #[inline]
    fn take_call(&mut self, mut pending: OpenCall) {
        self.open_calls += 1;
        pending.call.once.take_if(|_| !pending.call.request.is_deduplicated());
        match self.check_call(&pending.call.request) {
            Ok(None) => self.route(pending),
            Ok(Some(unfinished)) => self.start_job(pending, Work::Check(unfinished)),
            Err(error) => self.respond(pending.origin, Err(error)),
        }
    }

    fn check_call(&self, request: &Request) -> Result<Option<mvcc::OverlapCheck>, Error> {
        if self.open_calls > self.node.settings.limits.calls_per_core_max {
            return Err(Error::TooManyRequests);
        }
        match request {
            Request::Kv(op) => mvcc::begin_validation(op, self.node.settings.txn_ops_max),
            Request::Take(span) if span.key.is_empty() => Err(Error::EmptyKey),
            Request::Expiring(expiring) => mvcc::validate_expiring(expiring).map(|()| None),
            Request::MovePrimary { .. } if self.seen.standing.epoch.is_none() => Err(Error::NotPrimary),
            _ => Ok(None),
        }
    }

    pub(super) fn route(&mut self, pending: OpenCall) {
        match route_of(&pending.call.request) {
            Route::Local(revision) => self.read_once_exposed(pending, revision),
            Route::Confirmed if self.leads_alone() => self.read_confirmed(pending),
            Route::Confirmed => self.barrier.wait(Reader::Call(pending)),
            Route::Primary if self.seen.standing.epoch.is_some() => match needs_roll_call(&pending.call.request) {
                true => self.begin_roll_call(pending),
                false => self.evaluate(pending),
            },
            Route::Primary if matches!(pending.origin, Origin::Peer { .. }) => self.park(pending),
            Route::Primary => match self.seen.standing.primary {
                Some(_) if !self.may_forward(&pending.call.request) => {
                    self.respond(pending.origin, Err(Error::NotPrimary))
                }
                Some(primary) => self.forwarder.queue(primary, pending),
                None => self.park(pending),
            },
        }
    }

    fn begin_roll_call(&mut self, pending: OpenCall) {
        let term = self.seen.standing.epoch.as_ref().expect("only the primary calls the roll").term;
        let until = self.now + self.node.settings.election_timeout * 2;
        self.release(|core| core.roll_calls.begin(pending, &mut core.shards[0], term, until));
    }

    pub(super) fn end_roll_calls(&mut self) {
        self.release(|Self { roll_calls, now, shards, node, seen: Seen { standing, policy, .. }, .. }| {
            let led = standing.epoch.as_ref().filter(|_| standing.draining.is_none()).map(|epoch| epoch.term);
            roll_calls.end(*now, led, &shards[0], node, &policy.auth)
        });
    }

    /// A primary that knows only format 1 can't decode the later requests.
    fn may_forward(&self, request: &Request) -> bool {
        !matches!(request, Request::Take(_) | Request::Expiring(_)) || self.node.policy().format >= Format::V2
    }

    pub(super) fn leads_alone(&self) -> bool {
        let epoch = self.seen.standing.epoch.as_ref();
        epoch.is_some_and(|epoch| !epoch.is_ended() && self.shards[0].leads_alone(epoch.term))
    }

    #[inline]
    fn evaluate(&mut self, pending: OpenCall) {
        if joins_runs(&pending.call.request) {
            return self.gather_write(pending);
        }
        self.run_writes();
        self.evaluate_alone(pending);
    }

    pub(super) fn evaluate_alone(&mut self, pending: OpenCall) {
        let epoch = self.seen.standing.epoch.as_ref().expect("only the primary evaluates");
        if evaluate::needs_steps(&pending.call.request) {
            return self.start_job(pending, Work::Primary(Box::new(SteppedCall::new(epoch.clone()))));
        }
        let evaluated =
            evaluate::evaluate(&self.node, epoch, self.now, &pending.call, &mut self.effects, &mut self.out);
        self.conclude_evaluation(pending, evaluated);
    }

    pub(super) fn conclude_evaluation(&mut self, pending: OpenCall, evaluated: Option<Evaluated>) {
        let is_epoch_young = self.now - self.seen.primary_changed < self.node.settings.heartbeat * 4;
        match evaluated {
            None => self.park(pending),
            Some(evaluated) if matches!(evaluated.result, Err(Error::NotPrimary)) => {
                self.node.tell_coordinator(CoordinatorEvent::HandOver(None), &mut self.out);
                self.park(pending);
            }
            // A new primary has yet to hear from every member, and the removal of the old one always finds it so.
            Some(evaluated) if matches!(evaluated.result, Err(Error::Unhealthy)) && is_epoch_young => {
                self.park(pending)
            }
            // A full backlog says nothing about the data, and waiting behind it would defeat the refusal.
            Some(evaluated) if matches!(evaluated.result, Err(Error::TooManyRequests)) && !evaluated.has_written => {
                self.respond(pending.origin, Err(Error::TooManyRequests));
            }
            Some(evaluated) => self.await_frontier(pending, evaluated),
        }
    }

    pub(super) fn start_job(&mut self, pending: OpenCall, work: Work) {
        self.jobs.start(self.now, pending, work, &mut self.out);
        self.conclude_jobs();
    }

    pub(super) fn conclude_jobs(&mut self) {
        while let Some((pending, next)) = self.jobs.take_ended() {
            self.proceed(pending, next);
        }
    }

    /// Has a part of the core release calls, and takes each on to what is next for it.
    pub(super) fn release(&mut self, from: impl FnOnce(&mut Self) -> Released) {
        from(self).into_iter().for_each(|(pending, next)| self.proceed(pending, next));
    }

    fn proceed(&mut self, pending: OpenCall, next: Next) {
        match next {
            Next::Route => self.route(pending),
            Next::Park => self.park(pending),
            Next::Evaluate => self.evaluate_alone(pending),
            Next::Read(present, result) => self.conclude_read(pending, present, result),
            Next::Evaluated(evaluated) => self.conclude_evaluation(pending, Some(evaluated)),
            Next::Refuse(error) => self.respond(pending.origin, Err(error)),
            Next::Doubt(error) => self.respond_in_doubt(pending.origin, error),
        }
    }

    /// Holds a call that has had no effect, to be routed again. A peer's goes back to that peer.
    pub(super) fn park(&mut self, pending: OpenCall) {
        match pending.origin {
            Origin::Peer { member, sender, number } => {
                self.open_calls -= 1;
                self.answering.queue(member, sender, number, None);
            }
            _ => self.parked.push(pending),
        }
    }

    pub(super) fn retry_parked(&mut self) {
        let has_primary = self.seen.standing.primary.is_some();
        let is_draining = self.seen.standing.draining.is_some();
        // Behind a large write, other writes to keys would only be parked again, at every tick.
        let (now, is_applying) = (self.now, self.node.is_applying(self.node.all_shards()));
        let is_due = |pending: &mut OpenCall| {
            let is_blocked = is_applying && writes_keys(&pending.call.request);
            (has_primary && !is_blocked) || is_draining || now >= pending.deadline
        };
        for pending in self.parked.extract_if(.., is_due).collect::<Vec<_>>() {
            if is_draining {
                self.respond(pending.origin, Err(Error::Stopped));
            } else if now >= pending.deadline {
                self.respond(pending.origin, Err(self.cause_of_wait(&pending)));
            } else {
                self.route(pending);
            }
        }
    }

    /// Why a call was parked until its deadline. A write that had a primary for most of that time waited for others.
    fn cause_of_wait(&self, pending: &OpenCall) -> Error {
        let has_had_primary = self.seen.standing.primary.is_some()
            && self.now - self.seen.primary_changed >= self.node.settings.request_timeout / 2;
        if has_had_primary && writes_keys(&pending.call.request) { Error::TooManyRequests } else { Error::NoPrimary }
    }

    pub(super) fn reply(&self, revision: Revision, result: Result<Response, Error>) -> Outcome {
        result.map(|response| Reply { header: self.node.header_at(revision), response })
    }

    pub(super) fn respond(&mut self, origin: Origin, outcome: Outcome) {
        self.open_calls -= 1;
        match (origin, outcome) {
            (Origin::Client(ticket), outcome) => self.out.answers.push((ticket, outcome)),
            (Origin::Peer { member, sender, number }, outcome) => {
                self.answering.queue(member, sender, number, Some(outcome));
            }
            (Origin::Auditor(member), Ok(Reply { response: Response::Hash(hash), .. })) => {
                self.send_or_handle(member, Note::Hash(hash));
            }
            (Origin::Auditor(_) | Origin::Node, _) => {}
        }
    }

    /// Answers a write that may or may not have been applied.
    pub(super) fn respond_in_doubt(&mut self, origin: Origin, error: Error) {
        assert!(error.is_outcome_unknown(), "doubt is reported as doubt");
        self.node.counters.writes_failed.add(1);
        self.respond(origin, Err(error));
    }
}
