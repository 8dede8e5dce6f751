//! The settings of `flotilla serve`, from etcd's flags, its `ETCD_*` variables or its configuration file.

mod address;
mod flags;
mod foreign;
mod founding;
mod lookalikes;
mod memory;
mod report;
mod security;
mod sources;
#[cfg(test)]
mod tests;
mod values;
mod yaml;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, ArgMatches, Args, Command, FromArgMatches};
use itertools::Itertools;

pub use address::{Address, Place, are_same_listeners, resolve, urls};
pub use flags::{ClusterState, LogFormat, LogLevel, TlsVersion};
pub use founding::{Founding, InitialCluster};
pub use memory::available_memory_bytes;
pub use security::{KeyPairFiles, SelfSigned, TlsOptions};
pub use values::core_range;

use self::flags::{CompactionMode, Flags};
use self::report::Report;
use self::security::Side;
use self::sources::Given;
use crate::engine::node::{AutoCompaction, Settings};
use crate::engine::watch;
use crate::serve;

/// The rest of the memory is for logs, snapshots in transit and clients' buffers.
pub const QUOTA_SHARE_OF_MEMORY: u64 = 3;
const HEARTBEATS_PER_ELECTION_MIN: u32 = 5;
/// The clock ticks no faster.
const HEARTBEAT_MIN: Duration = Duration::from_millis(5);
/// More than any machine's memory, and little enough to compute with.
const NO_QUOTA_BYTES: u64 = 1 << 50;
/// Half of the largest message between members.
const REQUEST_BYTES_MAX: u64 = 128 << 20;
const BCRYPT_COSTS: std::ops::RangeInclusive<u32> = 4..=31;
/// etcd takes this `--initial-cluster` to mean this member alone, whatever its name.
const ETCD_DEFAULT_CLUSTER: &str = "default=http://localhost:2380";

