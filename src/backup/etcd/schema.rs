//! What etcd 3.4 to 3.7 keep in their database: the buckets, and the protobuf messages that are their values.

use crate::api::{Access, Revision};

/// Every version of every key, by [`RevisionKey`].
pub(super) const KEYS: &[u8] = b"key";
/// By big-endian id.
pub(super) const LEASES: &[u8] = b"lease";
pub(super) const USERS: &[u8] = b"authUsers";
pub(super) const ROLES: &[u8] = b"authRoles";

pub(super) const META: &[u8] = b"meta";
/// A [`RevisionKey`]. The history below it may be partly gone.
pub(super) const COMPACTION_BEGUN: &[u8] = b"scheduledCompactRev";
pub(super) const COMPACTION_FINISHED: &[u8] = b"finishedCompactRev";
/// The release of etcd, which an older one then refuses the file for.
pub(super) const STORAGE_VERSION: &[u8] = b"storageVersion";

pub(super) const AUTH: &[u8] = b"auth";
/// One byte.
pub(super) const AUTH_ENABLED: &[u8] = b"authEnabled";
/// A big-endian u64.
pub(super) const AUTH_REVISION: &[u8] = b"authRevision";

/// Buckets about the cluster, which a restore fills in.
pub(super) const CLUSTER_BUCKETS: [&[u8]; 4] = [b"alarm", b"cluster", b"members", b"members_removed"];

/// By their number in [`Permission::access`].
pub(super) const ACCESSES: [Access; 3] = [Access::Read, Access::Write, Access::ReadWrite];

/// The revision, `_` and the change's number within it, both big-endian, then `t` for a deletion.
pub(super) struct RevisionKey {
    pub revision: Revision,
    pub sub_revision: u64,
    pub is_deletion: bool,
}

impl RevisionKey {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (revision, rest) = bytes.split_first_chunk()?;
        let (sub_revision, mark) = rest.strip_prefix(b"_")?.split_first_chunk()?;
        matches!(mark, b"" | b"t").then(|| Self {
            revision: Revision(i64::from_be_bytes(*revision)),
            sub_revision: u64::from_be_bytes(*sub_revision),
            is_deletion: mark == b"t",
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mark: &[u8] = if self.is_deletion { b"t" } else { b"" };
        [&self.revision.0.to_be_bytes()[..], b"_", &self.sub_revision.to_be_bytes(), mark].concat()
    }
}

/// A deletion has only its key.
#[derive(prost::Message)]
pub(super) struct Version {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(int64, tag = "2")]
    pub create_revision: i64,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    #[prost(int64, tag = "4")]
    pub version: i64,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

#[derive(prost::Message)]
pub(super) struct Lease {
    #[prost(int64, tag = "1")]
    pub id: i64,
    #[prost(int64, tag = "2")]
    pub ttl_seconds: i64,
}

#[derive(prost::Message)]
#[prost(skip_debug)]
pub(super) struct User {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub password_hash: String,
    #[prost(string, repeated, tag = "3")]
    pub roles: Vec<String>,
    #[prost(message, optional, tag = "4")]
    pub options: Option<UserOptions>,
}

#[derive(prost::Message)]
pub(super) struct UserOptions {
    #[prost(bool, tag = "1")]
    pub has_no_password: bool,
}

#[derive(prost::Message)]
pub(super) struct Role {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub permissions: Vec<Permission>,
}

#[derive(prost::Message)]
pub(super) struct Permission {
    #[prost(uint32, tag = "1")]
    pub access: u32,
    #[prost(bytes = "vec", tag = "2")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    pub end: Vec<u8>,
}
