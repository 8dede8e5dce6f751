use super::story::{found, millis, seconds, story, value_in};
use crate::api::{Error, Op, Range, Request, Span};
use crate::sim::requests::{get, put};
use crate::sim::{Crash, Noise};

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
