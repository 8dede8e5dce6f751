//! A member whose files are damaged says where. One that has peers is rebuilt from them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use flotilla::api::{Error, Put};
use flotilla::client::Wait;

use crate::support::snapshot::{restore, save, succeeds};
use crate::support::{Cluster, Node, scratch, wait_until};

/// The oldest file of shard 0 with this extension: its path from the store, and its whole path.
fn oldest(node: &Node, extension: &str) -> (String, PathBuf) {
    let store = node.data_dir().join("store");
    let names = fs::read_dir(store.join("shards/00")).unwrap().map(|entry| entry.unwrap().file_name());
    let name = names.map(|name| name.into_string().unwrap()).filter(|name| name.ends_with(extension)).min();
    let path = format!("shards/00/{}", name.unwrap());
    (path.clone(), store.join(path))
}

#[test]
fn a_flipped_bit_is_named_by_file_and_offset_and_a_lone_member_starts_once_it_is_mended() {
    let mut node = Node::alone(&[]);
    node.client().put("key", "value").wait().unwrap();
    node.stop();
    // The top byte of a length in the log, a payload in the log, and a payload in the checkpoint.
    for (extension, frame, within) in [(".wal", 4096, 7), (".wal", 0, 60), (".checkpoint", 0, 60)] {
        let (name, path) = oldest(&node, extension);
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[frame + within] ^= 0x40;
        fs::write(&path, &flipped).unwrap();
        node.start();
        node.expect_failure(&[&format!("{name} at offset {frame}: damaged"), "docs/recovery.md"]);
        assert!(fs::read(&path).unwrap() == flipped, "the evidence is left as it was");
        fs::write(&path, whole).unwrap();
    }
    node.start();
    assert!(node.client().get("key").wait().unwrap().is_some());
}

/// Started, with the first member restored from other data than the rest.
fn cluster_with_an_odd_member(size: usize) -> Cluster {
    let directory = scratch();
    // Founders that were restored from different clusters would refuse each other, so both are copies of one.
    let mut original = Node::alone(&[]);
    original.stop();
    let [common, odd] = ["common", "odd"].map(|value| {
        let (mut source, file) = (Node::new("copy", &[]), directory.path().join(value));
        succeeds(Command::new("cp").arg("-a").args([original.data_dir(), source.data_dir()]));
        source.start();
        source.client().put("key", value).wait().unwrap();
        succeeds(&mut save(&file, &source));
        file
    });
    let mut cluster = Cluster::plan(size, "http", &["--corrupt-check-time=500ms"]);
    for (node, file) in cluster.nodes.iter().zip([&odd, &common, &common]) {
        succeeds(restore(file, node).arg("--shards=4"));
    }
    cluster.nodes.iter_mut().for_each(Node::start);
    cluster
}

#[test]
fn a_member_whose_data_differs_from_the_majoritys_is_rebuilt_and_its_files_are_kept() {
    let cluster = cluster_with_an_odd_member(3);
    cluster[0].wait_for_log("hash has twice differed");
    wait_until("its files are set aside", || cluster[0].data_dir().join("store.aside-1/shards").exists());
    cluster.assert_replicas_agree(cluster.client().put("other", "").wait().unwrap());
    assert_eq!(cluster[0].client().get("key").wait().unwrap().unwrap().value(), b"common");
}

#[test]
fn with_no_agreeing_majority_a_difference_raises_an_alarm_that_stops_writes() {
    let cluster = cluster_with_an_odd_member(2);
    wait_until("the alarm is raised", || cluster.client().put("other", "").wait() == Err(Error::Corrupt.into()));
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

    cluster[0].wait_until_serving();
    cluster[1].start();
    cluster[1].wait_for_log("holds committed writes that the cluster has lost");
    wait_until("its files are set aside", || cluster[1].data_dir().join("store.aside-1/shards").exists());
    let revision = client.put("key1", "kept").wait().unwrap();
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
