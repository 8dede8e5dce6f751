//! Records of any size, cut into fragments that fit frames, and put together again.
//!
//! A frame's payload is a run of fragments. Each starts with a little-endian u32: its length in the low 30 bits, then
//! a bit for "begins a record" and one for "ends it".

use std::collections::VecDeque;

use bytes::Bytes;

use super::error::Fault;
use super::frame::{HEADER_BYTES, Part};

const TAG_BYTES: usize = 4;
const BEGINS: u32 = 1 << 30;
const ENDS: u32 = 1 << 31;

/// Records that wait for a frame.
#[derive(Default)]
pub(super) struct RecordQueue {
    pieces: VecDeque<Bytes>,
    /// What is left of each record.
    record_bytes: VecDeque<usize>,
    is_first_begun: bool,
    bytes: usize,
}

/// One frame's payload.
pub(super) struct Cut {
    pub parts: Vec<Part>,
    pub records_begun: usize,
    pub records_ended: usize,
}

impl RecordQueue {
    pub fn push(&mut self, pieces: impl IntoIterator<Item = Bytes>) {
        let mut bytes = 0;
        self.pieces.extend(pieces.into_iter().filter(|piece| !piece.is_empty()).inspect(|piece| bytes += piece.len()));
        self.record_bytes.push_back(bytes);
        self.bytes += TAG_BYTES + bytes;
    }

    pub fn is_empty(&self) -> bool {
        self.record_bytes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes what fits a frame of `frame_bytes`. Only a frame's first record is ever split, so that a reader can use
    /// most records in place.
    pub fn cut(&mut self, frame_bytes: usize) -> Cut {
        let mut room = frame_bytes - HEADER_BYTES;
        let parts_max = (self.pieces.len() + self.record_bytes.len()).min(room / TAG_BYTES);
        let mut cut = Cut { parts: Vec::with_capacity(parts_max), records_begun: 0, records_ended: 0 };
        while let Some(&left) = self.record_bytes.front()
            && (cut.parts.is_empty() || TAG_BYTES + left <= room)
        {
            let length = left.min(room - TAG_BYTES);
            let (begins, ends) = (!self.is_first_begun, length == left);
            let tag = length as u32 | if begins { BEGINS } else { 0 } | if ends { ENDS } else { 0 };
            cut.parts.push(Part::Tag(tag.to_le_bytes()));
            self.take_pieces(length, &mut cut.parts);
            room -= TAG_BYTES + length;
            cut.records_begun += usize::from(begins);
            self.is_first_begun = !ends;
            if ends {
                cut.records_ended += 1;
                self.record_bytes.pop_front();
                self.bytes -= TAG_BYTES;
            } else {
                self.record_bytes[0] -= length;
            }
        }
        cut
    }

    fn take_pieces(&mut self, mut bytes: usize, parts: &mut Vec<Part>) {
        self.bytes -= bytes;
        while bytes > 0 {
            let whole = self.pieces.pop_front_if(|piece| piece.len() <= bytes);
            let piece = whole.unwrap_or_else(|| self.pieces[0].split_to(bytes));
            bytes -= piece.len();
            parts.push(Part::Data(piece));
        }
    }
}

/// Joins fragments. Its memory grows only by bytes that were read, never by a length that they state.
#[derive(Default)]
pub(super) struct Assembler {
    partial: Vec<u8>,
    /// The number of the file in which the unfinished record began.
    begun_in: Option<u64>,
}

impl Assembler {
    /// Hands `visit` each record that ends in `payload`, with the number of the file that it began in.
    ///
    /// A log is read from the start of a segment, which may be the middle of a record, and a crash may have cut a
    /// record short. So an end without a beginning is skipped, and so is a beginning without an end.
    pub fn feed(
        &mut self,
        file: u64,
        mut payload: &[u8],
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        const OVERRUN: Fault = Fault::Damaged("a record runs past the end of its frame");
        while !payload.is_empty() {
            let (tag, rest) = payload.split_first_chunk().ok_or(OVERRUN)?;
            let tag = u32::from_le_bytes(*tag);
            let (fragment, rest) = rest.split_at_checked((tag & !(BEGINS | ENDS)) as usize).ok_or(OVERRUN)?;
            payload = rest;
            if tag & BEGINS != 0 {
                self.partial.clear();
                self.begun_in = Some(file);
            }
            let Some(begun_in) = self.begun_in else { continue };
            if tag & ENDS == 0 {
                self.partial.extend_from_slice(fragment);
                continue;
            }
            self.begun_in = None;
            if self.partial.is_empty() {
                visit(begun_in, fragment)?;
            } else {
                self.partial.extend_from_slice(fragment);
                visit(begun_in, &self.partial)?;
            }
        }
        Ok(())
    }
}
