//! Saving and restoring.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use flotilla::api::{self, Put, Range, Revision, Span, WatchCreate};
use flotilla::client::{Error, Wait};

use crate::support::snapshot::{self, fails, restore, save, succeeds};
use crate::support::{Cluster, Load, Node, scratch};

#[test]
fn a_backup_taken_under_load_restores_with_another_shard_count_to_identical_contents() {
    let (source, directory) = (Cluster::start(3, &[]), scratch());
    let (client, file) = (source.client(), directory.path().join("backup"));
    let lease = client.grant(5000).wait().unwrap().result.id;
    let load = Load::start(&source.client_config());
    client.compact(Revision(50)).wait().unwrap();
    let acknowledged = client.execute(Put { lease, ..Put::new("leased", "") }).wait().unwrap().header.revision;
    succeeds(&mut save(&file, &source[source.follower()]));
    load.wait_for_progress();
    drop(load);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let status = succeeds(snapshot::command("status", &file).arg("--write-out=json"));
    let status: serde_json::Value = serde_json::from_str(&status).unwrap();
    let revision = Revision(status["revision"].as_i64().unwrap());
    assert!(revision >= acknowledged, "a follower's backup has every acknowledged write");
    let everything = Range { revision, ..Range::new(Span::all()) };
    let expected = client.execute(everything.clone()).wait().unwrap().result;
    assert_eq!(status["totalKey"], expected.count);
    let hash = client.hash(revision).wait().unwrap().result;
    drop(source);

    let mut copy = Cluster::plan(3, "http", &["--shards=3"]);
    for node in &copy.nodes {
        succeeds(restore(&file, node).args(["--shards=3", "--keep-revisions"]));
    }
    copy.start_all();
    let client = copy.client();
    assert_eq!(client.execute(everything).wait().unwrap().result, expected);
    assert_eq!(client.hash(revision).wait().unwrap().result, hash, "the history is the same too");
    assert_eq!(client.revoke(lease).wait().unwrap().revision, revision.next());
    assert_eq!(client.get("leased").wait().unwrap(), None);
    copy.assert_replicas_agree(revision.next());
}

#[test]
fn a_backup_can_go_to_standard_output() {
    let (node, directory) = (Node::alone(&[]), scratch());
    node.client().put("key", "value").wait().unwrap();
    let file = directory.path().join("backup");
    succeeds(save("-".as_ref(), &node).current_dir(&directory).stdout(fs::File::create(&file).unwrap()));
    assert!(succeeds(&mut snapshot::command("status", &file)).contains("keys: 1\n"));
    assert!(!directory.path().join("-").exists());
}

#[test]
fn after_a_bump_a_watcher_that_saw_the_lost_writes_must_list_again() {
    let (source, directory) = (Node::alone(&["--shards=2"]), scratch());
    let file = directory.path().join("backup");
    let saved = source.client().put("key", "saved").wait().unwrap();
    succeeds(&mut save(&file, &source));
    let seen = source.client().put("key", "lost").wait().unwrap();

    let mut copy = Node::new("copy", &[]);
    succeeds(restore(&file, &copy).args(["--bump-revision=1000", "--mark-compacted"]));
    copy.start();
    let (client, bumped) = (copy.client(), Revision(saved.0 + 1000));
    let resumed = WatchCreate { span: Span::all(), start_revision: seen.next(), ..WatchCreate::default() };
    let changes = client.watch_with(resumed).wait().and_then(|mut watch| watch.changes().wait());
    assert!(matches!(changes, Err(Error::Compacted(mark)) if mark == bumped), "{changes:?}");
    let past = client.execute(Range { revision: saved, ..Range::new(Span::all()) }).wait();
    assert_eq!(past.unwrap_err().server_error(), Some(api::Error::Compacted));
    assert_eq!(client.get("key").wait().unwrap().unwrap().value(), b"saved");
    assert_eq!(client.put("key", "new").wait().unwrap(), bumped.next());
}

#[test]
fn a_damaged_backup_is_refused_and_a_member_is_never_overwritten() {
    let (mut source, directory) = (Node::alone(&["--shards=2"]), scratch());
    let (file, damaged) = (directory.path().join("backup"), directory.path().join("damaged"));
    succeeds(&mut save(&file, &source));
    source.client().put("key", "after the backup").wait().unwrap();

    let whole = fs::read(&file).unwrap();
    let mut flipped = whole.clone();
    flipped[100] ^= 1;
    let copy = Node::new("copy", &[]);
    for (bytes, cause) in
        [(&flipped[..], "SHA-256"), (&whole[..512], "SHA-256"), (b"text", "neither"), (b"", "neither")]
    {
        fs::write(&damaged, bytes).unwrap();
        fails(&mut snapshot::command("status", &damaged), cause);
        fails(&mut restore(&damaged, &copy), cause);
        assert!(!copy.data_dir().exists());
    }

    fails(&mut restore(&file, &source), "locked by another process");
    source.stop();
    fails(&mut restore(&file, &source), "never overwritten");
    source.start();
    assert!(source.client().get("key").wait().unwrap().is_some());
}

#[test]
fn a_save_that_fails_leaves_the_earlier_backup_alone() {
    let (down, directory) = (Node::new("down", &[]), scratch());
    let file = directory.path().join("backup");
    fs::write(&file, "earlier").unwrap();
    let mut save = snapshot::command("save", &file);
    assert!(
        !save.args(["--endpoints", &down.client_url(), "--command-timeout=100ms"]).output().unwrap().status.success()
    );
    assert_eq!((fs::read_dir(&directory).unwrap().count(), fs::read(&file).unwrap()), (1, b"earlier".into()));
}

#[test]
fn a_member_with_no_quorum_gives_a_backup_only_if_a_stale_one_is_asked_for() {
    let (mut cluster, directory) = (Cluster::start(3, &[]), scratch());
    let (file, revision) = (directory.path().join("backup"), cluster.client().put("key", "value").wait().unwrap());
    cluster.assert_replicas_agree(revision);
    [1, 2].into_iter().for_each(|index| cluster[index].kill());

    let mut confirmed = snapshot::command("save", &file);
    let output = confirmed.args(["--endpoints", &cluster[0].client_url(), "--command-timeout=1s"]).output().unwrap();
    assert!(!output.status.success() && !file.exists());
    succeeds(save(&file, &cluster[0]).arg("--stale"));
    assert!(succeeds(&mut snapshot::command("status", &file)).contains(&format!("revision: {revision}\n")));
}
