//! `flotilla top` and `flotilla doctor`.

use flotilla::client::Wait;
use serde_json::Value;

use crate::support::{Cluster, eventually, flotilla, scratch};

#[test]
fn top_shows_each_member_and_shard_even_without_a_quorum() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.client().put("key", "value").wait().unwrap();
    let endpoint = cluster.nodes[0].client_url();
    let await_screen = |texts: &[&str]| {
        eventually("top shows it all", || {
            let output =
                flotilla().args(["top", "-n2", "--interval=100ms", "--endpoints", &endpoint]).output().unwrap();
            let screen = String::from_utf8_lossy(&output.stdout).split_whitespace().collect::<Vec<_>>().join(" ");
            if output.status.success() && texts.iter().all(|text| screen.contains(text)) { Ok(()) } else { Err(output) }
        });
    };
    await_screen(&["keys 1", "Revision 2 0 writes/s", "n0", "n1", "n2", "primary", "follower", "Shards on"]);
    cluster.nodes[1..].iter_mut().for_each(|node| node.kill());
    await_screen(&["n1 unreachable", "n2 unreachable", "! n0: etcdserver: no leader"]);
}

#[test]
fn doctor_times_the_disk_and_leaves_nothing_behind() {
    let directory = scratch();
    let examine = |name: &str| {
        let output =
            flotilla().args(["doctor", "-wjson", "--data-dir"]).arg(directory.path().join(name)).output().unwrap();
        let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        (output.status.code(), findings.last().unwrap().to_string())
    };
    let (code, last) = examine("not/yet/made");
    assert!(code == Some(0) && last.contains("p99"), "{code:?} {last}");
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);

    std::fs::write(directory.path().join("file"), "").unwrap();
    let (code, last) = examine("file");
    assert!(code == Some(1) && last.contains("is not a directory"), "{code:?} {last}");
}
