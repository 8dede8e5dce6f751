use super::story::{found, millis, seconds, story, value_in};
use crate::api::{Error, Op, Range, Request, Revision, Span, Txn};
use crate::testing::sim::requests::{get, if_unchanged, put};
use crate::testing::sim::{Crash, Noise, Path};

#[test]
fn old_heartbeat_replies_confirm_no_read_at_a_deposed_primary() {
    story(3, |cluster| {
        let [old, ..] = cluster.roles::<3>();
        cluster.write(put("k", "old"));
        cluster.network.noise = Noise { repeat_percent: 100, lateness_max: seconds(3), ..Noise::default() };
        (0..8).for_each(|_| _ = cluster.begin(old, get(Span::key("k"))));
        cluster.run_for(millis(1));
        cluster.pause(old, seconds(2));
        cluster.isolate(old);
        cluster.wait_for_successor(old);
        cluster.write(put("k", "new"));

        let reads: Vec<_> = (0..8).map(|_| cluster.begin(old, get(Span::key("k")))).collect();
        for read in reads {
            let value = cluster.wait(read).map(|reply| value_in(&reply.response));
            assert!(value.is_err(), "a node that is cut off read {value:?}");
        }
    });
}

#[test]
fn a_deposed_primary_answers_no_failed_compare() {
    story(3, |cluster| {
        let [old, ..] = cluster.roles::<3>();
        cluster.isolate(old);
        cluster.wait_for_successor(old);
        let revision = cluster.write(put("k", "new"));
        let swap = cluster.begin(old, if_unchanged("k", revision, vec![put("k", "swapped")]));
        assert!(cluster.wait(swap).is_err());
    });
}

#[test]
fn a_long_read_of_the_present_starts_again_when_a_snapshot_takes_its_history() {
    story(3, |cluster| {
        let [_, follower, _] = cluster.roles();
        (0..25).for_each(|name| _ = cluster.write(cluster.put_in_every_shard(&format!("{name}/"), "x")));
        cluster.settle();
        cluster.isolate(follower);
        cluster.outrun_logs();
        cluster.compact(cluster.history().revision());
        cluster.network.heal();
        while cluster.count(follower, Path::SnapshotInstalled) < 4 {
            let read =
                cluster.begin(follower, Op::Range(Range { span: Span::all(), serializable: true, ..Range::default() }));
            assert_ne!(cluster.wait(read).err(), Some(Error::Compacted));
        }
    });
}

#[test]
fn each_survivor_sees_a_write_acknowledged_just_before_the_primary_died() {
    story(3, |cluster| {
        let [primary, first, second] = cluster.roles();
        cluster.write(put("k", "acknowledged"));
        cluster.crash(primary, Crash::Kill);
        for read in [first, second].map(|place| cluster.begin(place, get(Span::key("k")))) {
            assert_eq!(cluster.wait(read).map(|reply| value_in(&reply.response)), found("acknowledged"));
        }
    });
}

#[test]
fn a_new_primary_sees_a_write_acknowledged_just_before_the_handover() {
    story(3, |cluster| {
        let [_, target, _] = cluster.roles();
        cluster.write(put("k", "acknowledged"));
        cluster.move_primary(target);
        assert_eq!(cluster.read(target, "k"), found("acknowledged"));
    });
}

#[test]
fn the_learner_of_a_sole_voter_reads_freshly_or_refuses_at_once() {
    story(1, |cluster| {
        let learner = cluster.join(1, true);
        cluster.settle();
        cluster.write(put("k", "fresh"));
        let asked = cluster.now();
        let value = cluster.read(learner, "k");
        assert!(value == found("fresh") || value == Err(Error::NotForLearner), "{value:?}");
        assert!(cluster.now() - asked < millis(100));
    });
}

#[test]
fn a_restarted_node_serves_nothing_until_it_has_heard_a_primary() {
    story(3, |cluster| {
        let [_, follower, _] = cluster.roles();
        let local = Request::Kv(Op::Range(Range { span: Span::key("k"), serializable: true, ..Range::default() }));
        cluster.write(put("k", "x"));
        cluster.settle();
        cluster.isolate(follower);
        assert!(cluster.call(follower, local.clone()).is_ok());
        cluster.restart(follower, Crash::Kill);
        cluster.run_for(seconds(1));
        assert_eq!(cluster.call(follower, local), Err(Error::NoPrimary));
    });
}

#[test]
fn a_transaction_that_reads_a_negative_revision_is_refused_as_in_etcd() {
    story(1, |cluster| {
        let range = Op::Range(Range { span: Span::key("k"), revision: Revision(-2), ..Range::default() });
        let read = cluster.begin(0, Op::Txn(Txn { success: vec![range], ..Txn::default() }));
        assert_eq!(cluster.wait(read), Err(Error::Compacted));
    });
}
