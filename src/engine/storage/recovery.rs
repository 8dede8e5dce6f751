//! Reads a shard's directory, changing nothing.
//!
//! The log is followed frame by frame from the segment that the checkpoint names. Where it stops:
//!
//! | What is found | Verdict |
//! |---|---|
//! | Every checkpoint, the first segment, or the one after a full segment, is absent | missing |
//! | A segment that the log reaches is not the size that its name states | damaged |
//! | A valid frame of a newer format | refused |
//! | A valid frame of a generation above the manifest's | damaged: the manifest is stale |
//! | No valid frame, or one of a lower generation than the last; a later place holds a frame of the last generation or above | damaged: that frame was issued when this place was durable |
//! | The same, and no later place does | the end of the log, perhaps torn |

use std::collections::{BTreeMap, VecDeque};

use super::checkpoint::{self, Checkpoint};
use super::error::{Fault, StorageError};
use super::files::Files;
use super::frame::{BLOCK_BYTES, FORMAT_VERSION, Found, Kind};
use super::limits::SEGMENT_BYTES_MAX;
use super::log_record::Start;
use super::log_writer::LogEnd;
use super::manifest::Manifest;
use super::names::{FileName, Segment, shard_directory};
use super::record::Assembler;
use super::replay::Replay;
use super::segments::Segments;
use crate::engine::types::{Entry, EntryId, RecoveredLog, ShardId, Undecodable};

/// Takes a checkpoint's chunks, in order.
pub type Load<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Undecodable>;

/// Takes the committed entries after the checkpoint, in order, as they are read.
pub type Take<'a> = &'a mut dyn FnMut(Entry) -> Result<(), Undecodable>;

/// What a shard's directory holds. Opening and recovering through it write nothing.
pub struct Retained {
    shard: ShardId,
    pub(super) manifest: Manifest,
    /// Oldest first.
    pub(super) checkpoints: Vec<Checkpoint>,
    /// By number, each with its real size.
    segments: BTreeMap<u64, (Segment, u64)>,
    /// Checkpoints that were never finished.
    partial: Vec<FileName>,
}

/// The log as read from one checkpoint on.
pub(super) struct Scan {
    pub replay: Replay,
    pub end: LogEnd,
    /// The part of `end.bytes` that the checkpoint covers.
    pub checkpointed_bytes: u64,
    /// Where the next frame goes.
    segment: u64,
    offset: u64,
    /// That of the last frame.
    generation: u64,
    assembler: Assembler,
}

impl Retained {
    pub fn open(files: &mut dyn Files, shard: ShardId) -> Result<Self, StorageError> {
        let manifest = Manifest::read(files, shard)?;
        let directory = shard_directory(shard);
        let listed = files.list(&directory).map_err(StorageError::io(&directory))?;
        let mut names: Vec<_> =
            listed.iter().filter_map(|(name, bytes)| Some((FileName::parse(name)?, *bytes))).collect();
        names.sort_unstable();

        let (checkpoints, segments, partial) = Default::default();
        let mut retained = Self { shard, manifest, checkpoints, segments, partial };
        for (name, bytes) in names {
            match name {
                FileName::Segment(segment) => {
                    if retained.segments.insert(segment.number, (segment, bytes)).is_some() {
                        return Err(Fault::Damaged("another segment has the same number").of(&name.path(shard)));
                    }
                }
                FileName::Checkpoint(number) => {
                    let head = checkpoint::read(files, shard, manifest, number, None)?;
                    retained.checkpoints.push(Checkpoint { number, head, bytes });
                }
                FileName::PartialCheckpoint(_) => retained.partial.push(name),
                FileName::Manifest | FileName::PartialManifest => {}
            }
        }
        if retained.checkpoints.is_empty() {
            return Err(Fault::Missing("the shard's checkpoint").of(&directory));
        }
        Ok(retained)
    }

    /// The last entry that each retained checkpoint covers, oldest first.
    pub fn bases(&self) -> Vec<EntryId> {
        self.checkpoints.iter().map(|checkpoint| checkpoint.head.base).collect()
    }

    /// Loads the checkpoint at `place` in [`Retained::bases`], and returns the log after it as it stood before any
    /// reset to a later checkpoint. The hard state is the newest.
    pub fn recover(&self, files: &mut dyn Files, place: usize, load: Load<'_>) -> Result<RecoveredLog, StorageError> {
        Ok(self.scan(files, self.checkpoints[place], load, None)?.replay.finish())
    }

    pub(super) fn scan(
        &self,
        files: &mut dyn Files,
        from: Checkpoint,
        load: Load<'_>,
        mut take: Option<Take<'_>>,
    ) -> Result<Scan, StorageError> {
        let head = checkpoint::read(files, self.shard, self.manifest, from.number, Some(load))?;
        let mut scan = Scan {
            replay: Replay::new(head.base),
            end: LogEnd::default(),
            checkpointed_bytes: 0,
            segment: head.first_segment,
            offset: 0,
            generation: 0,
            assembler: Assembler::default(),
        };
        while self.follow_segment(files, &mut scan, &mut take)? {
            (scan.segment, scan.offset) = (scan.segment + 1, 0);
        }
        scan.end.last = scan.replay.last();
        Ok(scan)
    }

