//! The I/O that a serving shard asks its driver for.

use std::io;

use super::error::{Fault, StorageError};
use super::files::Files;
use super::frame::Frame;
use super::names::{FileName, shard_directory};
use crate::engine::types::ShardId;

/// A shard has at most one request in flight on each queue. Queues are independent: no two requests in flight name
/// the same file, and they may complete in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskQueue {
    /// Frames of the log. Clients wait for these alone.
    Log,
    Prepare,
    Checkpoint,
    Remove,
}

impl DiskQueue {
    pub const ALL: [Self; 4] = [Self::Log, Self::Prepare, Self::Checkpoint, Self::Remove];
}

/// Each is durable when it completes, and so is any change that it makes to the directory.
#[derive(Clone, Debug)]
pub enum DiskOperation {
    Write(Frame),
    /// Writes zeros, so that later writes here change no file system metadata.
    Zero {
        offset: u64,
        bytes: u64,
    },
    /// Makes a file that reads as `bytes` zeros.
    Create {
        bytes: u64,
    },
    Rename {
        to: FileName,
    },
    Remove,
}

#[derive(Clone, Debug)]
pub struct DiskRequest {
    pub shard: ShardId,
    pub queue: DiskQueue,
    pub file: FileName,
    pub operation: DiskOperation,
}

#[derive(Clone, Debug)]
pub struct DiskCompletion {
    pub queue: DiskQueue,
    pub result: Result<(), StorageError>,
}

impl DiskRequest {
    pub fn complete(&self, result: io::Result<()>) -> DiskCompletion {
        let offset = match &self.operation {
            DiskOperation::Write(frame) => Some(frame.offset()),
            DiskOperation::Zero { offset, .. } => Some(*offset),
            _ => None,
        };
        let describe = |error| StorageError { path: self.file.path(self.shard), offset, fault: Fault::from(error) };
        DiskCompletion { queue: self.queue, result: result.map_err(describe) }
    }

    /// Carries the request out by blocking calls.
    pub fn perform(&self, files: &mut dyn Files) -> DiskCompletion {
        self.complete(self.change(files).and_then(|()| self.sync(files)))
    }

    /// The request's effect, before it is made durable.
    pub fn change(&self, files: &mut dyn Files) -> io::Result<()> {
        let path = self.file.path(self.shard);
        match &self.operation {
            DiskOperation::Write(frame) => files.write(&path, frame.offset(), &frame.to_vec()),
            DiskOperation::Zero { offset, bytes } => files.write(&path, *offset, &vec![0; *bytes as usize]),
            DiskOperation::Create { bytes } => files.create(&path, *bytes),
            DiskOperation::Rename { to } => files.rename(&path, &to.path(self.shard)),
            DiskOperation::Remove => files.remove(&path),
        }
    }

    fn sync(&self, files: &mut dyn Files) -> io::Result<()> {
        if !matches!(self.operation, DiskOperation::Rename { .. } | DiskOperation::Remove) {
            files.sync(&self.file.path(self.shard))?;
        }
        if !matches!(self.operation, DiskOperation::Write(_) | DiskOperation::Zero { .. }) {
            files.sync(&shard_directory(self.shard))?;
        }
        Ok(())
    }
}

/// A request, before it is given its shard and queue.
pub(super) type Step = (FileName, DiskOperation);

pub(super) fn perform(files: &mut dyn Files, shard: ShardId, (file, operation): Step) -> Result<(), StorageError> {
    DiskRequest { shard, queue: DiskQueue::Prepare, file, operation }.perform(files).result
}
