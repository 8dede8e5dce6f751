//! The file that says a shard exists, and holds its format version, salt and generation: one empty frame.

use std::io::ErrorKind;

use super::error::{Fault, StorageError};
use super::files::Files;
use super::frame::{BLOCK_BYTES, FORMAT_VERSION, Found, Frame, Kind, Place};
use super::names::FileName;
use super::request::{DiskOperation, perform};
use crate::engine::types::ShardId;

#[derive(Clone, Copy, Debug)]
pub(super) struct Manifest {
    /// Drawn when the shard is created, and repeated in every frame.
    pub salt: u64,
    /// Rises at every open, and is durable before a frame carries it.
    pub generation: u64,
}

impl Manifest {
    pub fn place(self, file: u64, offset: u64) -> Place {
        Place { salt: self.salt, file, offset }
    }

    pub fn read(files: &mut dyn Files, shard: ShardId) -> Result<Self, StorageError> {
        let path = FileName::Manifest.path(shard);
        let bytes = files.read(&path, 0, BLOCK_BYTES).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Fault::Missing("the shard").of(&path),
            _ => Fault::from(error).of(&path),
        })?;
        let fault = match Found::parse(bytes, None) {
            None => Fault::Damaged("the checksum does not match"),
            Some(found) if found.version > FORMAT_VERSION => Fault::NewerFormat(found.version),
            Some(found) if found.is(Kind::Manifest) && found.place.file == u64::from(shard.0) => {
                return Ok(Self { salt: found.place.salt, generation: found.generation });
            }
            Some(_) => Fault::Damaged("it is not this shard's manifest"),
        };
        Err(fault.at(&path, 0))
    }

    /// Replaces the manifest atomically, and syncs the shard's directory.
    pub fn write(self, files: &mut dyn Files, shard: ShardId) -> Result<(), StorageError> {
        let partial = FileName::PartialManifest;
        let path = partial.path(shard);
        files.create(&path, 0).map_err(StorageError::io(&path))?;
        let frame = Frame::new(Kind::Manifest, self.place(shard.0.into(), 0), self.generation, Vec::new());
        perform(files, shard, (partial, DiskOperation::Write(frame)))?;
        perform(files, shard, (partial, DiskOperation::Rename { to: FileName::Manifest }))
    }
}
