//! What the properties of gRPC and of the gateway share.

use std::sync::LazyLock;

use bytes::Bytes;
use fastrand::Rng;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MessageDescriptor, Value};

use super::inbound::Splitter;
use super::methods::{Handler, METHODS};
use super::proto::{self, request_op};
use super::services::kv;
use super::status::{Code, Status};
use crate::api::{Op, Request};
use crate::testing::fuzzing::random_bytes;

/// The messages found before the end or the first error, and that error or else how many bytes are left over.
pub(in crate::protocol) fn split<'a>(
    mut splitter: impl Splitter,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> (Vec<Bytes>, Result<usize, Status>) {
    let (mut messages, mut pieces) = (Vec::new(), pieces.into_iter());
    loop {
        match splitter.next_message() {
            Ok(Some(message)) => messages.push(message),
            Ok(None) => match pieces.next() {
                Some(piece) => splitter.push(Bytes::copy_from_slice(piece)),
                None => return (messages, Ok(splitter.held_bytes())),
            },
            Err(status) => return (messages, Err(status)),
        }
    }
}

/// A request of any method, and often a transaction.
pub(in crate::protocol) fn example_request(rng: &mut Rng) -> DynamicMessage {
    static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| DescriptorPool::decode(proto::DESCRIPTORS).unwrap());
    let inputs: Vec<_> = POOL.services().flat_map(|service| Vec::from_iter(service.methods())).collect();
    let txn = POOL.get_message_by_name("etcdserverpb.TxnRequest").filter(|_| rng.bool());
    let descriptor = txn.unwrap_or_else(|| rng.choice(inputs).unwrap().input());
    example_message(rng, &descriptor, 4)
}

pub(in crate::protocol) fn example_message(
    rng: &mut Rng,
    descriptor: &MessageDescriptor,
    depth: usize,
) -> DynamicMessage {
    let mut message = DynamicMessage::new(descriptor.clone());
    for field in descriptor.fields() {
        let value = match field.kind() {
            _ if field.containing_oneof().is_some() && rng.bool() => continue,
            Kind::Message(inner) if depth > 0 => Value::Message(example_message(rng, &inner, depth - 1)),
            Kind::Enum(names) => Value::EnumNumber(rng.choice(Vec::from_iter(names.values())).unwrap().number()),
            Kind::Bytes => Value::Bytes(random_bytes(rng, 12)),
            Kind::String => Value::String("http://a:1".into()),
            Kind::Bool => Value::Bool(rng.bool()),
            Kind::Int64 => Value::I64(rng.i64(-1..300)),
            Kind::Uint64 => Value::U64(rng.u64(..)),
            _ => continue,
        };
        message.set_field(&field, if field.is_list() { Value::List(vec![value]) } else { value });
    }
    message
}

/// Every method takes the message or blames the client, and a transaction is read as prost's own code reads it.
pub(in crate::protocol) fn check_translations(message: &Bytes) {
    for method in METHODS {
        if let Handler::Direct(translation) = method.handler
            && let Err(status) = (translation.parse)(message.clone(), usize::MAX)
        {
            // As in etcd, what is not protobuf is an internal error.
            assert!(matches!(status.code, Code::Internal | Code::InvalidArgument), "{}: {status:?}", method.name);
        }
    }
    let Ok(expected) = proto::TxnRequest::decode(message.clone()) else { return };
    match kv::txn(expected.encode_to_vec().into(), usize::MAX) {
        Ok(Request::Kv(op)) => assert!(is_same(&op, &request_op::Request::RequestTxn(expected))),
        other => assert_eq!(other.unwrap_err().code, Code::InvalidArgument),
    }
}

fn is_same(ours: &Op, theirs: &request_op::Request) -> bool {
    use request_op::Request::{RequestDeleteRange, RequestPut, RequestRange, RequestTxn};
    let is_same_branch = |ours: &[Op], theirs: &[proto::RequestOp]| {
        ours.len() == theirs.len()
            && ours.iter().zip(theirs).all(|(op, other)| other.request.as_ref().is_some_and(|other| is_same(op, other)))
    };
    match (ours, theirs) {
        (Op::Put(put), RequestPut(other)) => (&put.key, &put.value) == (&other.key, &other.value),
        (Op::Range(range), RequestRange(other)) => (&range.span.key, &range.span.end) == (&other.key, &other.range_end),
        (Op::Delete(delete), RequestDeleteRange(other)) => {
            (&delete.span.key, &delete.span.end) == (&other.key, &other.range_end)
        }
        (Op::Txn(txn), RequestTxn(other)) => {
            txn.compare.iter().map(|compare| &compare.span.key).eq(other.compare.iter().map(|compare| &compare.key))
                && is_same_branch(&txn.success, &other.success)
                && is_same_branch(&txn.failure, &other.failure)
        }
        _ => false,
    }
}
