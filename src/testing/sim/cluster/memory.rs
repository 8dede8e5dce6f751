//! Holds each process to its machine's memory.

use super::{Cluster, Setup};
use crate::engine::types::ShardSet;
use crate::testing::sim::coverage::Path;

impl Setup {
    /// Gives each machine this much, divided as a server divides its own.
    pub fn limit_memory(&mut self, bytes: usize) {
        self.memory_bytes = Some(bytes as u64);
        self.settings.quota_bytes = bytes as u64 / 3;
        let limits = &mut self.settings.limits;
        (limits.backlog_bytes_max, limits.retained_log_bytes) = (bytes / 24, bytes / 24);
        limits.link_window_bytes_max = bytes / 48;
    }
}

impl Cluster {
    /// Counts the data with its history, the log, and the snapshots that are being taken in.
    pub(super) fn check_memory(&mut self, place: usize) {
        let (Some(limit_bytes), Some(node)) = (self.setup.memory_bytes, self.node(place)) else { return };
        let counters = ShardSet::all(self.setup.shards).iter().map(|shard| node.shard_counters(shard));
        let (log_bytes, incoming_bytes) =
            counters.fold((0, 0), |(log, incoming), it| (log + it.log_bytes.get(), incoming + it.incoming_bytes.get()));
        let data_bytes = node.status().shards.iter().map(|shard| shard.size_bytes).sum::<u64>();
        let held_bytes = data_bytes + log_bytes + incoming_bytes;
        assert!(
            held_bytes <= limit_bytes,
            "node {place} holds {data_bytes} bytes of data, {log_bytes} of log and {incoming_bytes} of snapshots, in \
             a memory of {limit_bytes}"
        );
        self.coverage.note_if(2 * held_bytes > limit_bytes, Path::MemoryHalfFull);
    }
}
