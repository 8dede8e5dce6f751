//! The unit of every write: a checksummed header and payload, padded with zeros to whole blocks.
//!
//! ```text
//!  0 u32 CRC-32C of the rest of the header, and the payload    16 u64 the shard's salt
//!  4 u32 payload bytes                                         24 u64 the file's number
//!  8     "FLOT"                                                32 u64 the frame's offset in the file
//! 12 u16 format version                                        40 u64 generation
//! 14 u16 kind                                                  48     payload
//! ```
//! Numbers are little-endian. Later versions keep the first 14 bytes and the checksum's extent, so that this one can
//! tell them from damage.

use bytes::{Buf, BufMut, Bytes};

/// What O_DIRECT is aligned to. No write shares a block with an earlier one.
pub const BLOCK_BYTES: usize = 4096;
pub const FORMAT_VERSION: u16 = 1;
pub(super) const HEADER_BYTES: usize = 48;
/// The largest frame that the format allows.
pub(super) const FRAME_BYTES_MAX: usize = 1 << 20;
const CHECKSUM_BYTES: usize = 4;
const MAGIC: u32 = u32::from_le_bytes(*b"FLOT");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Manifest = 1,
    Log = 2,
    Checkpoint = 3,
    CheckpointEnd = 4,
}

/// Where a frame belongs. One found anywhere else is not a frame: it is left from a recycled segment's former life,
/// or is part of a stored value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub salt: u64,
    pub file: u64,
    pub offset: u64,
}

#[derive(Clone, Debug)]
pub(super) enum Part {
    Tag([u8; 4]),
    Data(Bytes),
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Tag(tag) => tag,
            Self::Data(data) => data,
        }
    }
}

/// A frame to be written. It shares its payload with the entries, which [`Frame::fill`] copies for the only time.
#[derive(Clone, Debug)]
pub struct Frame {
    kind: Kind,
    place: Place,
    generation: u64,
    parts: Vec<Part>,
    payload_bytes: usize,
}

impl Frame {
    pub(super) fn new(kind: Kind, place: Place, generation: u64, parts: Vec<Part>) -> Self {
        let payload_bytes = parts.iter().map(|part| part.as_ref().len()).sum();
        assert!(HEADER_BYTES + payload_bytes <= FRAME_BYTES_MAX);
        Self { kind, place, generation, parts, payload_bytes }
    }

    pub fn offset(&self) -> u64 {
        self.place.offset
    }

    /// Its size on disk, a multiple of [`BLOCK_BYTES`].
    pub fn bytes(&self) -> usize {
        padded(self.payload_bytes)
    }

    /// Overwrites all of `buffer`, which is [`Frame::bytes`] long.
    pub fn fill(&self, buffer: &mut [u8]) {
        assert_eq!(buffer.len(), self.bytes());
        let mut rest = &mut buffer[CHECKSUM_BYTES..];
        rest.put_u32_le(self.payload_bytes as u32);
        rest.put_u32_le(MAGIC);
        rest.put_u16_le(FORMAT_VERSION);
        rest.put_u16_le(self.kind as u16);
        for number in [self.place.salt, self.place.file, self.place.offset, self.generation] {
            rest.put_u64_le(number);
        }
        for part in &self.parts {
            rest.put_slice(part.as_ref());
        }
        rest.fill(0);
        let checksum = checksum(&buffer[..HEADER_BYTES + self.payload_bytes]);
        buffer[..CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut buffer = vec![0; self.bytes()];
        self.fill(&mut buffer);
        buffer
    }
}

fn padded(payload_bytes: usize) -> usize {
    (HEADER_BYTES + payload_bytes).next_multiple_of(BLOCK_BYTES)
}

fn checksum(frame: &[u8]) -> u32 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, &frame[CHECKSUM_BYTES..]) as u32
}

/// A frame read from disk, whose checksum holds.
pub(super) struct Found<'a> {
    pub version: u16,
    kind: u16,
    pub place: Place,
    pub generation: u64,
    pub payload: &'a [u8],
}

impl<'a> Found<'a> {
    /// The frame at the start of `bytes`, if it is whole and, where a place is `expected`, belongs there.
    pub fn parse(bytes: &'a [u8], expected: Option<Place>) -> Option<Self> {
        let mut header = bytes.get(..HEADER_BYTES)?;
        let stated_checksum = header.get_u32_le();
        let payload_bytes = header.get_u32_le() as usize;
        if header.get_u32_le() != MAGIC {
            return None;
        }
        let (version, kind) = (header.get_u16_le(), header.get_u16_le());
        let place = Place { salt: header.get_u64_le(), file: header.get_u64_le(), offset: header.get_u64_le() };
        if expected.is_some_and(|expected| expected != place) {
            return None;
        }
        let frame = &bytes.get(..padded(payload_bytes))?[..HEADER_BYTES + payload_bytes];
        let found = Self { version, kind, place, generation: header.get_u64_le(), payload: &frame[HEADER_BYTES..] };
        (checksum(frame) == stated_checksum).then_some(found)
    }

    pub fn is(&self, kind: Kind) -> bool {
        self.kind == kind as u16
    }

    pub fn bytes(&self) -> usize {
        padded(self.payload.len())
    }
}
