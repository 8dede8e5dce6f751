use super::story::{millis, seconds, story_of};
use crate::api::Revision;
use crate::engine::node::Lane;
use crate::engine::types::ShardSet;
use crate::testing::sim::requests::put;
use crate::testing::sim::{Cluster, Crash, Cut, Path, Setup};

const SHARDS: u64 = 8;
const VALUE_BYTES: u64 = 4000;
const DATA_BYTES: u64 = 20 * SHARDS * VALUE_BYTES;
/// The data takes longer than any timeout but the snapshot's.
const LINK_BYTES_PER_SECOND: u64 = DATA_BYTES / 8;

fn eight_shards(seed: u64) -> Setup {
    let mut setup = Setup { shards: SHARDS as usize, tick: millis(25), ..Setup::new(seed) };
    setup.settings.limits.checkpoint_log_bytes_min = 1 << 30;
    setup
}

fn value() -> Vec<u8> {
    vec![b'.'; VALUE_BYTES as usize]
}

/// Starts a follower that lacks all the data, behind a slow link. `meanwhile` runs until it serves. Returns how much
/// it was sent.
fn catch_up(cluster: &mut Cluster, mut meanwhile: impl FnMut(&mut Cluster, [usize; 2])) -> u64 {
    let [primary, follower, _] = cluster.roles();
    cluster.crash(follower, Crash::Kill);
    cluster.run_for(seconds(1));
    let mut revision = Revision(0);
    for round in 0..DATA_BYTES / SHARDS / VALUE_BYTES {
        revision = cluster.write(cluster.put_in_every_shard(&format!("k{round}-"), value()));
    }
    cluster.compact(revision);
    (cluster.network.delay, cluster.network.bytes_per_second) = (millis(10), Some(LINK_BYTES_PER_SECOND));
    let (sent_before, deadline) = (cluster.network.data_bytes(primary, follower), cluster.now() + seconds(30));
    cluster.revive(follower);
    while cluster.exposed(follower).is_none() {
        assert!(cluster.now() < deadline, "it never caught up\n{}", cluster.describe());
        meanwhile(cluster, [primary, follower]);
        cluster.run_for(millis(100));
    }
    assert_eq!(cluster.count(primary, Path::SnapshotSent), SHARDS, "each shard's snapshot is begun once");
    cluster.network.data_bytes(primary, follower) - sent_before
}

#[test]
fn a_slow_link_carries_each_snapshot_once_and_at_its_full_speed() {
    story_of(eight_shards, |cluster| {
        let mut rounds = 0;
        let sent_bytes = catch_up(cluster, |_, _| rounds += 1);
        assert!(sent_bytes < DATA_BYTES * 11 / 10, "{sent_bytes} bytes were sent for {DATA_BYTES}");
        assert!(rounds < 95, "8 s of data took {rounds} tenths");
    });
}

#[test]
fn the_primary_says_how_far_a_member_has_caught_up() {
    story_of(eight_shards, |cluster| {
        let mut percents = Vec::new();
        catch_up(cluster, |cluster, [primary, follower]| {
            let catch_ups = cluster.node(primary).expect("it runs").status().catch_ups;
            assert!(catch_ups.iter().all(|catch_up| catch_up.member == cluster.member(follower)));
            percents.extend(catch_ups.first().map(|catch_up| catch_up.percent));
        });
        assert!((0..4).all(|quarter| percents.iter().any(|percent| percent / 25 == quarter)), "{percents:?}");
        assert!(percents[percents.len() / 10..].is_sorted(), "{percents:?}");
        let primary = cluster.wait_for_primary();
        cluster.run_to(|cluster| cluster.node(primary).expect("it runs").catch_ups().is_empty());
    });
}

#[test]
fn nothing_is_sent_again_to_a_follower_whose_disk_stalls() {
    story_of(eight_shards, |cluster| {
        let mut rounds = 0;
        let sent_bytes = catch_up(cluster, |cluster, [_, follower]| {
            rounds += 1;
            if rounds == 20 {
                cluster.stall_disk(follower, ShardSet::all(SHARDS as usize), seconds(7));
            }
        });
        assert!(sent_bytes < DATA_BYTES * 11 / 10, "{sent_bytes} bytes were sent for {DATA_BYTES}");
    });
}

#[test]
fn a_snapshot_resumes_after_a_break() {
    story_of(eight_shards, |cluster| {
        let mut rounds = 0;
        let sent_bytes = catch_up(cluster, |cluster, [primary, follower]| {
            rounds += 1;
            if rounds == 50 {
                cluster.isolate(follower);
                cluster.run_for(seconds(3));
                cluster.network.heal();
                cluster.close_connections(primary, follower);
            }
        });
        assert!(sent_bytes < DATA_BYTES * 14 / 10, "{sent_bytes} bytes were sent for {DATA_BYTES}");
    });
}

#[test]
fn a_first_chunk_that_outlasts_the_election_timeout_is_taken() {
    let one_shard = |seed| Setup { shards: 1, ..eight_shards(seed) };
    story_of(one_shard, |cluster| {
        let [primary, follower, _] = cluster.roles();
        cluster.crash(follower, Crash::Kill);
        cluster.run_for(seconds(1));
        (0..40).for_each(|number| _ = cluster.write(put(format!("k{number}"), value())));
        cluster.run_for(seconds(1));
        cluster.revive(follower);
        cluster.run_to(|cluster| cluster.count(primary, Path::SnapshotSent) > 0);
        // With no heartbeat, the follower asks for pre-votes before the chunk has arrived.
        let (cut, until) = (Cut::between(primary, follower), cluster.now() + seconds(2));
        cluster.network.cut(Cut { lane: Some(Lane::Bulk), until, is_delay: true, ..cut });
        cluster.network.cut(Cut { lane: Some(Lane::Control), until: until + millis(50), ..cut });
        cluster.run_to(|cluster| cluster.exposed(follower).is_some());
        assert_eq!(cluster.count(primary, Path::SnapshotSent), 1);
    });
}

#[test]
fn snapshots_converge_under_writes_that_take_half_of_the_link() {
    story_of(eight_shards, |cluster| {
        let mut rounds = 0;
        catch_up(cluster, |cluster, [primary, _]| {
            rounds += 1;
            cluster.begin(primary, put(cluster.key(rounds % 8, "k0-"), value()));
            rounds %= 8;
        });
    });
}

#[test]
fn a_primary_stays_while_its_links_move_however_long_an_entry_takes() {
    story_of(eight_shards, |cluster| {
        let [primary, ..] = cluster.roles::<3>();
        let term = cluster.node(primary).expect("it runs").header().term;
        cluster.network.bytes_per_second = Some(LINK_BYTES_PER_SECOND);
        let large = cluster.begin(primary, cluster.put_in_every_shard("large", vec![b'.'; 50_000]));
        cluster.run_for(millis(10));
        let small = cluster.begin(primary, put("small", "x"));
        for ticket in [large, small] {
            cluster.wait(ticket).expect("5 s of data is slow, and no failure");
        }
        assert_eq!(cluster.node(primary).expect("it runs").header().term, term);
    });
}
