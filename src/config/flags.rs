//! The flags of `flotilla serve`. Each is spelled as etcd spells it, if etcd has it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::values::{as_go_takes_it, core_range, duration, integer, integer_in, size};
use super::{Address, Founding, InitialCluster};
use crate::engine::types::SHARDS_MAX;
use crate::serve::Jwt;

#[derive(Args, Debug)]
#[command(mut_args = as_go_takes_it)]
pub(super) struct Flags {
    /// A YAML file of settings, which then replaces all flags and ETCD_* variables
    #[arg(long, value_name = "FILE")]
    pub config_file: Option<PathBuf>,

    /// This member's name
    #[arg(long, default_value = "default", help_heading = "Member")]
    pub name: String,
    /// Where the data is kept [default: NAME.flotilla]
    #[arg(long, value_name = "DIR", help_heading = "Member")]
    pub data_dir: Option<PathBuf>,
    /// Another directory, on a disk of its own, for the logs and their checkpoints
    #[arg(long, value_name = "DIR", help_heading = "Member")]
    pub wal_dir: Option<PathBuf>,
    /// Where to serve clients, in every protocol
    #[arg(
        long,
        value_name = "URLS",
        value_delimiter = ',',
        default_value = "http://127.0.0.1:2379",
        help_heading = "Member"
    )]
    pub listen_client_urls: Vec<Address>,
    /// More URLs to serve clients on
    #[arg(long, value_name = "URLS", value_delimiter = ',', help_heading = "Member")]
    pub listen_client_http_urls: Vec<Address>,
    /// Where clients reach this member [default: --listen-client-urls]
    #[arg(long, value_name = "URLS", value_delimiter = ',', help_heading = "Member")]
    pub advertise_client_urls: Vec<Address>,
    /// Where to listen for other members
    #[arg(
        long,
        value_name = "URLS",
        value_delimiter = ',',
        default_value = super::PEER_URL_DEFAULT,
        help_heading = "Member"
    )]
    pub listen_peer_urls: Vec<Address>,
    /// Where to serve only /metrics and the health pages
    #[arg(long, value_name = "URLS", value_delimiter = ',', help_heading = "Member")]
    pub listen_metrics_urls: Vec<Address>,
    /// The cores to run on, such as 0-3,8 [default: all that the process may use]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = core_range, help_heading = "Member")]
    pub cores: Vec<std::ops::RangeInclusive<usize>>,

    /// How many shards a new cluster has [default: one for each of --cores, or else one fewer than the cores]
    #[arg(long, value_name = "N", value_parser = integer_in(1..=SHARDS_MAX as u32), help_heading = "Cluster")]
    pub shards: Option<u32>,
    /// Where other members reach this one [default: its URLs in --initial-cluster, or else --listen-peer-urls]
    #[arg(long, value_name = "URLS", value_delimiter = ',', help_heading = "Cluster")]
    pub initial_advertise_peer_urls: Vec<Address>,
    /// The members, as NAME=URL,... [default: this one alone]
    #[arg(long, value_name = "MEMBERS", help_heading = "Cluster")]
    pub initial_cluster: Option<InitialCluster>,
    /// Whether to found a cluster or join one
    #[arg(long, value_name = "STATE", default_value = "new", help_heading = "Cluster")]
    pub initial_cluster_state: ClusterState,
    /// Tells this cluster from others that have the same URLs
    #[arg(long, value_name = "TEXT", default_value = Founding::TOKEN_DEFAULT, help_heading = "Cluster")]
    pub initial_cluster_token: String,
    /// Make a cluster of this member alone, from the data it has
    #[arg(long, help_heading = "Cluster")]
    pub force_new_cluster: bool,
    /// Milliseconds between heartbeats [default: 50]
    #[arg(long, value_name = "MS", value_parser = integer_in(1..=10_000), help_heading = "Cluster")]
    pub heartbeat_interval: Option<u32>,
    /// Milliseconds of silence from the primary before an election [default: 400, or 5 heartbeats if that is more]
    #[arg(long, value_name = "MS", value_parser = integer_in(1..=50_000), help_heading = "Cluster")]
    pub election_timeout: Option<u32>,
    /// The most learners at one time [default: 1]
    #[arg(long, value_name = "N", value_parser = integer::<i64>, alias = "experimental-max-learners", help_heading = "Cluster")]
    pub max_learners: Option<i64>,
    /// How often members compare hashes of their data; 0 keeps the default
    #[arg(long, value_name = "DURATION", value_parser = duration, alias = "experimental-corrupt-check-time", help_heading = "Cluster")]
    pub corrupt_check_time: Option<Duration>,

    /// The memory that data may take before writes are refused; 0 is a third of the memory available, and -1 no limit
    #[arg(long, value_name = "BYTES", default_value_t = 0, value_parser = size::<i64>, help_heading = "Limits")]
    pub quota_backend_bytes: i64,
    /// Whether --auto-compaction-retention is a time or a number of revisions
    #[arg(long, value_name = "MODE", default_value = "periodic", help_heading = "Limits")]
    pub auto_compaction_mode: CompactionMode,
    /// How much history to keep: a duration, a number of hours or a number of revisions; 0 keeps it all
    #[arg(long, value_name = "AMOUNT", default_value = "0", help_heading = "Limits")]
    pub auto_compaction_retention: String,
    /// The largest request
    #[arg(long, value_name = "BYTES", default_value_t = 1536 << 10, value_parser = size::<u64>, help_heading = "Limits")]
    pub max_request_bytes: u64,
    /// The most operations in a transaction [default: 128]
    #[arg(long, value_name = "N", value_parser = integer::<usize>, help_heading = "Limits")]
    pub max_txn_ops: Option<usize>,
    /// The most client connections; the limit on open files may lower it
    #[arg(long, value_name = "N", default_value_t = 65_536, value_parser = integer_in(1..=u32::MAX), help_heading = "Limits")]
    pub max_connections: u32,
    /// The most gRPC calls at one time on a connection [default: 10000]
    #[arg(long, value_name = "N", value_parser = integer::<u32>, help_heading = "Limits")]
    pub max_concurrent_streams: Option<u32>,
    /// How often an idle watch that asked for them gets a progress notice [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = duration, alias = "experimental-watch-progress-notify-interval", help_heading = "Limits")]
    pub watch_progress_notify_interval: Option<Duration>,

    /// The certificate that clients are shown
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub key_file: Option<PathBuf>,
    /// With no certificate given, make one
    #[arg(long, help_heading = "Security")]
    pub auto_tls: bool,
    /// The name of --trusted-ca-file up to etcd 3.3
    #[arg(long, hide = true)]
    pub ca_file: Option<PathBuf>,
    /// Require of clients a certificate from one of these authorities
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub trusted_ca_file: Option<PathBuf>,
    /// Take the common name of a client's certificate as its user
    #[arg(long, help_heading = "Security")]
    pub client_cert_auth: bool,
    /// Refuse the client certificates that this list revokes
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub client_crl_file: Option<PathBuf>,
    /// Admit only clients whose certificate has one of these common names
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Security")]
    pub client_cert_allowed_cn: Vec<String>,
    /// Admit only clients whose certificate is valid for one of these hosts
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', help_heading = "Security")]
    pub client_cert_allowed_hostname: Vec<String>,
    /// The certificate that other members are shown
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub peer_cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub peer_key_file: Option<PathBuf>,
    /// Another certificate, for connections that this member opens
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub peer_client_cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub peer_client_key_file: Option<PathBuf>,
    /// With no certificate given, make one: members then encrypt, but don't verify each other
    #[arg(long, help_heading = "Security")]
    pub peer_auto_tls: bool,
    /// For how many years the certificates that are made are valid
    #[arg(long, value_name = "YEARS", default_value_t = 1, value_parser = integer::<u32>, help_heading = "Security")]
    pub self_signed_cert_validity: u32,
    /// The name of --peer-trusted-ca-file up to etcd 3.3
    #[arg(long, hide = true)]
    pub peer_ca_file: Option<PathBuf>,
    /// Require of other members a certificate from one of these authorities
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub peer_trusted_ca_file: Option<PathBuf>,
    /// Refuse to start without --peer-trusted-ca-file
    #[arg(long, help_heading = "Security")]
    pub peer_client_cert_auth: bool,
    /// Refuse the member certificates that this list revokes
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    pub peer_crl_file: Option<PathBuf>,
    /// Admit only members whose certificate has one of these common names
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Security")]
    pub peer_cert_allowed_cn: Vec<String>,
    /// Admit only members whose certificate is valid for one of these hosts
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', help_heading = "Security")]
    pub peer_cert_allowed_hostname: Vec<String>,
    /// Don't require that a member's certificate names the address it connects from
    #[arg(long, alias = "experimental-peer-skip-client-san-verification", help_heading = "Security")]
    pub peer_skip_client_san_verification: bool,
    /// The TLS 1.2 cipher suites to allow, by their IANA names
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Security")]
    pub cipher_suites: Vec<String>,
    /// The oldest TLS to allow
    #[arg(long, value_name = "VERSION", default_value = "TLS1.2", help_heading = "Security")]
    pub tls_min_version: TlsVersion,
    /// The newest TLS to allow
    #[arg(long, value_name = "VERSION", default_value = "TLS1.3", help_heading = "Security")]
    pub tls_max_version: TlsVersion,
    /// `simple`, or `jwt,sign-method=METHOD,priv-key=FILE,pub-key=FILE,ttl=DURATION`
    #[arg(long, value_name = "KIND", default_value = "simple", value_parser = token_kind, help_heading = "Security")]
    pub auth_token: TokenKind,
    /// Seconds for which an unused login token stays valid [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = integer::<u32>, help_heading = "Security")]
    pub auth_token_ttl: Option<u32>,
    /// Serve the JSON gateway [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true, help_heading = "Security")]
    pub enable_grpc_gateway: Option<bool>,
    /// The web origins whose pages may read the answers to HTTP requests, or *
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',', help_heading = "Security")]
    pub cors: Vec<String>,
    /// The only hosts that an HTTP request without TLS may name [default: any]
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', help_heading = "Security")]
    pub host_whitelist: Vec<String>,
    /// The cost of new password hashes
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = integer::<u32>, help_heading = "Security")]
    pub bcrypt_cost: u32,

    /// The least severe events to log
    #[arg(long, value_name = "LEVEL", default_value = "info", help_heading = "Logging")]
    pub log_level: LogLevel,
    /// How to write the log [default: console on a terminal, or else json]
    #[arg(long, value_name = "FORMAT", help_heading = "Logging")]
    pub log_format: Option<LogFormat>,
    /// Where to write the log: stderr, stdout or files
    #[arg(long, value_name = "OUTPUTS", value_delimiter = ',', default_value = "stderr", help_heading = "Logging")]
    pub log_outputs: Vec<String>,
    /// Log the requests that take longer than this; 0 keeps the default [default: 300ms]
    #[arg(long, value_name = "DURATION", value_parser = duration, alias = "experimental-warning-unary-request-duration", help_heading = "Logging")]
    pub warning_unary_request_duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ClusterState {
    New,
    Existing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum CompactionMode {
    Periodic,
    Revision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum TlsVersion {
    #[value(name = "TLS1.2")]
    Tls12,
    #[value(name = "TLS1.3")]
    Tls13,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogLevel {
    Debug,
    Info,
    #[value(alias = "warning")]
    Warn,
    #[value(aliases = ["dpanic", "panic", "fatal"])]
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Json,
    Console,
}

/// `None` for simple tokens.
type TokenKind = Option<Arc<Jwt>>;

fn token_kind(text: &str) -> Result<TokenKind, String> {
    let jwt = Jwt::from_option(text, |ttl| duration(ttl).map_err(anyhow::Error::msg));
    jwt.map(|jwt| jwt.map(Arc::new)).map_err(|error| format!("{error:#}"))
}
