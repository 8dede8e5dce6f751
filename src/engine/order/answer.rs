//! What a receipt keeps of a write: its result, and a mark of the attempt that got it.

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::api::{Error, Once, OpResult, PutResult, Request, Response};
use crate::engine::types::{Encode, decode};

pub const ANSWER_BYTES_MAX: usize = 2 << 20;

/// What archiving adds to a small transaction. Room for it saves growing the buffer several times over.
const LAYOUT_BYTES: usize = 512;

/// A fingerprint of the request, whose lowest bit says instead whether the attempt was a retry. Members compare marks
/// that others made, so the hashes are part of the log's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Mark(u64);

impl Mark {
    #[inline]
    pub fn of(request: &Request, once: &Once) -> Self {
        let is_retry = once.retry_since.is_some();
        match request.as_plain_put() {
            Some((key, value)) => Self::of_put(key, value, is_retry),
            None => Self::new(
                xxh3_64(&request.encode_onto(Vec::with_capacity(request.size_bytes() + LAYOUT_BYTES))),
                is_retry,
            ),
        }
    }

    /// As [`Mark::of`], for a put with no lease and no option.
    #[inline]
    pub fn of_put(key: &[u8], value: &[u8], is_retry: bool) -> Self {
        Self::new(xxh3_64_with_seed(key, xxh3_64(value)), is_retry)
    }

    fn new(fingerprint: u64, is_retry: bool) -> Self {
        Self(fingerprint & !1 | u64::from(is_retry))
    }

    /// With room for a small result after it.
    fn to_buffer(self) -> Vec<u8> {
        let mut buffer = Vec::with_capacity(size_of::<Self>() + 2 * size_of::<rkyv::Archived<Response>>());
        buffer.extend_from_slice(&self.0.to_le_bytes());
        buffer
    }

    pub(super) fn is_retry(self) -> bool {
        self.0 & 1 == 1
    }

    pub(super) fn is_of_same_request(self, other: Self) -> bool {
        self.0 | 1 == other.0 | 1
    }
}

/// Format 1 has only the first three, and format 2 writes only the others.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Answer {
    /// The commonest result, which needs no bytes.
    PlainPut,
    Encoded(Bytes),
    TooLargeToKeep,
    MarkedPut(Mark),
    /// The mark, little-endian, and then the result unless it is too large to keep.
    Marked(Bytes),
    /// Only in the record of many puts: each one's call and mark, in order. They are kept as a `MarkedPut` each.
    Puts(Vec<(u64, Mark)>),
}

impl Answer {
    /// `mark` is `None` in format 1.
    #[inline]
    pub fn of(result: &Result<Response, Error>, mark: Option<Mark>) -> Self {
        if matches!(result, Ok(Response::Kv(OpResult::Put(PutResult { prev_kv: None })))) {
            return mark.map_or(Self::PlainPut, Self::MarkedPut);
        }
        let is_too_large = result.as_ref().is_ok_and(|response| response.size_bytes() > ANSWER_BYTES_MAX);
        match mark.map(Mark::to_buffer) {
            None if is_too_large => Self::TooLargeToKeep,
            None => Self::Encoded(result.encode().into()),
            Some(mark) if is_too_large => Self::Marked(mark.into()),
            Some(mark) => Self::Marked(result.encode_onto(mark).into()),
        }
    }

    pub fn to_result(&self) -> Result<Response, Error> {
        let encoded = match self {
            Self::PlainPut | Self::MarkedPut(_) => return Ok(Response::Kv(OpResult::Put(PutResult::default()))),
            Self::Encoded(bytes) => bytes,
            Self::Marked(bytes) => bytes.get(size_of::<Mark>()..).unwrap_or_default(),
            Self::TooLargeToKeep | Self::Puts(_) => &[][..],
        };
        decode(encoded).unwrap_or(Err(Error::ReceiptLapsed))
    }

    #[inline]
    pub(super) fn mark(&self) -> Option<Mark> {
        match self {
            Self::MarkedPut(mark) => Some(*mark),
            Self::Marked(bytes) => bytes.first_chunk().map(|mark| Mark(u64::from_le_bytes(*mark))),
            Self::PlainPut | Self::Encoded(_) | Self::TooLargeToKeep | Self::Puts(_) => None,
        }
    }

    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Encoded(bytes) | Self::Marked(bytes) => bytes.len(),
            Self::Puts(puts) => size_of_val(puts.as_slice()),
            Self::PlainPut | Self::TooLargeToKeep | Self::MarkedPut(_) => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{KeyValue, Stamp};

    #[test]
    fn a_result_comes_back_with_its_mark_unless_it_is_too_large() {
        let replaced = |bytes| Some(KeyValue::new(b"k", &vec![0; bytes], Stamp::default()));
        let put = |prev_kv| Ok(Response::Kv(OpResult::Put(PutResult { prev_kv })));
        for mark in [None, Some(Mark::of_put(b"k", b"v", true))] {
            for result in [put(None), put(replaced(3)), Err(Error::KeyNotFound)] {
                let answer = Answer::of(&result, mark);
                assert_eq!((answer.to_result(), answer.mark()), (result, mark));
            }
            let answer = Answer::of(&put(replaced(ANSWER_BYTES_MAX)), mark);
            assert_eq!((answer.to_result(), answer.mark()), (Err(Error::ReceiptLapsed), mark));
        }
    }

    #[test]
    fn an_archived_answer_is_as_large_as_in_format_1() {
        assert_eq!(size_of::<ArchivedAnswer>(), 9);
    }
}
