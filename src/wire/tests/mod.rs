//! Every message survives the wire, and no bytes make the decoder panic or swell.

mod golden;

use std::fmt::Debug;

use fastrand::Rng;
use flatbuffers::WIPOffset;

use super::codec::put_built;
use super::fuzzing::{decode, framed, framed_request, framed_watch_response};
use super::*;
use crate::api::*;
use crate::testing::arbitrary::Arbitrary;

/// Random values come back equal.
fn check<T: Arbitrary + Decode + PartialEq + Debug>(seeds: u64, frame: impl Fn(&T) -> Vec<u8>) {
    for seed in 0..seeds {
        let value = T::arbitrary(&mut Rng::with_seed(seed));
        assert_eq!(decode::<T>(&frame(&value)).as_ref(), Ok(&value), "seed {seed}");
    }
}

#[test]
fn requests_survive() {
    check::<Invocation>(2000, framed_request);
    check::<WatchRequest>(200, |request| framed(|out| put_message(out, Kind::WATCH, 1, request)));
}

#[test]
fn answers_survive() {
    check::<Reply>(1000, |reply| framed(|out| put_message(out, Kind::REPLY, 1, reply)));
    check::<WatchResponse>(500, |response| framed_watch_response(1, response));
    check::<Info>(50, |info| framed(|out| put_message(out, Kind::INFO, 1, info)));
    check::<Error>(300, |error| framed(|out| put_error(out, 1, *error)));
}

#[test]
fn a_reply_is_no_longer_than_its_bound() {
    for seed in 0..500 {
        let reply =
            Reply { header: Header::default(), response: Response::Kv(OpResult::arbitrary(&mut Rng::with_seed(seed))) };
        let bytes = framed(|out| put_message(out, Kind::REPLY, 1, &reply));
        assert!(bytes.len() - HEADER_BYTES <= reply_bytes_bound(&reply.response), "seed {seed}");
    }
}

#[test]
fn transactions_nest_to_the_limit_and_no_further() {
    let nested = |depth| {
        let op = (0..depth).fold(Op::Put(Put::new("k", "v")), |op, _| Txn::default().then([op]).into());
        Invocation { request: Request::Kv(op), once: None }
    };
    assert_eq!(decode(&framed_request(&nested(TXN_DEPTH_MAX))), Ok(nested(TXN_DEPTH_MAX)));
    for depth in [TXN_DEPTH_MAX + 1, 2 * TXN_DEPTH_MAX] {
        assert_eq!(decode::<Invocation>(&framed_request(&nested(depth))), Err(Error::TooManyOps));
    }
    let previous = Some(KeyValue::new(b"k", b"v", Stamp::default()));
    let result = (0..TXN_DEPTH_MAX).fold(OpResult::Put(PutResult { prev_kv: previous }), |result, _| {
        OpResult::Txn(TxnResult { succeeded: true, steps: vec![TxnStep { after_change: true, result }] })
    });
    let reply = Reply { header: Header::default(), response: Response::Kv(result) };
    assert_eq!(decode(&framed(|out| put_message(out, Kind::REPLY, 1, &reply))), Ok(reply));
}

/// A request of `depth` nested transactions, each of which points `width` times at the one inside it.
fn shared_offsets(put: Put, width: usize, depth: usize) -> Vec<u8> {
    framed(|out| {
        put_built(out, Kind::REQUEST, 1, |builder| {
            (0..depth).fold(Op::Put(put).encode(builder), |inner, _| {
                let success = Some(builder.create_vector(&vec![inner; width]));
                let txn = schema::Txn::create(builder, &schema::TxnArgs { success, ..Default::default() });
                let (body_type, body) = (schema::RequestBody::Txn, Some(WIPOffset::as_union_value(txn)));
                schema::Request::create(builder, &schema::RequestArgs { body_type, body, ..Default::default() })
            })
        });
    })
}

#[test]
fn shared_offsets_do_not_make_a_request_larger_than_its_frame() {
    let large = || Put::new("k", vec![0; 10_000]);
    assert!(decode::<Invocation>(&shared_offsets(large(), 1, 3)).is_ok());
    assert_eq!(decode::<Invocation>(&shared_offsets(large(), 2, 1)), Err(Error::Malformed));
    assert_eq!(decode::<Invocation>(&shared_offsets(Put::default(), 100, 100)), Err(Error::Malformed));
}

#[test]
fn the_densest_honest_messages_pass_the_verifier() {
    let filtered = Range { max_create_revision: Revision(1), ..Range::default() };
    for op in [Op::from(Put::default()), filtered.into(), Txn::default().into()] {
        let txn = Txn::when(vec![Compare::missing(""); 1000]).then(vec![op; 1000]);
        let invocation = Invocation { request: Request::Kv(txn.into()), once: None };
        assert_eq!(decode(&framed_request(&invocation)), Ok(invocation));
    }
}

#[test]
fn a_hash_is_never_a_login() {
    let login = AuthRequest::Authenticate { user: "root".into(), password: Password::Hashed(Secret("$2a$".into())) };
    let bytes = framed_request(&Invocation { request: Request::Auth(login), once: None });
    assert_eq!(decode::<Invocation>(&bytes), Err(Error::AuthFailed));
}

#[test]
fn frames_come_out_whole_however_they_are_cut_and_oversized_ones_are_skipped() {
    const LIMIT: usize = 100;
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let sent: Vec<_> = (0..20).map(|id| (id, vec![rng.u8(..); rng.usize(..LIMIT * 3 / 2)])).collect();
        let mut bytes = framed(put_preface);
        sent.iter().for_each(|(id, body)| put_frame(&mut bytes, Kind::DATA, *id, body));

        let (mut deframer, mut version, mut received) = (Deframer::new(LIMIT), None, Vec::new());
        for piece in bytes.chunks(rng.usize(1..400)) {
            deframer.push(piece);
            version = version.or_else(|| deframer.take_preface());
            while let Some(frame) = version.and_then(|_| deframer.next_frame()) {
                received.push(frame.map(|frame| (frame.id, frame.body.to_vec())));
            }
        }
        let expected =
            sent.into_iter().map(|(id, body)| if body.len() > LIMIT { Err(Oversized { id }) } else { Ok((id, body)) });
        assert_eq!((version, received), (Some(Ok(VERSION)), expected.collect()), "seed {seed}");
    }
}

#[test]
fn another_protocol_is_noticed_at_its_first_byte() {
    let mut deframer = Deframer::new(100);
    deframer.push(b"\x15");
    assert_eq!(deframer.take_preface(), Some(Err(Error::Malformed)));
}
