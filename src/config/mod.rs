//! The settings of `flotilla serve`, from etcd's flags, its `ETCD_*` variables or its configuration file.

mod address;
mod flags;
mod foreign;
mod founding;
mod memory;
mod security;
mod sources;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::{ArgAction, ArgMatches, Args, Command, FromArgMatches};
use itertools::Itertools;

pub use address::{Address, urls};
pub use flags::{ClusterState, LogFormat, LogLevel, TlsVersion};
pub use founding::{Founding, InitialCluster};
pub use memory::available_memory_bytes;
pub use security::{KeyPairFiles, TlsOptions};

use self::flags::{CompactionMode, Flags};
use self::sources::Given;
use crate::engine::node::{self, AutoCompaction, Settings};
use crate::engine::watch;
use crate::serve;

/// The rest of the memory is for logs, snapshots in transit and clients' buffers.
pub const QUOTA_SHARE_OF_MEMORY: u64 = 3;
const HEARTBEATS_PER_ELECTION_MIN: u32 = 5;

pub struct Config {
    pub data_dir: PathBuf,
    pub founding: Founding,
    pub cluster_state: ClusterState,
    pub force_new_cluster: bool,
    pub shard_count: Option<usize>,
    /// Empty for all that the process may use.
    pub cores: Vec<usize>,
    pub listen_client: Vec<Address>,
    pub listen_peer: Vec<Address>,
    pub listen_metrics: Vec<Address>,
    pub advertise_client: Vec<Address>,
    pub connections_max: usize,
    pub client_tls: Option<TlsOptions>,
    pub peer_tls: Option<TlsOptions>,
    /// The common name of a client's certificate is its user.
    pub client_cert_auth: bool,
    /// A member's certificate must name the address that it connects from.
    pub checks_peer_address: bool,
    pub settings: Settings,
    pub limits: serve::ServeLimits,
    pub watch_limits: watch::WatchLimits,
    pub log: LogOptions,
    /// Warnings for the log, once there is one.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct LogOptions {
    pub level: LogLevel,
    pub format: Option<LogFormat>,
    pub outputs: Vec<String>,
}

/// One core is left for interrupts and the kernel's I/O workers, unless the operator has named the cores. Every write
/// waits for the slowest shard, so an executor that has to share its core slows them all.
pub fn default_shard_count(core_count: usize, are_cores_named: bool) -> usize {
    (core_count - usize::from(!are_cores_named)).clamp(1, crate::engine::types::SHARDS_MAX)
}

impl Config {
    /// Adds every flag to `command`. Their values are judged by [`Config::load`], whatever their source.
    pub fn with_flags(command: Command) -> Command {
        let flags = Self::parser().get_arguments().cloned().collect_vec();
        command.args_override_self(true).args(flags.into_iter().map(|flag| {
            let choices = flag.get_possible_values().iter().map(|value| value.get_name().to_owned()).join("|");
            let is_choice = !choices.is_empty() && !flag.is_hide_possible_values_set();
            let flag = if is_choice { flag.value_name(choices) } else { flag };
            // As in Go, the last of a repeated flag counts, even if it is a list.
            flag.action(ArgAction::Set).value_parser(clap::value_parser!(OsString))
        }))
    }

    /// `matches` come from a command made by [`Config::with_flags`].
    pub fn load(matches: &ArgMatches, environment: impl Iterator<Item = (OsString, OsString)>) -> anyhow::Result<Self> {
        let parser = Self::parser();
        let Given { values, mut notes } = Given::gather(&parser, matches, environment)?;
        for (name, value) in &values {
            foreign::check(name, &value.to_string_lossy())?;
        }
        let ignored = values.keys().filter(|name| foreign::is_ignored(name)).join(", --");
        if !ignored.is_empty() {
            notes.push(format!("these etcd flags have no meaning here, and are ignored: --{ignored}"));
        }
        let arguments =
            values.into_iter().map(|(name, value)| OsString::from_iter([format!("--{name}=").into(), value]));
        let flags = parser.try_get_matches_from(arguments).and_then(|matches| Flags::from_arg_matches(&matches));
        let flags = flags.map_err(|error| anyhow!("{}", error.to_string().trim_start_matches("error: ").trim_end()))?;
        Self::from_flags(flags, notes)
    }

    fn parser() -> Command {
        Flags::augment_args(Command::new("serve").no_binary_name(true).disable_help_flag(true)).args(foreign::flags())
    }

