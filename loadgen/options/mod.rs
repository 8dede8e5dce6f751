//! The command line.

mod plan;
mod units;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::{Args, Parser, Subcommand, ValueEnum};
use flotilla::cli::connection::AccessOptions;
use serde::{Deserialize, Serialize};

pub use self::plan::{Goal, Plan, Settings, Task};
use self::units::count;
pub use self::units::{RATES, Rate};
use crate::workload::Mix;

/// A watched value starts with the time it was sent.
pub const STAMP_BYTES: usize = size_of::<u64>();

/// The name that the command line gives a value.
pub fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("every value has a name").get_name().to_owned()
}

/// Measures the throughput and latency of Flotilla, etcd or Valkey. It writes under --prefix.
#[derive(Parser)]
#[command(name = "flotilla-loadgen", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: Single,
}

#[derive(Subcommand)]
enum Command {
    /// Finds the highest rate that holds a latency target, confirms it, and reports that run
    Search(Box<Search>),
    /// Runs a list of rates, one after another
    Sweep(Box<Sweep>),
    /// Adds up the results of generators that ran together
    Merge(Merge),
    /// Turns results into one HTML page that compares them
    Report(Page),
}

#[derive(Args)]
struct Single {
    /// Open loop: start this many requests a second, each timed from when it was due [default: closed loop]
    #[arg(long, value_parser = count(RATES))]
    rate: Option<usize>,
    /// Start measuring at this time, in UTC or in seconds since 1970, so that several generators' results merge.
    #[arg(long, value_name = "TIME", value_parser = units::moment)]
    start_at: Option<SystemTime>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
struct Search {
    /// The latency that 99% of the requests must not exceed.
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    p99: Duration,
    /// How long to try each rate. The one that is found is confirmed for --duration.
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = units::duration)]
    step_duration: Duration,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
