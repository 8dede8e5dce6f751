//! Why a backup cannot be written or read.

use super::FORMAT_VERSION;
use crate::engine::types::Undecodable;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it is neither a Flotilla backup nor an etcd snapshot")]
    Unrecognised,
    #[error("it is damaged or incomplete: it does not end in the SHA-256 of its contents")]
    Checksum,
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error(
        "its format version {0} is newer than this build, which reads up to {FORMAT_VERSION}; run a newer Flotilla"
    )]
    NewerFormat(u32),
    #[error("its {subject} cannot be carried over: {cause}")]
    Refused { subject: String, cause: crate::api::Error },
    #[error("the revision cannot be bumped that far")]
    BumpTooLarge,
}

impl From<Undecodable> for BackupError {
    fn from(_: Undecodable) -> Self {
        Self::Damaged("a record cannot be decoded")
    }
}

pub(super) fn ensure(holds: bool, otherwise: &'static str) -> Result<(), BackupError> {
    holds.then_some(()).ok_or(BackupError::Damaged(otherwise))
}
