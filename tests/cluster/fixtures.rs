//! Files that earlier builds and real etcd wrote, which every build must open. tests/fixtures/generate.sh made them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use flotilla::api::{Error, Event, Range, Revision, Secret, Span, WatchCreate};
use flotilla::client::{Client, Credentials, Wait};

use crate::support::snapshot::{self, fails, restore, save, succeeds};
use crate::support::{Node, scratch};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn unpack(name: &str, directory: &Path) -> PathBuf {
    let packed = directory.join(format!("{name}.gz"));
    fs::copy(fixture(&format!("{name}.gz")), &packed).unwrap();
    succeeds(Command::new("gunzip").arg(packed));
    directory.join(name)
}

fn log_in(node: &Node, user: &str) -> Client {
    let mut config = node.client_config();
    config.credentials = Some(Credentials { user: user.into(), password: Secret(format!("{user}-password")) });
    Client::blocking(config).unwrap()
}

fn assert_serves_the_fixture(mut node: Node) {
    node.start();
    let (root, alice) = (log_in(&node, "root"), log_in(&node, "alice"));
    let present = root.execute(Range::new(Span::all())).wait().unwrap();
    let keys = present.kvs.iter().map(|kv| {
        let key = str::from_utf8(kv.key()).unwrap();
        (key, kv.value().len(), kv.create_revision().0, kv.mod_revision().0, kv.version())
    });
    assert_eq!(
        keys.collect::<Vec<_>>(),
        [
            ("app/kept", 3, 2, 2, 1),
            ("app/leased", 4, 7, 7, 1),
            ("other/a", 1, 8, 8, 1),
            ("other/b", 1, 8, 8, 1),
            ("other/large", 10_000, 9, 9, 1)
        ]
    );
    assert_eq!(present.header.revision, Revision(9));

    let changed_at =
        |revision| root.execute(Range { revision: Revision(revision), ..Range::new(Span::key("app/changed")) });
    assert_eq!(changed_at(4).wait().unwrap_err().server_error(), Some(Error::Compacted));
    assert_eq!(changed_at(5).wait().unwrap().kvs[0].value(), b"one");
    assert_eq!(changed_at(7).wait().unwrap().kvs[0].version(), 2);
    let history = WatchCreate { span: Span::all(), start_revision: Revision(6), ..WatchCreate::default() };
    let (mut watch, mut events) = (root.watch_with(history).wait().unwrap(), Vec::new());
    while events.len() < 6 {
        events.extend(watch.changes().wait().unwrap().events);
    }
    let describe =
        |Event { kv, .. }: &Event| format!("{}{}", if kv.is_deletion() { "-" } else { "+" }, kv.key().escape_ascii());
    assert_eq!(
        events.iter().map(describe).collect::<Vec<_>>(),
        ["+app/changed", "+app/leased", "+other/b", "+other/a", "-app/changed", "+other/large"]
    );

    assert_eq!(alice.get("app/kept").wait().unwrap().unwrap().value(), b"old");
    assert_eq!(alice.get("other/a").wait().unwrap_err().server_error(), Some(Error::PermissionDenied));
    assert_eq!(alice.put("app/kept", "").wait().unwrap_err().server_error(), Some(Error::PermissionDenied));
    assert_eq!(node.client().get("app/kept").wait().unwrap_err().server_error(), Some(Error::UserNameEmpty));
    let file = node.data_dir().with_file_name("backup");
    fails(save(&file, &node).arg("--user=alice:alice-password"), "permission denied");

    let lease = present.kvs[1].lease();
    assert_eq!(root.keep_alive(lease).wait().unwrap().ttl_seconds, 1_000_000);
    assert_eq!(root.revoke(lease).wait().unwrap().revision, Revision(10));
    assert_eq!(root.get("app/leased").wait().unwrap(), None);
}

fn assert_restores(file: &Path, flags: &[&str]) {
    let node = Node::new("restored", &[]);
    succeeds(restore(file, &node).args(["--shards=3", "--keep-revisions"]).args(flags));
    assert_serves_the_fixture(node);
}

#[test]
fn a_data_directory_of_the_first_format_opens() {
    let node = Node::new("fixture", &[]);
    fs::create_dir(node.data_dir()).unwrap();
    succeeds(Command::new("tar").arg("-xzf").arg(fixture("data-v1.tar.gz")).arg("-C").arg(node.data_dir()));
    assert_serves_the_fixture(node);
}

#[test]
fn a_backup_of_the_first_format_restores_and_so_does_its_export() {
    let directory = scratch();
    let (backup, exported) = (unpack("backup-v1", directory.path()), directory.path().join("exported"));
    assert_restores(&backup, &[]);
    succeeds(snapshot::command("export", &backup).arg(&exported));
    assert_restores(&exported, &[]);
}

#[test]
fn snapshots_of_etcd_restore() {
    let directory = scratch();
    for name in ["etcd-3.4", "etcd-3.7"] {
        assert_restores(&unpack(name, directory.path()), &[]);
    }
}

#[test]
fn a_snapshot_of_an_etcd_that_was_restored_with_a_bump_keeps_that_revision() {
    let (directory, mut node) = (scratch(), Node::new("restored", &[]));
    let file = unpack("etcd-bumped", directory.path());
    assert!(succeeds(&mut snapshot::command("status", &file)).contains("revision: 1009\ncompacted: 1009\nkeys: 5\n"));
    succeeds(restore(&file, &node).args(["--shards=1", "--keep-revisions"]));
    node.start();
    let root = log_in(&node, "root");
    assert_eq!(root.get("app/kept").wait().unwrap().unwrap().mod_revision(), Revision(2));
    assert_eq!(root.put("next", "").wait().unwrap(), Revision(1010));
}

#[test]
fn etcds_database_without_a_checksum_is_taken_only_on_request() {
    let directory = scratch();
    let file = unpack("etcd-3.7", directory.path());
    let bytes = fs::read(&file).unwrap();
    fs::write(&file, &bytes[..bytes.len() - 32]).unwrap();
    fails(&mut snapshot::command("status", &file), "SHA-256");
    assert_restores(&file, &["--skip-hash-check"]);
}
