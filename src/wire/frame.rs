//! The preface, and the framing of all that follows it.

use std::ops::Range;

use bytes::{Buf, Bytes, BytesMut};

use crate::api::Error;

/// The first bytes that each side sends.
pub const MAGIC: &[u8; 4] = b"FLOT";
pub const VERSION: u32 = 1;
/// [`MAGIC`], then the version.
pub const PREFACE_BYTES: usize = 8;
/// The body's length (u32), the kind (u32) and the id (u64), little-endian.
pub const HEADER_BYTES: usize = 16;
/// The largest body of a frame from a server.
pub const REPLY_BYTES_MAX: usize = 256 << 20;
/// The credit with which a stream opens.
pub const STREAM_CREDIT_BYTES: u32 = 256 << 10;
/// The largest body that a [`Kind::REPEAT`] stands for.
pub const REPEATED_BYTES_MAX: usize = 128 << 10;

pub fn put_preface(out: &mut Vec<u8>) {
    out.extend_from_slice(MAGIC);
    out.extend_from_slice(&VERSION.to_le_bytes());
}

/// What a frame means, and so what its body holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(pub u32);

impl Kind {
    /// A `Request`, answered by one `REPLY` or `FAILURE`.
    pub const REQUEST: Self = Self(1);
    /// Empty, and answered by `INFO`.
    pub const PING: Self = Self(2);
    /// The auth token for the frames that follow.
    pub const TOKEN: Self = Self(3);
    /// A `WatchRequest`. The first with an id opens a stream of `WATCH_RESPONSE`.
    pub const WATCH: Self = Self(4);
    /// A `RangeRequest`. Opens a stream of `REPLY`.
    pub const RANGE: Self = Self(5);
    /// Empty, or [`STALE_BACKUP`]. Opens a stream of `DATA`.
    pub const BACKUP: Self = Self(6);
    /// A u32: how many more bytes of bodies the stream may send.
    pub const CREDIT: Self = Self(7);
    /// Empty. Closes a stream.
    pub const CLOSE: Self = Self(8);
    /// A `Batch` of calls, each answered in a `RESULTS`, or by a `REPLY` or `FAILURE` of its own.
    pub const BATCH: Self = Self(9);
    /// A u32: the shard to whose core the connection moves. Only as the first frame, and answered by `INFO`.
    pub const BIND: Self = Self(10);
    /// Empty. From now on the server may send `REPEAT`.
    pub const ALLOW_REPEATS: Self = Self(11);

    pub const INFO: Self = Self(129);
    pub const REPLY: Self = Self(130);
    /// Ends a request or a stream.
    pub const FAILURE: Self = Self(131);
    pub const WATCH_RESPONSE: Self = Self(132);
    pub const DATA: Self = Self(133);
    /// Empty. A stream is complete.
    pub const END: Self = Self(134);
    pub const RESULTS: Self = Self(135);
    /// Empty. The connection's last `WATCH_RESPONSE` is this stream's next one too.
    pub const REPEAT: Self = Self(136);
}

/// Asks for a backup even if no quorum confirms it.
pub const STALE_BACKUP: &[u8] = &[1];

/// Appends a frame whose body is `body` as it stands.
#[inline]
pub fn put_frame(out: &mut Vec<u8>, kind: Kind, id: u64, body: &[u8]) {
    put_frame_of_parts(out, kind, id, [body]);
}

#[inline]
pub(super) fn put_frame_of_parts<const N: usize>(out: &mut Vec<u8>, kind: Kind, id: u64, parts: [&[u8]; N]) {
    let body_bytes: usize = parts.iter().map(|part| part.len()).sum();
    let length = u32::try_from(body_bytes).expect("a body is under 2 GiB");
    out.reserve(HEADER_BYTES + body_bytes);
    out.extend_from_slice(&(u128::from(length) | u128::from(kind.0) << 32 | u128::from(id) << 64).to_le_bytes());
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

/// Appends the frame at `earlier` in `out` again, under another id.
pub fn copy_frame(out: &mut Vec<u8>, earlier: Range<usize>, id: u64) {
    let header_end = out.len() + HEADER_BYTES;
    out.extend_from_within(earlier);
    out[header_end - size_of_val(&id)..header_end].copy_from_slice(&id.to_le_bytes());
}

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub id: u64,
    pub body: &'a [u8],
    /// The allocation that holds `body`.
    pub(super) backing: &'a Bytes,
}

