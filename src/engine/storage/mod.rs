//! One shard's write-ahead log and checkpoint files, as synchronous state machines. docs/storage.md has the formats.
//!
//! Start-up and offline tools block on [`Files`]. While serving, work leaves as [`DiskRequest`]s and comes back as
//! [`DiskCompletion`]s. Entries and checkpoint chunks are opaque here.

mod checkpoint;
mod error;
mod files;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod limits;
mod log_record;
mod log_writer;
mod manifest;
mod names;
mod record;
mod recovery;
mod replace;
mod replay;
mod request;
mod segments;
mod shard_storage;
#[cfg(test)]
mod tests;

pub use error::{Fault, StorageError};
pub use files::Files;
pub use frame::{BLOCK_BYTES, FORMAT_VERSION, Frame};
pub use limits::StorageLimits;
pub use names::{FileName, SHARDS_DIRECTORY, shard_directory};
pub use recovery::{Load, Retained, Take};
pub use replace::replace_shards;
pub use request::{DiskCompletion, DiskOperation, DiskQueue, DiskRequest};
pub use shard_storage::{ShardStorage, StorageEvent};
