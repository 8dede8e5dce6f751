//! Prometheus metrics, under the names that etcd's dashboards use wherever etcd has one.
//!
//! A request only adds to plain numbers of its own core, which [`Metrics::flush`] moves to the shared registry now
//! and then. What the engine knows is read when the page is asked for.

mod families;
mod grpc;
mod page;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use prometheus::local::{LocalHistogram, LocalIntCounter};
use prometheus::{Counter, Histogram, IntCounter, IntGauge};

pub use families::Families;
pub use grpc::GrpcCall;

use crate::api::{Error, MemberId, Outcome};
use crate::engine::node::Node;
use crate::engine::types::ShardId;

/// One core's view of the metrics.
pub struct Metrics {
    families: Arc<Families>,
    answered: LocalIntCounter,
    refused_for_load: LocalIntCounter,
    grpc_received_bytes: LocalIntCounter,
    grpc_sent_bytes: LocalIntCounter,
    grpc_methods: grpc::Methods,
    log_writes: LocalHistogram,
    log_writes_by_shard: RefCell<HashMap<ShardId, LocalHistogram>>,
    checkpoint_writes: LocalHistogram,
    busy_seconds: Counter,
    in_flight: IntGauge,
    /// This core's share of gauges that sum over all cores.
    watchers: Share,
    lagging_watchers: Share,
    pub slow_requests: IntCounter,
    pub watch_streams: IntGauge,
    pub client_connections: IntGauge,
}

/// What a core measures only when it flushes.
pub struct Load {
    /// Since the last flush.
    pub busy: Duration,
    pub requests_in_flight: usize,
    pub watchers: usize,
    pub lagging_watchers: usize,
}

pub struct PeerMetrics {
    pub sent_bytes: IntCounter,
    pub received_bytes: IntCounter,
    pub send_failures: IntCounter,
    pub round_trip: Histogram,
}

impl Metrics {
    pub fn new(families: Arc<Families>, core: usize) -> Self {
        let core = [core.to_string()];
        Self {
            answered: families.answered.with_label_values(&core).local(),
            refused_for_load: families.refused_for_load.local(),
            grpc_received_bytes: families.grpc_received_bytes.local(),
            grpc_sent_bytes: families.grpc_sent_bytes.local(),
            grpc_methods: grpc::Methods::default(),
            log_writes: families.log_writes.local(),
            log_writes_by_shard: RefCell::default(),
            checkpoint_writes: families.checkpoint_writes.local(),
            busy_seconds: families.busy_seconds.with_label_values(&core),
            in_flight: families.in_flight.with_label_values(&core),
            watchers: Share::of(&families.watchers),
            lagging_watchers: Share::of(&families.lagging_watchers),
            slow_requests: families.slow_requests.clone(),
            watch_streams: families.watch_streams.clone(),
            client_connections: families.client_connections.with_label_values(&core),
            families,
        }
    }

    pub fn count_successes(&self, count: usize) {
        self.answered.inc_by(count as u64);
    }

    pub fn count_answer(&self, outcome: &Outcome) {
        self.answered.inc();
        if matches!(outcome, Err(Error::TooManyRequests)) {
            self.refused_for_load.inc();
        }
    }

    /// Each label becomes a series, so they must not come from a client.
    pub fn grpc_started(&self, kind: &'static str, service: &'static str, method: &'static str) -> GrpcCall {
        self.grpc_methods.start(&self.families, [kind, service, method])
    }

    pub fn grpc_received(&self, bytes: usize) {
        self.grpc_received_bytes.inc_by(bytes as u64);
    }

    pub fn grpc_sent(&self, bytes: usize) {
        self.grpc_sent_bytes.inc_by(bytes as u64);
    }

    pub fn observe_log_write(&self, shard: ShardId, latency: Duration) {
        let of_shard = || self.families.shard_log_writes.with_label_values(&[shard.0.to_string()]).local();
        self.log_writes_by_shard.borrow_mut().entry(shard).or_insert_with(of_shard).observe(latency.as_secs_f64());
        self.log_writes.observe(latency.as_secs_f64());
    }

    pub fn observe_checkpoint_write(&self, latency: Duration) {
        self.checkpoint_writes.observe(latency.as_secs_f64());
    }

    pub fn peer(&self, peer: MemberId) -> PeerMetrics {
        let (families, peer) = (&self.families, [peer.to_string()]);
        PeerMetrics {
            sent_bytes: families.peer_sent_bytes.with_label_values(&peer),
            received_bytes: families.peer_received_bytes.with_label_values(&peer),
            send_failures: families.peer_send_failures.with_label_values(&peer),
            round_trip: families.peer_round_trip.with_label_values(&peer),
        }
    }

    pub fn flush(&self, load: &Load) {
        self.busy_seconds.inc_by(load.busy.as_secs_f64());
        self.in_flight.set(load.requests_in_flight as i64);
        self.watchers.set(load.watchers);
        self.lagging_watchers.set(load.lagging_watchers);
        self.flush_counts();
    }

    /// The page in Prometheus's text format. Other cores' counts are as of their last flush.
    pub fn render(&self, node: &Node) -> String {
        self.flush_counts();
        page::render(&self.families, node)
    }

    fn flush_counts(&self) {
        let counters = [&self.answered, &self.refused_for_load, &self.grpc_received_bytes, &self.grpc_sent_bytes];
        counters.into_iter().for_each(LocalIntCounter::flush);
        let by_shard = self.log_writes_by_shard.borrow();
        by_shard.values().chain([&self.log_writes, &self.checkpoint_writes]).for_each(LocalHistogram::flush);
        self.grpc_methods.flush();
    }
}

struct Share {
    total: IntGauge,
    own: Cell<i64>,
}

impl Share {
    fn of(total: &IntGauge) -> Self {
        Self { total: total.clone(), own: Cell::new(0) }
    }

    fn set(&self, own: usize) {
        self.total.add(own as i64 - self.own.replace(own as i64));
    }
}
