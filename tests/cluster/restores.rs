//! What a restore with no special flag promises.

use std::fs;
use std::path::Path;
use std::process::Command;

use flotilla::api::{Range, Revision, Span, WatchCreate};
use flotilla::client::{Cause, Client, Error, Wait};
use rustix::fs::{Mode, OFlags};

use crate::support::snapshot::{assert_is_lost, restore, save, succeeds};
use crate::support::{Cluster, Node, eventually, scratch, wait_until};

fn replace_with(file: &Path, cluster: &mut Cluster) -> Client {
    for node in &mut cluster.nodes {
        node.kill();
        fs::remove_dir_all(node.data_dir()).unwrap();
        succeeds(&mut restore(file, node));
    }
    cluster.start_all();
    cluster.client()
}

/// Up to `last`, of all keys.
fn history(client: &Client, last: Revision) -> Vec<Revision> {
    let everything = WatchCreate { span: Span::all(), start_revision: Revision::FIRST, ..WatchCreate::default() };
    let (mut watch, mut revisions) = (client.watch_with(everything).wait().unwrap(), Vec::new());
    while revisions.last() < Some(&last) {
        revisions.extend(watch.changes().wait().unwrap().events.iter().map(|event| event.kv.mod_revision()));
    }
    revisions
}

#[test]
fn no_revision_or_cluster_id_is_given_out_twice_and_no_history_is_lost() {
    let (mut cluster, directory) = (Cluster::start(3, &[]), scratch());
    let (mut client, file) = (cluster.client(), directory.path().join("backup"));
    let kept = ["old", "saved"].map(|value| client.put("key", value).wait().unwrap());
    succeeds(&mut save(&file, &cluster[0]));
    let mut ids = vec![client.status().wait().unwrap().header.cluster];
    let mut lost = vec![client.put("key", "lost").wait().unwrap()];

    for is_of_origin in [true, false] {
        let (_, mut watch) = client.list_and_watch(Span::prefix("quiet")).wait().unwrap();
        client = replace_with(&file, &mut cluster);
        let past = client.execute(Range { revision: kept[0], ..Range::new(Span::key("key")) }).wait().unwrap();
        assert_eq!(past.kvs[0].value(), b"old");
        assert!(!ids.contains(&past.header.cluster));
        assert!(
            cluster
                .nodes
                .iter()
                .all(|node| node.client().status().wait().unwrap().header.cluster == past.header.cluster)
        );
        ids.push(past.header.cluster);
        let written = client.put("key", "lost too").wait().unwrap();
        assert!(lost.iter().all(|revision| *revision < written), "{written} follows the lost {lost:?}");
        lost.iter().for_each(|revision| assert_is_lost(&client, *revision));
        assert_eq!(history(&client, written), [kept[0], kept[1], written]);
        lost.push(written);
        let ending = watch.changes().wait().unwrap_err();
        assert!(
            matches!(ending, Error::NotApplied(Cause::Replaced { is_origin, .. }) if is_origin == is_of_origin),
            "{ending}"
        );
    }
}

#[test]
fn a_gap_survives_a_restart_a_snapshot_and_another_backup() {
    let (mut cluster, directory) = (Cluster::start(1, &[]), scratch());
    let file = directory.path().join("backup");
    let kept = cluster.client().put("key", "saved").wait().unwrap();
    succeeds(&mut save(&file, &cluster[0]));
    let client = replace_with(&file, &mut cluster);
    let (written, id) = (client.put("key", "new").wait().unwrap(), client.status().wait().unwrap().header.cluster);

    cluster[0].kill();
    cluster.start_all();
    cluster.add("second", false);
    for node in &cluster.nodes {
        assert_is_lost(&node.client(), kept.next());
        assert_eq!(node.client().status().wait().unwrap().header.cluster, id);
    }

    let mut copy = Node::new("copy", &[]);
    succeeds(&mut save(&file, &cluster[1]));
    succeeds(restore(&file, &copy).arg("--keep-revisions"));
    copy.start();
    assert_is_lost(&copy.client(), kept.next());
    assert_eq!(copy.client().put("key", "next").wait().unwrap(), written.next());
    assert_eq!(history(&copy.client(), written.next()), [kept, written, written.next()]);
}

#[test]
fn the_directory_of_a_killed_restore_is_not_served_until_a_restore_finishes() {
    let (source, directory) = (Node::alone(&["--shards=1"]), scratch());
    let (file, pipe) = (directory.path().join("backup"), directory.path().join("pipe"));
    source.client().put("key", "saved").wait().unwrap();
    succeeds(&mut save(&file, &source));

    // Nothing writes to the pipe, so the restore stays at its very start.
    succeeds(Command::new("mkfifo").arg(&pipe));
    let mut copy = Node::new("copy", &[]);
    let mut restoring = restore(&pipe, &copy).spawn().unwrap();
    let open = || rustix::fs::open(&pipe, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
    let _writer = eventually("the restore has opened its file", open);
    restoring.kill().unwrap();
    restoring.wait().unwrap();
    copy.start();
    copy.expect_failure(&["did not finish", "flotilla snapshot restore"]);

    succeeds(&mut restore(&file, &copy));
    copy.start();
    assert_eq!(copy.client().get("key").wait().unwrap().unwrap().value(), b"saved");
}

#[test]
fn a_cache_lists_again_from_a_cluster_that_was_restored_from_its_own() {
    let (mut cluster, directory) = (Cluster::start(1, &[]), scratch());
    let (client, file) = (cluster.client(), directory.path().join("backup"));
    client.put("flag", "saved").wait().unwrap();
    succeeds(&mut save(&file, &cluster[0]));
    client.put("flag", "lost").wait().unwrap();
    let cache = client.cache(Span::key("flag")).wait().unwrap();
    replace_with(&file, &mut cluster);
    wait_until("the cache is current", || cache.get("flag").unwrap().value() == b"saved" && !cache.status().is_stale);
}