struct Sweep {
    /// Requests a second, such as 10k, or shares of a closed loop's rate, such as 50%. Each runs for --duration.
    #[arg(long, required = true, value_name = "RATE,...", value_delimiter = ',', value_parser = units::rate)]
    rates: Vec<Rate>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
pub struct Merge {
    /// Results of runs that had the same --start-at.
    #[arg(required = true, num_args = 2.., value_name = "RESULT.json")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Page {
    /// Each is shown under its --label, or else its file's name.
    #[arg(required = true, num_args = 1..=8, value_name = "RESULT.json")]
    pub files: Vec<PathBuf>,
    /// The file to write.
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// The heading of the page, or of the chart.
    #[arg(long)]
    pub title: Option<String>,
    /// Write this chart alone, as SVG.
    #[arg(long, value_enum)]
    pub chart: Option<ChartKind>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ChartKind {
    /// Latency against rate, from searches and sweeps.
    Rates,
    /// Latency by percentile.
    Percentiles,
    /// Throughput over time.
    Throughput,
    /// Latency over time.
    Latency,
    /// The longest stall over time.
    Stalls,
    /// The size of the store, and the servers' memory, over time.
    Memory,
}

#[derive(Args)]
pub struct Options {
    #[arg(value_enum, default_value_t = Kind::Put)]
    pub workload: Kind,
    /// Fail if there was an error, or a request was due and never sent.
    #[arg(long)]
    pub strict: bool,
    /// Report the CPU time and memory of these local processes.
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
    #[command(flatten)]
    pub care: Care,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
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
    /// The operations and weights that --mix names.
    Mix,
    /// Add 1 to a counter. etcd's API has no add, so there it is a read and a swap.
    Add,
    /// Write several keys, on different shards, in one transaction.
    Txn,
    /// 50% gets and 50% puts.
    YcsbA,
    /// 95% gets and 5% puts.
    YcsbB,
    /// Gets.
    YcsbC,
    /// 95% gets of the latest keys, and 5% inserts.
    YcsbD,
    /// 95% short scans and 5% inserts.
    YcsbE,
    /// 50% gets and 50% read-modify-writes.
    YcsbF,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    /// Flotilla's own.
    Native,
    /// etcd's gRPC API.
    Etcd,
    /// etcd's JSON gateway, with an HTTP/1.1 connection for each request in flight.
    Gateway,
    /// Pipelined RESP, which has no swaps, ranges, leases or watches.
    Valkey,
}

#[derive(Args)]
#[command(next_help_heading = "Connection options")]
pub struct Target {
    #[arg(long, value_enum, default_value_t = Protocol::Native)]
    pub protocol: Protocol,
    /// Spread the connections over the endpoints and stay there, rather than go to the primary.
    #[arg(long)]
    pub stay: bool,
    /// Native only: send writes without the numbers that make a retry apply once.
    #[arg(long)]
    pub no_exactly_once: bool,
    #[command(flatten)]
    pub access: AccessOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Load")]
pub struct Load {
    #[arg(long, default_value_t = 8, value_parser = count(1..=60_000))]
    pub connections: usize,
    /// The most requests in flight, over all connections.
    #[arg(long, default_value_t = 512, value_parser = count(1..=1_000_000))]
    pub in_flight: usize,
    /// How long to measure. An interrupt ends the run early, with its report.
    #[arg(long, default_value = "10s", value_parser = units::duration)]
    pub duration: Duration,
    /// How long to run before measuring.
    #[arg(long, default_value = "500ms", value_parser = units::duration_or_zero)]
    pub warm_up: Duration,
    /// Give up on a request after this long [default: wait]
    #[arg(long, value_parser = units::duration)]
    pub timeout: Option<Duration>,
    /// Pin one thread to each of these cores, such as 0-3,8 [default: half of the cores, off a local server's]
    #[arg(long, value_delimiter = ',', value_name = "LIST", value_parser = flotilla::config::core_range)]
    pub cores: Vec<RangeInclusive<usize>>,
}

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct Data {
    #[arg(long, default_value_t = 100_000, value_parser = count(1..=1_000_000_000))]
    pub keys: usize,
    /// A key is this prefix and ten digits.
    #[arg(long, default_value = "/loadgen/", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub prefix: String,
    /// A size such as 1KiB, or an even spread such as 100-4KiB. YCSB's default is 1000.
    #[arg(long, default_value = "256", value_name = "SIZE", value_parser = units::value_sizes)]
    #[arg(default_value_ifs = YCSB.map(|name| ("workload", name, Some("1000"))))]
    pub value_size: RangeInclusive<usize>,
    /// YCSB's default is zipf, and latest in ycsb-d.
    #[arg(long, value_enum, default_value_t = Distribution::Uniform)]
    #[arg(default_value_if("workload", "ycsb-d", "latest"))]
    #[arg(default_value_ifs = YCSB.map(|name| ("workload", name, Some("zipf"))))]
    pub distribution: Distribution,
    /// Don't write the keys first: an earlier run left them.
    #[arg(long)]
    pub no_fill: bool,
}

const YCSB: [&str; 6] = ["ycsb-a", "ycsb-b", "ycsb-c", "ycsb-d", "ycsb-e", "ycsb-f"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Distribution {
    Uniform,
    /// Key number n is chosen in proportion to 1/n^0.99.
    Zipf,
    /// The same, counted from the key that was inserted last.
    Latest,
}

#[derive(Args)]
#[command(next_help_heading = "Workload")]
pub struct Shape {
    /// mix: operations and their weights, such as get=80,put=15,add=5.
    #[arg(long, value_name = "OPERATION=WEIGHT,...", required_if_eq("workload", "mix"))]
    pub mix: Option<Mix>,
    /// Read from the node's own state, with no quorum round.
    #[arg(long)]
    pub serializable: bool,
    /// mixed: the share of gets.
    #[arg(long, default_value_t = 50, value_parser = count(0..=100))]
    pub read_percent: usize,
    /// range, kubernetes: the keys in a page.
    #[arg(long, default_value_t = 500, value_parser = count(1..=1_000_000))]
    pub page_size: usize,
    /// txn: the keys in a transaction.
    #[arg(long, default_value_t = 4, value_parser = count(1..=64))]
    pub txn_keys: usize,
    /// watch: the watchers, each of which gets every event.
    #[arg(long, default_value_t = 1000, value_parser = count(1..=1_000_000))]
    pub watchers: usize,
    /// lease-keepalive, lease-expiry: the leases.
    #[arg(long, default_value_t = 1000, value_parser = count(1..=100_000_000))]
    pub leases: usize,
    /// Beside a sustained workload: watchers of keys and prefixes that are never written.
    #[arg(long, default_value_t = 0, value_parser = count(0..=10_000_000))]
    pub idle_watchers: usize,
    /// Beside a sustained workload: watchers of every key, on a connection that is never read.
    #[arg(long, default_value_t = 0, value_parser = count(0..=1_000_000))]
    pub stalled_watchers: usize,
    /// Beside any workload: leases that are granted first, for an hour.
    #[arg(long, default_value_t = 0, value_parser = count(0..=100_000_000))]
    pub idle_leases: usize,
}

#[derive(Args)]
#[command(next_help_heading = "Care of the store")]
pub struct Care {
    /// Stop, and fail, when the store has grown to this size [default: 80% of its quota]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub size_limit: Option<u64>,
    /// Compact as the run goes. This discards the history of every key in the store, not only the generator's.
    #[arg(long)]
    pub compact: bool,
    /// Delete the generator's keys at the end.
    #[arg(long)]
    pub clean_up: bool,
    /// Leave the leases to expire, rather than revoke them at the end.
    #[arg(long)]
    pub keep_leases: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Results")]
pub struct Output {
    /// Print one JSON object.
    #[arg(long)]
    pub json: bool,
    /// Save the JSON here.
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Save an HdrHistogram interval log here.
    #[arg(long, value_name = "FILE")]
    pub hdr_log: Option<PathBuf>,
    /// What a report calls this result.
    #[arg(long)]
    pub label: Option<String>,
}
