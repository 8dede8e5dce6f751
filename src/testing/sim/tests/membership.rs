use super::story::{found, millis, seconds, story};
use crate::api::{Error, MemberRequest, Request};
use crate::engine::node::{Call, Halt};
use crate::engine::types::{ShardId, ShardSet};
use crate::testing::sim::cluster::peer_urls;
use crate::testing::sim::requests::put;
use crate::testing::sim::{Cluster, Crash, Cut};

fn remove(cluster: &Cluster, place: usize) -> MemberRequest {
    MemberRequest::Remove { id: cluster.member(place) }
}

#[test]
fn roles_survive_an_update_a_snapshot_and_a_restart_of_all() {
    story(3, |cluster| {
        let [_, follower, _] = cluster.roles();
        let promoted = cluster.join(3, true);
        cluster.change_members(MemberRequest::Promote { id: cluster.member(promoted) });
        let learner = cluster.join(4, true);
        cluster.force_snapshot(follower, |cluster| {
            cluster.change_members(MemberRequest::Update { id: cluster.member(learner), peer_urls: peer_urls(9) });
        });
        cluster.cut_power_and_restart_all();
        cluster.settle();
        for place in cluster.places() {
            assert_eq!(cluster.node(place).expect("it runs").status().is_learner, place == learner);
        }

        // Every group has four voters: three of them are a quorum, and two with the learner are not.
        cluster.move_primary(promoted);
        cluster.crash(0, Crash::Kill);
        cluster.write(cluster.put_in_every_shard("k", "three voters"));
        cluster.crash(1, Crash::Kill);
        for write in [0, 1, 2, 3].map(|shard| cluster.begin(promoted, put(cluster.key(shard, "k"), "two voters"))) {
            assert!(cluster.wait(write).is_err());
        }
    });
}

#[test]
fn safe_changes_succeed_and_one_that_would_lose_the_quorum_is_refused() {
    story(1, |cluster| {
        for address in 1..3 {
            let place = cluster.join(address, true);
            cluster.change_members(MemberRequest::Promote { id: cluster.member(place) });
        }
        cluster.crash(2, Crash::Kill);
        cluster.run_for(seconds(1));
        cluster.join(3, true);
        let primary = cluster.wait_for_primary();
        let refusal = cluster.call(primary, Request::Member(remove(cluster, 1 - primary)));
        assert!(refusal.is_err_and(|error| !error.is_outcome_unknown()));
        cluster.change_members(remove(cluster, 2));
        cluster.write(put("k", "x"));
    });
}

#[test]
fn a_primary_removed_under_writes_steps_down_and_exits() {
    story(3, |cluster| {
        let [primary, follower, _] = cluster.roles();
        let removal = cluster.submit(follower, Call::internal(Request::Member(remove(cluster, primary))));
        for round in 0..40 {
            cluster.begin(round % 3, put("k", round.to_string()));
            cluster.run_for(millis(1));
        }
        cluster.wait(removal).expect("the removal is acknowledged");
        cluster.wait_for_successor(primary);
        cluster.write(cluster.put_in_every_shard("k", "after"));
        cluster.run_to(|cluster| matches!(cluster.halt(primary), Some(Halt::Removed)));
    });
}

#[test]
fn a_removal_is_acknowledged_and_its_member_leaves_only_once_every_group_has_committed_it() {
    story(3, |cluster| {
        let [primary, staying, leaving] = cluster.roles();
        cluster.stall_disk(staying, ShardSet::only(ShardId(3)), seconds(1));
        let removal = cluster.submit(primary, Call::internal(Request::Member(remove(cluster, leaving))));
        cluster.run_for(millis(900));
        assert_eq!(cluster.history().meta().members.departing().count(), 1);
        assert!(cluster.take_answer(removal).is_none() && cluster.node(leaving).is_some());
        cluster.wait(removal).expect("the last group commits it");
    });
}

#[test]
fn a_removal_cannot_commit_without_a_quorum_and_loses_no_write() {
    story(5, |cluster| {
        let [primary, isolated, second, third, fourth] = cluster.roles();
        cluster.isolate(isolated);
        cluster.write(put("k", "acknowledged"));
        [isolated, second, third].into_iter().for_each(|place| cluster.crash(place, Crash::PowerLoss));
        assert!(cluster.call(primary, Request::Member(remove(cluster, fourth))).is_err());
        assert_eq!(cluster.history().meta().members.iter().count(), 5);
        cluster.heal();
        cluster.insist_on_write(&[]);
        assert_eq!(cluster.read(isolated, "k"), found("acknowledged"));
    });
}

