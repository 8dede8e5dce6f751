//! Requests that are far longer than a step, on cores so slow that they take seconds.

use std::time::Duration;

use super::story::{found, millis, seconds, story_of};
use crate::api::{
    Compare, CompareOperator, CompareTarget, Error, LeaseId, LeaseRequest, Op, OpResult, Range, Request, Response,
    Revision, SortOrder, SortTarget, Span, Txn,
};
use crate::engine::node::{Call, ClientId, Ticket};
use crate::testing::sim::requests::{delete, put, put_leased};
use crate::testing::sim::{Cluster, Path, Setup};

const KEYS: usize = 512;
/// A poll takes a few steps, of one key each.
const POLL_KEYS_MAX: u64 = 32;
/// A few polls, where a long request takes hundreds.
const PROMPT: Duration = millis(250);

fn many() -> Span {
    Span::prefix("many/")
}

fn txn(success: Vec<Op>) -> Op {
    Op::Txn(Txn { success, ..Txn::default() })
}

fn least_value() -> Op {
    let (sort_order, sort_target) = (SortOrder::Ascend, SortTarget::Value);
    Op::Range(Range { span: many(), limit: 1, sort_order, sort_target, ..Range::default() })
}

fn all_exist() -> Compare {
    Compare { span: many(), operator: CompareOperator::Greater, target: CompareTarget::Version(0) }
}

/// Three members hold many keys on one lease. Whatever `tell` does, no core may touch many of them at once.
fn slow_story(keys: usize, tell: impl Fn(&mut Cluster, LeaseId)) {
    slow_story_within(seconds(50), keys, tell);
}

fn slow_story_within(request_timeout: Duration, keys: usize, tell: impl Fn(&mut Cluster, LeaseId)) {
    let setup = |seed| {
        let mut setup = Setup { shards: 2, poll_latency: millis(3), tick: millis(25), ..Setup::new(seed) };
        setup.settings.request_timeout = request_timeout;
        setup.settings.limits.step_keys = 1;
        setup.settings.limits.checkpoint_log_bytes_min = 1 << 30;
        setup.settings.limits.retained_log_bytes = 1 << 30;
        setup
    };
    story_of(setup, |cluster| {
        let lease = cluster.grant(600);
        for batch in 0..keys / 128 {
            let put = |key| put_leased(format!("many/{batch}/{key}"), format!("{key}.{batch}"), lease);
            cluster.write(txn((0..128).map(put).collect()));
        }
        cluster.settle();
        cluster.take_longest_step();
        tell(cluster, lease);
        cluster.settle();
        let longest = cluster.take_longest_step();
        assert!(longest <= POLL_KEYS_MAX, "a core touched {longest} keys at once");
        _ = cluster.ask(&Request::Lease(LeaseRequest::Revoke { id: lease }));
    });
}

fn keys_held(cluster: &Cluster, place: usize) -> u64 {
    cluster.node(place).expect("it runs").status().shards.iter().map(|shard| shard.keys).sum()
}

impl Cluster {
    #[track_caller]
    fn promptly<T>(&mut self, act: impl FnOnce(&mut Self) -> T) -> T {
        let began = self.now();
        let result = act(self);
        assert!(self.now() - began < PROMPT, "it took {:?}", self.now() - began);
        result
    }

    /// Does `meanwhile` over and over until the call succeeds, which must take long and depose nobody.
    #[track_caller]
    fn outlast(&mut self, ticket: Ticket, mut meanwhile: impl FnMut(&mut Self)) -> Response {
        let (began, primary) = (self.now(), self.wait_for_primary());
        let term = self.node(primary).expect("it runs").header().term;
        loop {
            if let Some(outcome) = self.take_answer(ticket) {
                assert!(self.now() - began > 2 * PROMPT, "the call was not long: {:?}", self.now() - began);
                assert_eq!(self.node(primary).expect("it runs").header().term, term, "there was an election");
                return outcome.expect("the long call succeeds").response;
            }
            meanwhile(self);
        }
    }
}

#[test]
fn deletes_in_a_branch_that_does_not_run_put_no_failover_off() {
    slow_story(KEYS, |cluster, _| {
        let [primary, ..] = cluster.roles::<3>();
        let failure = vec![txn(vec![delete(many()); 50]); 60];
        cluster
            .promptly(|cluster| cluster.write(Op::Txn(Txn { success: vec![put("k", "v")], failure, compare: vec![] })));
        let frozen = cluster.now();
        cluster.pause(primary, seconds(5));
        let successor = cluster.wait_for_successor(primary);
        assert!(cluster.now() - frozen < seconds(2), "{:?}", cluster.now() - frozen);
        assert_eq!(cluster.read(successor, "k"), found("v"));
    });
}

