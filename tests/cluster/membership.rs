//! Members come and go, and one that has lost its data is kept out.

use std::fs;

use flotilla::api::MemberRequest;
use flotilla::client::Wait;

use crate::support::{Cluster, Load, Node, eventually};

#[test]
fn a_cluster_grows_to_three_replaces_a_member_and_shrinks_to_one_under_load() {
    let mut cluster = Cluster::start(1, &[]);
    let load = Load::start(&cluster.client_config());
    let learner = cluster.add("learner", true);
    let client = cluster.client();
    eventually("the learner is promoted", || {
        let promoted = client.execute(MemberRequest::Promote { id: learner.id }).wait();
        client.members().wait().unwrap().iter().all(|member| !member.is_learner).then_some(()).ok_or(promoted.err())
    });
    cluster.add("voter", false);
    load.wait_for_progress();

    cluster[1].kill();
    cluster.remove(1);
    cluster.add("replacement", false);
    load.wait_for_progress();

    // The load knows only the founder's address, so that one stays. It is the first to be the primary.
    let target = cluster[2].id();
    eventually("the primary has moved", || {
        cluster[cluster.primary()].client().call(flotilla::api::Request::MovePrimary { target }).wait()
    });
    for index in [2, 1] {
        let mut removed = cluster.remove(index);
        assert!(removed.wait_for_exit().success());
        removed.wait_for_log("has been removed");
        load.wait_for_progress();
    }
    assert_eq!(cluster.client().members().wait().unwrap().len(), 1);
    load.finish_and_check(&cluster);
}

#[test]
fn a_cluster_outlives_its_founder() {
    let mut cluster = Cluster::start(1, &[]);
    let revision = cluster.client().put("key", "value").wait().unwrap();
    cluster.add("heir", false);
    assert!(cluster.remove(0).wait_for_exit().success());
    cluster[0].kill();
    cluster.start_all();
    assert_eq!(cluster.client().get("key").wait().unwrap().unwrap().mod_revision(), revision);
}

#[test]
fn a_member_that_was_removed_while_down_exits_when_it_returns() {
    let mut cluster = Cluster::start(3, &[]);
    cluster[2].kill();
    let mut removed = cluster.remove(2);
    removed.start();
    assert!(removed.wait_for_exit().success());
    removed.wait_for_log("has been removed");
}

#[test]
fn founders_that_disagree_say_so_and_elect_nobody() {
    for (flag, complaint) in
        [("--shards=3", "disagree on the shard count"), ("--initial-cluster-token=b", "different clusters")]
    {
        let mut cluster = Cluster::plan(2, "http", &[]);
        cluster[1].flags.push(flag.into());
        cluster.nodes.iter_mut().for_each(Node::start);
        for node in &cluster.nodes {
            node.wait_for_log(complaint);
            assert_eq!(node.metric("etcd_server_has_leader"), 0.0);
        }
    }
}

#[test]
fn a_node_that_was_never_added_is_told_how_to_join() {
    let member = Node::alone(&[]);
    let mut stranger = Node::new("stranger", &["--initial-cluster-state=existing"]);
    stranger.flags.push(format!("--initial-cluster=alone={},stranger={}", member.peer_url(), stranger.peer_url()));
    stranger.start();
    stranger.expect_failure(&["flotilla member add stranger"]);
    assert_eq!(fs::read_dir(stranger.data_dir()).unwrap().count(), 0);
}
