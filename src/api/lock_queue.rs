//! The queue behind a lock or an election: one leased key for each contender under `NAME/`, led by the one created
//! first. The client library, the Lock and Election services and etcd's own clients all keep this same queue.

use bytes::Bytes;

use super::{KeyValue, LeaseId, OpResult, Range, Revision, SortOrder, SortTarget, Span, TxnResult};

#[derive(Clone, Debug)]
pub struct LockQueue {
    pub span: Span,
}

impl LockQueue {
    pub fn new(name: &[u8]) -> Self {
        Self { span: Span::prefix([name, b"/"].concat()) }
    }

    /// The lease is spelled as Go prints it in hexadecimal.
    pub fn key_of(&self, lease: LeaseId) -> Bytes {
        let sign = if lease.0 < 0 { "-" } else { "" };
        [&self.span.key, format!("{sign}{:x}", lease.0.unsigned_abs()).as_bytes()].concat().into()
    }

    /// Reads the leader.
    pub fn head(&self) -> Range {
        let whole = Range::new(self.span.clone());
        Range { limit: 1, sort_order: SortOrder::Ascend, sort_target: SortTarget::Create, ..whole }
    }

    /// Reads the contender just before the one whose key was `created` then. Each watches only that one, so a release
    /// wakes one waiter.
    pub fn ahead_of(&self, created: Revision) -> Range {
        Range { max_create_revision: created.previous(), sort_order: SortOrder::Descend, ..self.head() }
    }
}

/// The key that a transaction's last step read, if that was a range and found one.
pub fn found(mut result: TxnResult) -> Option<KeyValue> {
    let OpResult::Range(range) = result.steps.pop()?.result else { return None };
    range.kvs.into_iter().next()
}
