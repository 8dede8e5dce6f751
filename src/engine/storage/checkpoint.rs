//! A checkpoint file: frames whose first record is a [`Head`] and whose other records are the caller's chunks. The
//! last frame has a kind of its own. The file gets its name only when it is whole and durable.

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

use super::error::{Fault, StorageError};
use super::files::Files;
use super::frame::{FORMAT_VERSION, FRAME_BYTES_MAX, Found, Frame, Kind};
use super::limits::StorageLimits;
use super::manifest::Manifest;
use super::names::FileName;
use super::record::{Assembler, RecordQueue};
use super::recovery::Load;
use super::request::{DiskOperation, Step};
use crate::engine::types::{Encode, EntryId, ShardId, decode};

/// How much of a checkpoint is read at once.
const READ_BYTES: usize = 8 * FRAME_BYTES_MAX;
const UNDECODABLE: Fault = Fault::Damaged("a checkpoint record cannot be decoded");

#[derive(Clone, Copy, Debug, Archive, Serialize, Deserialize)]
pub(super) struct Head {
    pub base: EntryId,
    /// Replay begins at this segment.
    pub first_segment: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Checkpoint {
    pub number: u64,
    pub head: Head,
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Create,
    Write,
    Publish,
    Done,
}

pub(super) struct CheckpointWriter {
    manifest: Manifest,
    checkpoint: Checkpoint,
    queue: RecordQueue,
    /// What the next request is for.
    stage: Stage,
    is_finished: bool,
}

impl CheckpointWriter {
    pub fn new(manifest: Manifest, number: u64, head: Head) -> Self {
        let mut queue = RecordQueue::default();
        queue.push([Bytes::from(head.encode())]);
        let checkpoint = Checkpoint { number, head, bytes: 0 };
        Self { manifest, checkpoint, queue, stage: Stage::Create, is_finished: false }
    }

    pub fn wants_chunk(&self, limits: &StorageLimits) -> bool {
        !self.is_finished && self.queue.bytes() < limits.frame_bytes_max
    }

    pub fn push(&mut self, chunk: Bytes) {
        assert!(!self.is_finished, "no chunk follows the end of a checkpoint");
        self.queue.push([chunk]);
    }

    pub fn finish(&mut self) {
        self.is_finished = true;
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// The file to remove, if one was asked for.
    pub fn abort(self) -> Option<FileName> {
        assert!(!self.is_finished, "a finished checkpoint cannot be aborted");
        (self.stage != Stage::Create).then_some(FileName::PartialCheckpoint(self.checkpoint.number))
    }

    /// The next request, when none is in flight.
    pub fn next_step(&mut self, limits: &StorageLimits) -> Option<Step> {
        let number = self.checkpoint.number;
        let (operation, stage) = match self.stage {
            Stage::Create => (DiskOperation::Create { bytes: 0 }, Stage::Write),
            Stage::Write if self.is_finished || self.queue.bytes() >= limits.frame_bytes_max / 2 => {
                let parts = self.queue.cut(limits.frame_bytes_max).parts;
                let is_last = self.is_finished && self.queue.is_empty();
                let kind = if is_last { Kind::CheckpointEnd } else { Kind::Checkpoint };
                let place = self.manifest.place(number, self.checkpoint.bytes);
                let frame = Frame::new(kind, place, self.manifest.generation, parts);
                self.checkpoint.bytes += frame.bytes() as u64;
                (DiskOperation::Write(frame), if is_last { Stage::Publish } else { Stage::Write })
            }
            Stage::Publish => (DiskOperation::Rename { to: FileName::Checkpoint(number) }, Stage::Done),
            Stage::Write | Stage::Done => return None,
        };
        self.stage = stage;
        Some((FileName::PartialCheckpoint(number), operation))
    }

    /// Whether its last request has been issued.
    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    pub fn checkpoint(&self) -> Checkpoint {
        self.checkpoint
    }
}

/// Checks a checkpoint and hands its chunks to `load`. Without `load`, it reads only as far as the head.
pub(super) fn read(
    files: &mut dyn Files,
    shard: ShardId,
    manifest: Manifest,
    number: u64,
    mut load: Option<Load<'_>>,
) -> Result<Head, StorageError> {
    let path = FileName::Checkpoint(number).path(shard);
    let read_bytes = if load.is_some() { READ_BYTES } else { FRAME_BYTES_MAX };
    let (mut assembler, mut head, mut offset) = (Assembler::default(), None::<Head>, 0);
    loop {
        if load.is_some() {
            // The next window starts at a frame, somewhere in the last part of this one.
            files.expect_read(&path, offset + (READ_BYTES - FRAME_BYTES_MAX) as u64, READ_BYTES + FRAME_BYTES_MAX);
        }
        let mut window = files.read(&path, offset, read_bytes).map_err(|error| Fault::from(error).at(&path, offset))?;
        let reaches_end = window.len() < read_bytes;
        while reaches_end || window.len() >= FRAME_BYTES_MAX {
            let found = parse(window, manifest, number, offset).map_err(|fault| fault.at(&path, offset))?;
            let visit = |_, record: &[u8]| match (&head, &mut load) {
                (None, _) => decode(record).map(|decoded| head = Some(decoded)).map_err(|_| UNDECODABLE),
                (Some(_), Some(load)) => load(record).map_err(|_| UNDECODABLE),
                (Some(_), None) => Ok(()),
            };
            assembler.feed(number, found.payload, visit).map_err(|fault| fault.at(&path, offset))?;
            if load.is_none() || found.is(Kind::CheckpointEnd) {
                return head.ok_or_else(|| UNDECODABLE.at(&path, offset));
            }
            offset += found.bytes() as u64;
            window = &window[found.bytes()..];
        }
    }
}

fn parse(bytes: &[u8], manifest: Manifest, number: u64, offset: u64) -> Result<Found<'_>, Fault> {
    match Found::parse(bytes, Some(manifest.place(number, offset))) {
        Some(found) if found.version > FORMAT_VERSION => Err(Fault::NewerFormat(found.version)),
        Some(found) if found.is(Kind::Checkpoint) || found.is(Kind::CheckpointEnd) => Ok(found),
        _ if bytes.is_empty() => Err(Fault::Damaged("the checkpoint is cut short")),
        _ => Err(Fault::Damaged("a checkpoint frame fails its checksum")),
    }
}
