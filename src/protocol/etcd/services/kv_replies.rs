//! The KV service: its replies, by the field numbers of `kv.proto`.

use crate::api::{Header, KeyValue, OpResult, RangeResult, TxnResult, TxnStep};
use crate::protocol::etcd::outbound::{Fields, Writer};

impl Fields for KeyValue {
    fn write(&self, out: &mut impl Writer) {
        let stamp = self.stamp();
        out.bytes(1, self.key());
        out.signed(2, stamp.create_revision.0);
        out.signed(3, stamp.mod_revision.0);
        out.signed(4, stamp.version);
        out.bytes(5, self.value());
        out.signed(6, stamp.lease.0);
    }
}

/// A `RangeResponse` after its header.
impl Fields for RangeResult {
    fn write(&self, out: &mut impl Writer) {
        out.messages(2, &self.kvs);
        out.flag(3, self.more);
        out.signed(4, self.count);
    }
}

/// The response to an operation, alone or inside a transaction.
pub struct OpReply<'a> {
    header: Header,
    result: &'a OpResult,
    /// The transaction that the client sent and its reply's header, if this is one of its steps.
    outermost: Option<(&'a TxnResult, Header)>,
}

impl<'a> OpReply<'a> {
    pub fn new(header: Header, result: &'a OpResult) -> Self {
        Self { header, result, outermost: None }
    }
}

impl Fields for OpReply<'_> {
    fn write(&self, out: &mut impl Writer) {
        out.message(1, &self.header);
        match self.result {
            OpResult::Range(result) => result.write(out),
            OpResult::Put(result) => out.messages(2, &result.prev_kv),
            OpResult::Delete(result) => {
                out.signed(2, result.deleted);
                out.messages(3, &result.prev_kvs);
            }
            OpResult::Txn(result) => {
                out.flag(2, result.succeeded);
                let outermost = self.outermost.unwrap_or((result, self.header));
                for step in &result.steps {
                    out.message(3, &StepReply { step, outermost });
                }
            }
            // No request of this protocol holds an add.
            OpResult::Add(_) => {}
        }
    }
}

/// A `ResponseOp`.
struct StepReply<'a> {
    step: &'a TxnStep,
    outermost: (&'a TxnResult, Header),
}

impl Fields for StepReply<'_> {
    fn write(&self, out: &mut impl Writer) {
        let (txn, txn_header) = self.outermost;
        let seen = Header { revision: txn.revision_of(self.step, txn_header.revision), ..Header::default() };
        let (field, header) = match self.step.result {
            OpResult::Range(_) => (1, seen),
            OpResult::Put(_) | OpResult::Add(_) => (2, seen),
            OpResult::Delete(_) => (3, seen),
            OpResult::Txn(_) => (4, Header::default()),
        };
        out.message(field, &OpReply { header, result: &self.step.result, outermost: Some(self.outermost) });
    }
}

/// A `RangeStreamResponse`.
pub struct RangePiece<'a> {
    pub header: Option<Header>,
    pub result: &'a RangeResult,
}

impl Fields for RangePiece<'_> {
    fn write(&self, out: &mut impl Writer) {
        struct Inner<'a>(&'a RangePiece<'a>);
        impl Fields for Inner<'_> {
            fn write(&self, out: &mut impl Writer) {
                out.messages(1, &self.0.header);
                self.0.result.write(out);
            }
        }
        out.message(1, &Inner(self));
    }
}
