//! Prometheus metrics, under the names that etcd's dashboards use wherever etcd has one.
//!
//! A request only adds to plain numbers of its own core, which [`Metrics::flush`] moves to the shared registry now
//! and then, and for each scrape. What the engine knows is read when the page is asked for.

mod calls;
mod families;
mod grpc;
mod page;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;
use prometheus::local::{LocalHistogram, LocalIntCounter};
use prometheus::{Counter, Histogram, IntCounter, IntGauge};

pub use calls::{Operation, Protocol};
pub use families::Families;
pub use grpc::{CLIENT_VERSIONS, GrpcCall};

use self::calls::Calls;
use crate::api::{MemberId, Outcome};
use crate::engine::account::Account;
use crate::engine::node::Node;
use crate::engine::types::ShardId;

/// One core's view of the metrics.
pub struct Metrics {
    families: Arc<Families>,
    core: usize,
    /// How many scrapes had begun at the last flush.
    flushed_for: Cell<u64>,
    calls: RefCell<Calls>,
    answered: IntCounter,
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
    pub fn new(families: Arc<Families>, index: usize) -> Self {
        let core = [index.to_string()];
        families.flushed.lock().insert(index, 0);
        Self {
            core: index,
            flushed_for: Cell::new(0),
            calls: RefCell::default(),
            answered: families.answered.with_label_values(&core),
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

    /// For answers that came together, `took` after their requests.
    #[inline]
    pub fn count_answers<'a>(
        &self,
        protocol: Protocol,
        took: Duration,
        answers: impl Iterator<Item = (Operation, &'a Outcome)>,
    ) {
        self.calls.borrow_mut().count(protocol, took, answers);
    }

    pub fn count_health_check(&self, has_passed: bool) {
        if has_passed { &self.families.health_successes } else { &self.families.health_failures }.inc();
    }

    /// `labels` are the kind of call, the service and the method. Each becomes a series, so none may come from a client.
    /// `client_version` is a place in [`CLIENT_VERSIONS`].
    pub fn grpc_started(&self, labels: [&'static str; 3], is_timed: bool, client_version: usize) -> GrpcCall {
        self.grpc_methods.start(&self.families, labels, is_timed, client_version)
    }

    pub fn declare_grpc_method(&self, labels: [&'static str; 3]) {
        grpc::declare(&self.families, labels);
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
        self.flushed_for.set(self.families.scrapes.load(Relaxed));
        self.flush_counts();
        self.families.flushed.lock().insert(self.core, self.flushed_for.get());
    }

    /// Asks every core to flush at its next turn. The result tells whether they all have.
    pub fn begin_scrape(&self) -> impl Fn() -> bool {
        let scrape = self.families.scrapes.fetch_add(1, Relaxed) + 1;
        move || self.families.flushed.lock().values().all(|flushed| *flushed >= scrape)
    }

    #[inline]
    pub fn is_flush_wanted(&self) -> bool {
        self.families.scrapes.load(Relaxed) != self.flushed_for.get()
    }

    /// The page in Prometheus's text format. Each core's counts are as of its last flush.
    pub fn render(&self, node: &Node, account: &Account) -> String {
        page::render(&self.families, node, account)
    }

    fn flush_counts(&self) {
        let calls = self.calls.take();
        if calls.answered > 0 {
            self.answered.inc_by(calls.answered);
            self.families.refused_for_load.inc_by(calls.refused_for_load);
            self.families.calls.lock().absorb(calls);
        }
        [&self.grpc_received_bytes, &self.grpc_sent_bytes].into_iter().for_each(LocalIntCounter::flush);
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
