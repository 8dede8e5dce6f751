//! The figures that a node keeps about itself.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Node;
use crate::api::{ShardStatus, Status};
use crate::engine::order::PositionCell;
use crate::engine::sync::AtomicU64;
use crate::engine::types::ShardId;

/// A number that one core writes, or several add to, and any thread reads.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    pub(super) fn set(&self, value: u64) {
        self.0.store(value, Release);
    }

    pub(super) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}

/// Totals since the process started.
#[derive(Debug, Default)]
pub struct Counters {
    pub primary_changes: Counter,
    pub campaigns: Counter,
    /// Campaigns that won only some groups and deferred to a peer.
    pub campaigns_passed_on: Counter,
    pub handovers: Counter,
    pub resignations: Counter,
    /// Writes that were answered with an unknown outcome.
    pub writes_failed: Counter,
    pub retries_deduplicated: Counter,
    pub leases_expired: Counter,
    /// Counted once for each shard that a large write held.
    pub writes_applied_in_steps: Counter,
    pub transaction_conflicts: Counter,
    pub spans_held: Counter,
    pub members_replaced: Counter,
    /// At present, and not a total.
    pub stores_set_aside: Counter,
}

/// Totals since the process started, but for the last three.
#[derive(Debug, Default)]
pub struct ShardCounters {
    pub records: Counter,
    pub batches: Counter,
    /// The time from a batch's commit on the primary until the frontier passed it, over `frontier_waits` batches.
    pub frontier_wait_micros: Counter,
    pub frontier_waits: Counter,
    pub checkpoints: Counter,
    pub snapshots_sent: Counter,
    pub snapshots_installed: Counter,
    /// Epochs that ended with records above the frontier, and `Begin`s that voided some.
    pub undos: Counter,
    pub voids: Counter,
    /// Records that the primary has evaluated and not yet committed.
    pub records_uncommitted: Counter,
    /// The log that is held in memory.
    pub log_bytes: Counter,
    /// What has come of a snapshot that is not installed yet.
    pub incoming_bytes: Counter,
}

#[derive(Debug, Default)]
pub(super) struct Gauges {
    pub applied_index: Counter,
    /// The shard's records up to this `seq` are on this node's disk.
    pub durable_seq: Counter,
    /// All history below this revision has been freed.
    pub discarded_revision: Counter,
    pub held_by_all_index: Counter,
    pub keys: Counter,
    pub size_bytes: Counter,
    pub disk_bytes: Counter,
    pub counters: ShardCounters,
}

impl Node {
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn shard_counters(&self, shard: ShardId) -> &ShardCounters {
        &self.gauges(shard).counters
    }

    pub fn status(&self) -> Status {
        let policy = self.policy();
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            primary: self.primary(),
            is_learner: policy.members.get(self.identity.member).is_some_and(|member| member.is_learner),
            size_bytes: self.size_bytes(),
            quota_bytes: self.settings.quota_bytes,
            seq: self.exposed.load().seq.0,
            compact_revision: policy.compacted,
            alarms: policy.alarms.iter().collect(),
            shards: self.all_shards().iter().map(|shard| self.shard_status(shard)).collect(),
            catch_ups: self.catch_ups(),
        }
    }

    fn shard_status(&self, shard: ShardId) -> ShardStatus {
        let gauges = self.gauges(shard);
        let report = self.shards[shard.index()].report.lock();
        ShardStatus {
            core: self.identity.owner_of(shard) as u32,
            term: report.term,
            last_index: report.last.0,
            commit_index: report.commit.0,
            applied_index: gauges.applied_index.get(),
            keys: gauges.keys.get(),
            size_bytes: gauges.size_bytes.get(),
            disk_bytes: gauges.disk_bytes.get(),
            records_total: gauges.counters.records.get(),
            batches_total: gauges.counters.batches.get(),
        }
    }
}
