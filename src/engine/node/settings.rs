//! What a node is told at start-up.

use std::time::Duration;

use crate::api::{ClusterId, MemberId};
use crate::engine::storage;
use crate::engine::types::ShardId;

#[derive(Clone, Debug)]
pub struct Identity {
    /// As its founders derived it. A restored or forced cluster shows clients another.
    pub cluster: ClusterId,
    pub member: MemberId,
    pub name: String,
    pub client_urls: Vec<String>,
    pub shard_count: usize,
    /// At most `shard_count`, so that every core owns a shard.
    pub core_count: usize,
}

impl Identity {
    pub fn owner_of(&self, shard: ShardId) -> usize {
        shard.index() % self.core_count
    }
}

/// What the engine needs from the process around it.
pub trait Host: Send + Sync {
    /// Has the core's driver poll it soon.
    fn wake(&self, core: usize);
    /// The time of day, for tokens with a fixed expiry.
    fn unix_seconds(&self) -> u64;
    /// The same, for the revision that a restored cluster jumps to.
    fn unix_micros(&self) -> u64;
    /// Fit for secrets.
    fn entropy(&self) -> [u8; 32];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoCompaction {
    /// Keep the history of this long.
    Periodic(Duration),
    /// Keep this many revisions.
    Revisions(i64),
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub heartbeat: Duration,
    pub election_timeout: Duration,
    pub request_timeout: Duration,
    pub quota_bytes: u64,
    pub txn_ops_max: usize,
    pub learners_max: usize,
    pub token_ttl: Duration,
    pub auto_compaction: Option<AutoCompaction>,
    pub hash_check_interval: Duration,
    pub limits: NodeLimits,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_millis(50),
            election_timeout: Duration::from_millis(400),
            request_timeout: Duration::from_secs(7),
            quota_bytes: 2 << 30,
            txn_ops_max: 128,
            learners_max: 1,
            token_ttl: Duration::from_secs(300),
            auto_compaction: None,
            hash_check_interval: Duration::from_secs(600),
            limits: NodeLimits::default(),
        }
    }
}

impl Settings {
    /// How long a disk write or a commit may make no progress before the node gives up on it.
    pub fn stall_timeout(&self) -> Duration {
        self.election_timeout * 5
    }

    /// How long both ends keep a snapshot that makes no progress, so that it can resume after a break.
    pub fn snapshot_timeout(&self) -> Duration {
        self.stall_timeout() * 5
    }
}

/// However little there is of memory or disk, a shard's log may reach this size between checkpoints.
const CHECKPOINT_LOG_BYTES_LEAST: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub struct NodeLimits {
    /// Requests that one core holds unanswered. More are refused.
    pub calls_per_core_max: usize,
    /// Long reads, or long writes, that wait for their turn on one core. Past it, a client may add only its first.
    pub jobs_per_core_max: usize,
    /// A batch takes no further record once it is this large.
    pub batch_bytes_max: usize,
    /// A smaller batch waits while the shard's disk is writing an earlier one. That is the only group commit there is:
    /// no record ever waits for a timer.
    pub pipelined_batch_bytes_min: usize,
    /// Records that the primary has evaluated and not yet made durable, over all shards. More are refused.
    pub backlog_bytes_max: usize,
    /// Log that a node keeps in memory for followers that are away, over all shards. Past it they get a snapshot.
    pub retained_log_bytes: usize,
    /// Entries and snapshot chunks on their way to one member, over all shards, on the quickest link.
    pub link_window_bytes_max: usize,
    /// A shard's log is not worth a checkpoint below this size.
    pub checkpoint_log_bytes_min: u64,
    /// One step of a checkpoint or snapshot.
    pub chunk_bytes: usize,
    /// The budget of one step of any long work, in keys.
    pub step_keys: usize,
    pub receipt_bytes_per_shard_max: usize,
    /// How often [`AutoCompaction::Revisions`] runs while there is room.
    pub revision_compaction_interval: Duration,
    pub storage: storage::StorageLimits,
}

