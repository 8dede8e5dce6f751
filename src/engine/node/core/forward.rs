//! Carries calls from a follower to the primary, and their outcomes back.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use super::Core;
use super::calls::{OpenCall, Origin};
use crate::api::{Error, LeaseRequest, MemberId, Outcome, Request, Term};
use crate::engine::node::Call;
use crate::engine::node::message::{Note, Sender};
use crate::engine::node::shared::Primary;
use crate::engine::order::Notice;
use crate::engine::types::{Moment, Position, Seq};

/// A message takes no further call or answer once it is this large.
const MESSAGE_BYTES: usize = 1 << 20;
/// Under the transport's limit on a frame.
const ANSWER_BYTES_MAX: usize = 192 << 20;
/// Each restart of a peer brings one sender per core.
const SENDERS_MAX: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Forwarder {
    last_number: u64,
    /// The calls numbered above this have yet to be sent.
    last_sent: u64,
    waiting: BTreeMap<u64, Forwarded>,
    /// No call gives up before this.
    next_give_up: Moment,
    /// Answered by the primary, and waiting for this node to expose the write, so that its client sees it here too.
    held: VecDeque<Held>,
}

struct Forwarded {
    pending: OpenCall,
    to: Primary,
    gives_up: Moment,
}

struct Held {
    frontier: Position,
    /// A follower that is far behind doesn't keep its client waiting longer than this.
    until: Moment,
    origin: Origin,
    outcome: Outcome,
}

impl Forwarder {
    pub fn queue(&mut self, to: Primary, pending: OpenCall) {
        self.last_number += 1;
        self.next_give_up = self.next_give_up.min(pending.deadline);
        self.waiting.insert(self.last_number, Forwarded { gives_up: pending.deadline, pending, to });
    }

    pub fn awaited_seq(&self) -> Option<Seq> {
        self.held.front().map(|held| held.frontier.seq)
    }
}

type Answers = Vec<(u64, Option<Outcome>)>;

/// The primary's side.
#[derive(Default)]
pub(super) struct Answering {
    /// The highest number taken from each sender. A message that is repeated must not be evaluated twice.
    taken: BTreeMap<Sender, u64>,
    unsent: BTreeMap<(MemberId, Sender), Answers>,
}

impl Answering {
    pub fn queue(&mut self, member: MemberId, sender: Sender, number: u64, outcome: Option<Outcome>) {
        let outcome =
            if outcome_bytes(&outcome) > ANSWER_BYTES_MAX { Some(Err(Error::ConnectionLost)) } else { outcome };
        self.unsent.entry((member, sender)).or_default().push((number, outcome));
    }
}

fn outcome_bytes(outcome: &Option<Outcome>) -> usize {
    size_of_val(outcome) + outcome.iter().flatten().map(|reply| reply.response.size_bytes()).sum::<usize>()
}

/// Splits `items` into runs of about [`MESSAGE_BYTES`].
fn messages<T>(mut items: impl Iterator<Item = T>, size_bytes: impl Fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
    std::iter::from_fn(move || {
        let (mut run, mut bytes) = (Vec::new(), 0);
        while bytes < MESSAGE_BYTES
            && let Some(item) = items.next()
        {
            bytes += size_bytes(&item);
            run.push(item);
        }
        (!run.is_empty()).then_some(run)
    })
}

impl Core {
    pub(super) fn send_forwards(&mut self) {
        let forwarder = &mut self.forwarder;
        let mut unsent = forwarder.waiting.range(forwarder.last_sent + 1..).peekable();
        while let Some(to) = unsent.peek().map(|(_, forwarded)| forwarded.to) {
            let for_one_primary = std::iter::from_fn(|| unsent.next_if(|(_, forwarded)| forwarded.to == to));
            let calls = for_one_primary.map(|(number, forwarded)| (*number, forwarded.pending.call.clone()));
            for calls in messages(calls, |(_, call)| call.request.size_bytes()) {
                self.out.send(to.member, Note::Forward { sender: self.sender, term: to.term, calls });
            }
        }
        forwarder.last_sent = forwarder.last_number;
    }

