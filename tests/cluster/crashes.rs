//! Nodes that die, freeze and are stopped under load lose nothing that they acknowledged.

use rustix::process::Signal;

use crate::support::{Cluster, Load, Node};

#[test]
fn nothing_is_lost_to_kill_9_of_the_primary_a_follower_or_all_three() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster.client_config());
    for victim in [Cluster::primary, Cluster::follower, Cluster::primary] {
        let victim = victim(&cluster);
        cluster[victim].kill();
        load.wait_for_progress();
        cluster.start_all();
        load.wait_for_progress();
    }
    for _ in 0..2 {
        cluster.nodes.iter().for_each(|node| node.signal(Signal::KILL));
        cluster.nodes.iter_mut().for_each(Node::kill);
        cluster.start_all();
        load.wait_for_progress();
    }
    load.finish_and_check(&cluster);
}

#[test]
fn a_single_node_comes_back_from_kill_9_and_from_sigterm() {
    let mut cluster = Cluster::start(1, &[]);
    let load = Load::start(&cluster.client_config());
    for end in [Node::kill, Node::stop, Node::kill] {
        end(&mut cluster[0]);
        cluster.start_all();
        load.wait_for_progress();
    }
    load.finish_and_check(&cluster);
}

#[test]
fn a_frozen_primary_is_replaced_and_catches_up_when_it_thaws() {
    let cluster = Cluster::start(3, &["--election-timeout=2000"]);
    let load = Load::start(&cluster.client_config());
    let primary = cluster.primary();
    cluster[primary].signal(Signal::STOP);
    load.wait_for_progress();
    cluster[primary].signal(Signal::CONT);
    load.wait_for_progress();
    load.finish_and_check(&cluster);
}

#[test]
fn sigterm_hands_the_primary_over() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster.client_config());
    for _ in 0..3 {
        let primary = cluster.primary();
        cluster[primary].stop();
        let log = cluster[primary].log();
        assert!(log.split_once("stopping").unwrap().1.contains("an epoch has begun"), "it left before it had an heir");
        load.wait_for_progress();
        cluster.start_all();
    }
    load.finish_and_check(&cluster);
}