pub struct Config {
    pub data_dir: PathBuf,
    pub wal_dir: Option<PathBuf>,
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
    /// The most that the process may use.
    pub memory_bytes: u64,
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
        let mut given = Given::gather(&parser, matches, environment)?;
        foreign::sift(&mut given);
        // The lists are split already, and an item of a YAML list may hold a comma.
        let matches =
            parser.clone().mut_args(|flag| flag.value_delimiter(None)).try_get_matches_from(given.arguments())?;
        let Given { settings, mut report, .. } = given;
        let config =
            Self::from_flags(Flags::from_arg_matches(&matches)?, |flag| settings.contains_key(flag), &mut report);
        Ok(Self { notes: report.conclude()?, ..config })
    }

    fn parser() -> Command {
        Flags::augment_args(Command::new("serve").no_binary_name(true).disable_help_flag(true)).args(foreign::flags())
    }

    /// The result means nothing if a problem is reported.
    fn from_flags(mut flags: Flags, was_given: impl Fn(&str) -> bool, report: &mut Report) -> Self {
        let memory_bytes = available_memory_bytes();
        let (settings, limits) = (settings(&flags, memory_bytes, report), limits(&flags, report));
        let data_dir = flags.data_dir.take().unwrap_or_else(|| default_data_dir(&flags.name));
        security::check_protocol(&flags, report);
        let [client_tls, peer_tls] =
            [Side::of_clients(&flags), Side::of_peers(&flags)].map(|side| side.options(&data_dir, &was_given, report));
        flags.initial_cluster.take_if(|cluster| {
            ETCD_DEFAULT_CLUSTER.parse().as_ref() == Ok(&*cluster) && cluster.addresses_of(&flags.name).is_none()
        });
        let listed = flags.initial_cluster.as_ref().and_then(|cluster| cluster.addresses_of(&flags.name));
        let peer_urls = or_else(&flags.initial_advertise_peer_urls, listed.as_ref().unwrap_or(&flags.listen_peer_urls));
        let mut watch_limits = watch::WatchLimits::default();
        if let Some(interval) = flags.watch_progress_notify_interval.filter(|interval| !interval.is_zero()) {
            watch_limits.progress_interval = interval;
        }
        // A client that sized its buffers by the largest request must be able to take a fragment.
        watch_limits.fragment_bytes = watch_limits.fragment_bytes.min(limits.request_bytes_max.max(1 << 10));
        Self {
            limits,
            memory_bytes,
            data_dir,
            wal_dir: flags.wal_dir,
            founding: Founding {
                name: flags.name,
                peer_urls,
                cluster: flags.initial_cluster,
                token: flags.initial_cluster_token,
            },
            cluster_state: flags.initial_cluster_state,
            force_new_cluster: flags.force_new_cluster,
            shard_count: flags.shards.map(|count| count as usize),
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
            notes: Vec::new(),
        }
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

fn settings(flags: &Flags, memory_bytes: u64, report: &mut Report) -> Settings {
    let default = Settings::default();
    let millis = |count: u32| Duration::from_millis(count.into());
    let heartbeat = flags.heartbeat_interval.map_or(default.heartbeat, millis);
    let election_timeout = flags.election_timeout.map(millis);
    if let Some(timeout) = election_timeout.filter(|timeout| *timeout < heartbeat * HEARTBEATS_PER_ELECTION_MIN) {
        report.refuse(format!(
            "--election-timeout is {timeout:?}, and must be at least {HEARTBEATS_PER_ELECTION_MIN} times \
             --heartbeat-interval, which is {heartbeat:?}"
        ));
    }
    if heartbeat < HEARTBEAT_MIN {
        report.warn(format!("--heartbeat-interval is raised to the least, {HEARTBEAT_MIN:?}"));
    }
    let heartbeat = heartbeat.max(HEARTBEAT_MIN);
    let election_timeout =
        election_timeout.unwrap_or(default.election_timeout).max(heartbeat * HEARTBEATS_PER_ELECTION_MIN);
    let quota_bytes = match u64::try_from(flags.quota_backend_bytes) {
        Ok(0) => memory_bytes / QUOTA_SHARE_OF_MEMORY,
        bytes => bytes.unwrap_or(u64::MAX).min(NO_QUOTA_BYTES),
    };
    if quota_bytes > memory_bytes / 2 {
        report.warn(format!(
            "--quota-backend-bytes allows over half of the {memory_bytes} bytes of memory available, and all data is \
             kept in memory: the process may be killed before it reaches the quota"
        ));
    }
    let auto_compaction = auto_compaction(flags).unwrap_or_else(|cause| {
        report.refuse(format!("--auto-compaction-retention can't be {:?}: {cause}", flags.auto_compaction_retention));
        None
    });
    if flags.auto_compaction_mode == CompactionMode::Revision
        && flags.auto_compaction_retention.ends_with(['h', 'm', 's'])
    {
        report.warn(
            "--auto-compaction-retention is a duration, and --auto-compaction-mode is revision: as in etcd, that \
             keeps a revision for each nanosecond, so hardly anything is ever compacted",
        );
    }
    Settings {
        heartbeat,
        election_timeout,
        // A request must be able to outlast an election.
        request_timeout: default.request_timeout.max(election_timeout * 3),
        quota_bytes,
        txn_ops_max: flags.max_txn_ops.unwrap_or(default.txn_ops_max),
        learners_max: flags.max_learners.map_or(default.learners_max, |count| count.max(0) as usize),
        token_ttl: flags
            .auth_token_ttl
            .filter(|seconds| *seconds > 0)
            .map_or(default.token_ttl, |seconds| Duration::from_secs(seconds.into())),
        auto_compaction,
        hash_check_interval: flags
            .corrupt_check_time
            .filter(|time| !time.is_zero())
            .unwrap_or(default.hash_check_interval),
        limits: default.limits,
    }
}

fn auto_compaction(flags: &Flags) -> Result<Option<AutoCompaction>, String> {
    let retention = flags.auto_compaction_retention.trim();
    // Go reads this one in decimal, whatever zeros lead it.
    let count = retention.parse().or_else(|_| values::integer::<u32>(retention).map(i64::from));
    let count = count.ok().filter(|count| *count >= 0);
    Ok(match (flags.auto_compaction_mode, count) {
        (_, Some(0)) => None,
        (CompactionMode::Revision, Some(count)) => Some(AutoCompaction::Revisions(count)),
        (CompactionMode::Periodic, Some(hours)) => {
            Some(AutoCompaction::Periodic(Duration::from_hours(hours.min(u32::MAX.into()).cast_unsigned())))
        }
        (mode, None) => Some(values::duration(retention)?).filter(|time| !time.is_zero()).map(|time| match mode {
            CompactionMode::Periodic => AutoCompaction::Periodic(time),
            CompactionMode::Revision => AutoCompaction::Revisions(time.as_nanos().try_into().unwrap_or(i64::MAX)),
        }),
    })
}

fn limits(flags: &Flags, report: &mut Report) -> serve::ServeLimits {
    let default = serve::ServeLimits::default();
    if flags.max_request_bytes > REQUEST_BYTES_MAX {
        report.warn(format!("--max-request-bytes is lowered to the most, {REQUEST_BYTES_MAX}"));
    }
    let request_bytes_max = flags.max_request_bytes.min(REQUEST_BYTES_MAX) as usize;
    let bcrypt_cost = Some(flags.bcrypt_cost).filter(|cost| BCRYPT_COSTS.contains(cost)).unwrap_or_else(|| {
        report.warn(format!("--bcrypt-cost is not in {BCRYPT_COSTS:?}, so it is {}", default.bcrypt_cost));
        default.bcrypt_cost
    });
    serve::ServeLimits {
        request_bytes_max,
        streams_per_connection_max: flags
            .max_concurrent_streams
            .filter(|count| *count > 0)
            .unwrap_or(default.streams_per_connection_max),
        bcrypt_cost,
        http: serve::HttpAccess {
            is_gateway_off: flags.enable_grpc_gateway == Some(false),
            origins: flags.cors.clone(),
            hosts: flags.host_whitelist.clone(),
        },
        jwt: flags.auth_token.clone(),
        slow_request: flags
            .warning_unary_request_duration
            .filter(|time| !time.is_zero())
            .unwrap_or(default.slow_request),
    }
}
