//! etcd's flags that Flotilla does not act on: those it can ignore, and those it must refuse.

use clap::{Arg, ArgAction};

use super::sources::Given;
use super::values::as_go_takes_it;

/// Switches that tune what Flotilla lacks or always does.
const IGNORED_SWITCHES: &[&str] = &[
    "discovery-insecure-skip-tls-verify",
    "discovery-insecure-transport",
    "enable-distributed-tracing",
    "enable-log-rotation",
    "enable-pprof",
    "enable-v2",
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
    "skip-client-san-verification",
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
    "discovery-cacert",
    "discovery-cert",
    "discovery-dial-timeout",
    "discovery-fallback",
    "discovery-keepalive-time",
    "discovery-keepalive-timeout",
    "discovery-key",
    "discovery-password",
    "discovery-proxy",
    "discovery-request-timeout",
    "discovery-srv-name",
    "discovery-user",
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
    "proxy",
    "proxy-dial-timeout",
    "proxy-failure-wait",
    "proxy-read-timeout",
    "proxy-refresh-interval",
    "proxy-write-timeout",
    "raft-read-timeout",
    "raft-write-timeout",
    "snapshot-catchup-entries",
    "snapshot-count",
    "v2-deprecation",
    "wait-cluster-ready-timeout",
    "warning-apply-duration",
    // The certificate with which etcd's gateway calls its own gRPC server.
    "client-cert-file",
    "client-key-file",
    // etcd itself takes these only to ignore them.
    "cluster-active-size",
    "cluster-remove-delay",
    "cluster-sync-interval",
    "config",
    "force",
    "max-result-buffer",
    "max-retry-attempts",
    "peer-election-timeout",
    "peer-heartbeat-interval",
    "retry-interval",
    "snapshot",
    "v",
    "vv",
];

/// A flag that can't be ignored safely, unless it has the value that asks for nothing.
struct Refused {
    name: &'static str,
    harmless: &'static str,
    remedy: &'static str,
}

const NO_DISCOVERY: &str = "list the members in --initial-cluster";

const REFUSED: &[Refused] = &[
    Refused { name: "discovery", harmless: "", remedy: NO_DISCOVERY },
    Refused { name: "discovery-endpoints", harmless: "", remedy: NO_DISCOVERY },
    Refused { name: "discovery-srv", harmless: "", remedy: NO_DISCOVERY },
    Refused { name: "discovery-token", harmless: "", remedy: NO_DISCOVERY },
];

/// Every such flag, hidden from the help.
pub(super) fn flags() -> impl Iterator<Item = Arg> {
    let valued = |name: &'static str| Arg::new(name).long(name).hide(true);
    let switches = IGNORED_SWITCHES.iter().map(move |name| valued(name).action(ArgAction::SetTrue));
    let ignored = IGNORED_VALUES.iter().map(move |name| valued(name).alias(format!("experimental-{name}")));
    REFUSED.iter().map(move |flag| valued(flag.name)).chain(ignored).chain(switches).map(as_go_takes_it)
}

/// Takes these flags out of what was given, with a warning or a refusal.
pub(super) fn sift(given: &mut Given<'_>) {
    let mut ignored = Vec::new();
    given.settings.retain(|name, setting| {
        if IGNORED_SWITCHES.contains(&name.as_str()) || IGNORED_VALUES.contains(&name.as_str()) {
            ignored.push(setting.origin.clone());
            return false;
        }
        let Some(flag) = REFUSED.iter().find(|flag| flag.name == name) else { return true };
        if setting.values.iter().any(|value| !value.eq_ignore_ascii_case(flag.harmless)) {
            let remedy = flag.remedy;
            given
                .report
                .refuse(format!("--{name} is not supported, and ignoring it would not be safe: remove it; {remedy}"));
        }
        false
    });
    if !ignored.is_empty() {
        given
            .report
            .notes
            .push(format!("these settings of etcd have no meaning here, and are ignored: {}", ignored.join(", ")));
    }
}
