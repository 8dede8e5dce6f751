//! Carries calls from a follower to the primary, and their outcomes back.

use std::collections::{BTreeMap, VecDeque};

use super::open_call::{Next, OpenCall, Origin, Released};
use crate::api::{Error, LeaseRequest, MemberId, Outcome, Request};
use crate::engine::node::Call;
use crate::engine::node::epoch::Epoch;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::{Note, Sender};
use crate::engine::node::shared::Primary;
use crate::engine::types::{Moment, Position, Seq};

/// A message takes no further call or answer once it is this large.
const MESSAGE_BYTES: usize = 1 << 20;
/// Under the transport's limit on a frame.
const ANSWER_BYTES_MAX: usize = 192 << 20;
/// Each restart of a peer brings one sender per core.
const SENDERS_MAX: usize = 1 << 16;

type Answers = Vec<(u64, Option<Outcome>)>;

/// A follower's side.
pub(super) struct Forwarder {
    member: MemberId,
    sender: Sender,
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
    pub fn new(member: MemberId, sender: Sender) -> Self {
        let (waiting, next_give_up, held) = Default::default();
        Self { member, sender, last_number: 0, last_sent: 0, waiting, next_give_up, held }
    }

    pub fn queue(&mut self, to: Primary, pending: OpenCall) {
        self.last_number += 1;
        self.next_give_up = self.next_give_up.min(pending.deadline);
        self.waiting.insert(self.last_number, Forwarded { gives_up: pending.deadline, pending, to });
    }

    pub fn send(&mut self, out: &mut Outbox) {
        let mut unsent = self.waiting.range(self.last_sent + 1..).peekable();
        while let Some(to) = unsent.peek().map(|(_, forwarded)| forwarded.to) {
            let for_one_primary = std::iter::from_fn(|| unsent.next_if(|(_, forwarded)| forwarded.to == to));
            let calls = for_one_primary.map(|(number, forwarded)| (*number, forwarded.pending.call.clone()));
            for calls in messages(calls, |(_, call)| call.request.size_bytes()) {
                out.send(to.member, Note::Forward { sender: self.sender, term: to.term, calls });
            }
        }
        self.last_sent = self.last_number;
    }

    /// Holds each outcome until `frontier` is exposed, or at most `until`. Releases the calls that weren't evaluated.
    pub fn handle_answers(&mut self, answers: Answers, frontier: Position, until: Moment) -> Released {
        let mut released = Released::new();
        for (number, outcome) in answers {
            let Some(Forwarded { pending, .. }) = self.waiting.remove(&number) else { continue };
            let Some(mut outcome) = outcome else {
                released.push((pending, Next::Park));
                continue;
            };
            outcome.iter_mut().for_each(|reply| reply.header.member = self.member);
            self.held.push_back(Held { frontier, until, origin: pending.origin, outcome });
        }
        released
    }

    /// The frontier that the next held outcome waits for.
    pub fn awaited_seq(&self) -> Option<Seq> {
        self.held.front().map(|held| held.frontier.seq)
    }

    pub fn take_outcome(&mut self, exposed: Position, now: Moment) -> Option<(Origin, Outcome)> {
        let held = self.held.pop_front_if(|held| held.frontier <= exposed || now >= held.until)?;
        Some((held.origin, held.outcome))
    }

    /// Calls sent to these members wait for their answers only until `gives_up`.
    pub fn doubt(&mut self, gives_up: Moment, is_doubted: impl Fn(MemberId) -> bool) {
        for forwarded in self.waiting.values_mut().filter(|forwarded| is_doubted(forwarded.to.member)) {
            forwarded.gives_up = forwarded.gives_up.min(gives_up);
        }
        self.next_give_up = self.next_give_up.min(gives_up);
    }

    /// Releases the calls that have waited too long for an answer.
    pub fn give_up(&mut self, now: Moment) -> Released {
        if now < self.next_give_up {
            return Released::new();
        }
        let last_sent = self.last_sent;
        let lost = self.waiting.extract_if(.., |_, forwarded| now >= forwarded.gives_up);
        let released = lost.map(|(number, Forwarded { pending, .. })| {
            let is_repeatable = matches!(
                pending.call.request,
                Request::Lease(LeaseRequest::KeepAlive { .. } | LeaseRequest::TimeToLive { .. })
            );
            if now >= pending.deadline {
                (pending, Next::Doubt(Error::TimedOut))
            } else if is_repeatable || number > last_sent {
                (pending, Next::Park)
            } else {
                (pending, Next::Doubt(Error::PrimaryLost))
            }
        });
        let released = released.collect();
        self.next_give_up = self.waiting.values().map(|forwarded| forwarded.gives_up).min().unwrap_or(Moment::NEVER);
        released
    }
}

/// The primary's side.
#[derive(Default)]
pub(super) struct Answering {
    /// The highest number taken from each sender. A message that is repeated must not be evaluated twice.
    taken: BTreeMap<Sender, u64>,
    unsent: BTreeMap<(MemberId, Sender), Answers>,
}

/// This node's part in the epoch that some calls were forwarded to.
#[derive(Clone, Copy)]
pub(super) enum Addressed {
    Leading,
    /// It has led the epoch only in this life of the process, if at all, so it knows every call that it took.
    Ended,
    Forgotten,
}

impl Answering {
    /// Returns the calls that are to be evaluated, and answers the others.
    pub fn admit(
        &mut self,
        (member, sender): (MemberId, Sender),
        epoch: Addressed,
        calls: Vec<(u64, Call)>,
    ) -> Vec<(Origin, Call)> {
        if self.taken.len() >= SENDERS_MAX {
            self.taken.pop_first();
        }
        let mut admitted = Vec::with_capacity(calls.len());
        for (number, call) in calls {
            let taken = self.taken.entry(sender).or_default();
            let is_new = number > *taken;
            *taken = number.max(*taken);
            // "Not evaluated" has the follower send the call again, so it is said only where that is certain.
            match epoch {
                Addressed::Leading if is_new => admitted.push((Origin::Peer { member, sender, number }, call)),
                Addressed::Ended if is_new => self.queue(member, sender, number, None),
                _ => self.queue(member, sender, number, Some(Err(Error::ConnectionLost))),
            }
        }
        admitted
    }

    /// No outcome means that the call was not evaluated.
    pub fn queue(&mut self, member: MemberId, sender: Sender, number: u64, outcome: Option<Outcome>) {
        let outcome =
            if outcome_bytes(&outcome) > ANSWER_BYTES_MAX { Some(Err(Error::ConnectionLost)) } else { outcome };
        self.unsent.entry((member, sender)).or_default().push((number, outcome));
    }

    pub fn send(&mut self, epoch: Option<&Epoch>, out: &mut Outbox) {
        while let Some(((member, sender), answers)) = self.unsent.pop_first() {
            let notice = epoch.map(Epoch::notice);
            for answers in messages(answers.into_iter(), |(_, outcome)| outcome_bytes(outcome)) {
                out.send(member, Note::Answers { sender, answers, notice: notice.clone() });
            }
        }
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
