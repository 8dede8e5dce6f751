use itertools::Itertools;

use super::story::{found, millis, story};
use crate::api::{Request, Revision};
use crate::testing::sim::requests::put;
use crate::testing::sim::{Cluster, Crash, Path};

#[test]
fn hashes_agree_after_crashes_during_writes_and_upkeep() {
    story(3, |cluster| {
        for round in 0..9 {
            cluster.faulty_disk(round % 3).crash_after(7 * round as u64);
            while cluster.node(round % 3).is_some() {
                cluster.begin((round + 1) % 3, cluster.put_in_every_shard("k", format!("{:.<1500}", cluster.now().0)));
                cluster.run_for(millis(2));
            }
            cluster.insist_on_write(&[]);
            cluster.compact(cluster.history().revision());
        }
        cluster.converge();
        let hash = |place| cluster.call(place, Request::Hash { revision: Revision(0) }).expect("it has one").response;
        assert!((0..3).map(hash).all_equal());
    });
}

/// Leaves the primary cut off, with entries that nobody else has and far behind its successor. Returns it.
fn strand_the_primary(cluster: &mut Cluster) -> usize {
    let old = cluster.wait_for_primary();
    cluster.isolate(old);
    cluster.begin(old, cluster.put_in_every_shard("k", "conflicting"));
    cluster.wait_for_successor(old);
    cluster.write(cluster.put_in_every_shard("k", "committed"));
    cluster.outrun_logs();
    old
}

#[test]
fn a_node_with_a_conflicting_tail_survives_a_crash_at_each_step_of_a_snapshot() {
    story(3, |cluster| {
        let follower = strand_the_primary(cluster);
        cluster.network.heal();
        let mut crashes = 0;
        loop {
            cluster.faulty_disk(follower).crash_after(3 * crashes);
            let position = cluster.history().position();
            cluster.run_to(|cluster| cluster.node(follower).is_none() || cluster.exposed(follower) >= Some(position));
            if cluster.node(follower).is_some() {
                break;
            }
            crashes += 1;
            cluster.revive(follower);
        }
        cluster.repair_disk(follower);
        assert!(crashes > 5, "only {crashes} steps were tried");
        assert_eq!(cluster.read(follower, cluster.key(3, "k")), found("committed"));
    });
}

#[test]
fn a_snapshot_that_is_overtaken_by_another_ends_on_the_newer() {
    story(3, |cluster| {
        let follower = strand_the_primary(cluster);
        cluster.network.heal();
        let primary = cluster.wait_for_primary();
        cluster.run_to(|cluster| cluster.count(primary, Path::SnapshotSent) > 0);
        cluster.run_to(|cluster| cluster.disk(follower).paths().iter().any(|path| path.ends_with(".partial")));
        assert_eq!(cluster.count(follower, Path::SnapshotInstalled), 0, "the first is still on its way");
        cluster.force_snapshot(follower, |cluster| _ = cluster.write(put("k", "newer")));
        cluster.restart(follower, Crash::PowerLoss);
        cluster.settle();
        assert_eq!(cluster.read(follower, "k"), found("newer"));
    });
}
