//! Encoding replies. Those that carry keys are written straight from the store's memory into the bytes that leave.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use futures::stream::{self, LocalBoxStream, Stream, StreamExt};
use prost::encoding::{encode_varint, encoded_len_varint};

use super::framing::{PREFIX_BYTES, put_prefix};
use super::status::Status;
use crate::api::{Error, Header};
use crate::engine::account::{Account, Class, Reservation};
use crate::serve::replies::{ReplyLimits, reserve_reply};

/// HTTP/2's largest window, and the most that gRPC clients accept.
pub const MESSAGE_BYTES_MAX: usize = i32::MAX as usize - (1 << 20);

/// A stream's ready messages travel together until they reach this size.
pub const BATCH_BYTES: usize = 64 << 10;
/// Or this size, which the stream's own reservation covers, if the node can't spare more.
const BATCH_BYTES_MIN: usize = 2 << 10;

/// Bytes on their way to a client. From a method they are whole messages, each with its gRPC prefix.
#[derive(Default)]
pub struct Chunk {
    bytes: Vec<u8>,
    written: usize,
    reservation: Option<Reservation>,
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

    /// A message of any size, for which the caller has found room.
    pub fn whole(message: &impl Fields) -> Result<Self, Status> {
        let mut bytes = Vec::new();
        append(message, checked_length(message.length())?, &mut bytes);
        Ok(bytes.into())
    }

    /// A read's message of any size. It is refused if the node has no room for it.
    pub fn reserving(account: &Arc<Account>, message: &impl Fields) -> Result<Self, Status> {
        let length = message.length();
        let is_large = length > ReplyLimits::DEFAULT.small_bytes_max;
        let reservation = is_large.then(|| reserve_reply(account, length)).transpose()?;
        Ok(Self::whole(message)?.holding(reservation))
    }

    /// Cuts the reservation to the chunk's size, and keeps it until the chunk has been written.
    pub fn holding(mut self, reservation: Option<Reservation>) -> Self {
        self.reservation = reservation;
        self.reservation.iter_mut().for_each(|reservation| reservation.set(self.bytes.len()));
        self
    }

    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// How many more bytes a stream's chunk may take. It grows for `wanted` more, up to `bytes_max` in all, if the node
    /// can spare that: a client may leave it unread for ever.
    #[inline]
    pub fn make_room(&mut self, account: &Arc<Account>, wanted: usize, bytes_max: usize) -> usize {
        let allowed_bytes = |chunk: &Self| chunk.reservation.as_ref().map_or(BATCH_BYTES_MIN, Reservation::bytes);
        let needed_bytes = bytes_max.min(self.bytes.len() + wanted);
        if needed_bytes > allowed_bytes(self) && account.can_spare(Class::Events, needed_bytes) {
            self.reservation.get_or_insert_with(|| account.open(Class::Events)).set(needed_bytes.max(BATCH_BYTES));
        }
        let room = allowed_bytes(self).saturating_sub(self.bytes.len());
        self.bytes.reserve(room.min(wanted));
        room
    }

    /// True if a stream's chunk may take another small message.
    #[inline]
    pub fn has_room(&mut self, account: &Arc<Account>) -> bool {
        self.make_room(account, 1, BATCH_BYTES) > 0
    }

    /// What is left to write that no reservation of its own counts.
    pub fn unreserved_bytes(&self) -> usize {
        if self.reservation.is_some() { 0 } else { self.remaining() }
    }

    /// Replaces the bytes by another form of them, under the same reservation.
    pub fn transcode<E>(self, convert: impl FnOnce(Vec<u8>) -> Result<Vec<u8>, E>) -> Result<Self, E> {
        Ok(Self::from(convert(self.bytes)?).holding(self.reservation))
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
pub fn batched<M: Fields>(account: Arc<Account>, messages: impl Stream<Item = Result<M, Status>> + 'static) -> Replies {
    let mut messages = Box::pin(messages.fuse());
    let mut failure = None;
    let next_chunk = move |context: &mut Context<'_>| {
        let mut chunk = Chunk::default();
        while failure.is_none() && chunk.has_room(&account) {
            let message = match messages.poll_next_unpin(context) {
                Poll::Ready(Some(message)) => message,
                _ if chunk.has_remaining() => break,
                idle => return Poll::Ready(ready!(idle).and(None)),
            };
            match message.and_then(|message| Ok((checked_length(message.length())?, message))) {
                Ok((length, _))
                    if length > BATCH_BYTES_MIN && chunk.make_room(&account, length, usize::MAX) < length =>
                {
                    failure = Some(Error::TooManyRequests.into());
                }
                Ok((length, message)) => append(&message, length, &mut chunk.bytes),
                Err(status) => failure = Some(status),
            }
        }
        Poll::Ready(if chunk.has_remaining() { Some(Ok(chunk)) } else { failure.take().map(Err) })
    };
    stream::poll_fn(next_chunk).boxed_local()
}

pub fn checked_length(length: usize) -> Result<usize, Status> {
    Some(length).filter(|&length| length <= MESSAGE_BYTES_MAX).ok_or_else(|| Error::ResponseTooLarge.into())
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
        self.0 += encoded_len_varint(value);
    }

    fn raw(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }

    fn measured(&mut self, _: &impl Fields, length: usize) {
        self.0 += length;
    }
}

impl Writer for Vec<u8> {
    fn varint(&mut self, value: u64) {
        encode_varint(value, self);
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
