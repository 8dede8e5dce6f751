//! The hand-written parts of the KV codec, against the code generated from the schema.

use std::sync::Arc;

use fastrand::Rng;
use prost::Message;

use super::kv_replies::OpReply;
use super::{header, kv};
use crate::api::{
    ClusterId, Error, Header, KeyValue, LeaseId, MemberId, OpResult, RangeResult, Request, Revision, Stamp,
    TXN_DEPTH_MAX, Term,
};
use crate::protocol::etcd::inbound::charged;
use crate::protocol::etcd::outbound::Fields;
use crate::protocol::etcd::proto::{self, request_op};
use crate::testing::fuzzing::{damaged, random_bytes};

/// Of every length that a varint has, 0 and negative ones too.
fn random_number(rng: &mut Rng) -> i64 {
    rng.u64(..).unbounded_shr(rng.u32(..=64)).cast_signed()
}

#[test]
fn a_range_reply_has_the_bytes_that_prost_would_write() {
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let [cluster, member, revision, term, count] = std::array::from_fn(|_| random_number(rng));
        let ours = Header {
            cluster: ClusterId(cluster.cast_unsigned()),
            member: MemberId(member.cast_unsigned()),
            revision: Revision(revision),
            term: Term(term.cast_unsigned()),
        };
        let mut expected = proto::RangeResponse { header: header(ours), kvs: Vec::new(), more: rng.bool(), count };
        let mut result = RangeResult { kvs: Vec::new(), more: expected.more, count };
        for _ in 0..rng.usize(..4) {
            let (key, value) = (random_bytes(rng, 3), random_bytes(rng, 200));
            let [create_revision, mod_revision, version, lease] = std::array::from_fn(|_| random_number(rng));
            let (created, modified) = (Revision(create_revision), Revision(mod_revision));
            let stamp = Stamp { create_revision: created, mod_revision: modified, version, lease: LeaseId(lease) };
            result.kvs.push(KeyValue::new(&key, &value, stamp));
            expected.kvs.push(proto::KeyValue { key, create_revision, mod_revision, version, value, lease });
        }
        let (result, mut written) = (OpResult::Range(result), Vec::new());
        OpReply::new(ours, &result).write(&mut written);
        assert_eq!(written, expected.encode_to_vec(), "seed {seed}");
        assert_eq!(OpReply::new(ours, &result).length(), written.len(), "seed {seed}");
    }
}

fn nested(depth: usize) -> proto::TxnRequest {
    let op = |request| vec![proto::RequestOp { request: Some(request) }];
    let put = proto::PutRequest { key: "key".into(), value: "value".into(), ..Default::default() };
    let compare = vec![proto::Compare { key: "key".into(), ..Default::default() }];
    let innermost =
        proto::TxnRequest { compare, success: op(request_op::Request::RequestPut(put)), failure: Vec::new() };
    (1..depth).fold(innermost, |inner, _| proto::TxnRequest {
        failure: op(request_op::Request::RequestTxn(inner)),
        ..Default::default()
    })
}

#[test]
fn transactions_nest_to_the_limit_and_no_further() {
    let decode = |depth| kv::txn(nested(depth).encode_to_vec().into(), 128);
    assert!(matches!(decode(TXN_DEPTH_MAX), Ok(Request::Kv(op)) if op.may_store()));
    assert_eq!(decode(TXN_DEPTH_MAX + 1), Err(Error::TooManyOps.into()));
}

#[test]
fn a_transaction_with_too_many_parts_is_refused_before_they_are_decoded() {
    // Each operation is one byte that is no protobuf.
    let decode = |count| kv::txn(b"\x12\x01\xff".repeat(count).into(), 128).unwrap_err();
    assert_ne!(decode(32_768), Error::TooManyOps.into());
    assert_eq!(decode(32_769), Error::TooManyOps.into());
}

#[test]
fn a_request_keeps_its_reservation_until_it_is_dropped() {
    let reservation = Arc::new(());
    let request = kv::txn(charged(nested(2).encode_to_vec().into(), Arc::clone(&reservation)), 128).unwrap();
    assert_eq!(Arc::strong_count(&reservation), 2);
    drop(request);
    assert_eq!(Arc::strong_count(&reservation), 1);
}

#[test]
fn a_damaged_transaction_that_prost_refuses_is_refused() {
    let valid = nested(3).encode_to_vec();
    for seed in 0..2000 {
        let message = damaged(&mut Rng::with_seed(seed), &valid);
        if kv::txn(message.clone(), 128).is_ok() {
            proto::TxnRequest::decode(message.clone()).unwrap_or_else(|error| panic!("{message:x}: {error}"));
        }
    }
}

#[test]
fn an_operation_that_is_a_transaction_and_a_put_is_refused() {
    // The transaction is one byte that is no protobuf.
    let message = b"\x12\x08\x22\x01\xff\x12\x03\x0a\x01k";
    assert_eq!(kv::txn(message[..].into(), 128), Err(Error::Malformed.into()));
}