    /// Replays one segment. Returns whether it is full, so that the log goes on in the next.
    fn follow_segment(
        &self,
        files: &mut dyn Files,
        scan: &mut Scan,
        take: &mut Option<Take<'_>>,
    ) -> Result<bool, StorageError> {
        let Some(&(segment, real_bytes)) = self.segments.get(&scan.segment) else {
            let path = format!("{}/{:012}-*.wal", shard_directory(self.shard), scan.segment);
            return Err(Fault::Missing("this segment of the log, or a checkpoint that replaced it,").of(&path));
        };
        let path = FileName::Segment(segment).path(self.shard);
        if !is_whole(segment, real_bytes) {
            return Err(Fault::Damaged("the segment is not the size that its name states").at(&path, real_bytes));
        }
        let bytes = self.read_segment(files, segment)?;
        while let Some(found) = self.frame_at(bytes, segment, scan.offset, scan.generation) {
            scan.replay_frame(&found, self.manifest, take).map_err(|fault| fault.at(&path, scan.offset))?;
        }
        if scan.offset == segment.bytes {
            return Ok(true);
        }

        let mut is_vouched_for = self.holds_frame(bytes, segment, scan.offset, scan.generation);
        for (_, &(later, _)) in self.segments.range(segment.number + 1..) {
            is_vouched_for =
                is_vouched_for || self.holds_frame(self.read_segment(files, later)?, later, 0, scan.generation);
        }
        if is_vouched_for {
            return Err(Fault::Damaged("a log frame that was once durable fails its checksum").at(&path, scan.offset));
        }
        Ok(false)
    }

    fn read_segment<'a>(&self, files: &'a mut dyn Files, segment: Segment) -> Result<&'a [u8], StorageError> {
        let whole = |segment: Segment| {
            (FileName::Segment(segment).path(self.shard), segment.bytes.min(SEGMENT_BYTES_MAX) as usize)
        };
        if let Some((path, bytes)) = self.segments.get(&(segment.number + 1)).map(|(next, _)| whole(*next)) {
            files.expect_read(&path, 0, bytes);
        }
        let (path, bytes) = whole(segment);
        files.read(&path, 0, bytes).map_err(StorageError::io(&path))
    }

    fn frame_at<'a>(&self, bytes: &'a [u8], segment: Segment, offset: u64, generation_min: u64) -> Option<Found<'a>> {
        Found::parse(bytes.get(offset as usize..)?, Some(self.manifest.place(segment.number, offset)))
            .filter(|found| found.is(Kind::Log) && found.generation >= generation_min)
    }

    fn holds_frame(&self, bytes: &[u8], segment: Segment, from: u64, generation_min: u64) -> bool {
        let mut offsets = (from..bytes.len() as u64).step_by(BLOCK_BYTES);
        offsets.any(|offset| self.frame_at(bytes, segment, offset, generation_min).is_some())
    }

    /// Sorts the files into the log's segments and those to remove.
    pub(super) fn segments_after(&self, scan: &Scan) -> (Segments, Vec<FileName>) {
        let (mut full, mut next, mut litter) = (VecDeque::new(), None, self.partial.clone());
        for (&number, &(segment, real_bytes)) in &self.segments {
            match number {
                _ if !is_whole(segment, real_bytes) || number > scan.segment + 1 => {
                    litter.push(FileName::Segment(segment))
                }
                _ if number < scan.segment => full.push_back(segment),
                _ if number > scan.segment => next = Some(segment),
                _ => {}
            }
        }
        (Segments::new(full, self.segments[&scan.segment].0, scan.offset, next), litter)
    }

    /// The segments that may hold what a killed process wrote or created and never synced.
    pub(super) fn segments_near_end(&self, scan: &Scan) -> impl Iterator<Item = FileName> {
        let near = self.segments.range(scan.segment.saturating_sub(1)..=scan.segment + 1);
        near.map(|(_, &(segment, _))| FileName::Segment(segment))
    }
}

fn is_whole(segment: Segment, real_bytes: u64) -> bool {
    segment.bytes == real_bytes
        && (1..=SEGMENT_BYTES_MAX).contains(&real_bytes)
        && real_bytes.is_multiple_of(BLOCK_BYTES as u64)
}

impl Scan {
    fn replay_frame(
        &mut self,
        found: &Found<'_>,
        manifest: Manifest,
        take: &mut Option<Take<'_>>,
    ) -> Result<(), Fault> {
        if found.version > FORMAT_VERSION {
            return Err(Fault::NewerFormat(found.version));
        }
        if found.generation > manifest.generation {
            return Err(Fault::Damaged("the log is newer than the shard's manifest"));
        }
        self.assembler.feed(self.segment, found.payload, |segment, record| {
            let last_before = self.replay.apply(record, take)?;
            self.end.starts.note(Start { segment, last_before });
            Ok(())
        })?;
        self.generation = found.generation;
        self.offset += found.bytes() as u64;
        self.end.bytes += found.bytes() as u64;
        self.end.is_unmarked = !found.payload.is_empty();
        if !self.replay.has_entries() {
            self.checkpointed_bytes = self.end.bytes;
        }
        Ok(())
    }
}
