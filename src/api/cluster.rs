//! Membership, alarms and the state of a node.

use super::{MemberId, Revision, Term};

/// The release of etcd whose API is served. Clients choose features by it and parse each part as an integer.
pub const ETCD_VERSION: &str = "3.7.0";

/// The shard that holds `key`: XXH3-64 with seed 0, modulo the shard count. Stored data depends on it.
#[inline]
pub fn shard_of_key(key: &[u8], shard_count: usize) -> usize {
    if shard_count == 1 { 0 } else { (xxhash_rust::xxh3::xxh3_64(key) % shard_count as u64) as usize }
}

wire_types! {
    /// Each is answered by `Response::Members`.
    pub enum MemberRequest {
        Add { peer_urls: Vec<String>, is_learner: bool },
        Remove { id: MemberId },
        Update { id: MemberId, peer_urls: Vec<String> },
        Promote { id: MemberId },
        List { linearizable: bool },
    }

    /// A member has no name or client URLs until it has started.
    #[derive(Default)]
    pub struct Member {
        pub id: MemberId,
        pub name: String,
        pub peer_urls: Vec<String>,
        pub client_urls: Vec<String>,
        pub is_learner: bool,
    }

    #[derive(Default)]
    pub struct MemberList {
        /// The new member, in the answer to an add.
        pub added: Option<Member>,
        pub members: Vec<Member>,
    }

    /// Each is answered by `Response::Alarms`: those that are raised, or the one that was changed.
    pub enum AlarmRequest {
        List,
        Raise(Alarm),
        Disarm(Alarm),
    }

    #[derive(Copy, PartialOrd, Ord)]
    pub struct Alarm {
        pub member: MemberId,
        pub kind: AlarmKind,
    }

    #[derive(Copy, PartialOrd, Ord)]
    pub enum AlarmKind {
        NoSpace,
        Corrupt,
    }

    /// Equal on all members for equal `revision` and `compact_revision`.
    #[derive(Copy, Default)]
    pub struct ReplicaHash {
        pub hash: u32,
        pub revision: Revision,
        /// 0 if nothing has been compacted.
        pub compact_revision: Revision,
    }

    /// What one node knows of itself. It needs no quorum.
    #[derive(Default)]
    pub struct Status {
        /// Flotilla's version.
        pub version: String,
        pub primary: Option<MemberId>,
        pub is_learner: bool,
        /// The memory that the data takes, which is what the quota counts.
        pub size_bytes: u64,
        pub quota_bytes: u64,
        /// How many state changes this node exposes.
        pub seq: u64,
        pub compact_revision: Revision,
        pub alarms: Vec<Alarm>,
        pub shards: Vec<ShardStatus>,
        /// Only the primary has any. Members never send each other a status, so it is no part of their format.
        #[cfg_attr(feature = "engine", rkyv(with = rkyv::with::Skip))]
        pub catch_ups: Vec<CatchUp>,
    }

    /// A member that is new, rebuilt or far behind, and is being sent the data.
    #[derive(Copy)]
    pub struct CatchUp {
        pub member: MemberId,
        /// Below 100.
        pub percent: u8,
    }

    #[derive(Copy, Default)]
    pub struct ShardStatus {
        /// The executor that owns the shard.
        pub core: u32,
        pub term: Term,
        pub last_index: u64,
        pub commit_index: u64,
        pub applied_index: u64,
        pub keys: u64,
        pub size_bytes: u64,
        pub disk_bytes: u64,
        /// Records and log entries taken since the process started.
        pub records_total: u64,
        pub batches_total: u64,
    }
}