#[test]
fn a_read_overtakes_the_check_of_a_transaction_with_thousands_of_operations() {
    // No story, since the model takes only valid requests.
    let mut cluster = Cluster::new(Setup::new(0));
    cluster.settle();
    let [primary, ..] = cluster.roles::<3>();
    let puts = |outer| txn((0..64).map(|inner| put(format!("nested/{outer}/{inner}"), "")).collect());
    let failure = (0..63).map(puts).chain([put("nested/0/0", "twice")]).collect();
    let calls = [
        Op::Txn(Txn { failure, ..Txn::default() }),
        Op::Range(Range { serializable: true, ..Range::new(Span::key("k")) }),
    ];
    let calls = calls.map(|op| Call::internal(Request::Kv(op))).into();
    let [long, read] = cluster.submit_together(ClientId::default(), primary, calls)[..] else { panic!() };
    assert!(cluster.wait(read).is_ok() && cluster.take_answer(long).is_none());
    assert_eq!(cluster.wait(long), Err(Error::DuplicateKey));
}

#[test]
fn others_do_not_notice_a_transaction_that_sorts_and_compares_every_key() {
    let reads = || vec![least_value(), Op::Range(Range { span: many(), limit: 2, ..Range::default() })];
    for success in [reads(), [vec![put("many/own", "!")], reads()].concat()] {
        slow_story(KEYS, |cluster, _| {
            let [primary, follower, _] = cluster.roles();
            let op = Op::Txn(Txn { compare: vec![all_exist()], success: success.clone(), failure: vec![] });
            let long = cluster.begin(primary, op);
            cluster.outlast(long, |cluster| {
                cluster.promptly(|cluster| cluster.write(put("other", "v")));
                assert_eq!(cluster.promptly(|cluster| cluster.read(follower, "other")), found("v"));
                cluster.run_for(millis(200));
            });
            assert_eq!(cluster.count(primary, Path::TransactionConflict), 0);
        });
    }
}

#[test]
fn a_transaction_that_keeps_conflicting_holds_its_spans_and_no_others() {
    slow_story(KEYS, |cluster, lease| {
        let [primary, ..] = cluster.roles::<3>();
        let long = cluster.begin(primary, txn(vec![least_value(), put("result", "v")]));
        while cluster.count(primary, Path::SpansHeld) == 0 {
            cluster.begin(primary, put("many/new", "rival"));
            cluster.run_for(millis(500));
        }
        let rivals = [Request::Kv(put("many/new", "!")), Request::Lease(LeaseRequest::Revoke { id: lease })];
        let rivals = rivals.map(|request| cluster.submit(primary, Call::internal(request)));
        cluster.outlast(long, |cluster| {
            // The revoke is a large write, so once it begins it does delay others.
            let other = cluster.begin(primary, put("other", "v"));
            cluster.run_for(PROMPT);
            assert!(cluster.take_answer(other).is_some() || cluster.count(primary, Path::AppliedInSteps) > 0);
        });
        rivals.into_iter().for_each(|rival| assert!(cluster.wait(rival).is_ok()));
    });
}

#[test]
fn a_large_delete_deposes_nobody_and_holds_up_no_read_or_renewal() {
    for revokes in [false, true] {
        // Applying it takes longer than the short lease lives.
        slow_story(4 * KEYS, |cluster, lease| {
            let ([primary, ..], short) = (cluster.roles::<3>(), cluster.grant(2));
            let request =
                if revokes { Request::Lease(LeaseRequest::Revoke { id: lease }) } else { Request::Kv(delete(many())) };
            let renew = || Call::internal(Request::Lease(LeaseRequest::KeepAlive { id: short }));
            let (long, mut renewal) =
                (cluster.submit(primary, Call::internal(request)), cluster.submit(primary, renew()));
            cluster.outlast(long, |cluster| {
                assert!(cluster.promptly(|cluster| cluster.read(primary, "many/0/0")).is_ok());
                cluster.run_for(millis(100));
                // This holder sends no renewal until the last is answered.
                if cluster.take_answer(renewal).is_some() {
                    renewal = cluster.submit(primary, renew());
                }
            });
            cluster.run_for(millis(100));
            assert!(cluster.holds_lease(short));
            assert_eq!(cluster.read(primary, "many/3/9"), Ok(None));
        });
    }
}

