//! A request that waits for its answer.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use super::Claim;
use crate::api::{LeaseRequest, Op, Outcome, Request};
use crate::engine::node::{Call, ClientId};
use crate::engine::types::Moment;

const KEY_PREFIX_BYTES: usize = 46;

/// Where a protocol takes its answers.
pub trait ReplySink {
    /// May be called inside any `submit`, and must submit nothing. A result of many keys comes with a claim.
    fn deliver(&self, tag: u64, outcome: Outcome, claim: Option<Box<Claim>>);
}

pub(super) struct Arrived {
    pub call: Call,
    pub client: ClientId,
    pub sink: Rc<dyn ReplySink>,
    pub tag: u64,
}

pub(super) struct Submitted {
    pub sink: Rc<dyn ReplySink>,
    pub tag: u64,
    pub since: Moment,
    pub label: Label,
}

/// Enough to name a request in the log, and cheap enough to keep for every one.
pub(super) struct Label {
    kind: &'static str,
    key_prefix: [u8; KEY_PREFIX_BYTES],
    key_prefix_bytes: u8,
}

impl Label {
    pub fn of(request: &Request) -> Self {
        let (kind, key): (_, &[u8]) = match request {
            Request::Kv(Op::Range(range)) => ("range", &range.span.key),
            Request::Kv(Op::Put(put)) => ("put", &put.key),
            Request::Kv(Op::Delete(delete)) => ("delete", &delete.span.key),
            Request::Kv(Op::Add(add)) => ("add", &add.key),
            Request::Kv(Op::Txn(txn)) => ("txn", txn.compare.first().map_or(&[], |compare| &compare.span.key)),
            Request::Lease(LeaseRequest::KeepAlive { .. }) => ("keepalive", &[]),
            Request::Lease(_) => ("lease", &[]),
            Request::Compact { .. } => ("compact", &[]),
            Request::Member(_) => ("member", &[]),
            Request::Alarm(_) => ("alarm", &[]),
            Request::Auth(_) => ("auth", &[]),
            Request::Status => ("status", &[]),
            Request::Hash { .. } => ("hash", &[]),
            Request::MovePrimary { .. } => ("move-leader", &[]),
        };
        let length = key.len().min(KEY_PREFIX_BYTES);
        let mut key_prefix = [0; KEY_PREFIX_BYTES];
        key_prefix[..length].copy_from_slice(&key[..length]);
        Self { kind, key_prefix, key_prefix_bytes: length as u8 }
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
    outcome: Cell<Option<(Outcome, Option<Box<Claim>>)>>,
    waker: Cell<Option<Waker>>,
}

impl ReplyCell {
    pub fn poll(&self, context: &Context<'_>) -> Poll<(Outcome, Option<Box<Claim>>)> {
        if let Some(delivered) = self.outcome.take() {
            return Poll::Ready(delivered);
        }
        self.waker.set(Some(context.waker().clone()));
        Poll::Pending
    }
}

impl ReplySink for ReplyCell {
    fn deliver(&self, _tag: u64, outcome: Outcome, claim: Option<Box<Claim>>) {
        self.outcome.set(Some((outcome, claim)));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
