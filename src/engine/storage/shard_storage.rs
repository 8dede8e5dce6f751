//! One shard's storage: its log, its checkpoints, and the removal of what they replace.

use std::collections::VecDeque;

use bytes::Bytes;

use super::checkpoint::{Checkpoint, CheckpointWriter, Head};
use super::error::{Fault, StorageError};
use super::files::Files;
use super::frame::BLOCK_BYTES;
use super::limits::{FIRST_SEGMENT_BYTES, StorageLimits};
use super::log_writer::LogWriter;
use super::manifest::Manifest;
use super::names::{FileName, SHARDS_DIRECTORY, Segment, shard_directory};
use super::recovery::{Load, Retained, Take};
use super::request::{DiskCompletion, DiskOperation, DiskQueue, DiskRequest, Step, perform};
use super::segments::Segments;
use crate::engine::types::{EntryId, LogWrite, Moment, RecoveredLog, ShardId, WriteId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StorageEvent {
    /// This write and all earlier ones.
    Durable(WriteId),
    CheckpointDurable(EntryId),
    /// The last event: what is on disk is unknown now, so nothing is retried.
    Failed(StorageError),
}

pub struct ShardStorage {
    shard: ShardId,
    limits: StorageLimits,
    manifest: Manifest,
    log: LogWriter,
    segments: Segments,
    /// Durable checkpoints, oldest first.
    checkpoints: VecDeque<Checkpoint>,
    /// The number of the newest checkpoint that `release_replaced` has been called for.
    released_below: u64,
    checkpoint_number_next: u64,
    /// The checkpoint being written, with the log's size when it began.
    writing: Option<(CheckpointWriter, u64)>,
    log_bytes_checkpointed: u64,
    /// Files of aborted checkpoints.
    aborted: Vec<FileName>,
    /// The file that each queue's request is about.
    in_flight: [Option<FileName>; DiskQueue::ALL.len()],
    durable_unreported: Option<WriteId>,
    failure_unreported: Option<StorageError>,
    has_failed: bool,
    is_stopping: bool,
}

impl ShardStorage {
    /// Makes a shard's directory, which must not hold one already. The shard exists only once this has succeeded.
    /// Without a checkpoint it gets one with no chunk at the zero entry, so that a shard always has one.
    pub fn create(
        files: &mut dyn Files,
        shard: ShardId,
        checkpoint: Option<(EntryId, &mut dyn Iterator<Item = Vec<u8>>)>,
    ) -> Result<(), StorageError> {
        let directory = shard_directory(shard);
        for (parent, path) in [("", SHARDS_DIRECTORY), (SHARDS_DIRECTORY, directory.as_str())] {
            files.create_directory(path).and_then(|()| files.sync(parent)).map_err(StorageError::io(path))?;
        }
        let names = files.list(&directory).map_err(StorageError::io(&directory))?;
        if names.iter().any(|(name, _)| FileName::parse(name) == Some(FileName::Manifest)) {
            return Err(StorageError::io(&directory)(std::io::ErrorKind::AlreadyExists.into()));
        }
        for path in names.iter().map(|(name, _)| format!("{directory}/{name}")) {
            files.remove(&path).map_err(StorageError::io(&path))?;
        }

        let manifest = Manifest { salt: files.entropy().map_err(StorageError::io(&directory))?, generation: 0 };
        let segment = Segment { number: 0, bytes: FIRST_SEGMENT_BYTES };
        perform(files, shard, (FileName::Segment(segment), DiskOperation::Create { bytes: segment.bytes }))?;
        let mut no_chunks = std::iter::empty();
        let (base, chunks) = checkpoint.unwrap_or((EntryId::default(), &mut no_chunks));
        let mut writer = CheckpointWriter::new(manifest, 0, Head { base, first_segment: 0 });
        while !writer.is_done() {
            if let Some(step) = writer.next_step(&StorageLimits::default()) {
                perform(files, shard, step)?;
            } else if let Some(chunk) = chunks.next() {
                writer.push(chunk.into());
            } else {
                writer.finish();
            }
        }
        manifest.write(files, shard)
    }

    /// Hands `load` the newest checkpoint's chunks and returns the log after it, all of it durable. A log that doesn't
    /// pass through the checkpoint's entry is dropped for good.
    pub fn open(
        files: &mut dyn Files,
        shard: ShardId,
        limits: StorageLimits,
        load: Load<'_>,
    ) -> Result<(Self, RecoveredLog), StorageError> {
        Self::open_streaming(files, shard, limits, load, None)
    }

    /// The same, but the log that is returned starts after the last entry that `take` was given.
    pub fn open_streaming(
        files: &mut dyn Files,
        shard: ShardId,
        limits: StorageLimits,
        load: Load<'_>,
        take: Option<Take<'_>>,
    ) -> Result<(Self, RecoveredLog), StorageError> {
        limits.assert_valid();
        let retained = Retained::open(files, shard)?;
        let newest = *retained.checkpoints.last().expect("a shard that opens has a checkpoint");
        let scan = retained.scan(files, newest, load, take)?;
        if scan.replay.is_superseded() {
            return Err(Fault::Missing("the checkpoint that the log follows").of(&shard_directory(shard)));
        }

        for path in retained.segments_near_end(&scan).map(|name| name.path(shard)) {
            files.sync(&path).map_err(StorageError::io(&path))?;
        }
        let (segments, litter) = retained.segments_after(&scan);
        for path in litter.iter().map(|name| name.path(shard)) {
            files.remove(&path).map_err(StorageError::io(&path))?;
        }
        let manifest = Manifest { generation: retained.manifest.generation + 1, ..retained.manifest };
        manifest.write(files, shard)?;

        let holds_base = scan.replay.holds_base();
        let recovered = scan.replay.finish();
        let mut log = LogWriter::new(manifest, scan.end);
        if !holds_base {
            // It precedes every later write. A crash before it is durable leads to this same decision.
            log.reset(recovered.base, recovered.hard_state);
        }
        let storage = Self {
            shard,
            limits,
            manifest,
            log,
            segments,
            checkpoints: retained.checkpoints.into(),
            released_below: 0,
            checkpoint_number_next: newest.number + 1,
            writing: None,
            log_bytes_checkpointed: scan.checkpointed_bytes,
            aborted: Vec::new(),
            in_flight: Default::default(),
            durable_unreported: None,
            failure_unreported: None,
            has_failed: false,
            is_stopping: false,
        };
        Ok((storage, recovered))
    }

    /// Queues a write, sharing its entries' bytes. The caller bounds how much it has outstanding.
    pub fn write(&mut self, write: LogWrite) {
        self.log.write(write);
    }

    pub fn can_begin_checkpoint(&self) -> bool {
        self.writing.is_none()
    }

    /// `base` is committed, and is not before the newest checkpoint's. The log need not hold it.
    pub fn begin_checkpoint(&mut self, base: EntryId) {
        assert!(self.can_begin_checkpoint(), "one checkpoint is written at a time");
        let newest = self.newest().head;
        assert!(newest.base.index <= base.index, "checkpoints never go back");
        let first_segment = self.log.starts().segment_for(base.index).unwrap_or(0).max(newest.first_segment);
        let writer = CheckpointWriter::new(self.manifest, self.checkpoint_number_next, Head { base, first_segment });
        self.checkpoint_number_next += 1;
        self.writing = Some((writer, self.log.bytes()));
    }

    /// False while a frame's worth of chunks waits for the disk.
    pub fn wants_chunk(&self) -> bool {
        self.writing.as_ref().is_some_and(|(writer, _)| writer.wants_chunk(&self.limits))
    }

    pub fn push_chunk(&mut self, chunk: Bytes) {
        self.writing.as_mut().expect("a checkpoint has begun").0.push(chunk);
    }

    /// [`StorageEvent::CheckpointDurable`] follows.
    pub fn finish_checkpoint(&mut self) {
        self.writing.as_mut().expect("a checkpoint has begun").0.finish();
    }

    /// Only before [`ShardStorage::finish_checkpoint`]. Another checkpoint may begin at once.
    pub fn abort_checkpoint(&mut self) {
        self.aborted.extend(self.writing.take().and_then(|(writer, _)| writer.abort()));
    }

    /// The checkpoints and the log that the newest reported checkpoint replaces may go now. Idempotent.
    pub fn release_replaced(&mut self) {
        self.released_below = self.newest().number;
    }

    pub fn handle_completion(&mut self, completion: DiskCompletion) {
        let file = self.in_flight[completion.queue as usize].take().expect("a completion answers a request");
        match (completion.result, completion.queue) {
            _ if self.has_failed => {}
            (Err(error), _) => (self.has_failed, self.failure_unreported) = (true, Some(error)),
            (Ok(()), DiskQueue::Log) => self.durable_unreported = self.log.handle_written().or(self.durable_unreported),
            (Ok(()), DiskQueue::Prepare) => self.segments.handle_prepared(),
            (Ok(()), DiskQueue::Checkpoint) => {}
            (Ok(()), DiskQueue::Remove) => self.checkpoints.retain(|kept| FileName::Checkpoint(kept.number) != file),
        }
    }

    /// Call it after each batch of inputs, and at least every tick.
    pub fn poll(&mut self, now: Moment, requests: &mut Vec<DiskRequest>, events: &mut Vec<StorageEvent>) {
        if self.has_failed {
            return events.extend(self.failure_unreported.take().map(StorageEvent::Failed));
        }
        events.extend(self.durable_unreported.take().map(StorageEvent::Durable));
        if self.is_idle(DiskQueue::Checkpoint)
            && let Some((writer, log_bytes)) = self.writing.take_if(|(writer, _)| writer.is_done())
        {
            self.checkpoints.push_back(writer.checkpoint());
            self.log_bytes_checkpointed = log_bytes;
            self.log.starts().forget_below(writer.checkpoint().head.first_segment);
            events.push(StorageEvent::CheckpointDurable(writer.checkpoint().head.base));
        }
        for queue in DiskQueue::ALL {
            if self.is_idle(queue)
                && let Some((file, operation)) = self.next_step(now, queue)
            {
                self.in_flight[queue as usize] = Some(file);
                requests.push(DiskRequest { shard: self.shard, queue, file, operation });
            }
        }
    }

    fn newest(&self) -> &Checkpoint {
        self.checkpoints.back().expect("the newest checkpoint is never removed")
    }

    fn is_idle(&self, queue: DiskQueue) -> bool {
        self.in_flight[queue as usize].is_none()
    }

    fn next_step(&mut self, now: Moment, queue: DiskQueue) -> Option<Step> {
        match queue {
            DiskQueue::Log => self.log.next_step(now, self.is_stopping, &mut self.segments, &self.limits),
            DiskQueue::Prepare if self.is_stopping && self.log.is_marked() => None,
            DiskQueue::Prepare => self.segments.next_step(&self.limits),
            DiskQueue::Checkpoint => {
                let (writer, _) =
                    self.writing.as_mut().filter(|(writer, _)| !self.is_stopping || writer.is_finished())?;
                writer.next_step(&self.limits)
            }
            DiskQueue::Remove if self.is_stopping => None,
            DiskQueue::Remove => self.next_removal().map(|file| (file, DiskOperation::Remove)),
        }
    }

    /// A checkpoint is durably gone before the segments that it needs are touched, so every checkpoint on disk can be
    /// recovered from.
    fn next_removal(&mut self) -> Option<FileName> {
        let being_written = self.in_flight[DiskQueue::Checkpoint as usize];
        if let Some(place) = self.aborted.iter().position(|&file| Some(file) != being_written) {
            return Some(self.aborted.swap_remove(place));
        }
        let oldest = *self.checkpoints.front()?;
        if oldest.number < self.released_below {
            return Some(FileName::Checkpoint(oldest.number));
        }

        self.segments.release_below(oldest.head.first_segment, &self.limits).map(FileName::Segment)
    }

    /// Finishes the queued writes and writes the last mark. Other upkeep waits for the next start.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn is_stopped(&self) -> bool {
        self.has_failed || (self.is_stopping && self.log.is_marked() && self.in_flight.iter().all(Option::is_none))
    }

    /// What the log has taken on disk, padding included, since the newest checkpoint began.
    pub fn log_bytes_since_checkpoint(&self) -> u64 {
        self.log.bytes() - self.log_bytes_checkpointed
    }

    /// The size of the newest checkpoint.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.newest().bytes
    }

    /// The size of all the shard's files.
    pub fn disk_bytes(&self) -> u64 {
        let writing = self.writing.as_ref().map(|(writer, _)| writer.checkpoint());
        let checkpoints: u64 = self.checkpoints.iter().chain(&writing).map(|checkpoint| checkpoint.bytes).sum();
        BLOCK_BYTES as u64 + checkpoints + self.segments.disk_bytes()
    }
}
