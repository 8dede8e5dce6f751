//! Holds the primary's results until the frontier passes them, and replies that wait for more than that.

use std::sync::Arc;

use super::Core;
use super::barrier::Reader;
use super::open_call::{OpenCall, Origin};
use crate::api::{Error, MemberId, MemberRequest, Outcome, Request, Revision};
use crate::engine::node::epoch::Epoch;
use crate::engine::node::evaluate::{Evaluated, raise_no_space};
use crate::engine::node::mail::CoordinatorEvent;
use crate::engine::node::report::Report;
use crate::engine::node::{Answer, Call, Output, PutAnswers};
use crate::engine::types::{Moment, Seq};

pub(super) struct Unacked {
    visible_at: Seq,
    deadline: Moment,
    then: Then,
}

enum Then {
    /// The clients' writes of one run.
    ReplyAll(Vec<Answer>),
    ReplyToPuts(PutAnswers),
    Reply(Origin, Outcome),
    Linger(Origin, Outcome, Until),
    /// It wrote nothing, so a quorum must confirm it, and it is evaluated again if the epoch ends first.
    Confirm(Origin, Outcome, Box<Call>),
}

#[derive(Clone, Copy)]
pub(super) enum Until {
    /// Every shard has freed the history below this.
    Discarded(Revision),
    /// Every group has committed the member list, with this member as a voter.
    Seated(Option<MemberId>),
    Primary(MemberId),
}

pub(super) struct Lingering {
    origin: Origin,
    deadline: Moment,
    outcome: Outcome,
    until: Until,
}

fn until_of(request: &Request) -> Option<Until> {
    match request {
        Request::Compact { revision, physical: true } => Some(Until::Discarded(*revision)),
        Request::Member(MemberRequest::Promote { id }) => Some(Until::Seated(Some(*id))),
        Request::Member(MemberRequest::Add { .. } | MemberRequest::Remove { .. }) => Some(Until::Seated(None)),
        _ => None,
    }
}

impl Core {
    pub(super) fn await_frontier(&mut self, pending: OpenCall, mut evaluated: Evaluated) {
        let OpenCall { origin, call, deadline } = pending;
        if let (Err(Error::NoSpace), Some(epoch)) = (&evaluated.result, &self.seen.standing.epoch) {
            let raised = raise_no_space(&self.node, epoch, self.now, &mut self.out);
            evaluated.visible_at = raised.unwrap_or(evaluated.visible_at);
        }
        let is_visible = |epoch: &Arc<Epoch>| evaluated.visible_at <= epoch.frontier().seq;
        if !evaluated.has_written && self.leads_alone() && self.seen.standing.epoch.as_ref().is_some_and(is_visible) {
            let outcome = self.reply(evaluated.revision, evaluated.result);
            return self.conclude_observation(OpenCall { origin, call, deadline }, outcome);
        }
        let outcome = self.reply(evaluated.revision, evaluated.result);
        let then = match (evaluated.has_written, until_of(&call.request)) {
            (true, None) => Then::Reply(origin, outcome),
            (true, Some(until)) => Then::Linger(origin, outcome, until),
            (false, _) => Then::Confirm(origin, outcome, Box::new(call)),
        };
        self.unacked.push_back(Unacked { visible_at: evaluated.visible_at, deadline, then });
    }

    pub(super) fn await_frontier_for_puts(&mut self, answers: PutAnswers, visible_at: Seq) {
        let deadline = self.now + self.node.settings.request_timeout;
        self.unacked.push_back(Unacked { visible_at, deadline, then: Then::ReplyToPuts(answers) });
    }

    /// `visible_at` is that of the last of the writes.
    pub(super) fn await_frontier_together(&mut self, answers: Vec<Answer>, visible_at: Seq, deadline: Moment) {
        if !answers.is_empty() {
            let place = self.unacked.iter().rposition(|earlier| earlier.visible_at <= visible_at);
            let unacked = Unacked { visible_at, deadline, then: Then::ReplyAll(answers) };
            self.unacked.insert(place.map_or(0, |place| place + 1), unacked);
        }
    }

    pub(super) fn awaited_ack(&self) -> Option<Seq> {
        self.unacked.front().map(|unacked| unacked.visible_at)
    }

