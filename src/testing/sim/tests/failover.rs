//! How soon writes resume, in virtual time at the default timeouts.

use std::cell::Cell;
use std::time::Duration;

use super::story::{millis, seconds, story, story_of};
use crate::engine::node::Lane;
use crate::testing::sim::requests::put;
use crate::testing::sim::{Cluster, Crash, Cut, Path, Setup};

/// Strikes a primary that has writes in flight, several times over, and returns the longest wait for the next ack.
fn longest_outage(nodes: usize, strike: impl Fn(&mut Cluster, usize)) -> Duration {
    let longest = Cell::new(Duration::ZERO);
    let setup = |seed| Setup { nodes, tick: millis(5), ..Setup::new(seed) };
    story_of(setup, |cluster| {
        for round in 0..5 {
            let primary = cluster.wait_for_primary();
            for shard in (0..4).cycle().take(6 + round) {
                cluster.begin(primary, put(cluster.key(shard, "k"), cluster.now().0.to_string()));
                cluster.run_for(millis(1) / 8);
            }
            strike(cluster, primary);
            let struck = cluster.now();
            let successor = cluster.wait_for_successor(primary);
            let write = cluster.begin(successor, cluster.put_in_every_shard("k", "resumed"));
            cluster.wait(write).expect("the successor takes writes");
            longest.set(longest.get().max(cluster.now() - struck));
            cluster.restart(primary, Crash::Kill);
            cluster.settle();
        }
    });
    longest.get()
}

#[test]
fn writes_resume_within_100_ms_of_the_primarys_death() {
    for nodes in [3, 5] {
        let outage = longest_outage(nodes, |cluster, primary| cluster.crash(primary, Crash::Kill));
        assert!(outage < millis(100), "{outage:?} with {nodes} nodes");
    }
}

#[test]
fn writes_resume_within_500_ms_when_the_primary_freezes() {
    let outage = longest_outage(3, |cluster, primary| cluster.pause(primary, seconds(10)));
    assert!(outage < millis(500), "{outage:?}");
}

#[test]
fn a_primary_that_stops_fails_no_write_of_a_follower_that_reads_its_answers_late() {
    story(3, |cluster| {
        let [primary, _, late] = cluster.roles();
        let (lane, until) = (Some(Lane::Bulk), cluster.now() + millis(250));
        cluster.network.cut(Cut { lane, until, is_delay: true, ..Cut::between(primary, late) });
        cluster.write(put("k", "which leaves the late one behind"));
        cluster.stop(primary);
        let mut writes = Vec::new();
        for number in 0..100 {
            writes.push(cluster.begin(late, put("k", number.to_string())));
            cluster.run_for(millis(1));
        }
        writes.into_iter().for_each(|write| drop(cluster.wait(write).expect("the write succeeds")));
    });
}

#[test]
fn a_primary_that_is_heard_but_cannot_replicate_resigns() {
    story(3, |cluster| {
        let [primary, first, second] = cluster.roles();
        for to in [first, second] {
            cluster.network.cut(Cut { lane: Some(Lane::Bulk), ..Cut::between(primary, to) });
        }
        let began = cluster.now();
        cluster.begin(primary, put("k", "stuck"));
        cluster.wait_for_successor(primary);
        cluster.write(put("k", "resumed"));
        assert!(cluster.now() - began < seconds(4), "{:?}", cluster.now() - began);
    });
}

#[test]
fn a_split_vote_costs_a_round_trip_and_not_a_timeout() {
    let was_split = Cell::new(false);
    let setup = |seed| Setup { tick: millis(5), network_latency: millis(2), ..Setup::new(seed) };
    story_of(setup, |cluster| {
        let [primary, first, second] = cluster.roles();
        cluster.crash(primary, Crash::PowerLoss);
        // Both survivors' timers run out while they are paused, and they wake together.
        [first, second].into_iter().for_each(|place| cluster.pause(place, seconds(1)));
        cluster.run_for(seconds(1));
        let campaigns = |cluster: &Cluster| [first, second].map(|place| cluster.count(place, Path::Campaign));
        let before = campaigns(cluster);
        cluster.run_to(|cluster| campaigns(cluster) != before);
        let began = cluster.now();
        cluster.wait_for_successor(primary);
        assert!(cluster.now() - began < millis(100), "{:?}", cluster.now() - began);
        was_split.set(was_split.get() || std::iter::zip(campaigns(cluster), before).all(|(count, old)| count > old));
    });
    assert!(was_split.get());
}