#[test]
fn a_learner_at_a_removed_members_address_catches_up_while_that_one_still_runs() {
    story(3, |cluster| {
        let [primary, removed, _] = cluster.roles();
        cluster.network.cut(Cut::between(primary, removed));
        cluster.write(cluster.put_in_every_shard("k", "before"));
        cluster.change_members(remove(cluster, removed));
        let learner = cluster.join(removed, true);
        let term = cluster.ask(&Request::Kv(put("k", "during"))).expect("it succeeds").header.term;
        cluster.run_for(seconds(3));
        assert_eq!(cluster.exposed(learner), Some(cluster.history().position()));
        assert_eq!(cluster.ask(&Request::Kv(put("k", "after"))).map(|reply| reply.header.term), Ok(term));
    });
}

#[test]
fn a_cut_between_the_primary_and_one_follower_causes_no_election() {
    story(3, |cluster| {
        let [primary, follower, _] = cluster.roles();
        let term = cluster.node(primary).expect("it runs").header().term;
        cluster.network.cut_both_ways(Cut::between(primary, follower));
        for _ in 0..10 {
            cluster.run_for(seconds(1));
            let reply = cluster.call(primary, Request::Kv(cluster.put_in_every_shard("k", "x")));
            assert_eq!(reply.map(|reply| reply.header.term), Ok(term));
        }
    });
}

#[test]
fn survivors_that_each_hold_the_longer_log_of_a_different_shard_elect_a_primary() {
    story(3, |cluster| {
        let [primary, first, second] = cluster.roles();
        for (shard, lagging) in [(0, first), (1, second)] {
            cluster.network.heal();
            cluster.network.cut(Cut::between(primary, lagging));
            cluster.write(put(cluster.key(shard, "k"), "acknowledged"));
        }
        cluster.crash(primary, Crash::Kill);
        let died = cluster.now();
        let successor = cluster.wait_for_successor(primary);
        assert_eq!(
            [0, 1].map(|shard| cluster.read(successor, cluster.key(shard, "k"))),
            [(); 2].map(|()| found("acknowledged"))
        );
        assert!(cluster.now() - died < millis(100), "the failover took {:?}", cluster.now() - died);
    });
}

#[test]
fn a_rolling_restart_leaves_no_write_in_doubt() {
    story(3, |cluster| {
        for place in cluster.places() {
            let mut writes = Vec::new();
            cluster.stop(place);
            while cluster.node(place).is_some() {
                writes.push(cluster.begin((place + 1) % 3, put("k", cluster.now().0.to_string())));
                cluster.run_for(millis(1) / 4);
            }
            for write in writes {
                cluster.wait(write).expect("a write through a running node succeeds");
            }
            cluster.revive(place);
            cluster.settle();
        }
    });
}

#[test]
fn a_member_that_has_just_died_counts_for_no_removal_promotion_or_handover() {
    for crash in [Crash::Kill, Crash::PowerLoss] {
        story(3, |cluster| {
            let [primary, dying, other] = cluster.roles();
            let learner = cluster.join(3, true);
            for (dead, request, refusal) in [
                (dying, Request::Member(MemberRequest::Remove { id: cluster.member(other) }), Error::Unhealthy),
                (dying, Request::Member(MemberRequest::Remove { id: cluster.member(primary) }), Error::Unhealthy),
                (dying, Request::MovePrimary { target: cluster.member(dying) }, Error::Unhealthy),
                (
                    learner,
                    Request::Member(MemberRequest::Promote { id: cluster.member(learner) }),
                    Error::LearnerNotReady,
                ),
            ] {
                cluster.settle();
                cluster.run_for(millis(300));
                cluster.crash(dead, crash);
                assert_eq!(cluster.call(primary, request), Err(refusal));
                assert_eq!(cluster.primary(), Some(primary));
                cluster.write(put("k", "v"));
                cluster.revive(dead);
            }
        });
    }
}