    pub(super) fn release_acks(&mut self) {
        let Some(frontier) = self.seen.standing.epoch.as_ref().map(|epoch| epoch.frontier()) else { return };
        while let Some(unacked) = self.unacked.pop_front_if(|unacked| unacked.visible_at <= frontier.seq) {
            let Unacked { deadline, then, .. } = unacked;
            match then {
                Then::ReplyAll(answers) => {
                    self.open_calls -= answers.len();
                    self.out.outputs.push(Output::Replies(answers));
                }
                Then::ReplyToPuts(answers) => {
                    self.open_calls -= answers.count;
                    self.out.outputs.push(Output::PutReplies(answers));
                }
                Then::Reply(origin, outcome) => self.respond(origin, outcome),
                Then::Linger(origin, outcome, until) => {
                    self.lingering.push(Lingering { origin, deadline, outcome, until });
                }
                Then::Confirm(origin, outcome, call) => {
                    self.barrier
                        .wait(Reader::Observation(OpenCall { origin, call: *call, deadline }, Box::new(outcome)));
                }
            }
        }
    }

    fn doubt(&mut self, then: Then, error: Error) {
        match then {
            Then::ReplyAll(answers) => {
                answers.into_iter().for_each(|(ticket, _)| self.respond_in_doubt(Origin::Client(ticket), error));
            }
            Then::ReplyToPuts(answers) => self.doubt(Then::ReplyAll(answers.iter().collect()), error),
            Then::Reply(origin, _) | Then::Linger(origin, ..) | Then::Confirm(origin, ..) => {
                self.respond_in_doubt(origin, error);
            }
        }
    }

    /// A quorum has confirmed what a call observed.
    pub(super) fn conclude_observation(&mut self, pending: OpenCall, outcome: Outcome) {
        let OpenCall { origin, call, deadline } = pending;
        match call.request {
            Request::MovePrimary { target } if outcome.is_ok() => {
                self.node.tell_coordinator(CoordinatorEvent::HandOver(Some(target)), &mut self.out);
                self.lingering.push(Lingering { origin, deadline, outcome, until: Until::Primary(target) });
            }
            _ => self.respond(origin, outcome),
        }
    }

    /// The epoch that this core knew is over, and its frontier frozen.
    pub(super) fn settle_ended_epoch(&mut self) {
        self.release_acks();
        while let Some(unacked) = self.unacked.pop_front() {
            match unacked.then {
                Then::Confirm(origin, _, call) => {
                    self.park(OpenCall { origin, call: *call, deadline: unacked.deadline })
                }
                then => self.doubt(then, Error::PrimaryLost),
            }
        }
    }

    pub(super) fn time_out_unacked(&mut self) {
        if self.unacked.iter().any(|unacked| self.now >= unacked.deadline) {
            let (late, timely) = std::mem::take(&mut self.unacked).into_iter().partition(|it| self.now >= it.deadline);
            self.unacked = timely;
            late.into_iter().for_each(|unacked: Unacked| self.doubt(unacked.then, Error::TimedOut));
        }
    }

    fn has_come(&self, until: Until) -> bool {
        let node = &self.node;
        match until {
            Until::Discarded(revision) => node.has_discarded(revision),
            Until::Seated(voter) => {
                let members = node.policy().members;
                let is_seated =
                    |report: &Report| report.seats_exactly(&members) && voter.is_none_or(|id| report.has_voter(id));
                node.every_report(is_seated)
            }
            Until::Primary(member) => self.seen.standing.primary.is_some_and(|primary| primary.member == member),
        }
    }

    pub(super) fn release_lingering(&mut self) {
        for lingering in std::mem::take(&mut self.lingering) {
            let is_late = self.now >= lingering.deadline;
            // Freeing memory may take longer than any deadline, and the compaction itself has happened.
            if self.has_come(lingering.until) || (is_late && matches!(lingering.until, Until::Discarded(_))) {
                self.respond(lingering.origin, lingering.outcome);
            } else if is_late {
                self.respond_in_doubt(lingering.origin, Error::TimedOut);
            } else {
                self.lingering.push(lingering);
            }
        }
    }

    /// The node is stopping, and can't wait to learn how these end.
    pub(super) fn abandon_acks(&mut self) {
        std::mem::take(&mut self.unacked).into_iter().for_each(|unacked| self.doubt(unacked.then, Error::TimedOut));
        for lingering in std::mem::take(&mut self.lingering) {
            self.respond_in_doubt(lingering.origin, Error::TimedOut);
        }
    }
}
