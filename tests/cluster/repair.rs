//! A member that has lost its data comes back by itself, and never as its former self.

use std::fs;
use std::time::Duration;

use flotilla::client::Wait;

use crate::support::{Cluster, Load, Node, eventually, wait_until};

const SET_ASIDE: &str = "flotilla_stores_set_aside";

fn wipe(node: &mut Node) {
    node.kill();
    fs::remove_dir_all(node.data_dir()).unwrap();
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
