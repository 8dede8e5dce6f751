//! Whole stores outside a running node: backups, etcd's snapshot files, and a new cluster from one member's disk.

mod contents;
mod error;
#[cfg(feature = "server")]
pub mod etcd;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod reader;
#[cfg(test)]
mod tests;
mod trailer;
mod writer;

pub use contents::Contents;
pub use error::BackupError;
pub use format::{FORMAT_VERSION, MAGIC};
pub use reader::read;
pub use trailer::{TrailerCheck, verify};
pub use writer::Writer;
