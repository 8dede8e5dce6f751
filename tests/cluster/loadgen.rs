//! `flotilla-loadgen`, as its users run it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use flotilla::api::{Revision, Span};
use flotilla::client::Wait;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::snapshot::{fails, succeeds};
use crate::support::{Cluster, Node, scratch, wait_until};

fn loadgen(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flotilla-loadgen"));
    command.env_clear().args(line.split(' '));
    command
}

fn against(node: &Node, line: &str) -> Command {
    let mut command = loadgen(line);
    command.env("ETCDCTL_ENDPOINTS", node.client_url());
    command
}

/// With no warm-up, the histograms hold every request that was made.
fn briefly(node: &Node, line: &str) -> Value {
    let line = format!("{line} --duration 300ms --warm-up 0s --in-flight 8 --json --strict");
    serde_json::from_str(&succeeds(&mut against(node, &line))).unwrap()
}

#[test]
fn every_operation_works_through_every_protocol_and_only_the_generators_own_is_removed() {
    let node = Node::alone(&[]);
    let client = node.client();
    client.put("/loadgen/mine", "kept").wait().unwrap();
    let lease = client.grant(5000).wait().unwrap().id;
    let mix = "get put insert cas read-modify-write add txn range scan list lease lease-keepalive";
    let mix = mix.replace(' ', "=1,") + "=1";
    for protocol in ["native", "etcd", "gateway"] {
        let line =
            format!("mix --mix {mix} --protocol {protocol} --keys 50 --leases 5 --distribution latest --clean-up");
        let mut seen = std::collections::BTreeSet::new();
        wait_until("every operation has run", || {
            seen.extend(briefly(&node, &line)["operations"].as_object().unwrap().keys().cloned());
            seen.len() == 12
        });
        assert_eq!(client.list(Span::all()).wait().unwrap().len(), 1, "{protocol}");
        assert_eq!(client.leases().wait().unwrap().result, [lease], "{protocol}");
    }
    assert!(client.status().wait().unwrap().compact_revision <= Revision(0), "nobody asked for a compaction");
}

#[test]
fn no_add_is_lost_where_it_takes_a_swap() {
    let node = Node::alone(&[]);
    let client = node.client();
    briefly(&node, "add --protocol etcd --keys 1");
    let counter = client.get("/loadgen/counter/0000000000").wait().unwrap().unwrap();
    assert_eq!(counter.value(), counter.version().to_string().as_bytes());
}

#[test]
fn a_run_stops_and_fails_before_the_store_is_full_unless_it_may_compact() {
    let node = Node::alone(&["--quota-backend-bytes=16000000"]);
    let client = node.client();
    let line = "put --keys 10 --value-size 16KiB --in-flight 2 --rate 500 --duration 2m";
    fails(&mut against(&node, line), "pass --compact");
    let full = client.status().wait().unwrap();
    assert_eq!(full.alarms, []);

    let mut running = against(&node, &format!("{line} --compact")).stdout(Stdio::null()).spawn().unwrap();
    let twice_the_quota = Revision(full.header.revision.0 + 2000);
    wait_until("it has written more than would fit", || {
        running.try_wait().unwrap().is_some() || client.status().wait().unwrap().header.revision > twice_the_quota
    });
    kill_process(Pid::from_child(&running), Signal::INT).unwrap();
    assert!(running.wait().unwrap().success());
}

#[test]
fn strict_fails_a_run_that_leaves_requests_unsent() {
    let node = Node::alone(&[]);
    let line = "put --rate 10M --in-flight 1 --duration 100ms";
    succeeds(&mut against(&node, line));
    fails(&mut against(&node, &format!("{line} --strict")), "unsent");
}

#[test]
fn a_primarys_kill_shows_in_the_timeline_and_on_the_page() {
    let (mut cluster, directory) = (Cluster::start(3, &[]), scratch());
    let endpoints = Vec::from_iter(cluster.nodes.iter().map(Node::client_url)).join(",");
    let mut command = loadgen(&format!("put --rate 200 --duration 2m --output kill.json --endpoints {endpoints}"));
    let mut running = command.current_dir(&directory).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut seconds = BufReader::new(running.stderr.take().unwrap()).lines().map(Result::unwrap);
    seconds.find(|line| line.starts_with("measuring")).unwrap();
    let primary = cluster.primary();
    cluster.nodes[primary].kill();
    seconds.find(|line| line.contains("new primary")).unwrap();
    kill_process(Pid::from_child(&running), Signal::INT).unwrap();
    assert!(running.wait().unwrap().success());

    let read = |name| std::fs::read_to_string(directory.path().join(name)).unwrap();
    let result: Value = serde_json::from_str(&read("kill.json")).unwrap();
    let seconds = result["timeline"].as_array().unwrap();
    assert_eq!(result["ops"], seconds.iter().map(|second| second["ops"].as_u64().unwrap()).sum::<u64>());
    assert!(seconds.iter().any(|second| second["stall_max_us"] == result["stall_max_us"]));
    succeeds(loadgen("report kill.json --output kill.html").current_dir(&directory));
    assert!(read("kill.html").contains("new primary"));
}
