//! Sizes and intervals. None is part of the format: a shard opens under any limits.

use std::time::Duration;

use super::frame::{BLOCK_BYTES, FRAME_BYTES_MAX};

/// The largest segment that recovery will read.
pub(super) const SEGMENT_BYTES_MAX: u64 = 64 << 20;
/// A new shard's segment is small, so that a node with many shards starts at once.
pub(super) const FIRST_SEGMENT_BYTES: u64 = 64 << 10;
/// Each segment is this many times the one before, up to [`StorageLimits::segment_bytes_max`].
pub(super) const SEGMENT_GROWTH: u64 = 4;

/// Every size is a multiple of [`BLOCK_BYTES`].
#[derive(Clone, Debug)]
pub struct StorageLimits {
    /// The most that one write carries, which bounds the time a core spends copying and checksumming it.
    pub frame_bytes_max: usize,
    pub segment_bytes_max: u64,
    /// How much of the next segment one background write fills. A log write may queue behind one in the device.
    pub prepare_step_bytes: u64,
    /// Released segments kept for reuse: the log between two checkpoints. Zeroing new ones doubles what is written.
    pub spare_segments_max: usize,
    /// How long the log is idle before it writes a mark that vouches for its last frame.
    pub mark_delay: Duration,
}

impl Default for StorageLimits {
    fn default() -> Self {
        Self {
            frame_bytes_max: 1 << 20,
            segment_bytes_max: 16 << 20,
            prepare_step_bytes: 128 << 10,
            spare_segments_max: 32,
            mark_delay: Duration::from_millis(100),
        }
    }
}

impl StorageLimits {
    /// Makes split records, new segments and recycling common.
    pub fn tiny() -> Self {
        Self {
            frame_bytes_max: 2 * BLOCK_BYTES,
            segment_bytes_max: 8 * BLOCK_BYTES as u64,
            prepare_step_bytes: 4 * BLOCK_BYTES as u64,
            spare_segments_max: 2,
            ..Self::default()
        }
    }

    pub(super) fn assert_valid(&self) {
        let block = BLOCK_BYTES as u64;
        for bytes in [self.frame_bytes_max as u64, self.segment_bytes_max, self.prepare_step_bytes] {
            assert!(bytes > 0 && bytes.is_multiple_of(block), "storage sizes are whole blocks");
        }
        assert!(self.frame_bytes_max <= FRAME_BYTES_MAX && self.segment_bytes_max <= SEGMENT_BYTES_MAX);
    }
}
