//! Watches. Events are pulled from the partitions' histories, so writers never wait for a watcher.
//!
//! A node has one [`Matcher`], which reads each new change once and finds who wants it. Each core has a [`Hub`], with
//! the streams of its connections. A watcher is either *live*, and gets what the matcher posts to its hub, or
//! *lagging*, and served by a pass of its own whenever its stream has room. Watchers that want the same events form a
//! group, which is matched once and shares each batch of events.

mod access;
mod audience;
mod catch_up;
mod event;
mod feed;
mod hub;
mod intervals;
mod live;
mod matcher;
mod progress;
mod queue;
mod release;
mod stream;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use event::{Encoding, Events, SharedEvent};
pub use hub::Hub;
pub use matcher::Matcher;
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
    /// While memory is short, a stream that has something waiting and takes nothing for this long is evicted.
    pub eviction_interval: Duration,
    /// Creating more is refused with `TooManyRequests`, as is creating any while twice as many answers are unread.
    pub watches_per_stream_max: usize,
    /// The work of one step, in changes read or matched, or in watchers served or freed. A KiB of an event's content counts as one more.
    pub step_work: usize,
}

impl Default for WatchLimits {
    fn default() -> Self {
        Self {
            progress_interval: Duration::from_secs(600),
            fragment_bytes: 2 << 20,
            stream_buffer_bytes_max: 16 << 20,
            eviction_interval: Duration::from_secs(1),
            watches_per_stream_max: 500_000,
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
            eviction_interval: Duration::from_millis(20),
            step_work: 8,
            ..Self::default()
        }
    }
}
