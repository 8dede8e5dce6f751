//! The log's files: which one is being written, getting the next one ready, and reusing old ones.
//!
//! Invariant: a segment is filled to its last block, and that block is written only once the next segment durably
//! exists. So recovery knows that a full segment has a successor, and notices when it is gone.

use std::collections::VecDeque;

use super::frame::BLOCK_BYTES;
use super::limits::{SEGMENT_GROWTH, StorageLimits};
use super::names::{FileName, Segment};
use super::request::{DiskOperation, Step};

/// The next segment is begun when this fraction of the present one is used, so that a quiet shard stays small.
const PREPARE_AFTER_DIVISOR: u64 = 8;

/// Zeroing spares each later write there a change of metadata, which costs about as much as writing this many bytes.
/// So it pays only ahead of smaller frames; ahead of larger ones it would just double what the disk has to write.
const SMALL_FRAME_BYTES_MAX: u64 = 24 << 10;
/// The next segment is zeroed this many times as fast as small frames fill the present one: soon enough, and never
/// in a burst that the log would have to queue behind.
const ZEROING_PACE: u64 = 2;

/// Where the next frame may go.
pub(super) struct Room {
    pub segment: Segment,
    pub offset: u64,
    pub bytes: u64,
}

struct Next {
    segment: Segment,
    exists: bool,
    /// How much of it has been written before. That only makes the log's writes quicker, so the log doesn't wait for
    /// the rest: it moves in, and preparing turns to the segment after.
    prepared_bytes: u64,
    is_in_flight: bool,
}

pub(super) struct Segments {
    /// Full segments that a retained checkpoint needs, oldest first.
    full: VecDeque<Segment>,
    present: Segment,
    offset: u64,
    /// How much of the present segment this life of the process has filled with small frames.
    small_frame_bytes: u64,
    next: Option<Next>,
    /// Released segments, still under their old names.
    spares: Vec<Segment>,
}

impl Segments {
    pub fn new(full: VecDeque<Segment>, present: Segment, offset: u64, next: Option<Segment>) -> Self {
        let next = next.map(|segment| Next { segment, exists: true, prepared_bytes: 0, is_in_flight: false });
        Self { full, present, offset, small_frame_bytes: 0, next, spares: Vec::new() }
    }

    /// `None` while the log must wait for one request of [`Segments::next_step`].
    pub fn room(&mut self) -> Option<Room> {
        if self.offset == self.present.bytes {
            let next = self.next.take_if(|next| !next.is_in_flight)?;
            assert!(next.exists);
            self.full.push_back(std::mem::replace(&mut self.present, next.segment));
            (self.offset, self.small_frame_bytes) = (0, 0);
        }
        let held_back = if self.next.as_ref().is_some_and(|next| next.exists) { 0 } else { BLOCK_BYTES as u64 };
        let bytes = self.present.bytes - self.offset - held_back;
        (bytes > 0).then_some(Room { segment: self.present, offset: self.offset, bytes })
    }

    pub fn advance(&mut self, bytes: u64) {
        self.offset += bytes;
        self.small_frame_bytes += if bytes <= SMALL_FRAME_BYTES_MAX { bytes } else { 0 };
        assert!(self.offset <= self.present.bytes);
    }

    /// The next step of preparation, when none is in flight.
    pub fn next_step(&mut self, limits: &StorageLimits) -> Option<Step> {
        let early_bytes = self.present.bytes / PREPARE_AFTER_DIVISOR;
        if self.offset + (BLOCK_BYTES as u64) < early_bytes || self.offset == self.present.bytes {
            return None;
        }
        let Some(next) = &mut self.next else { return Some(self.begin_next(limits)) };
        let offset = next.prepared_bytes;
        let bytes = limits.prepare_step_bytes.min(next.segment.bytes - offset);
        let paced_bytes = ZEROING_PACE * self.small_frame_bytes.saturating_sub(early_bytes);
        let due_bytes = paced_bytes * next.segment.bytes / self.present.bytes;
        if bytes == 0 || offset >= due_bytes {
            return None;
        }
        next.prepared_bytes += bytes;
        next.is_in_flight = true;
        Some((FileName::Segment(next.segment), DiskOperation::Zero { offset, bytes }))
    }

    fn begin_next(&mut self, limits: &StorageLimits) -> Step {
        let spare = self.spares.pop();
        let grown = (self.present.bytes * SEGMENT_GROWTH).min(limits.segment_bytes_max);
        let segment = Segment { number: self.present.number + 1, bytes: spare.map_or(grown, |spare| spare.bytes) };
        let prepared_bytes = spare.map_or(0, |spare| spare.bytes);
        self.next = Some(Next { segment, exists: false, prepared_bytes, is_in_flight: true });
        match spare {
            Some(spare) => (FileName::Segment(spare), DiskOperation::Rename { to: FileName::Segment(segment) }),
            None => (FileName::Segment(segment), DiskOperation::Create { bytes: segment.bytes }),
        }
    }

    pub fn handle_prepared(&mut self) {
        let next = self.next.as_mut().expect("the segment in preparation stays until its request completes");
        next.exists = true;
        next.is_in_flight = false;
    }

    /// Lets go of the segments before `number`: keeps some as spares, and returns the next one to remove.
    pub fn release_below(&mut self, number: u64, limits: &StorageLimits) -> Option<Segment> {
        while let Some(segment) = self.full.pop_front_if(|segment| segment.number < number) {
            if segment.bytes != limits.segment_bytes_max || self.spares.len() >= limits.spare_segments_max {
                return Some(segment);
            }
            self.spares.push(segment);
        }
        None
    }

    pub fn disk_bytes(&self) -> u64 {
        let next = self.next.as_ref().map(|next| &next.segment);
        self.full.iter().chain(&self.spares).chain([&self.present]).chain(next).map(|segment| segment.bytes).sum()
    }
}
