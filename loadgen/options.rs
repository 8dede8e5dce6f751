//! The command line.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, ValueEnum};
use flotilla::client::Endpoint;
use serde::Serialize;

/// A watched value starts with the time it was sent.
pub const STAMP_BYTES: usize = size_of::<u64>();

fn within(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    range.into()
}

/// Measures the throughput and latency of Flotilla, etcd or Valkey. It writes under --prefix and leaves its keys there.
#[derive(Parser)]
#[command(name = "flotilla-loadgen", version)]
pub struct Options {
    #[arg(value_enum, default_value_t = Kind::Put)]
    pub workload: Kind,
    /// Print one JSON object.
    #[arg(long)]
    pub json: bool,
    /// Report the CPU time of these local processes for each operation.
    #[arg(long, value_delimiter = ',', value_name = "PID,...")]
    pub server_pids: Vec<i32>,
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    pub load: Load,
    #[command(flatten)]
    pub data: Data,
    #[command(flatten)]
    pub shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Write one key.
    Put,
    /// Read one key.
    Get,
    /// Replace a key if its revision is the one last seen. Only a swap counts; its retries add to its latency.
    Cas,
    /// Read a page from a random key on, with the count of all the keys that follow.
    Range,
    /// Gets and puts.
    Mixed,
    /// Write several keys, on different shards, in one transaction.
    Txn,
    /// Guarded updates, gets and paged lists of 60 watched resource types.
    Kubernetes,
    /// Put under many watchers. Counts events, timed from the write to the event.
    Watch,
    /// Grant a lease.
    Lease,
    /// Renew a lease.
    LeaseKeepalive,
    /// Let --leases leases fall due together after --duration. Times each from then to its key's deletion.
    LeaseExpiry,
    /// Write every key once.
    Fill,
    /// Delete every key with one request.
    Delete,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    /// Flotilla's own.
    Native,
    /// etcd's gRPC API.
    Etcd,
    /// etcd's JSON gateway, with an HTTP/1.1 connection for each request in flight.
    Gateway,
    /// Pipelined RESP: put, get, mixed, txn and fill only.
    Valkey,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Target")]
pub struct Target {
    #[arg(long, value_enum, default_value_t = Protocol::Native)]
    pub protocol: Protocol,
    #[arg(long, value_delimiter = ',', default_value = "127.0.0.1:2379", value_name = "HOST:PORT,...")]
    pub endpoints: Vec<Endpoint>,
    /// Spread the connections over the endpoints and stay there, rather than go to the primary.
    #[arg(long)]
    pub stay: bool,
    /// Native only: send writes without the numbers that make a retry apply once.
    #[arg(long)]
    pub no_exactly_once: bool,
    /// Use TLS, and trust this certificate authority.
    #[arg(long, value_name = "FILE")]
    pub cacert: Option<PathBuf>,
    /// The client's certificate.
    #[arg(long, value_name = "FILE", requires_all = ["cacert", "key"])]
    pub cert: Option<PathBuf>,
    /// The client's private key.
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// Log in as this user.
    #[arg(long, requires = "password")]
    pub user: Option<String>,
    #[arg(long, env = "FLOTILLA_PASSWORD", hide_env_values = true)]
    pub password: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Load")]
pub struct Load {
    #[arg(long, default_value_t = 8, value_parser = within(1..=60_000))]
    pub connections: usize,
    /// The most requests in flight, over all connections.
    #[arg(long, default_value_t = 512, value_parser = within(1..=1_000_000))]
    pub in_flight: usize,
    /// Open loop: start this many requests a second, each timed from when it was due [default: closed loop]
    #[arg(long, value_parser = within(1..=100_000_000))]
    pub rate: Option<usize>,
    /// How long to measure. An interrupt ends the run early, with its report.
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// How long to run before measuring.
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    pub warm_up: Duration,
    /// Give up on a request after this long [default: wait]
    #[arg(long, value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
    /// Pin one thread to each of these cores [default: the upper half of the cores]
    #[arg(long, value_delimiter = ',', value_name = "CORE,...")]
    pub cores: Vec<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct Data {
    #[arg(long, default_value_t = 100_000, value_parser = within(1..=1_000_000_000))]
    pub keys: usize,
    /// A key is this prefix and ten digits.
    #[arg(long, default_value = "/loadgen/", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub prefix: String,
    #[arg(long, default_value_t = 256, value_name = "BYTES", value_parser = within(0..=64 << 20))]
    pub value_size: usize,
    #[arg(long, value_enum, default_value_t = Distribution::Uniform)]
    pub distribution: Distribution,
    /// Don't write the keys first: an earlier run left them.
    #[arg(long)]
    pub no_fill: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Distribution {
    Uniform,
    /// Key number n is chosen in proportion to 1/n^0.99.
    Zipf,
}

#[derive(Args)]
#[command(next_help_heading = "Workload")]
pub struct Shape {
    /// Read from the node's own state, with no quorum round.
    #[arg(long)]
    pub serializable: bool,
    /// mixed: the share of gets.
    #[arg(long, default_value_t = 50, value_parser = within(0..=100))]
    pub read_percent: usize,
    /// range, kubernetes: the keys in a page.
    #[arg(long, default_value_t = 500, value_parser = within(1..=1_000_000))]
    pub page_size: usize,
    /// txn: the keys in a transaction.
    #[arg(long, default_value_t = 4, value_parser = within(1..=64))]
    pub txn_keys: usize,
    /// watch: the watchers, each of which gets every event.
    #[arg(long, default_value_t = 1000, value_parser = within(1..=1_000_000))]
    pub watchers: usize,
    /// lease-keepalive, lease-expiry: the leases.
    #[arg(long, default_value_t = 1000, value_parser = within(1..=100_000_000))]
    pub leases: usize,
    /// Beside any workload: watchers of keys and prefixes that are never written.
    #[arg(long, default_value_t = 0, value_parser = within(0..=10_000_000))]
    pub idle_watchers: usize,
    /// Beside any workload: watchers of every key, on a connection that is never read.
    #[arg(long, default_value_t = 0, value_parser = within(0..=1_000_000))]
    pub stalled_watchers: usize,
    /// Beside any workload: leases that are granted first, for an hour.
    #[arg(long, default_value_t = 0, value_parser = within(0..=100_000_000))]
    pub idle_leases: usize,
}

impl Options {
    /// Checks what no single option can.
    pub fn validate(&self) -> anyhow::Result<()> {
        const DURATION_MAX: Duration = Duration::from_secs(30 * 24 * 3600);
        let Self { workload, load, data, .. } = self;
        ensure!(!load.duration.is_zero(), "--duration must be above zero");
        ensure!(load.duration.max(load.warm_up) <= DURATION_MAX, "--duration and --warm-up can be at most 30 days");
        ensure!(
            *workload != Kind::Watch || data.value_size >= STAMP_BYTES,
            "watch needs a --value-size of at least {STAMP_BYTES}, to carry the time of the write"
        );
        Ok(())
    }
}
