use super::story::{found, millis, seconds, story};
use crate::api::{Error, LeaseId, LeaseRequest, Outcome, Request, Response};
use crate::engine::node::Call;
use crate::engine::types::ShardSet;
use crate::testing::sim::requests::put_leased;
use crate::testing::sim::{Cluster, Crash};

fn keep_alive(id: LeaseId) -> Request {
    Request::Lease(LeaseRequest::KeepAlive { id })
}

fn renewed_for(outcome: Outcome) -> Result<i64, Error> {
    outcome.map(|reply| match reply.response {
        Response::Lease(info) => info.ttl_seconds,
        other => panic!("not a lease: {other:?}"),
    })
}

fn renew_through_a_failover(fault: impl Fn(&mut Cluster, usize)) {
    story(3, |cluster| {
        let ([primary, follower, _], lease) = (cluster.roles(), cluster.grant(3));
        cluster.write(put_leased("k", "held", lease));
        fault(cluster, primary);
        for _ in 0..30 {
            cluster.submit(follower, Call::internal(keep_alive(lease)));
            cluster.run_for(millis(250));
        }
        assert_eq!(cluster.read(primary, "k"), found("held"));
    });
}

#[test]
fn a_primary_paused_past_the_ttl_expires_no_lease_that_its_successor_renews() {
    renew_through_a_failover(|cluster, primary| cluster.pause(primary, seconds(5)));
}

#[test]
fn a_primary_whose_disk_stalls_past_the_ttl_expires_no_lease_that_is_being_renewed() {
    renew_through_a_failover(|cluster, primary| cluster.stall_disk(primary, ShardSet::all(4), seconds(5)));
}

#[test]
fn an_unrenewed_12_second_lease_ends_within_16_although_the_primary_is_killed_twice() {
    story(3, |cluster| {
        let granted = cluster.now();
        let lease = cluster.grant(12);
        for crash in [Crash::Kill, Crash::PowerLoss] {
            cluster.run_for(seconds(4));
            let primary = cluster.wait_for_primary();
            cluster.crash(primary, crash);
            cluster.wait_for_successor(primary);
            cluster.revive(primary);
        }
        cluster.run_to(|cluster| !cluster.holds_lease(lease));
        let lived = cluster.now() - granted;
        assert!((seconds(12)..seconds(16)).contains(&lived), "{lived:?}");
    });
}

#[test]
fn a_renewal_that_races_expiry_either_fails_or_holds_for_the_whole_ttl() {
    story(3, |cluster| {
        let ([primary, ..], expiry) = (cluster.roles::<3>(), cluster.now() + seconds(2));
        let leases: Vec<_> = (0..40).map(|_| cluster.grant(2)).collect();
        cluster.run_until(expiry);
        let mut renew = |&lease| {
            cluster.run_for(millis(3));
            cluster.submit(primary, Call::internal(keep_alive(lease)))
        };
        let tickets: Vec<_> = leases.iter().rev().map(&mut renew).collect();
        let ttls: Vec<_> = tickets.into_iter().map(|ticket| renewed_for(cluster.wait(ticket))).collect();
        assert!(ttls.contains(&Ok(2)) && ttls.contains(&Ok(0)), "there was no race: {ttls:?}");
    });
}

#[test]
fn a_renewal_begun_after_a_revoke_fails_on_every_node() {
    story(3, |cluster| {
        let lease = cluster.grant(60);
        cluster.ask(&Request::Lease(LeaseRequest::Revoke { id: lease })).expect("the lease exists");
        for place in cluster.places() {
            assert_eq!(renewed_for(cluster.call(place, keep_alive(lease))), Ok(0));
        }
    });
}

#[test]
fn an_expiry_that_finds_no_quorum_is_made_again_and_deletes_all_keys_in_one_revision() {
    story(3, |cluster| {
        let ([_, first, second], lease) = (cluster.roles(), cluster.grant(2));
        (0..4).for_each(|shard| _ = cluster.write(put_leased(cluster.key(shard, "k"), "x", lease)));
        let before = cluster.history().revision();
        cluster.run_for(millis(1900));
        [first, second].into_iter().for_each(|follower| cluster.pause(follower, seconds(8)));
        cluster.run_for(seconds(7));
        assert!(cluster.holds_lease(lease));
        cluster.run_to(|cluster| !cluster.holds_lease(lease));
        assert_eq!(cluster.history().events(before.next(), before.next()).len(), 4);
    });
}

#[test]
fn the_first_lease_in_a_long_while_ends_on_time_although_its_primary_dies_at_once() {
    story(3, |cluster| {
        let [primary, ..] = cluster.roles::<3>();
        cluster.run_for(seconds(10));
        let (granted, lease) = (cluster.now(), cluster.grant(2));
        cluster.crash(primary, Crash::PowerLoss);
        cluster.run_to(|cluster| !cluster.holds_lease(lease));
        assert!(cluster.now() - granted < seconds(4), "{:?}", cluster.now() - granted);
    });
}
