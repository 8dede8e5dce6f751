//! A member that has lost its data comes back by itself, and never as its former self.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::Duration;

use flotilla::api::MemberRequest;
use flotilla::client::Wait;
use tempfile::TempDir;

use crate::support::snapshot::succeeds;
use crate::support::{Cluster, Load, Node, eventually, scratch, wait_until};

const SET_ASIDE: &str = "flotilla_stores_set_aside";

fn wipe(node: &mut Node) {
    node.kill();
    fs::remove_dir_all(node.data_dir()).unwrap();
}

/// Stops the node, and copies its data directory.
fn copy_disk(node: &mut Node) -> TempDir {
    let copy = scratch();
    node.kill();
    succeeds(Command::new("cp").arg("-a").args([&node.data_dir(), &copy.path().join("data")]));
    copy
}

fn put_disk_back(node: &Node, copy: &TempDir) {
    fs::remove_dir_all(node.data_dir()).unwrap();
    fs::rename(copy.path().join("data"), node.data_dir()).unwrap();
}

fn value_at(node: &Node) -> Vec<u8> {
    eventually("it serves", || node.client().get("key").wait()).unwrap().value().to_vec()
}

fn wait_until_rebuilt(node: &mut Node) {
    node.wait_until_serving();
    wait_until("it has its vote", || node.metric("flotilla_member_has_vote") == 1.0);
}

#[test]
fn under_load_each_member_in_turn_is_wiped_and_then_damaged_and_no_write_is_lost() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster.client_config());
    let files = [None, None, None, Some("shards/01/manifest"), Some("identity"), Some("peers")];
    for (round, file) in files.into_iter().enumerate() {
        let node = &mut cluster[round % 3];
        let former = node.id();
        let Some(file) = file else {
            wipe(node);
            node.start();
            wait_until_rebuilt(node);
            assert_ne!(node.id(), former);
            load.wait_for_progress();
            continue;
        };
        node.kill();
        let mut damaged = fs::read(node.data_dir().join("store").join(file)).unwrap();
        damaged[30] ^= 1;
        fs::write(node.data_dir().join("store").join(file), &damaged).unwrap();
        node.start();
        wait_until_rebuilt(node);
        assert_ne!(node.id(), former);
        assert!(fs::read(node.data_dir().join("store.aside-1").join(file)).unwrap() == damaged);
        wait_until("the alert is raised", || node.metric(SET_ASIDE) == 1.0);
        load.wait_for_progress();
    }
    fs::remove_dir_all(cluster[0].data_dir().join("store.aside-1")).unwrap();
    wait_until("the alert is cleared", || cluster[0].metric(SET_ASIDE) == 0.0);
    load.finish_and_check(&cluster);
}

#[test]
fn a_wiped_member_waits_and_changes_nothing_until_the_others_have_a_quorum_without_it() {
    let mut cluster = Cluster::start(3, &[]);
    cluster[2].kill();
    let revision = cluster.client().put("key", "on two disks").wait().unwrap();
    wipe(&mut cluster[0]);
    cluster[1].kill();

    // With the wiped member's vote, the one that missed the write would be elected.
    cluster[2].start();
    cluster[2].wait_for_log("listening");
    cluster[0].start();
    cluster[0].wait_for_log("need a quorum without this one");
    assert!(cluster[2].client().with_timeout(Duration::from_secs(1)).get("key").wait().is_err());
    assert_eq!(fs::read_dir(cluster[0].data_dir()).unwrap().count(), 0);

    cluster.start_all();
    assert_eq!(cluster[0].client().get("key").wait().unwrap().unwrap().mod_revision(), revision);
}

#[test]
fn a_member_that_was_wiped_while_its_peers_were_down_gives_way_to_them_whatever_id_it_had() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.client().put("key", "kept").wait().unwrap();
    // The second time, the id that its flags give it belongs to a member that is gone.
    for _ in 0..2 {
        wipe(&mut cluster[0]);
        [1, 2].into_iter().for_each(|index| cluster[index].kill());
        cluster[0].start();
        cluster[0].wait_for_log("listening");
        cluster.start_all();
        wait_until_rebuilt(&mut cluster[0]);
        assert_eq!(cluster[0].client().get("key").wait().unwrap().unwrap().value(), b"kept");
    }
}