    fn from_flags(flags: Flags, mut notes: Vec<String>) -> anyhow::Result<Self> {
        let memory_bytes = available_memory_bytes();
        let settings = settings(&flags, memory_bytes)?;
        if settings.quota_bytes > memory_bytes / 2 {
            notes.push(format!(
                "--quota-backend-bytes is over half of the {memory_bytes} bytes of memory available, and all data is \
                 kept in memory: the process may be killed before it reaches the quota"
            ));
        }
        let (client_tls, peer_tls) = (security::client_tls(&flags)?, security::peer_tls(&flags)?);
        for (is_guarded, listeners) in
            [(client_tls.is_some(), &flags.listen_client_urls), (peer_tls.is_some(), &flags.listen_peer_urls)]
        {
            let plain = listeners.iter().filter(|address| is_guarded && !address.is_tls);
            notes.extend(plain.map(|address| format!("{address} is not https, so no certificate is asked for there")));
        }
        let listed = flags.initial_cluster.as_ref().and_then(|cluster| cluster.addresses_of(&flags.name));
        let peer_urls = or_else(&flags.initial_advertise_peer_urls, listed.as_ref().unwrap_or(&flags.listen_peer_urls));
        let mut watch_limits = watch::WatchLimits::default();
        if let Some(interval) = flags.watch_progress_notify_interval.filter(|interval| !interval.is_zero()) {
            watch_limits.progress_interval = interval;
        }
        Ok(Self {
            limits: limits(&flags, memory_bytes),
            data_dir: flags.data_dir.unwrap_or_else(|| default_data_dir(&flags.name)),
            founding: Founding {
                name: flags.name,
                peer_urls,
                cluster: flags.initial_cluster,
                token: flags.initial_cluster_token,
            },
            cluster_state: flags.initial_cluster_state,
            force_new_cluster: flags.force_new_cluster,
            shard_count: flags.shards.map(usize::from),
            cores: flags.cores.into_iter().flatten().unique().collect(),
            advertise_client: or_else(&flags.advertise_client_urls, &flags.listen_client_urls),
            listen_client: [flags.listen_client_urls, flags.listen_client_http_urls].concat(),
            listen_peer: flags.listen_peer_urls,
            listen_metrics: flags.listen_metrics_urls,
            connections_max: flags.max_connections as usize,
            client_tls,
            peer_tls,
            client_cert_auth: flags.client_cert_auth,
            checks_peer_address: !flags.peer_skip_client_san_verification,
            settings,
            watch_limits,
            log: LogOptions { level: flags.log_level, format: flags.log_format, outputs: flags.log_outputs },
            notes,
        })
    }
}

pub const PEER_URL_DEFAULT: &str = "http://127.0.0.1:2380";

/// Where a member keeps its data if `--data-dir` is not given. etcd's own default is taken if it is there, so that
/// a node put in etcd's place finds etcd's files and refuses them, and doesn't start empty beside them.
pub fn default_data_dir(name: &str) -> PathBuf {
    Some(PathBuf::from(format!("{name}.etcd")))
        .filter(|path| path.exists())
        .unwrap_or(format!("{name}.flotilla").into())
}

fn or_else(given: &[Address], default: &[Address]) -> Vec<Address> {
    if given.is_empty() { default } else { given }.to_vec()
}

fn settings(flags: &Flags, memory_bytes: u64) -> anyhow::Result<Settings> {
    let default = Settings::default();
    let heartbeat = flags.heartbeat_interval.map_or(default.heartbeat, Duration::from_millis);
    let election_timeout_min = heartbeat * HEARTBEATS_PER_ELECTION_MIN;
    let election_timeout =
        flags.election_timeout.map_or(default.election_timeout.max(election_timeout_min), Duration::from_millis);
    ensure!(
        election_timeout >= election_timeout_min,
        "--election-timeout ({election_timeout:?}) must be at least {HEARTBEATS_PER_ELECTION_MIN} times --heartbeat-interval ({heartbeat:?})"
    );
    Ok(Settings {
        heartbeat,
        election_timeout,
        // A request must be able to outlast an election.
        request_timeout: default.request_timeout.max(election_timeout * 3),
        quota_bytes: if flags.quota_backend_bytes == 0 {
            memory_bytes / QUOTA_SHARE_OF_MEMORY
        } else {
            flags.quota_backend_bytes
        },
        txn_ops_max: flags.max_txn_ops.unwrap_or(default.txn_ops_max),
        learners_max: flags.max_learners.unwrap_or(default.learners_max),
        token_ttl: flags.auth_token_ttl.map_or(default.token_ttl, |seconds| Duration::from_secs(seconds.into())),
        auto_compaction: auto_compaction(flags).context("invalid --auto-compaction-retention")?,
        hash_check_interval: flags
            .corrupt_check_time
            .filter(|time| !time.is_zero())
            .unwrap_or(default.hash_check_interval),
        limits: node::NodeLimits {
            backlog_bytes_max: default.limits.backlog_bytes_max.min((memory_bytes / 16) as usize),
            retained_log_bytes: default.limits.retained_log_bytes.min((memory_bytes / 16) as usize),
            ..default.limits
        },
    })
}

fn auto_compaction(flags: &Flags) -> anyhow::Result<Option<AutoCompaction>> {
    let retention = &flags.auto_compaction_retention;
    Ok(match (flags.auto_compaction_mode, retention.parse::<u32>()) {
        (_, Ok(0)) => None,
        (CompactionMode::Revision, count) => Some(AutoCompaction::Revisions(
            count.with_context(|| format!("{retention:?} is not a number of revisions"))?.into(),
        )),
        (CompactionMode::Periodic, Ok(hours)) => Some(AutoCompaction::Periodic(Duration::from_hours(hours.into()))),
        (CompactionMode::Periodic, Err(_)) => {
            let period = flags::duration(retention).map_err(anyhow::Error::msg)?;
            (!period.is_zero()).then_some(AutoCompaction::Periodic(period))
        }
    })
}

fn limits(flags: &Flags, memory_bytes: u64) -> serve::ServeLimits {
    let default = serve::ServeLimits::for_memory(memory_bytes);
    let request_bytes_max = flags.max_request_bytes as usize;
    serve::ServeLimits {
        request_bytes_max,
        request_budget_bytes: default.request_budget_bytes.max(4 * request_bytes_max),
        streams_per_connection_max: flags.max_concurrent_streams.unwrap_or(default.streams_per_connection_max),
        bcrypt_cost: flags.bcrypt_cost,
        slow_request: flags
            .warning_unary_request_duration
            .filter(|time| !time.is_zero())
            .unwrap_or(default.slow_request),
        ..default
    }
}
