//! A call's messages, and the start of a connection, read the same however they are cut.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};

use super::authority::{AuthorityMender, HEADERS_FRAME, NEW_AUTHORITY, NEW_USER_AGENT};
use crate::protocol::etcd::framing::{Deframer, PREFIX_BYTES, put_message, put_prefix};
use crate::protocol::etcd::fuzzing::{check_translations, example_request, split};
use crate::testing::fuzzing::{Target, pieces};

const MESSAGE_BYTES_MAX: usize = 16 << 10;

/// The input is tried both as the data of a call and as a whole connection.
pub const GRPC: Target = Target {
    example: |rng| {
        if rng.u8(..4) == 0 {
            return opening(NEW_AUTHORITY, &[rng.choice(["http://host:2379", "#initially=[host]"]).unwrap(), "host"]);
        }
        let mut body = BytesMut::new();
        (0..rng.usize(1..3)).for_each(|_| put_message(&example_request(rng), &mut body));
        body.into()
    },
    check: |input| check_messages(input) | check_connection(input),
};

fn check_messages(input: &[u8]) -> bool {
    let found = split(Deframer::new(MESSAGE_BYTES_MAX), [input]);
    assert_eq!(split(Deframer::new(MESSAGE_BYTES_MAX), pieces(input)), found);
    let ((messages, left_bytes), mut reframed) = (found, Vec::new());
    for message in &messages {
        assert!(message.len() <= MESSAGE_BYTES_MAX);
        put_prefix(message.len(), &mut reframed);
        reframed.extend_from_slice(message);
        check_translations(message);
    }
    let rest = input.strip_prefix(&reframed[..]).expect("the messages are the input's own");
    assert!(left_bytes.iter().all(|&bytes| bytes == rest.len() && bytes < PREFIX_BYTES + MESSAGE_BYTES_MAX));
    // Whatever its stated length, a message that has grown or shrunk reaches the decoders too.
    rest.get(PREFIX_BYTES..).inspect(|message| check_translations(&Bytes::copy_from_slice(message)));
    rest.is_empty()
}

/// Whether a field was renamed.
fn check_connection(input: &[u8]) -> bool {
    let output = mend(input, input.len() + 1);
    assert_eq!(mend(input, 1 + input.len() % 59), output);
    assert!(output.len() <= input.len());
    let changes = Vec::from_iter(input.iter().zip(output).filter(|(before, after)| *before != after));
    assert!(changes.iter().all(|change| *change == (&NEW_AUTHORITY, NEW_USER_AGENT)));
    !changes.is_empty()
}

/// A connection's start, with one call for each of `authorities`, in a field with this `name`.
pub(super) fn opening(name: u8, authorities: &[&str]) -> Vec<u8> {
    let mut bytes = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0".to_vec();
    for authority in authorities {
        let block = [b"\x83\x86\x45\x02/a", &[name, authority.len() as u8][..], authority.as_bytes()].concat();
        bytes.extend([0, 0, block.len() as u8, HEADERS_FRAME, 4, 0, 0, 0, 1].iter().chain(&block));
    }
    bytes
}

pub(super) fn mend(mut input: &[u8], piece_bytes: usize) -> Vec<u8> {
    let (mut mender, mut output, mut piece) = (AuthorityMender::default(), Vec::new(), vec![0; piece_bytes]);
    loop {
        match mender.poll_read(Pin::new(&mut input), &mut Context::from_waker(Waker::noop()), &mut piece) {
            Poll::Ready(Ok(count @ 1..)) => output.extend(&piece[..count]),
            _ => return output,
        }
    }
}

#[test]
fn a_damaged_stream_reads_the_same_however_it_is_cut() {
    GRPC.check_seeded(500);
}