#[test]
fn a_follower_that_applies_a_large_delete_more_slowly_holds_up_no_read() {
    slow_story(2 * KEYS, |cluster, _| {
        let [primary, follower, _] = cluster.roles();
        let long = cluster.begin(primary, delete(many()));
        cluster.outlast(long, |cluster| {
            cluster.pause(follower, millis(60));
            assert!(cluster.promptly(|cluster| cluster.read(follower, "many/0/0")).is_ok());
            cluster.run_for(millis(120));
        });
        assert_eq!(cluster.promptly(|cluster| cluster.read(follower, "many/0/0")), Ok(None));
    });
}

#[test]
fn a_follower_that_hardly_runs_delays_a_large_delete_by_only_as_long_again() {
    slow_story(KEYS, |cluster, _| {
        let [primary, follower, _] = cluster.roles();
        let (began, long, mut applied) = (cluster.now(), cluster.begin(primary, delete(many())), None);
        cluster.outlast(long, |cluster| {
            cluster.pause(follower, millis(50));
            cluster.run_for(millis(55));
            applied = applied.or((keys_held(cluster, primary) == 0).then_some(cluster.now()));
        });
        assert!(cluster.now() - began < (applied.expect("it was applied") - began) * 2 + PROMPT);
    });
}

#[test]
fn a_write_that_waits_out_its_time_behind_a_large_one_is_told_of_too_many_requests() {
    slow_story_within(millis(700), 4 * KEYS, |cluster, lease| {
        let [primary, follower, _] = cluster.roles();
        cluster.submit(primary, Call::internal(Request::Lease(LeaseRequest::Revoke { id: lease })));
        cluster.run_to(|cluster| cluster.count(primary, Path::AppliedInSteps) == 2);
        let direct = cluster.begin(primary, put("other", "v"));
        let forwarded = [(); 8].map(|()| {
            cluster.run_for(millis(11));
            cluster.begin(follower, put("other", "v"))
        });
        assert_eq!(cluster.wait(direct), Err(Error::TooManyRequests));
        // One that is on its way to the primary again just then times out.
        let errors = forwarded.map(|ticket| cluster.wait(ticket).err());
        assert!(errors.contains(&Some(Error::TooManyRequests)), "{errors:?}");
        assert!(!errors.contains(&Some(Error::NoPrimary)), "{errors:?}");
    });
}

#[test]
fn a_large_delete_that_never_commits_is_undone_in_steps() {
    slow_story(KEYS, |cluster, _| {
        let [primary, ..] = cluster.roles::<3>();
        cluster.isolate(primary);
        let lost = cluster.begin(primary, crate::testing::fixture::delete(many()));
        cluster.run_to(|cluster| keys_held(cluster, primary) < KEYS as u64 - 100);
        assert!(cluster.wait(lost).is_err_and(|error| error.is_outcome_unknown()));
        cluster.wait_for_successor(primary);
        cluster.network.heal();
        cluster.run_to(|cluster| keys_held(cluster, primary) == KEYS as u64);
        assert_eq!(cluster.read(primary, "many/0/0"), found("0.0"));
    });
}

#[test]
fn a_lease_s_keys_are_listed_as_they_were_at_one_revision() {
    slow_story(KEYS, |cluster, lease| {
        let [primary, ..] = cluster.roles::<3>();
        let list = Request::Lease(LeaseRequest::TimeToLive { id: lease, keys: true });
        let (long, mut round) = (cluster.submit(primary, Call::internal(list)), 0);
        cluster.run_for(millis(100));
        let listed = cluster.outlast(long, |cluster| {
            round += 1;
            let (taken, added) = (format!("many/3/{round}"), format!("many/added/{round}"));
            cluster.promptly(|cluster| cluster.write(txn(vec![put(taken, ""), put_leased(added, "", lease)])));
        });
        let before = Range { span: many(), revision: Revision(1 + KEYS as i64 / 128), ..Range::default() };
        let before = cluster.ask(&Request::Kv(Op::Range(before))).map(|reply| reply.response);
        let (Response::Lease(listed), Ok(Response::Kv(OpResult::Range(before)))) = (listed, before) else { panic!() };
        assert_eq!(listed.keys.len(), KEYS);
        assert!(listed.keys.iter().eq(before.kvs.iter().map(|kv| kv.key())));
    });
}