#[test]
fn two_wiped_members_found_another_cluster_and_stop_when_they_meet_the_third() {
    let mut cluster = Cluster::start(3, &[]);
    let cluster_id = |node: &Node| eventually("it serves", || node.client().status().wait()).header.cluster;
    let old_id = cluster_id(&cluster[2]);
    cluster[2].kill();
    [0, 1].into_iter().for_each(|index| wipe(&mut cluster[index]));
    [0, 1].into_iter().for_each(|index| cluster[index].start());
    assert_ne!(cluster_id(&cluster[0]), old_id);

    cluster[2].start();
    for node in &cluster.nodes[..2] {
        node.wait_for_log("serves nothing until it has been rebuilt");
        node.wait_for_log("need a quorum without this one");
        assert!(node.data_dir().join("store/rebuild").exists());
    }
}

#[test]
fn a_wiped_founder_whose_flags_name_no_peer_gives_way_to_the_cluster_that_grew_from_it() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.client().put("key", "kept").wait().unwrap();
    for (index, name) in [(1, "second"), (2, "third")] {
        cluster.add(name, false);
        wait_until_rebuilt(&mut cluster[index]);
    }
    let former = cluster[0].id();
    wipe(&mut cluster[0]);
    cluster[0].start();

    cluster[0].wait_for_log("set the former store aside");
    let kept = eventually("it serves", || cluster[0].client().get("key").wait());
    assert_eq!(kept.unwrap().value(), b"kept");
    assert_ne!(cluster[0].id(), former);
}

#[test]
fn two_wiped_members_stop_when_a_member_that_their_flags_do_not_name_calls() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.add("later", false);
    wait_until_rebuilt(&mut cluster[3]);
    cluster[2].kill();
    drop(cluster.remove(2));
    cluster[2].kill();
    [0, 1].into_iter().for_each(|index| wipe(&mut cluster[index]));
    [0, 1].into_iter().for_each(|index| cluster[index].start());
    [0, 1].into_iter().for_each(|index| cluster[index].wait_until_serving());

    cluster[2].start();
    cluster.nodes[..2].iter().for_each(|node| node.wait_for_log("is of an earlier cluster that lists it"));
}

#[test]
fn adding_a_node_that_has_a_disk_of_an_earlier_cluster_stops_nobody() {
    let mut cluster = Cluster::start(3, &[]);
    let mut stale = cluster.nodes.pop().unwrap();
    stale.kill();
    let founders = format!("--initial-cluster=n0={},n1={}", cluster[0].peer_url(), cluster[1].peer_url());
    for node in &mut cluster.nodes {
        wipe(node);
        node.flags.push(founders.clone());
    }
    cluster.start_all();
    let add = MemberRequest::Add { peer_urls: vec![stale.peer_url()], is_learner: false };
    eventually("the member is added", || cluster.client().execute(add.clone()).wait());

    stale.start();
    for node in &cluster.nodes {
        let is_refusal = |line: &str| line.contains("can't connect") && line.contains("of different clusters");
        wait_until("it has dialed the stale node", || node.log().lines().any(is_refusal));
    }
    cluster.client().put("key", "new").wait().unwrap();
    for node in &mut cluster.nodes {
        node.stop();
        assert!(!node.data_dir().join("store/rebuild").exists());
    }
}

#[test]
fn a_disk_of_an_earlier_cluster_with_the_same_ids_condemns_only_its_own_member() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.client().put("key", "old").wait().unwrap();
    cluster.nodes.iter().for_each(|node| assert_eq!(value_at(node), b"old"));
    let stale = copy_disk(&mut cluster[2]);
    fs::remove_dir_all(cluster[2].data_dir()).unwrap();
    [0, 1].into_iter().for_each(|index| wipe(&mut cluster[index]));
    cluster.start_all();
    cluster.client().put("key", "new").wait().unwrap();
    let has_met_all = |node: &Node| node.metric("etcd_network_active_peers") == 2.0;
    wait_until("all have met", || cluster.nodes.iter().all(has_met_all));
    let ids = [0, 1].map(|index| cluster[index].id());

    cluster[2].kill();
    put_disk_back(&cluster[2], &stale);
    cluster[2].start();
    wait_until_rebuilt(&mut cluster[2]);
    assert_eq!(value_at(&cluster[2]), b"new");
    assert!(cluster[2].data_dir().join("store.aside-1").exists());
    assert_eq!([0, 1].map(|index| cluster[index].id()), ids);
}

