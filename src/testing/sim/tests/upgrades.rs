//! The step to a newer format.

use super::story::{millis, seconds, story_of};
use crate::api::MemberRequest;
use crate::engine::meta::Format;
use crate::engine::types::Position;
use crate::testing::sim::requests::put;
use crate::testing::sim::{Cluster, Crash, Setup};

fn old(seed: u64) -> Setup {
    Setup { format: Format::V1, tick: millis(25), ..Setup::new(seed) }
}

fn format(cluster: &Cluster) -> Format {
    cluster.history().meta().format
}

#[test]
fn a_fresh_cluster_takes_the_newest_format_before_its_first_write() {
    for (seed, nodes) in (0..6).zip([1, 3].into_iter().cycle()) {
        let mut cluster = Cluster::new(Setup { nodes, ..Setup::new(seed) });
        let early: Vec<_> = cluster.places().map(|place| cluster.begin(place, put("key", "value"))).collect();
        cluster.run_to(|cluster| cluster.history().position().seq > Position::ORIGIN.seq);
        assert_eq!(format(&cluster), Format::NEWEST);
        early.into_iter().for_each(|ticket| drop(cluster.wait(ticket).unwrap()));
    }
}

#[test]
fn the_format_rises_only_when_every_member_reads_it_and_never_falls() {
    story_of(old, |cluster| {
        let [primary, follower, last] = cluster.roles();
        cluster.upgrade(primary);
        cluster.upgrade(follower);
        cluster.crash(last, Crash::Kill);
        cluster.upgrade(last);
        cluster.write(put("key", "value"));
        cluster.run_for(seconds(1));
        assert_eq!(format(cluster), Format::V1, "a member that is away has not said what it reads");

        cluster.revive(last);
        cluster.run_to(|cluster| format(cluster) == Format::V2);
        cluster.outrun_logs();
        cluster.cut_power_and_restart_all();
        cluster.settle();
        assert!(cluster.places().all(|place| cluster.node(place).unwrap().meta().format == Format::V2));
    });
}

#[test]
fn removing_the_last_old_member_lets_the_format_rise() {
    story_of(old, |cluster| {
        let [primary, follower, last] = cluster.roles();
        cluster.upgrade(primary);
        cluster.upgrade(follower);
        cluster.change_members(MemberRequest::Remove { id: cluster.member(last) });
        cluster.run_to(|cluster| format(cluster) == Format::V2);
        assert!(cluster.history().meta().members.is_gone(cluster.member(last)));
    });
}
