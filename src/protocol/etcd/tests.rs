//! Seeded tests of the parsers that every call passes through.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use fastrand::Rng;
use futures::{FutureExt, StreamExt, stream};
use http::HeaderMap;
use prost::Message;
use prost_reflect::DescriptorPool;

use super::call::{GRPC_NAMES, Metadata};
use super::framing::{Deframer, FramingError, put_message};
use super::fuzzing::split;
use super::methods::{Handler, METHODS};
use super::outbound::batched;
use super::proto;
use super::status::Status;
use crate::api::{Error, LeaseId};
use crate::engine::account::Account;
use crate::engine::types::Caller;
use crate::testing::fuzzing::{pieces, random_bytes};

fn framed_messages(rng: &mut Rng) -> (Vec<Bytes>, Bytes) {
    let mut body = BytesMut::new();
    let messages = (0..rng.usize(..8)).map(|_| {
        let length_max = 1 << rng.u32(..9);
        let message = proto::PutRequest { value: random_bytes(rng, length_max), ..Default::default() };
        put_message(&message, &mut body);
        message.encode_to_vec().into()
    });
    (messages.collect(), body.freeze())
}

#[test]
fn messages_come_out_whole_however_the_stream_is_cut() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let (messages, body) = framed_messages(rng);
        assert_eq!(split(Deframer::new(300), pieces(&body)), (messages, Ok(0)), "seed {seed}");
    }
}

#[test]
fn a_message_past_the_limit_is_refused_by_its_prefix() {
    let mut deframer = Deframer::new(255);
    deframer.push(Bytes::from_static(&[0, 0, 0, 1, 0]));
    assert_eq!(deframer.next_message(), Err(FramingError::TooLarge { bytes: 256, bytes_max: 255 }));
}

#[test]
fn ready_messages_share_a_chunk_and_a_failure_follows_them() {
    let failure = Status::from(Error::Stopped);
    let mut replies =
        batched(Account::new(0), stream::iter([Ok(LeaseId(1)), Ok(LeaseId(2)), Err(failure.clone()), Ok(LeaseId(3))]));
    let mut next = || replies.next().now_or_never().flatten().unwrap().map(|chunk| chunk.chunk().to_vec());
    assert_eq!(next(), Ok(vec![0, 0, 0, 0, 2, 8, 1, 0, 0, 0, 0, 2, 8, 2]));
    assert_eq!(next(), Err(failure));
}

#[test]
fn the_table_holds_exactly_the_methods_of_the_schema() {
    let mut described = BTreeSet::new();
    for service in DescriptorPool::decode(proto::DESCRIPTORS).unwrap().services() {
        let shapes =
            service.methods().map(|m| (m.full_name().to_owned(), m.is_client_streaming(), m.is_server_streaming()));
        described.extend(shapes);
    }
    let listed = METHODS.iter().map(|method| {
        let streams_requests = matches!(method.handler, Handler::BidiStream(_));
        (format!("{}.{}", method.service, method.name), streams_requests, method.streams_replies())
    });
    assert_eq!(listed.collect::<BTreeSet<_>>(), described);
}

fn metadata(headers: &[(&'static str, &'static str)]) -> Result<Metadata, Status> {
    let headers: HeaderMap =
        headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    Metadata::parse(&headers, &GRPC_NAMES, &Caller::Certificate("alice".into()))
}

#[test]
fn a_token_outranks_the_certificate() {
    assert_eq!(metadata(&[]).unwrap().caller, Caller::Certificate("alice".into()));
    for header in [("token", "abc"), ("authorization", "abc"), ("authorization", "Bearer abc")] {
        assert_eq!(metadata(&[header]).unwrap().caller, Caller::Token("abc".into()));
    }
}

#[test]
fn a_timeout_is_up_to_eight_digits_and_a_unit() {
    let timeout = |text| metadata(&[("grpc-timeout", text)]).map(|metadata| metadata.timeout.unwrap());
    assert_eq!(timeout("4999950u"), Ok(Duration::from_micros(4_999_950)));
    assert_eq!(timeout("99999999H"), Ok(Duration::from_hours(99_999_999)));
    for text in ["", "S", "5", "5s", "-5S", "+5S", "123456789n"] {
        assert!(timeout(text).is_err(), "{text}");
    }
}