    pub(super) fn handle_forward(&mut self, member: MemberId, sender: Sender, term: Term, calls: Vec<(u64, Call)>) {
        if self.answering.taken.len() >= SENDERS_MAX {
            self.answering.taken.pop_first();
        }
        let first_term_led = self.node.first_term_led.load(Acquire);
        let was_led_in_this_life = first_term_led != 0 && first_term_led <= term.0;
        let is_current = self.seen.standing.epoch.as_ref().is_some_and(|epoch| epoch.term == term);
        let mut current = Vec::with_capacity(calls.len());
        for (number, call) in calls {
            let taken = self.answering.taken.entry(sender).or_default();
            let is_new = number > *taken;
            *taken = number.max(*taken);
            // "Not evaluated" has the follower send the call again, so it is said only where that is certain.
            match (is_new && was_led_in_this_life, is_current) {
                (true, true) => current.push((Origin::Peer { member, sender, number }, call)),
                (true, false) => self.answering.queue(member, sender, number, None),
                (false, _) => self.answering.queue(member, sender, number, Some(Err(Error::ConnectionLost))),
            }
        }
        self.take_calls(current);
    }

    pub(super) fn send_answers(&mut self) {
        while let Some(((member, sender), answers)) = self.answering.unsent.pop_first() {
            let notice = self.seen.standing.epoch.as_ref().map(|epoch| epoch.notice());
            for answers in messages(answers.into_iter(), |(_, outcome)| outcome_bytes(outcome)) {
                self.out.send(member, Note::Answers { sender, answers, notice: notice.clone() });
            }
        }
    }

    pub(super) fn handle_answers(&mut self, answers: Answers, notice: Option<Notice>) {
        let frontier = notice.as_ref().map(|notice| notice.frontier).unwrap_or_default();
        notice.into_iter().for_each(|notice| self.node.take_notice(notice, &mut self.out));
        let until = self.now + self.node.settings.election_timeout;
        for (number, outcome) in answers {
            let Some(Forwarded { pending, .. }) = self.forwarder.waiting.remove(&number) else { continue };
            let Some(mut outcome) = outcome else {
                self.park(pending);
                continue;
            };
            outcome.iter_mut().for_each(|reply| reply.header.member = self.node.identity.member);
            self.forwarder.held.push_back(Held { frontier, until, origin: pending.origin, outcome });
        }
    }

    pub(super) fn release_held(&mut self, exposed: Position) {
        let is_draining = self.seen.standing.draining.is_some();
        let is_due = |held: &mut Held| held.frontier <= exposed || self.now >= held.until || is_draining;
        let due: Vec<_> = std::iter::from_fn(|| self.forwarder.held.pop_front_if(is_due)).collect();
        due.into_iter().for_each(|held| self.respond(held.origin, held.outcome));
    }

    /// Calls sent to these members get only `grace` more for their answers.
    pub(super) fn doubt_forwards(&mut self, grace: Duration, is_doubted: impl Fn(MemberId) -> bool) {
        let gives_up = self.now + grace;
        for forwarded in self.forwarder.waiting.values_mut().filter(|forwarded| is_doubted(forwarded.to.member)) {
            forwarded.gives_up = forwarded.gives_up.min(gives_up);
        }
        self.forwarder.next_give_up = self.forwarder.next_give_up.min(gives_up);
    }

    pub(super) fn give_up_forwards(&mut self) {
        let forwarder = &mut self.forwarder;
        if self.now < forwarder.next_give_up {
            return;
        }
        let lost: Vec<_> = forwarder.waiting.extract_if(.., |_, forwarded| self.now >= forwarded.gives_up).collect();
        let next_give_up = forwarder.waiting.values().map(|forwarded| forwarded.gives_up).min();
        forwarder.next_give_up = next_give_up.unwrap_or(Moment(u64::MAX));
        let last_sent = forwarder.last_sent;
        for (number, Forwarded { pending, .. }) in lost {
            let is_repeatable = matches!(
                pending.call.request,
                Request::Lease(LeaseRequest::KeepAlive { .. } | LeaseRequest::TimeToLive { .. })
            );
            if self.now >= pending.deadline {
                self.respond_in_doubt(pending.origin, Error::TimedOut);
            } else if is_repeatable || number > last_sent {
                self.park(pending);
            } else {
                self.respond_in_doubt(pending.origin, Error::PrimaryLost);
            }
        }
    }
}
