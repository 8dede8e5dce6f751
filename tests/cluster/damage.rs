//! A member whose files are damaged says where, and is rebuilt from its peers.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use flotilla::api::{Alarm, AlarmKind, AlarmRequest, Error, Put, Range, Request, Response, Span};
use flotilla::client::Wait;

use crate::support::snapshot::{restore, save, succeeds};
use crate::support::{Cluster, Load, Node, eventually, scratch, wait_until};

/// The oldest file of shard 0 with this extension: its path from the store, and its whole path.
fn oldest(node: &Node, extension: &str) -> (String, PathBuf) {
    let store = node.data_dir().join("store");
    let names = fs::read_dir(store.join("shards/00")).unwrap().map(|entry| entry.unwrap().file_name());
    let name = names.map(|name| name.into_string().unwrap()).filter(|name| name.ends_with(extension)).min();
    let path = format!("shards/00/{}", name.unwrap());
    (path.clone(), store.join(path))
}

#[test]
fn a_flipped_bit_is_named_by_file_and_offset_and_the_member_is_rebuilt_from_its_peers() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster.client_config());
    cluster[0].stop();
    // The top byte of a length in the log, a payload in the log, and a payload in the checkpoint.
    for (extension, frame, within) in [(".wal", 4096, 7), (".wal", 0, 60), (".checkpoint", 0, 60)] {
        let (name, path) = oldest(&cluster[0], extension);
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[frame + within] ^= 0x40;
        fs::write(&path, &flipped).unwrap();
        cluster[0].start();
        cluster[0].expect_failure(&[&format!("{name} at offset {frame}: damaged"), "docs/recovery.md"]);
        assert!(fs::read(&path).unwrap() == flipped, "the evidence is left as it was");
        fs::write(&path, whole).unwrap();
    }

    cluster.remove(0);
    cluster.add("rebuilt", false);
    load.wait_for_progress();
    load.finish_and_check(&cluster);
}

#[test]
fn a_member_whose_data_differs_is_named_by_an_alarm_that_stops_writes_until_it_is_rebuilt() {
    let directory = scratch();
    // Founders that were restored from different clusters would refuse each other.
    let mut source = Node::new("source", &[]);
    let [common, odd] = ["common", "odd"].map(|value| {
        let file = directory.path().join(value);
        source.start();
        source.client().put("key", value).wait().unwrap();
        succeeds(&mut save(&file, &source));
        source.kill();
        fs::remove_dir_all(source.data_dir()).unwrap();
        file
    });
    let mut cluster = Cluster::plan(3, "http", &["--corrupt-check-time=500ms"]);
    for (node, file) in cluster.nodes.iter().zip([&common, &common, &odd]) {
        succeeds(restore(file, node).arg("--shards=4"));
    }
    cluster.nodes.iter_mut().for_each(Node::start);
    let client = cluster.client();
    let alarm = Alarm { member: cluster[2].id(), kind: AlarmKind::Corrupt };
    let alarms = || client.call(Request::Alarm(AlarmRequest::List)).wait().map(|reply| reply.response);
    wait_until("the odd one is named", || alarms() == Ok(Response::Alarms(vec![alarm])));
    assert_eq!(client.put("key", "refused").wait(), Err(Error::Corrupt.into()));

    cluster.remove(2);
    let disarm = || client.call(Request::Alarm(AlarmRequest::Disarm(alarm))).wait();
    let revision = eventually("writes resume", || disarm().and_then(|_| client.put("other", "").wait()));
    cluster.add("rebuilt", false);
    cluster.assert_replicas_agree(revision);
    assert_eq!(cluster[2].client().get("key").wait().unwrap().unwrap().value(), b"common");
}

#[test]
fn a_member_that_holds_writes_which_a_rolled_back_majority_lost_says_so_and_is_rebuilt() {
    let mut cluster = Cluster::start(3, &[]);
    let old_copy = scratch();
    [0, 2].into_iter().for_each(|index| cluster[index].stop());
    succeeds(Command::new("cp").arg("-a").args([&cluster[0].data_dir(), &old_copy.path().join("copy")]));
    cluster[0].start();
    let client = cluster.client();
    for number in 0..200 {
        client.put(format!("key{number}"), "lost").wait().unwrap();
    }
    let lost_term = client.status().wait().unwrap().header.term;
    [1, 0].into_iter().for_each(|index| cluster[index].kill());
    fs::remove_dir_all(cluster[0].data_dir()).unwrap();
    succeeds(Command::new("cp").arg("-a").args([&old_copy.path().join("copy"), &cluster[0].data_dir()]));
    [0, 2].into_iter().for_each(|index| cluster[index].start());
    let client = cluster.client();
    // In a term that is used again, the two histories would look alike to Raft.
    while client.execute(Put::new("key0", "kept")).wait().unwrap().header.term <= lost_term {
        let primary = cluster.primary();
        cluster[primary].kill();
        cluster[primary].start();
    }

    cluster[1].start();
    cluster[1].wait_for_log("holds committed writes that the cluster has lost");
    let stale = Range { serializable: true, ..Range::new(Span::key("key0")) };
    assert!(cluster[1].client().with_timeout(Duration::from_secs(1)).execute(stale).wait().is_err());
    let revision = client.put("key1", "kept").wait().unwrap();
    cluster[1].kill();
    cluster.remove(1);
    cluster.add("rebuilt", false);
    cluster.assert_replicas_agree(revision);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let mut node = Node::alone(&["--shards=1"]);
    node.client().put("key", "value").wait().unwrap();
    node.stop();
    let (name, path) = oldest(&node, "manifest");
    let mut manifest = fs::read(&path).unwrap();
    manifest[12] += 1;
    let checksum = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, &manifest[4..48]) as u32;
    manifest[..4].copy_from_slice(&checksum.to_le_bytes());
    fs::write(&path, manifest).unwrap();
    node.start();
    node.expect_failure(&[&name, "is newer than this build", "run a newer Flotilla"]);
}
