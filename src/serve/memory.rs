//! How a node's memory limit is divided, so that the data and everything else fit in it together.

use crate::engine::node::NodeLimits;

/// Code, stacks and buffers that no load changes.
const PROCESS_BYTES: u64 = 32 << 20;
const CORE_BYTES: u64 = 4 << 20;

/// One total for all that grows with load. The log, receipts and snapshots have standing shares of it, since they must
/// go on whatever clients do. The rest is the [account](crate::engine::account) that clients draw on.
#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    total_bytes: usize,
}

impl MemoryPlan {
    /// The total is half of what the data and the process leave. The other half is for what is not counted: memory that
    /// is freed and not yet reused, the copy that encoding makes, and the kernel's socket buffers.
    pub fn new(limit_bytes: u64, quota_bytes: u64, core_count: usize) -> Self {
        let taken_bytes = quota_bytes.saturating_add(PROCESS_BYTES + CORE_BYTES * core_count as u64);
        // A quota that leaves no room is the operator's choice, and the node must still work.
        Self { total_bytes: (limit_bytes.saturating_sub(taken_bytes) / 2).max(limit_bytes / 8) as usize }
    }

    /// Lowers the engine's limits to their shares, and gives the size of the account.
    pub fn divide(self, limits: &mut NodeLimits, shard_count: usize) -> usize {
        let total_bytes = self.total_bytes;
        limits.backlog_bytes_max = limits.backlog_bytes_max.min(total_bytes / 8);
        limits.retained_log_bytes = limits.retained_log_bytes.min(total_bytes / 8);
        limits.receipt_bytes_per_shard_max = limits.receipt_bytes_per_shard_max.min(total_bytes / 16 / shard_count);
        limits.link_window_bytes_max = limits.link_window_bytes_max.min(total_bytes / 16);
        let log_bytes = limits.backlog_bytes_max + limits.retained_log_bytes;
        total_bytes - log_bytes - limits.receipt_bytes_per_shard_max * shard_count - limits.link_window_bytes_max
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_the_default_quota_all_shares_fit_the_limit_at_any_size_and_core_count() {
        for limit_bytes in (28..42).map(|power| 1 << power) {
            // Each core needs a few MiB of its own.
            for core_count in [1, 2, 16, 64].into_iter().filter(|&count| count as u64 * (16 << 20) <= limit_bytes) {
                let (mut limits, quota_bytes) = (NodeLimits::default(), limit_bytes / 3);
                let account_bytes = MemoryPlan::new(limit_bytes, quota_bytes, core_count).divide(&mut limits, 64);
                let log_bytes = limits.backlog_bytes_max + limits.retained_log_bytes;
                let counted_bytes = (account_bytes + log_bytes + 64 * limits.receipt_bytes_per_shard_max) as u64;
                let process_bytes = PROCESS_BYTES + CORE_BYTES * core_count as u64;
                assert!(2 * counted_bytes + quota_bytes + process_bytes <= limit_bytes, "{limit_bytes} {core_count}");
                assert!(account_bytes as u64 >= limit_bytes / 16);
            }
        }
    }
}