#[test]
fn a_rolled_back_member_is_found_out_by_a_peer_that_has_restarted_since() {
    let mut cluster = Cluster::start(3, &[]);
    let former = cluster[2].id();
    let copy = copy_disk(&mut cluster[2]);
    cluster.start_all();
    let client = cluster.client();
    for _ in 0..20 {
        client.put("key", "after the copy").wait().unwrap();
    }
    let committed: u64 = client.status().wait().unwrap().shards.iter().map(|shard| shard.commit_index).sum();
    wait_until("a peer has seen it keep those writes", || {
        let book = fs::read_to_string(cluster[0].data_dir().join("store/peers")).unwrap();
        let pages: serde_json::Value = serde_json::from_str(book.split_once('\n').unwrap().1).unwrap();
        pages[former.0.to_string()]["kept_entries"].as_u64() >= Some(committed)
    });
    cluster.nodes.iter_mut().for_each(Node::kill);
    put_disk_back(&cluster[2], &copy);

    [0, 2].into_iter().for_each(|index| cluster[index].start());
    cluster[2].wait_for_log("its data was put back to an older copy");
    cluster[2].wait_for_log("need a quorum without this one");
    cluster.start_all();
    assert_ne!(cluster[2].id(), former);
    assert_eq!(value_at(&cluster[2]), b"after the copy");
}

#[test]
fn a_member_with_a_wal_directory_outlives_the_loss_of_either_volume() {
    let (mut cluster, volume) = (Cluster::plan(3, "http", &[]), scratch());
    cluster[0].flags.push(format!("--wal-dir={}", volume.path().display()));
    cluster.start_all();
    cluster.client().put("key", "kept").wait().unwrap();
    let (node, store) = (&mut cluster[0], volume.path().join("flotilla-store"));
    let former = node.id();

    wipe(node);
    cluster[1].kill();
    cluster[0].start();
    cluster[0].wait_for_log("need a quorum without this one");
    assert!(store.exists() && !store.join("rebuild").exists());
    assert_eq!([volume.path(), &cluster[0].data_dir()].map(|it| fs::read_dir(it).unwrap().count()), [1, 0]);

    cluster[1].start();
    let node = &mut cluster[0];
    wait_until_rebuilt(node);
    assert!(node.id() != former && store.with_extension("aside-1").exists());
    assert_eq!(value_at(node), b"kept");

    let former = node.id();
    node.kill();
    fs::remove_dir_all(&store).unwrap();
    node.start();
    wait_until_rebuilt(node);
    assert_ne!(node.id(), former);
    assert_eq!(value_at(node), b"kept");
    assert_eq!(node.data_dir().join("store").canonicalize().unwrap(), store.canonicalize().unwrap());
}

#[test]
fn members_whose_data_directories_are_all_emptied_found_nothing_and_can_be_linked_to_their_stores_again() {
    let (mut cluster, volumes) = (Cluster::plan(3, "http", &[]), [(); 3].map(|()| scratch()));
    for (node, volume) in cluster.nodes.iter_mut().zip(&volumes) {
        node.flags.push(format!("--wal-dir={}", volume.path().display()));
    }
    cluster.start_all();
    cluster.client().put("key", "kept").wait().unwrap();
    cluster.nodes.iter_mut().for_each(wipe);
    cluster.nodes.iter_mut().for_each(Node::start);
    for (node, volume) in cluster.nodes.iter_mut().zip(&volumes) {
        node.wait_for_log("need a quorum without this one");
        node.kill();
        symlink(volume.path().join("flotilla-store"), node.data_dir().join("store")).unwrap();
    }
    cluster.start_all();
    assert_eq!(value_at(&cluster[0]), b"kept");
}

#[test]
fn nothing_is_founded_beside_a_store_that_was_set_aside() {
    let mut node = Node::new("alone", &[]);
    fs::create_dir_all(node.data_dir().join("store.aside-1")).unwrap();
    node.start();
    node.expect_failure(&["no empty cluster is founded"]);
}

#[test]
fn neither_a_removed_member_nor_a_node_at_another_address_takes_a_place() {
    let mut cluster = Cluster::start(3, &[]);
    cluster[2].kill();
    let mut removed = cluster.remove(2);
    fs::remove_dir_all(removed.data_dir()).unwrap();
    removed.start();

    let mut double = Node::new("n1", &[]);
    double.flags = cluster[1].flags.clone();
    double.start();
    double.wait_for_log("doesn't reach the node that asks");
    removed.expect_failure(&["flotilla member add n2"]);
    let members = cluster.client().members().wait().unwrap();
    assert!(members.len() == 2 && members.iter().any(|member| member.id == cluster[1].id()));
}