impl Default for NodeLimits {
    fn default() -> Self {
        Self {
            calls_per_core_max: 1 << 17,
            jobs_per_core_max: 4096,
            batch_bytes_max: 1 << 20,
            pipelined_batch_bytes_min: 64 << 10,
            backlog_bytes_max: 2 << 30,
            retained_log_bytes: 128 << 20,
            link_window_bytes_max: 64 << 20,
            checkpoint_log_bytes_min: 64 << 20,
            chunk_bytes: 256 << 10,
            step_keys: 2048,
            receipt_bytes_per_shard_max: 16 << 20,
            revision_compaction_interval: Duration::from_mins(5),
            storage: storage::StorageLimits::default(),
        }
    }
}

impl NodeLimits {
    /// Shrinks what each shard keeps on disk or has on its way there, where the defaults of all together would be large
    /// beside the node's memory, which bounds its data, or beside the disk's free space.
    pub fn fit_storage(&mut self, shard_count: usize, memory_bytes: u64, free_bytes: u64) {
        self.link_window_bytes_max = self.link_window_bytes_max.min((memory_bytes / 32) as usize);
        let share = |bytes: u64| bytes / shard_count as u64;
        let log_bytes = share((memory_bytes / 4).min(free_bytes / 16)).max(CHECKPOINT_LOG_BYTES_LEAST);
        self.checkpoint_log_bytes_min = self.checkpoint_log_bytes_min.min(log_bytes);
        // A power of two, so that the next start most likely comes to the same size, and can reuse the segments.
        let segment_bytes = 1 << (self.checkpoint_log_bytes_min / 4).ilog2();
        let storage = &mut self.storage;
        storage.segment_bytes_max = storage.segment_bytes_max.min(segment_bytes);
        let spares = share((memory_bytes / 2).min(free_bytes / 8)) / storage.segment_bytes_max;
        storage.spare_segments_max = storage.spare_segments_max.min(spares as usize);
    }

    /// NodeLimits that make the rare paths common.
    pub fn tiny() -> Self {
        Self {
            calls_per_core_max: 256,
            jobs_per_core_max: 16,
            batch_bytes_max: 512,
            pipelined_batch_bytes_min: 200,
            backlog_bytes_max: 1 << 20,
            retained_log_bytes: 4 << 10,
            link_window_bytes_max: 64 << 10,
            checkpoint_log_bytes_min: 64 << 10,
            chunk_bytes: 1024,
            step_keys: 4,
            receipt_bytes_per_shard_max: 64 << 10,
            revision_compaction_interval: Duration::from_secs(1),
            storage: storage::StorageLimits::tiny(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// The log between checkpoints, a segment and the spares, in MiB for each shard.
    fn fitted(shard_count: usize, memory_bytes: u64, free_bytes: u64) -> [u64; 3] {
        let mut limits = NodeLimits::default();
        limits.fit_storage(shard_count, memory_bytes, free_bytes);
        let segment_bytes = limits.storage.segment_bytes_max;
        [limits.checkpoint_log_bytes_min, segment_bytes, segment_bytes * limits.storage.spare_segments_max as u64]
            .map(|bytes| bytes >> 20)
    }

    #[test]
    fn storage_shrinks_only_where_memory_or_disk_is_short() {
        assert_eq!(fitted(15, 16 * GIB, 100 * GIB), [64, 16, 512]);
        assert_eq!(fitted(1, GIB, 4 * GIB), [64, 16, 512]);
        assert_eq!(fitted(15, GIB, 100 * GIB), [17, 4, 32]);
        assert_eq!(fitted(15, 16 * GIB, 2 * GIB), [8, 2, 16]);
        assert_eq!(fitted(64, GIB / 4, 0), [4, 1, 0]);
    }
}
