//! A backup file:
//!
//! ```text
//! MAGIC, u32 version
//! sections, each a u32 kind, a u32 length and that many bytes:
//!   Head, then any number of Ancestry (from version 2), Auth, Leases and Versions, then End
//! zeros up to a multiple of 512 bytes, then the SHA-256 of all that
//! ```
//! Numbers are little-endian and sections are rkyv. Later versions keep the magic, the version's place and the trailer.

use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{ClusterId, LeaseId, Revision};
use crate::engine::meta::{Format, Gap};

pub const MAGIC: &[u8; 16] = b"FLOTILLA BACKUP\n";
/// The newest that this build reads. A file has the version of the cluster that it was taken from.
pub const FORMAT_VERSION: u32 = Format::NEWEST.number();

/// The kinds of section.
pub(super) mod section {
    pub const HEAD: u32 = 1;
    /// A list of `AuthChange`.
    pub const AUTH: u32 = 2;
    /// A list of [`super::SavedLease`].
    pub const LEASES: u32 = 3;
    /// A list of `KeyValue`, deletions among them, in no stated order.
    pub const VERSIONS: u32 = 4;
    pub const END: u32 = 5;
    pub const ANCESTRY: u32 = 6;
}

#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Head {
    pub revision: Revision,
    pub compacted: Revision,
    /// Only the default for a restore: nothing else in the file depends on it.
    pub shard_count: u32,
    /// The key that signs tokens is left out, so that holding a backup is not enough to log in.
    pub is_auth_enabled: bool,
}

#[derive(Archive, Serialize, Deserialize)]
pub(super) struct SavedLease {
    pub id: LeaseId,
    pub ttl_seconds: i64,
}

#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Ancestry {
    /// The cluster that was backed up.
    pub cluster: ClusterId,
    /// Those above the compaction mark.
    pub gaps: Vec<Gap>,
}
