//! The quota's edges, automatic compaction, and requests whose effects outgrow them.

use std::time::Duration;

use super::story::{found, millis, seconds, story_of};
use crate::api::{Alarm, AlarmRequest, Error, Op, Request, Revision, Span, Txn};
use crate::engine::node::{AutoCompaction, NodeLimits};
use crate::testing::sim::requests::{delete, put, touch};
use crate::testing::sim::{Cluster, Crash, Setup};

const QUOTA_BYTES: usize = 100_000;

fn with_quota(nodes: usize, shards: usize) -> impl Fn(u64) -> Setup {
    move |seed| {
        let mut setup = Setup { nodes, shards, tick: millis(25), ..Setup::new(seed) };
        setup.settings.quota_bytes = QUOTA_BYTES as u64;
        // With no checkpoint, a restart replays all the history that there ever was.
        setup.settings.limits.checkpoint_log_bytes_min = 1 << 30;
        setup.settings.limits.retained_log_bytes = 1 << 30;
        setup
    }
}

fn alarms(cluster: &Cluster) -> Vec<Alarm> {
    cluster.history().meta().alarms.iter().collect()
}

fn disarm(cluster: &mut Cluster) {
    let [alarm] = alarms(cluster)[..] else { panic!("not one alarm: {:?}", alarms(cluster)) };
    cluster.ask(&Request::Alarm(AlarmRequest::Disarm(alarm))).expect("the alarm is disarmed");
}

fn churn(cluster: &mut Cluster) {
    for _ in 0..20 {
        cluster.write(put("k", vec![7; QUOTA_BYTES / 10]));
        cluster.write(delete(Span::key("k")));
        let revision = cluster.write(put("other", ""));
        cluster.compact(revision);
    }
}

#[test]
fn a_restart_that_replays_more_than_the_quota_raises_no_alarm_and_refuses_no_write() {
    for nodes in [1, 3] {
        story_of(with_quota(nodes, 1), |cluster| {
            churn(cluster);
            cluster.cut_power_and_restart_all();
            cluster.write(put("k", "v"));
            cluster.run_for(seconds(1));
            assert_eq!(alarms(cluster), []);
        });
    }
}

#[test]
fn a_follower_that_catches_up_on_more_than_the_quota_raises_no_alarm() {
    story_of(with_quota(3, 2), |cluster| {
        let [_, follower, _] = cluster.roles();
        cluster.isolate(follower);
        churn(cluster);
        cluster.network.heal();
        cluster.run_for(seconds(2));
        assert_eq!(alarms(cluster), []);
    });
}

#[test]
fn compacted_history_that_a_reader_still_holds_raises_no_alarm() {
    story_of(with_quota(3, 2), |cluster| {
        let [_, follower, _] = cluster.roles();
        let node = cluster.node(follower).expect("it runs").clone();
        let _reader = node.pin().expect("it serves");
        churn(cluster);
        cluster.run_for(seconds(2));
        assert!(node.status().size_bytes > QUOTA_BYTES as u64);
        assert_eq!(alarms(cluster), []);
    });
}

#[test]
fn deleting_everything_cures_a_store_that_is_full_of_keys_with_no_values() {
    story_of(with_quota(1, 2), |cluster| {
        let fill = |cluster: &mut Cluster, prefix: u8| {
            (0..).take_while(|number| cluster.ask(&Request::Kv(put(format!("{prefix}-{number}"), ""))).is_ok()).count()
        };
        // The second time it is full with no history to free.
        for prefix in 0..2 {
            assert!(fill(cluster, prefix) > 0);
            let revision = if prefix == 0 { cluster.history().revision() } else { cluster.write(delete(Span::all())) };
            cluster.compact(revision);
            disarm(cluster);
        }
        let revision = cluster.write(put("cured", ""));
        cluster.compact(revision);
        assert!(cluster.node(0).expect("it runs").status().size_bytes < QUOTA_BYTES as u64 / 10);
    });
}

#[test]
fn a_write_that_would_pass_the_quota_stores_nothing_and_its_alarm_stays_disarmed() {
    story_of(with_quota(3, 3), |cluster| {
        let before = cluster.write(put("half", vec![7; QUOTA_BYTES / 2]));
        for op in [put("large", vec![7; QUOTA_BYTES * 7 / 5]), put("more", vec![7; QUOTA_BYTES / 2]), touch("half")] {
            assert_eq!(cluster.ask(&Request::Kv(op)), Err(Error::NoSpace));
            disarm(cluster);
            cluster.run_for(millis(300));
            assert_eq!((alarms(cluster), cluster.history().revision()), (Vec::new(), before));
        }
        let primary = cluster.wait_for_primary();
        let burst: Vec<_> =
            (0..30).map(|key| cluster.begin(primary, put(key.to_string(), vec![7; QUOTA_BYTES / 10]))).collect();
        assert!((1..5).contains(&burst.into_iter().filter(|ticket| cluster.wait(*ticket).is_ok()).count()));
        disarm(cluster);
    });
}

#[test]
fn revisions_are_compacted_every_five_minutes_and_sooner_only_as_the_quota_nears() {
    let setup = |seed| {
        let mut setup = Setup { tick: millis(100), ..with_quota(1, 1)(seed) };
        setup.settings.auto_compaction = Some(AutoCompaction::Revisions(2));
        setup.settings.limits.revision_compaction_interval = NodeLimits::default().revision_compaction_interval;
        setup
    };
    story_of(setup, |cluster| {
        let last = (0..10).map(|_| cluster.write(put("k", "v"))).last().unwrap();
        cluster.run_for(Duration::from_secs(290));
        assert_eq!(cluster.history().meta().compacted, Revision(0));
        cluster.run_for(seconds(20));
        assert_eq!(cluster.history().meta().compacted, Revision(last.0 - 2));
        for _ in 0..100 {
            cluster.write(put("k", vec![7; QUOTA_BYTES / 20]));
            cluster.run_for(millis(10));
        }
    });
}

#[test]
fn a_small_transaction_that_keeps_large_values_makes_a_small_entry() {
    story_of(
        |seed| Setup { shards: 1, ..Setup::new(seed) },
        |cluster| {
            let [primary, follower, absent] = cluster.roles();
            let (keys, value) = ((0..20).map(|key| key.to_string()), "v".repeat(20_000));
            keys.clone().for_each(|key| _ = cluster.write(put(key, value.clone())));
            cluster.crash(absent, Crash::Kill);
            // The cluster checks the size of each record that is sent.
            cluster.write(Op::Txn(Txn { success: keys.map(touch).collect(), ..Txn::default() }));
            cluster.restart(primary, Crash::PowerLoss);
            cluster.settle();
            assert_eq!(cluster.read(follower, "7"), found(&value));
        },
    );
}
