//! A member whose files are damaged says where, and is rebuilt from its peers.

use std::fs;
use std::path::PathBuf;

use flotilla::client::Wait;

use crate::support::{Cluster, Load, Node};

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
