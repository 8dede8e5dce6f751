use super::story::{found, millis, seconds, story};
use crate::api::{Request, Span};
use crate::engine::node::Halt;
use crate::engine::types::{ShardId, ShardSet};
use crate::testing::sim::requests::{get, put};
use crate::testing::sim::{Cluster, Crash};

#[test]
fn a_put_waits_for_a_durable_quorum() {
    story(3, |cluster| {
        let [primary, stalled, isolated] = cluster.roles();
        cluster.isolate(isolated);
        cluster.stall_disk(stalled, ShardSet::all(4), millis(200));
        let write = cluster.begin(primary, put("k", "x"));
        cluster.run_for(millis(190));
        assert!(cluster.take_answer(write).is_none(), "only the primary has it on disk");
        cluster.wait(write).expect("two disks are a quorum");
    });
}

#[test]
fn what_was_acknowledged_survives_a_power_loss_that_tears_the_writes_after_it() {
    for nodes in [1, 3] {
        story(nodes, |cluster| {
            for round in 0..6 {
                let primary = cluster.wait_for_primary();
                let value = format!("round {round}");
                let write = cluster.begin(primary, cluster.put_in_every_shard("k", value.clone()));
                cluster.run_for(millis(1) / 2);
                cluster.begin(primary, cluster.put_in_every_shard("torn", vec![round; 5000]));
                cluster.wait(write).expect("nothing is wrong yet");
                cluster.cut_power_and_restart_all();
                cluster.settle();
                assert_eq!(cluster.read(primary, cluster.key(round % 4, "k")), found(&value));
            }
        });
    }
}

/// Commits a write that `absent` lacks, and stops every node. Returns a node that has it, another, and `absent`.
fn commit_on_two_and_stop_all(cluster: &mut Cluster) -> [usize; 3] {
    let [first, second, absent] = cluster.roles();
    cluster.crash(absent, Crash::Kill);
    cluster.write(put("k", "on two disks"));
    cluster.write(put("k2", "later"));
    cluster.run_for(millis(500));
    [first, second].into_iter().for_each(|place| cluster.crash(place, Crash::PowerLoss));
    [first, second, absent]
}

#[test]
fn a_node_with_a_damaged_log_names_the_place_and_helps_nobody_to_serve_without_the_write() {
    story(3, |cluster| {
        let [damaged, intact, absent] = commit_on_two_and_stop_all(cluster);
        let disk = cluster.faulty_disk(damaged);
        let healthy = disk.clone();
        let locate = |path: String| {
            let offset = disk.contents(&path).windows(12).position(|bytes| bytes == b"on two disks")?;
            Some((path, offset))
        };
        let (path, offset) = healthy.paths().into_iter().find_map(locate).expect("the value is on the disk");
        disk.flip_bit(&path, offset);
        let error = cluster.start(damaged).expect_err("the damage is below a durability mark");
        assert!(error.path == path && error.offset.is_some_and(|at| at <= offset as u64), "{error}");

        cluster.revive(absent);
        assert!(cluster.read(absent, "k").is_err());
        cluster.revive(intact);
        cluster.settle();
        assert_eq!(cluster.read(absent, "k"), found("on two disks"));
        *cluster.faulty_disk(damaged) = healthy;
    });
}

#[test]
fn a_node_that_has_lost_its_shards_does_not_start() {
    story(3, |cluster| {
        let [wiped, ..] = commit_on_two_and_stop_all(cluster);
        let healthy = std::mem::replace(cluster.faulty_disk(wiped), crate::testing::sim::disk::FakeDisk::new(0));
        let error = cluster.start(wiped).expect_err("it would vote as its former self");
        assert!(error.to_string().contains("missing"), "{error}");
        *cluster.faulty_disk(wiped) = healthy;
    });
}

/// Writes through a follower until the primary has stopped for its disk, and then has it rejoin.
fn write_until_the_primary_halts(cluster: &mut Cluster, arrange: impl Fn(&mut Cluster, usize)) {
    let [primary, follower, _] = cluster.roles();
    arrange(cluster, primary);
    for round in 0.. {
        assert!(round < 200, "the primary never met the fault");
        if cluster.halt(primary).is_some() {
            break;
        }
        _ = cluster.call(follower, Request::Kv(cluster.put_in_every_shard("k", vec![round; 3000])));
    }
    assert!(matches!(cluster.halt(primary), Some(Halt::Storage(_))));
    cluster.wait_for_successor(primary);
    cluster.write(put("k", "after"));
    cluster.restart(primary, Crash::PowerLoss);
    cluster.settle();
    assert_eq!(cluster.read(primary, "k"), found("after"));
}

#[test]
fn a_primary_with_a_full_disk_stops_and_recovers_once_there_is_room() {
    story(3, |cluster| {
        write_until_the_primary_halts(cluster, |cluster, primary| {
            let disk = cluster.faulty_disk(primary);
            disk.set_capacity(Some(disk.used_bytes()));
        });
    });
}

#[test]
fn one_failed_write_or_sync_stops_the_node_although_later_ones_would_succeed() {
    story(3, |cluster| {
        for operations in 0..4 {
            write_until_the_primary_halts(cluster, |cluster, primary| {
                cluster.faulty_disk(primary).fail_after(operations)
            });
        }
    });
}

#[test]
fn writes_go_on_within_seconds_when_one_of_the_primarys_shards_stalls() {
    story(3, |cluster| {
        let [primary, follower, _] = cluster.roles();
        cluster.stall_disk(primary, ShardSet::only(ShardId(1)), seconds(20));
        for round in 0..20 {
            let began = cluster.now();
            while cluster.call(follower, Request::Kv(cluster.put_in_every_shard("k", vec![round; 3000]))).is_err() {}
            let read = cluster.begin(follower, get(Span::all()));
            cluster.wait(read).expect("a read follows the write");
            assert!(cluster.now() - began < seconds(4), "a write took {:?}", cluster.now() - began);
            cluster.run_for(millis(200));
        }
    });
}
