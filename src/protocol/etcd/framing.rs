//! gRPC's framing of messages within one HTTP/2 stream, for servers and clients alike.
//!
//! A message is a compression flag (one byte), its length (four bytes, big-endian) and its bytes. HTTP/2 may cut
//! that sequence anywhere.

use bytes::{Buf, BufMut, Bytes, BytesMut};

pub const PREFIX_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FramingError {
    #[error("grpc: received message larger than max ({bytes} vs. {bytes_max})")]
    TooLarge { bytes: usize, bytes_max: usize },
    #[error("grpc: compressed messages are not supported")]
    Compressed,
}

/// Appends the prefix of a message of `length` bytes.
pub fn put_prefix(length: usize, out: &mut impl BufMut) {
    out.put_u8(0);
    out.put_u32(u32::try_from(length).expect("replies are limited to less than 4 GiB"));
}

/// Appends `message` with its prefix.
pub fn put_message(message: &impl prost::Message, out: &mut BytesMut) {
    let length = message.encoded_len();
    out.reserve(PREFIX_BYTES + length);
    put_prefix(length, out);
    message.encode_raw(out);
}

/// Cuts a stream's data into messages. One that arrives in one piece is not copied.
#[derive(Debug)]
pub struct Deframer {
    message_bytes_max: usize,
    /// The start of a message whose end had not arrived. It grows with the bytes received, never by a stated length.
    partial: BytesMut,
    /// What follows `partial`.
    unread: Bytes,
}

impl Deframer {
    pub fn new(message_bytes_max: usize) -> Self {
        Self { message_bytes_max, partial: BytesMut::new(), unread: Bytes::new() }
    }

    /// Takes the stream's next bytes. Call it only once [`Self::next_message`] has returned `None`.
    pub fn push(&mut self, data: Bytes) {
        assert!(self.unread.is_empty(), "messages are taken before more data is pushed");
        self.unread = data;
    }

    pub fn next_message(&mut self) -> Result<Option<Bytes>, FramingError> {
        if self.partial.is_empty()
            && let Some(length) = self.stated_length(&self.unread)?
            && PREFIX_BYTES + length <= self.unread.len()
        {
            self.unread.advance(PREFIX_BYTES);
            return Ok(Some(self.unread.split_to(length)));
        }
        self.gather(PREFIX_BYTES);
        let Some(length) = self.stated_length(&self.partial)? else { return Ok(None) };
        self.gather(PREFIX_BYTES + length);
        if self.partial.len() < PREFIX_BYTES + length {
            return Ok(None);
        }
        self.partial.advance(PREFIX_BYTES);
        Ok(Some(std::mem::take(&mut self.partial).freeze()))
    }

    /// The bytes that are not yet part of a returned message. At the end of a stream there must be none.
    pub fn held_bytes(&self) -> usize {
        self.partial.len() + self.unread.len()
    }

    fn gather(&mut self, total_bytes: usize) {
        let wanted = total_bytes.saturating_sub(self.partial.len()).min(self.unread.len());
        self.partial.extend_from_slice(&self.unread.split_to(wanted));
    }

    fn stated_length(&self, data: &[u8]) -> Result<Option<usize>, FramingError> {
        let Some(&[flag, ref length @ ..]) = data.first_chunk::<PREFIX_BYTES>() else { return Ok(None) };
        let bytes = u32::from_be_bytes(*length) as usize;
        if flag != 0 {
            Err(FramingError::Compressed)
        } else if bytes > self.message_bytes_max {
            Err(FramingError::TooLarge { bytes, bytes_max: self.message_bytes_max })
        } else {
            Ok(Some(bytes))
        }
    }
}
