//! Turns log writes into frames.
//!
//! One frame is in flight at a time, and whatever arrives meanwhile shares the next: group commit with no delay of its
//! own. It follows that the log is durable up to a frame's own place when the frame is issued, so the place in its
//! header is its durability mark.

use std::collections::VecDeque;

use bytes::Bytes;

use super::frame::{Frame, Kind};
use super::limits::StorageLimits;
use super::log_record::{Head, Start, Starts};
use super::manifest::Manifest;
use super::names::FileName;
use super::record::RecordQueue;
use super::request::{DiskOperation, Step};
use super::segments::Segments;
use crate::engine::types::{Encode, EntryId, HardState, LogIndex, LogWrite, Moment, WriteId};

/// What recovery learned of the log's end.
#[derive(Default)]
pub(super) struct LogEnd {
    pub last: LogIndex,
    pub starts: Starts,
    /// The last frame holds data, and no later one vouches for it.
    pub is_unmarked: bool,
    /// The size of all frames read or issued.
    pub bytes: u64,
}

/// A record that is not yet durable.
struct PendingWrite {
    write: Option<WriteId>,
    /// Its segment is set when the record's first fragment is issued.
    start: Start,
}

pub(super) struct LogWriter {
    manifest: Manifest,
    end: LogEnd,
    queue: RecordQueue,
    pending: VecDeque<PendingWrite>,
    /// How many of `pending` have had a fragment issued.
    begun_count: usize,
    /// How many of `pending` end in the frame in flight.
    ending_count: usize,
    /// When the log was first seen idle.
    idle_since: Option<Moment>,
}

impl LogWriter {
    pub fn new(manifest: Manifest, end: LogEnd) -> Self {
        let (queue, pending) = Default::default();
        Self { manifest, end, queue, pending, begun_count: 0, ending_count: 0, idle_since: None }
    }

    pub fn write(&mut self, write: LogWrite) {
        self.push(Some(write.id), write);
    }

    /// Drops every entry, on storage's own account.
    pub fn reset(&mut self, base: EntryId, hard_state: HardState) {
        let id = WriteId::default();
        self.push(None, LogWrite { id, hard_state, reset: Some(base), entries: Vec::new(), commit: base.index });
    }

    fn push(&mut self, id: Option<WriteId>, write: LogWrite) {
        let head = Head::new(self.end.last, &write);
        assert!(head.is_consecutive(), "a log write leaves no gap");
        self.pending.push_back(PendingWrite { write: id, start: Start { segment: 0, last_before: self.end.last } });
        self.end.last = head.last_after();
        let head = head.encode_onto(Vec::with_capacity(64 + 32 * write.entries.len()));
        self.queue.push(write.entries.into_iter().map(|entry| entry.data).chain([Bytes::from(head)]));
    }

    /// The next frame, when none is in flight. An idle log gets an empty one as its last mark.
    pub fn next_step(
        &mut self,
        now: Moment,
        is_stopping: bool,
        segments: &mut Segments,
        limits: &StorageLimits,
    ) -> Option<Step> {
        if self.queue.is_empty() {
            let idle = now - *self.idle_since.get_or_insert(now);
            if !self.end.is_unmarked || (!is_stopping && idle < limits.mark_delay) {
                return None;
            }
        }
        let room = segments.room()?;
        let cut = self.queue.cut(limits.frame_bytes_max.min(room.bytes as usize));
        for pending in self.pending.range_mut(self.begun_count..self.begun_count + cut.records_begun) {
            pending.start.segment = room.segment.number;
        }
        self.begun_count += cut.records_begun;
        self.ending_count = cut.records_ended;
        self.end.is_unmarked = !cut.parts.is_empty();
        self.idle_since = None;

        let place = self.manifest.place(room.segment.number, room.offset);
        let frame = Frame::new(Kind::Log, place, self.manifest.generation, cut.parts);
        segments.advance(frame.bytes() as u64);
        self.end.bytes += frame.bytes() as u64;
        Some((FileName::Segment(room.segment), DiskOperation::Write(frame)))
    }

    /// The frame in flight is durable. Returns the last write that it completes.
    pub fn handle_written(&mut self) -> Option<WriteId> {
        let mut durable = None;
        self.begun_count -= self.ending_count;
        for pending in self.pending.drain(..std::mem::take(&mut self.ending_count)) {
            self.end.starts.note(pending.start);
            durable = pending.write.or(durable);
        }
        durable
    }

    /// Whether everything, the last mark included, has been issued.
    pub fn is_marked(&self) -> bool {
        self.queue.is_empty() && !self.end.is_unmarked
    }

    pub fn starts(&mut self) -> &mut Starts {
        &mut self.end.starts
    }

    pub fn bytes(&self) -> u64 {
        self.end.bytes
    }
}
