//! One flow control for all the shards that send to a member.
//!
//! They may have about as much in flight as the link delivers in one period, and the busy ones share that equally. So
//! whatever the link's speed, a shard's next entry waits about a period behind the others', and heartbeats are not
//! crowded out. A shard with nothing in flight may always send one message.

use std::collections::BTreeMap;

use super::Settings;
use crate::api::MemberId;
use crate::engine::raft::Usage;
use crate::engine::sync::Mutex;
use crate::engine::types::{Moment, ShardId};

/// A window starts at, and never falls below, this many chunks' worth.
const FIRST_WINDOW_CHUNKS: usize = 8;
const WINDOW_CHUNKS_MIN: usize = 2;

struct Window {
    bytes: usize,
    /// Each shard's bytes in flight, and whether it has reported them in this period.
    in_flight: BTreeMap<ShardId, (usize, bool)>,
    /// What was in flight as the period began, and what has been delivered since.
    owed_bytes: usize,
    delivered_bytes: usize,
}

#[derive(Default)]
struct Windows {
    by_member: BTreeMap<MemberId, Window>,
    period_end: Moment,
}

#[derive(Default)]
pub(super) struct FlowControl(Mutex<Windows>);

impl FlowControl {
    /// How much the shard may have in flight to the member, until it next asks.
    pub fn share(&self, to: MemberId, shard: ShardId, usage: Usage, settings: &Settings) -> usize {
        let mut windows = self.0.lock();
        let window = windows.by_member.entry(to).or_insert_with(|| Window {
            bytes: FIRST_WINDOW_CHUNKS * settings.limits.chunk_bytes,
            in_flight: BTreeMap::new(),
            owed_bytes: 0,
            delivered_bytes: 0,
        });
        window.in_flight.insert(shard, (usage.in_flight_bytes, true));
        window.delivered_bytes += usage.delivered_bytes;
        window.bytes / window.in_flight.iter().filter(|(other, (bytes, _))| **other == shard || *bytes > 0).count()
    }

    /// Fits each window to its link, once a period. That is longer than any round trip that the cluster can live with,
    /// so a window that is too small for its link grows.
    pub fn tick(&self, now: Moment, settings: &Settings) {
        let mut windows = self.0.lock();
        if now < windows.period_end {
            return;
        }
        windows.period_end = now + settings.election_timeout / 2;
        let (bytes_min, bytes_max) =
            (WINDOW_CHUNKS_MIN * settings.limits.chunk_bytes, settings.limits.link_window_bytes_max);
        windows.by_member.retain(|_, window| {
            let delivered_bytes = std::mem::take(&mut window.delivered_bytes);
            // A link that was given little to carry has not shown that it is slow.
            let kept_bytes = if delivered_bytes < window.owed_bytes { window.bytes / 2 } else { window.bytes };
            window.bytes = kept_bytes.max(delivered_bytes).min(bytes_max).max(bytes_min);
            window.in_flight.retain(|_, (_, has_reported)| std::mem::take(has_reported));
            window.owed_bytes = window.in_flight.values().map(|(bytes, _)| bytes).sum();
            !window.in_flight.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::node::NodeLimits;

    const MIB: usize = 1 << 20;

    /// Each shard's share after shards that always have more to send have met a link of this much a period.
    fn settled_share(shard_count: u8, link_bytes: usize) -> usize {
        let (flow, settings) = (FlowControl::default(), Settings::default());
        let mut share = 0;
        for period in 0..12 {
            // A round trip is a quarter of a period.
            let delivered_bytes = (4 * share).min(link_bytes / usize::from(shard_count));
            let usage = Usage { in_flight_bytes: share, delivered_bytes };
            for shard in 0..shard_count {
                share = flow.share(MemberId(1), ShardId(shard), usage, &settings);
            }
            flow.tick(Moment(0) + settings.election_timeout * period, &settings);
        }
        share
    }

    #[test]
    fn busy_shards_share_what_the_link_delivers_in_a_period() {
        assert_eq!(settled_share(1, 24 * MIB), 24 * MIB);
        assert_eq!(settled_share(8, 24 * MIB), 3 * MIB);
        assert_eq!(settled_share(8, MIB), MIB / 8);
        assert_eq!(settled_share(8, 1024 * MIB), NodeLimits::default().link_window_bytes_max / 8);
    }
}
