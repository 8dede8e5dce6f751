//! etcd's flags that Flotilla does not act on: those it can ignore, and those it must refuse.

use anyhow::bail;
use clap::{Arg, ArgAction};

use super::flags::as_go_takes_booleans;

/// Switches that tune what Flotilla lacks or always does.
const IGNORED_SWITCHES: &[&str] = &[
    "enable-distributed-tracing",
    "enable-log-rotation",
    "enable-pprof",
    "experimental-compact-hash-check-enabled",
    "experimental-enable-distributed-tracing",
    "experimental-enable-lease-checkpoint",
    "experimental-enable-lease-checkpoint-persist",
    "experimental-initial-corrupt-check",
    "experimental-memory-mlock",
    "experimental-stop-grpc-service-on-defrag",
    "experimental-txn-mode-write-with-shared-buffer",
    "initial-election-tick-advance",
    "memory-mlock",
    "pre-vote",
    "socket-reuse-address",
    "socket-reuse-port",
    "strict-reconfig-check",
    "unsafe-no-fsync",
];

/// The same, with a value. Each may also be written with `experimental-` before it.
const IGNORED_VALUES: &[&str] = &[
    "backend-batch-interval",
    "backend-batch-limit",
    "backend-bbolt-freelist-type",
    "bootstrap-defrag-threshold-megabytes",
    "compact-hash-check-time",
    "compaction-batch-limit",
    "compaction-sleep-interval",
    "discovery-fallback",
    "distributed-tracing-address",
    "distributed-tracing-instance-id",
    "distributed-tracing-sampling-rate",
    "distributed-tracing-service-name",
    "downgrade-check-time",
    "feature-gates",
    "grpc-keepalive-interval",
    "grpc-keepalive-min-time",
    "grpc-keepalive-timeout",
    "log-rotation-config-json",
    "logger",
    "max-snapshots",
    "max-wals",
    "metrics",
    "proxy-dial-timeout",
    "proxy-failure-wait",
    "proxy-read-timeout",
    "proxy-refresh-interval",
    "proxy-write-timeout",
    "raft-read-timeout",
    "raft-write-timeout",
    "self-signed-cert-validity",
    "snapshot-catchup-entries",
    "snapshot-count",
    "v2-deprecation",
    "wait-cluster-ready-timeout",
    "warning-apply-duration",
    // The certificate with which etcd's gateway calls its own gRPC server.
    "client-cert-file",
    "client-key-file",
];

/// A flag that can't be ignored safely, unless it has the value that asks for nothing.
struct Refused {
    name: &'static str,
    harmless: &'static str,
    remedy: &'static str,
}

const NO_DISCOVERY: &str = "list the members in --initial-cluster";

const REFUSED: &[Refused] = &[
    Refused { name: "auto-tls", harmless: "false", remedy: "give --cert-file and --key-file" },
    Refused { name: "peer-auto-tls", harmless: "false", remedy: "give --peer-cert-file and --peer-key-file" },
    Refused { name: "auth-token", harmless: "simple", remedy: "Flotilla's own tokens are valid on every member" },
    Refused { name: "cors", harmless: "*", remedy: "filter origins in a proxy" },
    Refused { name: "host-whitelist", harmless: "*", remedy: "use TLS, or filter hosts in a proxy" },
    Refused { name: "enable-grpc-gateway", harmless: "true", remedy: "the gateway is always on, under the same auth" },
    Refused { name: "enable-v2", harmless: "false", remedy: "only version 3 of etcd's API is served" },
    Refused { name: "proxy", harmless: "off", remedy: "any member takes any request" },
    Refused { name: "wal-dir", harmless: "", remedy: "put --data-dir on the fast disk" },
    Refused { name: "discovery", harmless: "", remedy: NO_DISCOVERY },
    Refused { name: "discovery-endpoints", harmless: "", remedy: NO_DISCOVERY },
    Refused { name: "discovery-proxy", harmless: "", remedy: NO_DISCOVERY },
    Refused { name: "discovery-srv", harmless: "", remedy: NO_DISCOVERY },
    Refused { name: "discovery-srv-name", harmless: "", remedy: NO_DISCOVERY },
    Refused { name: "discovery-token", harmless: "", remedy: NO_DISCOVERY },
];

/// Every such flag, hidden from the help.
pub(super) fn flags() -> impl Iterator<Item = Arg> {
    let valued = |name: &'static str| Arg::new(name).long(name).hide(true).allow_negative_numbers(true);
    let switch = move |name| as_go_takes_booleans(valued(name).action(ArgAction::SetTrue));
    let refused = REFUSED.iter().map(move |flag| match flag.harmless {
        "true" | "false" => switch(flag.name),
        _ => valued(flag.name),
    });
    let ignored = IGNORED_VALUES.iter().map(move |name| valued(name).alias(format!("experimental-{name}")));
    refused.chain(ignored).chain(IGNORED_SWITCHES.iter().copied().map(switch))
}

pub(super) fn is_ignored(name: &str) -> bool {
    IGNORED_SWITCHES.contains(&name) || IGNORED_VALUES.contains(&name)
}

pub(super) fn check(name: &str, value: &str) -> anyhow::Result<()> {
    match REFUSED.iter().find(|flag| flag.name == name) {
        Some(flag) if !value.eq_ignore_ascii_case(flag.harmless) => {
            bail!("--{name} is not supported as given, and ignoring it would not be safe: remove it; {}", flag.remedy)
        }
        _ => Ok(()),
    }
}
