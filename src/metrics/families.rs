//! The metrics that cores add to as they work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{
    CounterVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, exponential_buckets,
};

use super::calls::Calls;

/// From 62.5 µs to 8 s. From 1 ms up, the bounds are those of etcd's disk histograms.
pub(super) const LATENCY_SECONDS_MIN: f64 = 0.000_062_5;
pub(super) const LATENCY_BUCKETS: usize = 18;
/// A member is pinged every second, and counts as active for this long after it has answered.
const ACTIVE_FOR: Duration = Duration::from_secs(5);
const GRPC_LABELS: [&str; 4] = ["grpc_type", "grpc_service", "grpc_method", "grpc_code"];

/// Shared by all cores.
pub struct Families {
    pub(super) registry: Registry,
    pub(super) calls: Mutex<Calls>,
    /// How many scrapes have begun, and for each core how many had when it last flushed.
    pub(super) scrapes: AtomicU64,
    pub(super) flushed: Mutex<BTreeMap<usize, u64>>,
    /// By member: how many pings it has answered, and when that was last seen to grow.
    pongs: Mutex<BTreeMap<String, (u64, Instant)>>,
    pub(super) client_requests: IntCounterVec,
    pub(super) health_successes: IntCounter,
    pub(super) health_failures: IntCounter,
    pub(super) answered: IntCounterVec,
    pub(super) refused_for_load: IntCounter,
    pub(super) slow_requests: IntCounter,
    pub(super) in_flight: IntGaugeVec,
    pub(super) busy_seconds: CounterVec,
    pub(super) client_connections: IntGaugeVec,
    pub(super) watch_streams: IntGauge,
    pub(super) watchers: IntGauge,
    pub(super) lagging_watchers: IntGauge,
    pub(super) log_writes: Histogram,
    pub(super) shard_log_writes: HistogramVec,
    pub(super) checkpoint_writes: Histogram,
    pub(super) grpc_started: IntCounterVec,
    pub(super) grpc_handled: IntCounterVec,
    pub(super) grpc_handling: HistogramVec,
    pub(super) grpc_received_bytes: IntCounter,
    pub(super) grpc_sent_bytes: IntCounter,
    pub(super) peer_sent_bytes: IntCounterVec,
    pub(super) peer_received_bytes: IntCounterVec,
    pub(super) peer_send_failures: IntCounterVec,
    pub(super) peer_round_trip: HistogramVec,
    certificate_expiry: IntGaugeVec,
}

