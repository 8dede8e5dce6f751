//! The memory that the quota counts, and what becomes of a write that finds no room.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::Node;
use super::shard_state::ShardState;
use crate::api::Revision;
use crate::engine::sync::{AtomicU64, Mutex};
use crate::engine::types::Moment;

/// The shards together may have grown by this fraction of the quota before the total shows it. So a write seldom
/// touches what the cores share.
const UNCOUNTED_FRACTION: u64 = 256;

#[derive(Default)]
pub(super) struct Usage {
    /// The sum of every shard's `counted_bytes`, and `lease_bytes`.
    total_bytes: AtomicU64,
    lease_bytes: AtomicU64,
    /// The last compaction that a write has waited for, and when the first one did.
    awaited: Mutex<(Revision, Moment)>,
}

impl Usage {
    fn replace(&self, old_bytes: u64, new_bytes: u64) {
        if old_bytes != new_bytes {
            self.total_bytes.fetch_add(new_bytes.wrapping_sub(old_bytes), AcqRel);
        }
    }
}

impl ShardState {
    #[inline]
    fn uncounted_bytes(&self) -> u64 {
        self.partition.charged_bytes().saturating_sub(self.counted_bytes)
    }
}

impl Node {
    pub(super) fn size_bytes(&self) -> u64 {
        self.usage.total_bytes.load(Acquire)
    }

    /// How much a write that holds these shards may add.
    #[inline]
    pub(super) fn room_bytes<'a>(&self, held: impl Iterator<Item = &'a ShardState>) -> u64 {
        self.settings.quota_bytes.saturating_sub(self.size_bytes() + held.map(ShardState::uncounted_bytes).sum::<u64>())
    }

    pub(super) fn count_shard(&self, shard: &mut ShardState) {
        let size_bytes = shard.partition.charged_bytes();
        self.usage.replace(std::mem::replace(&mut shard.counted_bytes, size_bytes), size_bytes);
    }

    /// To be called after writes, before the shard is let go.
    #[inline]
    pub(super) fn count_growth(&self, shard: &mut ShardState) {
        if shard.uncounted_bytes() * self.shards.len() as u64 > self.settings.quota_bytes / UNCOUNTED_FRACTION {
            self.count_shard(shard);
        }
    }

    pub(super) fn count_leases(&self) {
        let size_bytes = self.leases_size_bytes();
        self.usage.replace(self.usage.lease_bytes.swap(size_bytes, AcqRel), size_bytes);
    }

    /// True once every shard has freed the history below `mark`, and the total shows it.
    pub(super) fn has_discarded(&self, mark: Revision) -> bool {
        self.shards.iter().all(|shard| shard.gauges.discarded_revision.get() >= mark.0.unsigned_abs())
    }

    /// True if a write that found no room should be tried again, because compacted history is about to go. A reader may
    /// keep that history for long, so writes wait only so long for one compaction.
    pub(super) fn is_making_room(&self, now: Moment, compacted: Revision) -> bool {
        if self.has_discarded(compacted) {
            return false;
        }
        let awaited = &mut *self.usage.awaited.lock();
        if !self.has_discarded(awaited.0) {
            return now - awaited.1 < self.settings.stall_timeout();
        }
        *awaited = (compacted, now);
        true
    }
}
