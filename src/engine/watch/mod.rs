//! Watches. Each core has one [`Hub`], which pulls events from the partitions' histories: writers never wait for it.
//!
//! A watcher is either *live*, and served by the hub's one pass over new changes, or *lagging*, and served by a pass
//! of its own whenever its stream has room. Watchers that want the same events form a group, which is matched once
//! and shares each batch of events.

mod access;
mod audience;
mod catch_up;
mod event;
mod feed;
mod hub;
mod intervals;
mod live;
mod progress;
mod queue;
mod stream;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use event::{Encoding, SharedEvent};
pub use hub::Hub;
pub use stream::StreamId;

#[derive(Clone, Debug)]
pub struct WatchLimits {
    /// The time between a quiet watch's progress notices. Each stream adds up to a tenth.
    pub progress_interval: Duration,
    /// A response ends at the last whole revision within this size. One larger revision is sent whole, or in
    /// fragments of this size if the watch asked for them.
    pub fragment_bytes: usize,
    /// Once a stream has this much waiting to be taken, its watches lag instead of queueing more.
    pub stream_buffer_bytes_max: usize,
    /// Once all of the hub's streams together have this much waiting, each may queue only one batch.
    pub hub_buffer_bytes_max: usize,
    /// Creating more is refused with `TooManyRequests`, as is creating any while twice as many answers are unread.
    pub watches_per_stream_max: usize,
    /// The memory for all of the hub's watches, each counted as 512 bytes and its span. Past it, creating one is
    /// refused with `TooManyRequests`.
    pub hub_watch_bytes_max: usize,
    /// The work of one step, in changes read or matched. A KiB of an event's content counts as one more.
    pub step_work: usize,
}

impl Default for WatchLimits {
    fn default() -> Self {
        Self {
            progress_interval: Duration::from_secs(600),
            fragment_bytes: 2 << 20,
            stream_buffer_bytes_max: 16 << 20,
            hub_buffer_bytes_max: 256 << 20,
            watches_per_stream_max: 500_000,
            hub_watch_bytes_max: 512 << 20,
            step_work: 2048,
        }
    }
}

impl WatchLimits {
    /// Makes lagging, fragments and half-read revisions common, for tests and the simulator.
    pub fn tiny() -> Self {
        Self {
            progress_interval: Duration::from_millis(200),
            fragment_bytes: 1000,
            stream_buffer_bytes_max: 4000,
            hub_buffer_bytes_max: 10_000,
            step_work: 8,
            ..Self::default()
        }
    }
}
