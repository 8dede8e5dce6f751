//! Frames come out the same however they are cut, and whatever decodes survives being encoded again.

use std::fmt::Debug;

use fastrand::Rng;

use super::*;
use crate::api::*;
use crate::testing::arbitrary::Arbitrary;
use crate::testing::fuzzing::{Target, pieces, random_bytes};

const BODY_BYTES_MAX: usize = 64 << 10;

/// What a server reads.
pub const REQUESTS: Target = Target {
    example: |rng| {
        stream(rng, |rng| match rng.u8(..8) {
            0 => framed_message(Kind::WATCH, &WatchRequest::arbitrary(rng)),
            1 => framed_message(Kind::RANGE, &Range::arbitrary(rng)),
            7 => framed_batch(rng),
            _ => framed_request(&Invocation::arbitrary(rng)),
        })
    },
    check: |input| {
        check_stream(input, |frame| match frame.kind {
            Kind::REQUEST => survives(frame, framed_request),
            Kind::WATCH => survives(frame, |request: &WatchRequest| framed_message(Kind::WATCH, request)),
            Kind::RANGE => survives(frame, |range: &Range| framed_message(Kind::RANGE, range)),
            Kind::BATCH => frame.batch(usize::MAX).is_ok_and(puts_are_the_calls),
            Kind::CREDIT => frame.number().is_ok(),
            _ => false,
        })
    },
};

/// What a client reads.
pub const REPLIES: Target = Target {
    example: |rng| {
        stream(rng, |rng| match rng.u8(..8) {
            0 => framed_message(Kind::INFO, &Info::arbitrary(rng)),
            1 => framed(|out| put_error(out, 1, Error::arbitrary(rng))),
            2 | 3 => framed_watch_response(1, &WatchResponse::arbitrary(rng)),
            4 => framed_results(rng),
            _ => framed_message(Kind::REPLY, &Reply::arbitrary(rng)),
        })
    },
    check: |input| {
        check_stream(input, |frame| match frame.kind {
            Kind::INFO => survives(frame, |info: &Info| framed_message(Kind::INFO, info)),
            Kind::REPLY => survives(frame, |reply: &Reply| framed_message(Kind::REPLY, reply)),
            Kind::RESULTS => frame.results().is_ok_and(|results| results.count() <= frame.body.len()),
            Kind::FAILURE => survives(frame, |error| framed(|out| put_error(out, 1, *error))),
            // The encoder needs a revision, which every server has.
            Kind::WATCH_RESPONSE => {
                frame.decode::<WatchResponse>().is_ok_and(|response| response.revision != Revision(0))
                    && survives(frame, |response| framed_watch_response(1, response))
            }
            _ => false,
        })
    },
};

fn puts_are_the_calls(batch: BatchReader<'_>) -> bool {
    let puts = batch.as_puts();
    let requests: Vec<_> = batch.calls().map(|(_, call)| call.request).collect();
    if let Some((puts, _)) = puts {
        assert!(
            puts.iter().map(|(key, value)| Request::Kv(Put::new(key.to_vec(), value.to_vec()).into())).eq(requests)
        );
    }
    true
}

fn framed_batch(rng: &mut Rng) -> Vec<u8> {
    let mut batch = BatchWriter::default();
    for id in 0..rng.u64(1..5) {
        let (key, value) = (random_bytes(rng, 8), random_bytes(rng, 8));
        let op = match rng.u8(..3) {
            0 => Put::new(key, value).into(),
            1 => super::batch::swap(key, value, Revision(rng.i64(..))).into(),
            _ => Op::Range(Range { span: Span::key(key), ..Range::default() }),
        };
        assert!(batch.push(id, &Request::Kv(op), None));
    }
    framed(|out| batch.finish(out))
}

fn framed_results(rng: &mut Rng) -> Vec<u8> {
    let mut results = ResultsWriter::default();
    for id in 0..rng.u64(1..5) {
        let found =
            RangeResult { kvs: Vec::from_iter(rng.bool().then(|| KeyValue::arbitrary(rng))), ..RangeResult::default() };
        let result = if rng.bool() { OpResult::Put(PutResult::default()) } else { OpResult::Range(found) };
        assert!(results.push(id, &Reply { header: Header::default(), response: Response::Kv(result) }));
    }
    framed(|out| results.finish(out))
}

fn stream(rng: &mut Rng, frame: fn(&mut Rng) -> Vec<u8>) -> Vec<u8> {
    (0..rng.usize(1..3)).flat_map(|_| frame(rng)).collect()
}

fn check_stream(input: &[u8], accepts: fn(&Frame<'_>) -> bool) -> bool {
    let frames = deframe([input], accepts);
    let listed = |frame: &Frame<'_>| (frame.kind, frame.id, frame.body.to_vec());
    assert_eq!(deframe([input], listed), deframe(pieces(input), listed));
    // With its length made right, a body that has grown or shrunk reaches the decoder too.
    if let Some((header, body)) = input.split_at_checked(HEADER_BYTES) {
        deframe([&framed(|out| put_frame(out, Kind(header[4].into()), 1, body))[..]], accepts);
    }
    !frames.is_empty() && frames.iter().all(|frame| *frame == Ok(true))
}

fn deframe<'a, T>(
    pieces: impl IntoIterator<Item = &'a [u8]>,
    take: impl Fn(&Frame<'_>) -> T,
) -> Vec<Result<T, Oversized>> {
    let (mut deframer, mut frames) = (Deframer::new(BODY_BYTES_MAX), Vec::new());
    for piece in pieces {
        deframer.push(piece);
        while let Some(frame) = deframer.next_frame() {
            frames.push(frame.map(|frame| take(&frame)));
        }
    }
    frames
}

fn survives<T: Decode + PartialEq + Debug>(frame: &Frame<'_>, encode: impl Fn(&T) -> Vec<u8>) -> bool {
    frame.decode().map(|value| assert_eq!(decode(&encode(&value)), Ok(value))).is_ok()
}

fn framed_message(kind: Kind, message: &impl Encode) -> Vec<u8> {
    framed(|out| put_message(out, kind, 1, message))
}

/// Decodes the one frame in `bytes`.
pub(super) fn decode<T: Decode>(bytes: &[u8]) -> Result<T, Error> {
    let mut deframer = Deframer::new(REPLY_BYTES_MAX);
    deframer.push(bytes);
    let decoded = deframer.next_frame().expect("a whole frame").expect("within the limit").decode();
    assert!(deframer.next_frame().is_none());
    decoded
}

pub(super) fn framed(put: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    put(&mut out);
    out
}

pub(super) fn framed_request(Invocation { request, once }: &Invocation) -> Vec<u8> {
    framed(|out| put_request(out, 1, request, *once))
}

pub(super) fn framed_watch_response(id: u64, response: &WatchResponse) -> Vec<u8> {
    framed(|out| put_watch_response(out, id, response, |event| encode_event(event).into()))
}

#[test]
fn damaged_requests_and_replies_do_no_harm() {
    REQUESTS.check_seeded(500);
    REPLIES.check_seeded(500);
}
