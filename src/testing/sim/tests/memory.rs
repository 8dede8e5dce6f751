use super::story::{found, millis, story, story_of};
use crate::engine::types::{ShardId, ShardSet};
use crate::testing::sim::requests::put;
use crate::testing::sim::{Cluster, Crash, Path, Setup};

const VALUE_BYTES: usize = 20_000;
const ROUNDS: usize = 30;
/// What one shard is written over all rounds.
const WRITTEN_BYTES: u64 = (ROUNDS * VALUE_BYTES) as u64;

/// The data, history and log that a shard of the node holds.
fn held_bytes(cluster: &Cluster, place: usize, shard: u8) -> u64 {
    let node = cluster.node(place).expect("the node runs");
    node.status().shards[usize::from(shard)].size_bytes + node.shard_counters(ShardId(shard)).log_bytes.get()
}

fn overwrite_and_compact(cluster: &mut Cluster, shard: u8) {
    let revision = cluster.write(put(cluster.key(shard, "k"), vec![b'.'; VALUE_BYTES]));
    cluster.compact(revision);
}

fn without_checkpoints(seed: u64) -> Setup {
    let mut setup = Setup { tick: millis(25), ..Setup::new(seed) };
    setup.settings.limits.checkpoint_log_bytes_min = 1 << 30;
    setup
}

#[test]
fn a_restart_holds_neither_the_whole_log_nor_compacted_history() {
    story_of(without_checkpoints, |cluster| {
        let empty_bytes = held_bytes(cluster, 0, 2);
        for _ in 0..ROUNDS {
            [0, 2].into_iter().for_each(|shard| overwrite_and_compact(cluster, shard));
        }
        cluster.write(put("last", "x"));
        cluster.cut_power_and_restart_all();
        for (place, shard) in itertools::iproduct!(0..3, [0, 2]) {
            let held = held_bytes(cluster, place, shard);
            assert!(held < empty_bytes + WRITTEN_BYTES / 3, "node {place} holds {held} bytes in shard {shard}");
        }
        cluster.settle();
        assert_eq!(cluster.read(1, "last"), found("x"));
    });
}

#[test]
fn a_checkpoint_that_would_free_nothing_waits_for_a_pause_in_the_writes() {
    story_of(
        |seed| Setup { nodes: 1, shards: 1, ..Setup::new(seed) },
        |cluster| {
            for key in 0..10 {
                cluster.write(put(key.to_string(), vec![b'.'; VALUE_BYTES]));
                cluster.run_for(millis(15));
            }
            assert_eq!(cluster.count(0, Path::Checkpoint), 0);
            cluster.run_to(|cluster| cluster.count(0, Path::Checkpoint) == 1);
        },
    );
}

#[test]
fn shards_free_log_and_history_while_another_keeps_the_node_from_exposing() {
    story(3, |cluster| {
        let [_, follower, _] = cluster.roles();
        let empty_bytes = held_bytes(cluster, follower, 2);
        cluster.crash(follower, Crash::Kill);
        cluster.outrun_logs();
        cluster.revive(follower);
        cluster.stall_disk(follower, ShardSet::only(ShardId(1)), millis(120) * ROUNDS as u32);
        for _ in 0..ROUNDS {
            overwrite_and_compact(cluster, 2);
            cluster.run_for(millis(40));
        }
        assert_eq!(cluster.exposed(follower), None, "shard 1 still waits for its snapshot");
        let held = held_bytes(cluster, follower, 2);
        assert!(held < empty_bytes + WRITTEN_BYTES / 3, "it holds {held} bytes");
    });
}
