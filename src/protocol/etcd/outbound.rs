//! Encoding replies. Those that carry keys are written straight from the store's memory into the bytes that leave.

use std::task::{Context, Poll, ready};

use bytes::Buf;
use futures::stream::{self, LocalBoxStream, Stream, StreamExt};

use super::framing::{PREFIX_BYTES, put_prefix};
use super::status::Status;
use crate::api::{Error, Header};
use crate::serve::{Permit, Shared};

/// A reply above this size counts against the node's budget.
const UNBUDGETED_BYTES_MAX: usize = 16 << 10;

/// HTTP/2's largest window, and the most that gRPC clients accept.
const MESSAGE_BYTES_MAX: usize = i32::MAX as usize - (1 << 20);

/// A stream's ready messages travel together until they reach this size.
const BATCH_BYTES: usize = 64 << 10;

/// Bytes on their way to a client. From a method they are whole messages, each with its gRPC prefix.
#[derive(Default)]
pub struct Chunk {
    bytes: Vec<u8>,
    written: usize,
    permit: Option<Permit>,
}

/// What a method answers. An error is the last item.
pub type Replies = LocalBoxStream<'static, Result<Chunk, Status>>;

impl Chunk {
    /// A message whose size the client's request does not decide.
    pub fn small(message: &impl prost::Message) -> Self {
        let mut bytes = Vec::with_capacity(PREFIX_BYTES + message.encoded_len());
        put_prefix(message.encoded_len(), &mut bytes);
        message.encode_raw(&mut bytes);
        bytes.into()
    }

    /// A message of any size. Past the node's budget it is refused if `may_refuse`.
    pub fn budgeted(shared: &Shared, message: &impl Fields, may_refuse: bool) -> Result<Self, Status> {
        let length = checked_length(message)?;
        let permit = match (length > UNBUDGETED_BYTES_MAX).then(|| shared.reserve_reply(length)).transpose() {
            Err(error) if may_refuse => return Err(error.into()),
            reserved => reserved.ok().flatten(),
        };
        let mut bytes = Vec::new();
        append(message, length, &mut bytes);
        Ok(Self { bytes, written: 0, permit })
    }

    /// What is left to write that no budget counts.
    pub fn unbudgeted_bytes(&self) -> usize {
        if self.permit.is_some() { 0 } else { self.remaining() }
    }

    /// Replaces the bytes by another form of them, under the same share of the budget.
    pub fn transcode<E>(mut self, convert: impl FnOnce(Vec<u8>) -> Result<Vec<u8>, E>) -> Result<Self, E> {
        self.bytes = convert(self.bytes)?;
        Ok(self)
    }
}

impl From<Vec<u8>> for Chunk {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, ..Self::default() }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len() - self.written
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[self.written..]
    }

    fn advance(&mut self, count: usize) {
        assert!(count <= self.remaining(), "only held bytes are written");
        self.written += count;
    }
}

/// Encodes the messages that are ready into one chunk, so that they share a frame and a write. Nothing is taken from
/// `messages` until the client has room for another chunk.
pub fn batched<M: Fields>(messages: impl Stream<Item = Result<M, Status>> + 'static) -> Replies {
    let mut messages = Box::pin(messages.fuse());
    let mut failure = None;
    let next_chunk = move |context: &mut Context<'_>| {
        let mut bytes = Vec::new();
        while failure.is_none() && bytes.len() < BATCH_BYTES {
            let message = match messages.poll_next_unpin(context) {
                Poll::Ready(Some(message)) => message,
                _ if !bytes.is_empty() => break,
                idle => return Poll::Ready(ready!(idle).and(None)),
            };
            match message.and_then(|message| Ok((checked_length(&message)?, message))) {
                Ok((length, message)) => append(&message, length, &mut bytes),
                Err(status) => failure = Some(status),
            }
        }
        Poll::Ready(if bytes.is_empty() { failure.take().map(Err) } else { Some(Ok(bytes.into())) })
    };
    stream::poll_fn(next_chunk).boxed_local()
}

fn checked_length(message: &impl Fields) -> Result<usize, Status> {
    Some(message.length()).filter(|&length| length <= MESSAGE_BYTES_MAX).ok_or_else(|| Error::ResponseTooLarge.into())
}

fn append(message: &impl Fields, length: usize, bytes: &mut Vec<u8>) {
    bytes.reserve(PREFIX_BYTES + length);
    put_prefix(length, bytes);
    message.write(bytes);
}

/// A protobuf message that lays out its own fields. The one layout serves to measure it and to write it.
pub trait Fields {
    fn write(&self, out: &mut impl Writer);

    fn length(&self) -> usize {
        let mut counter = Counter(0);
        self.write(&mut counter);
        counter.0
    }
}

const LENGTH_DELIMITED: u64 = 2;

/// Takes protobuf fields by number. A zero or empty scalar is left out, as proto3 asks.
pub trait Writer: Sized {
    fn varint(&mut self, value: u64);
    fn raw(&mut self, bytes: &[u8]);
    /// Takes the fields of a message that was measured at `length`.
    fn measured(&mut self, message: &impl Fields, length: usize);

    fn unsigned(&mut self, field: u64, value: u64) {
        if value != 0 {
            self.varint(field << 3);
            self.varint(value);
        }
    }

    fn signed(&mut self, field: u64, value: i64) {
        self.unsigned(field, value.cast_unsigned());
    }

    fn flag(&mut self, field: u64, value: bool) {
        self.unsigned(field, value.into());
    }

    fn bytes(&mut self, field: u64, value: &[u8]) {
        if !value.is_empty() {
            self.varint(field << 3 | LENGTH_DELIMITED);
            self.varint(value.len() as u64);
            self.raw(value);
        }
    }

    fn message(&mut self, field: u64, message: &impl Fields) {
        let length = message.length();
        self.varint(field << 3 | LENGTH_DELIMITED);
        self.varint(length as u64);
        self.measured(message, length);
    }

    /// A repeated or optional field.
    fn messages<'a, M: Fields + 'a>(&mut self, field: u64, messages: impl IntoIterator<Item = &'a M>) {
        for message in messages {
            self.message(field, message);
        }
    }
}

struct Counter(usize);

impl Writer for Counter {
    fn varint(&mut self, value: u64) {
        self.0 += (value | 1).ilog2() as usize / 7 + 1;
    }

    fn raw(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }

    fn measured(&mut self, _: &impl Fields, length: usize) {
        self.0 += length;
    }
}

impl Writer for Vec<u8> {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    fn raw(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    fn measured(&mut self, message: &impl Fields, _: usize) {
        message.write(self);
    }
}

impl Fields for Header {
    fn write(&self, out: &mut impl Writer) {
        out.unsigned(1, self.cluster.0);
        out.unsigned(2, self.member.0);
        out.signed(3, self.revision.0);
        out.unsigned(4, self.term.0);
    }
}
