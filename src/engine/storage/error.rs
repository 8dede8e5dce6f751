//! What can go wrong with a file, and where.

use std::{fmt, io};

use super::frame::FORMAT_VERSION;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StorageError {
    /// Relative to the data directory.
    pub path: String,
    pub offset: Option<u64>,
    pub fault: Fault,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("{message}")]
    Io { kind: io::ErrorKind, message: String },
    #[error("{0} is missing; rebuild this member from its peers or a backup, as docs/recovery.md describes")]
    Missing(&'static str),
    #[error("damaged: {0}; rebuild this member from its peers or a backup, as docs/recovery.md describes")]
    Damaged(&'static str),
    #[error("format version {0} is newer than this build, which reads up to {FORMAT_VERSION}; run a newer Flotilla")]
    NewerFormat(u16),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io { kind: error.kind(), message: error.to_string() }
    }
}

impl Fault {
    pub(super) fn of(self, path: &str) -> StorageError {
        StorageError { path: path.to_owned(), offset: None, fault: self }
    }

    pub(super) fn at(self, path: &str, offset: u64) -> StorageError {
        StorageError { offset: Some(offset), ..self.of(path) }
    }
}

impl StorageError {
    /// For `map_err`: names the file that an I/O error is about.
    pub fn io(path: &str) -> impl Fn(io::Error) -> Self {
        move |error| Fault::from(error).of(path)
    }
}

impl fmt::Display for StorageError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.offset {
            Some(offset) => write!(formatter, "{} at offset {offset}: {}", self.path, self.fault),
            None => write!(formatter, "{}: {}", self.path, self.fault),
        }
    }
}

impl std::error::Error for StorageError {}
