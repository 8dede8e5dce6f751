//! Calls that wait for their answers, a batch at a time.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use smallvec::SmallVec;

use crate::api::{Op, Outcome, Request};
use crate::engine::node::{Answer, ClientId, Ticket};
use crate::engine::types::Moment;
use crate::metrics::{Operation, Protocol};

const KEY_PREFIX_BYTES: usize = 46;

/// A ticket's number holds its batch's key above this many bits, and its place in the batch in them.
const PLACE_BITS: u32 = 10;
pub const BATCH_CALLS_MAX: usize = 1 << PLACE_BITS;

/// Where a protocol takes its answers. Either method may be called inside any `submit`, and must submit nothing.
pub trait ReplySink {
    fn deliver(&self, tag: u64, outcome: Outcome);

    /// Is first offered a batch's answers together, and returns how many it has taken from the front. It must take
    /// only small ones.
    fn deliver_together(&self, _answers: Answers<'_>) -> usize {
        0
    }

    fn protocol(&self) -> Protocol {
        Protocol::Other
    }
}

/// Answers to calls of one batch.
#[derive(Clone, Copy)]
pub struct Answers<'a> {
    answers: &'a [Answer],
    tags: &'a [u64],
}

impl<'a> Answers<'a> {
    /// Each with its tag.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (u64, &'a Outcome)> + Clone {
        self.answers.iter().map(|(ticket, outcome)| (self.tags[place_of(*ticket)], outcome))
    }
}

/// Calls that one sink submitted together.
pub(super) struct Submitted {
    pub sink: Rc<dyn ReplySink>,
    pub tags: SmallVec<[u64; 2]>,
    pub operations: SmallVec<[Operation; 16]>,
    pub unanswered: usize,
    pub since: Moment,
    /// Of its first call.
    pub label: Label,
}

impl Submitted {
    #[inline]
    pub fn add(&mut self, client: ClientId, key: usize, tag: u64, request: &Request) -> Ticket {
        self.operations.push(Operation::of(request));
        self.tags.push(tag);
        self.unanswered += 1;
        ticket_of(client, key, self.tags.len() - 1)
    }

    pub fn offer<'a>(&'a self, answers: &'a [Answer]) -> usize {
        self.sink.deliver_together(Answers { answers, tags: &self.tags })
    }
}

#[inline]
pub(super) fn ticket_of(client: ClientId, batch: usize, place: usize) -> Ticket {
    Ticket::new(client, (batch << PLACE_BITS | place) as u32)
}

#[inline]
pub(super) fn batch_of(ticket: Ticket) -> usize {
    (ticket.number() >> PLACE_BITS) as usize
}

#[inline]
pub(super) fn place_of(ticket: Ticket) -> usize {
    ticket.number() as usize % BATCH_CALLS_MAX
}

/// Enough to name a request in the log, and cheap enough to keep for every batch.
pub(super) struct Label {
    kind: &'static str,
    key_prefix: [u8; KEY_PREFIX_BYTES],
    key_prefix_bytes: u8,
}

impl Label {
    pub fn of(request: &Request) -> Self {
        let key: &[u8] = match request {
            Request::Kv(Op::Range(range)) => &range.span.key,
            Request::Kv(Op::Put(put)) => &put.key,
            Request::Kv(Op::Delete(delete)) => &delete.span.key,
            Request::Kv(Op::Add(add)) => &add.key,
            Request::Kv(Op::Txn(txn)) => txn.compare.first().map_or(&[], |compare| &compare.span.key),
            Request::Take(span) => &span.key,
            _ => &[],
        };
        Self::new(Operation::of(request), key)
    }

    pub fn new(operation: Operation, key: &[u8]) -> Self {
        let length = key.len().min(KEY_PREFIX_BYTES);
        let mut key_prefix = [0; KEY_PREFIX_BYTES];
        key_prefix[..length].copy_from_slice(&key[..length]);
        Self { kind: operation.label(), key_prefix, key_prefix_bytes: length as u8 }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.key_prefix[..self.key_prefix_bytes.into()] {
            [] => formatter.write_str(self.kind),
            key => write!(formatter, "{} {}", self.kind, key.escape_ascii()),
        }
    }
}

/// The sink of a single call.
#[derive(Default)]
pub(super) struct ReplyCell {
    outcome: Cell<Option<Outcome>>,
    waker: Cell<Option<Waker>>,
}

impl ReplyCell {
    pub fn poll(&self, context: &Context<'_>) -> Poll<Outcome> {
        if let Some(delivered) = self.outcome.take() {
            return Poll::Ready(delivered);
        }
        self.waker.set(Some(context.waker().clone()));
        Poll::Pending
    }
}

impl ReplySink for ReplyCell {
    fn deliver(&self, _tag: u64, outcome: Outcome) {
        self.outcome.set(Some(outcome));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