impl Frame<'_> {
    /// The body, uncopied.
    pub fn shared_body(&self) -> Bytes {
        self.backing.slice_ref(self.body)
    }

    /// The memory that the frame, and anything decoded from it uncopied, keeps alive. Its neighbours share it.
    pub fn backing_bytes(&self) -> usize {
        self.backing.len()
    }

    /// The body of a [`Kind::CREDIT`] or a [`Kind::BIND`].
    pub fn number(&self) -> Result<u32, Error> {
        self.body.try_into().map(u32::from_le_bytes).map_err(|_| Error::Malformed)
    }
}

/// A frame above the limit. Its body is thrown away as it arrives, and the frames after it are unharmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Oversized {
    pub id: u64,
}

/// Cuts a byte stream into frames. It holds only bytes that have arrived, whatever length a header claims, and no
/// memory at all between frames.
#[derive(Debug)]
pub struct Deframer {
    body_bytes_max: usize,
    /// Whole frames, of which those before `cursor` have been handed out.
    whole: Bytes,
    cursor: usize,
    /// What follows `whole`.
    rest: BytesMut,
    skip_bytes: usize,
}

fn parse_header(bytes: &[u8]) -> Option<(usize, Kind, u64)> {
    let header = u128::from_le_bytes(*bytes.first_chunk()?);
    Some((header as u32 as usize, Kind((header >> 32) as u32), (header >> 64) as u64))
}

impl Deframer {
    pub fn new(body_bytes_max: usize) -> Self {
        Self { body_bytes_max, whole: Bytes::new(), cursor: 0, rest: BytesMut::new(), skip_bytes: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let skipped = self.skip_bytes.min(bytes.len());
        self.skip_bytes -= skipped;
        self.rest.extend_from_slice(&bytes[skipped..]);
    }

    /// Takes the peer's preface, once it has arrived, and gives its version. Call it until then, before any frame.
    pub fn take_preface(&mut self) -> Option<Result<u32, Error>> {
        let arrived = self.rest.len().min(MAGIC.len());
        if self.rest[..arrived] != MAGIC[..arrived] {
            return Some(Err(Error::Malformed));
        }
        (self.rest.len() >= PREFACE_BYTES).then(|| {
            self.rest.advance(MAGIC.len());
            Ok(self.rest.get_u32_le())
        })
    }

    /// True if it holds no byte that it has not handed out.
    pub fn is_empty(&self) -> bool {
        self.cursor == self.whole.len() && self.rest.is_empty()
    }

    /// The next frame that has arrived in full.
    #[inline]
    pub fn next_frame(&mut self) -> Option<Result<Frame<'_>, Oversized>> {
        if self.cursor == self.whole.len()
            && let Err(oversized) = self.cut()
        {
            return Some(Err(oversized));
        }
        let (length, kind, id) = parse_header(&self.whole[self.cursor..])?;
        let start = self.cursor + HEADER_BYTES;
        self.cursor = start + length;
        Some(Ok(Frame { kind, id, body: &self.whole[start..self.cursor], backing: &self.whole }))
    }

    /// The memory of the frames that have yet to be handed out.
    pub fn held_bytes(&self) -> usize {
        self.rest.len() + if self.cursor < self.whole.len() { self.whole.len() } else { 0 }
    }

    /// Once [`Deframer::next_frame`] has no more: the length of the body that has begun to arrive.
    pub fn arriving_bytes(&self) -> Option<usize> {
        parse_header(&self.rest).map(|(length, ..)| length)
    }

    /// Throws away the frame that has begun to arrive, and gives its id.
    pub fn skip_arriving(&mut self) -> u64 {
        let (length, _, id) = parse_header(&self.rest).expect("a frame is arriving");
        let arrived = length.min(self.rest.len() - HEADER_BYTES);
        self.skip_bytes = length - arrived;
        self.rest.advance(HEADER_BYTES + arrived);
        id
    }

    /// Moves every whole frame at the front of `rest` to `whole`.
    fn cut(&mut self) -> Result<(), Oversized> {
        (self.whole, self.cursor) = (Bytes::new(), 0);
        let mut end = 0;
        while let Some((length, ..)) = parse_header(&self.rest[end..]) {
            let arrived = self.rest.len() - end - HEADER_BYTES;
            if length > self.body_bytes_max && end == 0 {
                return Err(Oversized { id: self.skip_arriving() });
            }
            if length > self.body_bytes_max.min(arrived) {
                break;
            }
            end += HEADER_BYTES + length;
        }
        if end > 0 || self.rest.is_empty() {
            // The remainder is copied so that it doesn't keep the frames before it alive.
            let remainder = BytesMut::from(&self.rest[end..]);
            self.rest.truncate(end);
            let whole = std::mem::replace(&mut self.rest, remainder);
            self.whole = if end > 0 { whole.freeze() } else { Bytes::new() };
        }
        Ok(())
    }
}
