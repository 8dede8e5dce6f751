//! What a member does between its start and its first quorum.

use std::fs::{self, File};
use std::time::Duration;

use flotilla::api::{MemberRequest, Request};
use flotilla::client::Wait;

use crate::support::{Cluster, Node};

#[test]
fn a_restarted_member_shows_no_state_from_before_what_it_has_shown() {
    let mut cluster = Cluster::start(3, &[]);
    let shown = cluster.client().put("key", "value").wait().unwrap();
    cluster.assert_replicas_agree(shown);
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster[0].start();
    cluster[0].wait_for_log("listening");

    let client = cluster[0].client();
    let requests = [Request::Status, Request::Member(MemberRequest::List { linearizable: false })];
    for request in requests.clone() {
        let outcome = client.with_timeout(Duration::from_millis(500)).call(request).wait();
        assert!(outcome.is_err(), "{outcome:?}");
    }
    let waiting = requests.map(|request| client.call(request));
    cluster[1].start();
    waiting.into_iter().for_each(|call| assert_eq!(call.wait().unwrap().header.revision, shown));
}

#[test]
fn a_restart_waits_for_the_writes_of_the_killed_process() {
    let mut node = Node::alone(&["--shards=1"]);
    node.client().put("key", "value").wait().unwrap();
    let files = fs::read_dir(node.data_dir().join("store/shards/00")).unwrap().map(|entry| entry.unwrap().path());
    let log = files.filter(|path| path.extension().is_some_and(|it| it == "wal")).filter_map(|it| File::open(it).ok());
    let written = log.into_iter().find(|file| file.try_lock().is_err()).expect("the log's writer holds a lock");
    // It stands for a write in flight, which keeps the dead process's descriptor open.
    written.lock_shared().unwrap();
    node.kill();

    node.start();
    node.wait_for_log("waiting for a write of an earlier process");
    assert!(!node.log().contains("starting"));
    drop(written);
    assert!(node.client().get("key").wait().unwrap().is_some());
}
