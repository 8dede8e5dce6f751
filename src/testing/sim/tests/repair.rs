use super::story::{found, millis, seconds, story, story_of};
use crate::engine::meta::Format;
use crate::engine::node::{Halt, Obstacle, Unsound};
use crate::testing::sim::requests::put;
use crate::testing::sim::{Cluster, Crash, Setup};

/// Has the lost machine ask until it is replaced. Returns its successor, not yet started.
fn replace(cluster: &mut Cluster, lost: usize) -> usize {
    for _ in 0..500 {
        if let Some(successor) = cluster.successor_of(lost) {
            return successor;
        }
        _ = cluster.ask_to_replace(lost);
        cluster.run_for(millis(20));
    }
    panic!("it was never replaced: {:?}", cluster.ask_to_replace(lost));
}

fn has_vote(cluster: &mut Cluster, place: usize) -> bool {
    let primary = cluster.wait_for_primary();
    cluster.node(primary).expect("it runs").has_vote(cluster.member(place))
}

#[test]
fn each_member_in_turn_is_rebuilt_and_votes_only_once_it_has_caught_up() {
    story(3, |cluster| {
        cluster.write(put("k", "kept"));
        for lost in 0..3 {
            cluster.wipe(lost);
            let successor = replace(cluster, lost);
            cluster.run_for(seconds(1));
            assert!(!has_vote(cluster, lost) && !has_vote(cluster, successor));
            cluster.revive(successor);
            cluster.run_to(|cluster| has_vote(cluster, successor));
            cluster.settle();
            assert_eq!(cluster.read(successor, "k"), found("kept"));
        }
    });
}

#[test]
fn of_two_lost_members_the_second_waits_until_the_first_votes_again() {
    story(5, |cluster| {
        cluster.wipe(0);
        cluster.damage(1);
        let first = replace(cluster, 0);
        cluster.run_for(seconds(1));
        assert_eq!(cluster.ask_to_replace(1), Err(Obstacle::OtherCatchingUp(cluster.member(first))));
        cluster.revive(first);
        replace(cluster, 1);
    });
}

#[test]
fn nothing_changes_while_the_others_have_no_quorum_without_the_lost_member() {
    story(3, |cluster| {
        let [primary, lost, absent] = cluster.roles();
        cluster.crash(absent, Crash::PowerLoss);
        cluster.write(put("k", "on two disks"));
        cluster.run_for(seconds(1));
        let members = cluster.history().meta().members.clone();
        cluster.wipe(lost);
        assert_eq!(cluster.ask_to_replace(lost), Err(Obstacle::NoQuorum));

        // The one that missed the write must not be helped to lead.
        cluster.crash(primary, Crash::PowerLoss);
        cluster.revive(absent);
        cluster.run_for(seconds(3));
        assert_eq!(cluster.ask_to_replace(lost), Err(Obstacle::NotPrimary));
        assert_eq!(cluster.history().meta().members, members);

        cluster.revive(primary);
        replace(cluster, lost);
        assert_eq!(cluster.read(absent, "k"), found("on two disks"));
    });
}

#[test]
fn a_cluster_that_has_lost_a_majority_stops_and_does_not_guess() {
    let mut cluster = Cluster::new(Setup::new(0));
    cluster.settle();
    let [survivor, wiped, damaged] = cluster.roles();
    cluster.write(put("k", "x"));
    let position = cluster.history().position();
    cluster.wipe(wiped);
    cluster.damage(damaged);
    for _ in 0..100 {
        assert!(cluster.members_down().is_empty());
        cluster.run_for(millis(50));
    }
    assert_eq!((cluster.primary(), cluster.history().position()), (None, position));
    assert!(cluster.read(survivor, "k").is_err());
}

/// Returns a follower that runs on a copy of its disk from before a write that it acknowledged.
fn roll_back_a_follower(cluster: &mut Cluster) -> usize {
    let [_, follower, _] = cluster.roles();
    let old_copy = cluster.disk(follower).clone();
    cluster.write(cluster.put_in_every_shard("k", "after the copy"));
    cluster.run_for(millis(100));
    cluster.roll_back(follower, old_copy);
    cluster.revive(follower);
    follower
}

#[test]
fn a_follower_whose_disk_was_rolled_back_is_rebuilt() {
    story(3, |cluster| {
        let follower = roll_back_a_follower(cluster);
        cluster.run_to(|cluster| cluster.is_lost(follower));
        assert_eq!(cluster.halt(follower), Some(&Halt::Unsound(Unsound::RolledBack)));
        let successor = replace(cluster, follower);
        cluster.revive(successor);
        cluster.settle();
        assert_eq!(cluster.read(successor, cluster.key(2, "k")), found("after the copy"));
    });
}

#[test]
fn in_format_1_a_follower_whose_disk_was_rolled_back_catches_up() {
    story_of(
        |seed| Setup { format: Format::V1, ..Setup::new(seed) },
        |cluster| {
            let follower = roll_back_a_follower(cluster);
            cluster.settle();
            assert_eq!(cluster.read(follower, cluster.key(2, "k")), found("after the copy"));
        },
    );
}