#[test]
fn a_leftover_force_flag_neither_stops_a_repair_nor_is_armed_by_it() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.client().put("key", "kept").wait().unwrap();
    let node = &mut cluster[2];
    let former = node.id();
    node.kill();
    node.flags.push("--force-new-cluster".into());
    node.start();
    node.expect_failure(&["would split the cluster"]);
    fs::write(node.data_dir().join("store/rebuild"), "it was contradicted").unwrap();
    node.start();
    wait_until_rebuilt(node);
    assert_ne!(node.id(), former);
    assert_eq!(value_at(node), b"kept");

    // As a crash leaves it, between setting the store aside and making the next.
    node.kill();
    fs::rename(node.data_dir().join("store"), node.data_dir().join("store.aside-2")).unwrap();
    node.start();
    wait_until_rebuilt(node);

    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster[2].start();
    cluster[2].wait_for_log("--force-new-cluster is ignored");
}

#[test]
fn a_wiped_lone_founder_gives_way_though_it_has_met_its_former_peers() {
    let mut cluster = Cluster::start(1, &[]);
    for (index, name) in [(1, "second"), (2, "third")] {
        cluster.add(name, false);
        wait_until_rebuilt(&mut cluster[index]);
    }
    cluster.nodes.iter_mut().for_each(Node::kill);
    let path = cluster[0].data_dir().join("store/peers");
    let book = fs::read(&path).unwrap();
    fs::remove_dir_all(cluster[0].data_dir()).unwrap();
    cluster[0].start();
    cluster[0].wait_until_serving();
    cluster[0].kill();
    // As if they had called before it had an identity.
    fs::write(&path, book).unwrap();

    cluster.nodes.iter_mut().for_each(Node::start);
    cluster[0].wait_for_log("is of an earlier cluster that lists it");
}

#[test]
fn a_cluster_that_has_shrunk_to_one_does_not_give_way_to_an_old_disk() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.client().put("key", "old").wait().unwrap();
    assert_eq!(value_at(&cluster[2]), b"old");
    // A later write states a frontier in its log, so it knows its cluster after a restart.
    cluster.client().put("key", "older").wait().unwrap();
    assert_eq!(value_at(&cluster[2]), b"older");
    let stale = copy_disk(&mut cluster[2]);
    fs::remove_dir_all(cluster[2].data_dir()).unwrap();
    [0, 1].into_iter().for_each(|index| wipe(&mut cluster[index]));
    cluster.start_all();
    cluster.client().put("key", "new").wait().unwrap();
    wait_until("it has met both", || cluster[0].metric("etcd_network_active_peers") == 2.0);
    cluster[2].kill();
    let (mut third, _second) = (cluster.remove(2), cluster.remove(1));

    put_disk_back(&third, &stale);
    third.start();
    third.wait_for_log("has been removed from the cluster");
    assert_eq!(value_at(&cluster[0]), b"new");
    assert!(!cluster[0].data_dir().join("store/rebuild").exists());
}

#[test]
fn what_a_member_logs_in_a_forced_cluster_is_not_held_against_its_former_disk() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.client().put("key", "kept").wait().unwrap();
    wait_until("it has met both", || cluster[0].metric("etcd_network_active_peers") == 2.0);
    let former = cluster[2].id();
    let copy = copy_disk(&mut cluster[2]);
    cluster[1].kill();
    cluster[2].flags.push("--force-new-cluster".into());
    cluster[2].start();
    cluster[2].wait_until_serving();
    let client = cluster[2].client();
    for _ in 0..200 {
        client.put("key", "forced").wait().unwrap();
    }
    // The first member looks every 5 s, and nothing shows that it has.
    std::thread::sleep(Duration::from_secs(7));

    cluster[2].kill();
    cluster[2].flags.pop();
    put_disk_back(&cluster[2], &copy);
    cluster[2].start();
    cluster[2].wait_for_log("listening");
    cluster.start_all();
    assert_eq!((value_at(&cluster[2]), cluster[2].id()), (b"kept".to_vec(), former));
}