impl Families {
    pub fn new() -> Arc<Self> {
        let registry = Registry::new();
        registry.register(Box::new(ProcessCollector::for_self())).expect("the registry is empty");
        let counter = |name, help| add(&registry, IntCounter::new(name, help));
        let counters = |name, help, labels: &[&str]| add(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let gauge = |name, help| add(&registry, IntGauge::new(name, help));
        let gauges = |name, help, labels: &[&str]| add(&registry, IntGaugeVec::new(Opts::new(name, help), labels));
        let histogram = |name, help| add(&registry, Histogram::with_opts(latencies(name, help)));
        let histograms = |name, help, labels: &[&str]| add(&registry, HistogramVec::new(latencies(name, help), labels));
        let busy = Opts::new("flotilla_executor_busy_seconds_total", "Time that an executor spent running tasks.");
        Arc::new(Self {
            calls: Mutex::default(),
            scrapes: AtomicU64::default(),
            flushed: Mutex::default(),
            pongs: Mutex::default(),
            client_requests: counters(
                "etcd_server_client_requests_total",
                "Calls of etcd's API, by the version of the client.",
                &["type", "client_api_version"],
            ),
            health_successes: counter("etcd_server_health_success", "Times that /health passed."),
            health_failures: counter("etcd_server_health_failures", "Times that /health failed."),
            answered: counters("flotilla_requests_total", "Requests answered, in any protocol.", &["core"]),
            refused_for_load: counter("flotilla_requests_refused_total", "Requests refused as too many."),
            slow_requests: counter("flotilla_requests_slow_total", "Requests that took long enough to be logged."),
            in_flight: gauges("flotilla_requests_in_flight", "Requests that wait for their answer.", &["core"]),
            busy_seconds: add(&registry, CounterVec::new(busy, &["core"])),
            client_connections: gauges("flotilla_client_connections", "Open connections from clients.", &["core"]),
            watch_streams: gauge("etcd_debugging_mvcc_watch_stream_total", "Open watch streams."),
            watchers: gauge("etcd_debugging_mvcc_watcher_total", "Watches."),
            lagging_watchers: gauge("etcd_debugging_mvcc_slow_watcher_total", "Watches that are catching up."),
            log_writes: histogram("etcd_disk_wal_fsync_duration_seconds", "Durable writes to any shard's log."),
            shard_log_writes: histograms(
                "flotilla_shard_wal_write_seconds",
                "Durable writes to a shard's log.",
                &["shard"],
            ),
            checkpoint_writes: histogram("etcd_disk_backend_commit_duration_seconds", "Durable writes to checkpoints."),
            grpc_started: counters("grpc_server_started_total", "gRPC calls begun.", &GRPC_LABELS[..3]),
            grpc_handled: counters("grpc_server_handled_total", "gRPC calls ended, by status.", &GRPC_LABELS),
            grpc_handling: histograms("grpc_server_handling_seconds", "How long gRPC calls lasted.", &GRPC_LABELS[..3]),
            grpc_received_bytes: counter(
                "etcd_network_client_grpc_received_bytes_total",
                "Bytes of gRPC messages received.",
            ),
            grpc_sent_bytes: counter("etcd_network_client_grpc_sent_bytes_total", "Bytes of gRPC messages sent."),
            peer_sent_bytes: counters("etcd_network_peer_sent_bytes_total", "Bytes sent to a member.", &["To"]),
            peer_received_bytes: counters(
                "etcd_network_peer_received_bytes_total",
                "Bytes received from a member.",
                &["From"],
            ),
            peer_send_failures: counters(
                "etcd_network_peer_sent_failures_total",
                "Times that messages to a member were lost.",
                &["To"],
            ),
            peer_round_trip: histograms("etcd_network_peer_round_trip_time_seconds", "Pings to a member.", &["To"]),
            certificate_expiry: gauges(
                "flotilla_certificate_expiry_timestamp_seconds",
                "When the certificates that were loaded from a file stop working.",
                &["file"],
            ),
            registry,
        })
    }

    /// To be called about every second.
    pub fn note_active_peers(&self) {
        for metric in self.peer_round_trip.collect().iter().flat_map(|family| family.get_metric()) {
            let (peer, count) = (metric.get_label()[0].value(), metric.get_histogram().get_sample_count());
            let mut pongs = self.pongs.lock();
            if count > pongs.get(peer).map_or(0, |(seen, _)| *seen) {
                pongs.insert(peer.to_owned(), (count, Instant::now()));
            }
        }
    }

    pub(super) fn is_active(&self, peer: &str) -> bool {
        self.pongs.lock().get(peer).is_some_and(|(_, grown)| grown.elapsed() < ACTIVE_FOR)
    }

    pub fn set_certificate_expiry(&self, file: &str, unix_seconds: i64) {
        self.certificate_expiry.with_label_values(&[file]).set(unix_seconds);
    }
}

pub(super) fn add<T: Collector + Clone + 'static>(registry: &Registry, family: prometheus::Result<T>) -> T {
    let family = family.expect("the names are valid");
    registry.register(Box::new(family.clone())).expect("no name is used twice");
    family
}

fn latencies(name: &str, help: &str) -> HistogramOpts {
    HistogramOpts::new(name, help)
        .buckets(exponential_buckets(LATENCY_SECONDS_MIN, 2.0, LATENCY_BUCKETS).expect("the bounds rise"))
}
