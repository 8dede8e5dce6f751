//! Calls that arrive together are numbered together, and each still sees those before it.

use crate::api::{
    Compare, CompareTarget, Error, Once, Op, OpResult, Outcome, Put, Request, Response, Revision, Txn, shard_of_key,
};
use crate::engine::node::{Call, ClientId};
use crate::testing::sim::{Cluster, Crash, Setup};

fn run_together(shards: usize, calls: Vec<Call>) -> Vec<Outcome> {
    let mut cluster = Cluster::new(Setup { shards, ..Setup::new(1) });
    let primary = cluster.wait_for_primary();
    let tickets = cluster.submit_together(ClientId::default(), primary, calls);
    tickets.into_iter().map(|ticket| cluster.wait(ticket)).collect()
}

fn call(op: impl Into<Op>) -> Call {
    Request::Kv(op.into()).into()
}

fn revisions(outcomes: &[Outcome]) -> Vec<Result<i64, Error>> {
    outcomes
        .iter()
        .map(|outcome| outcome.as_ref().map(|reply| reply.header.revision.0).map_err(|error| *error))
        .collect()
}

#[test]
fn of_many_creations_of_one_key_only_the_first_succeeds() {
    let create = || call(Txn::when([Compare::missing("owner")]).then([Put::new("owner", "me")]));
    for shards in [1, 3] {
        let has_succeeded = |outcome: Outcome| match outcome.unwrap().response {
            Response::Kv(OpResult::Txn(txn)) => txn.succeeded,
            other => panic!("{other:?}"),
        };
        let outcomes = run_together(shards, vec![create(), create(), create()]);
        assert_eq!(outcomes.into_iter().map(has_succeeded).collect::<Vec<_>>(), [true, false, false]);
    }
}

#[test]
fn each_call_has_its_own_result_and_only_changes_take_revisions() {
    let refused = Put { ignore_value: true, ..Put::new("absent", "") };
    let calls = vec![call(Put::new("a", "1")), call(refused), call(Put::new("b", "2")), call(Put::new("a", "3"))];
    assert_eq!(revisions(&run_together(1, calls)), [Ok(2), Err(Error::KeyNotFound), Ok(3), Ok(4)]);
}

#[test]
fn puts_in_columns_share_a_record_and_each_is_retried_by_itself_on_a_new_primary() {
    let mut cluster = Cluster::new(Setup { shards: 1, ..Setup::new(1) });
    let primary = cluster.wait_for_primary();
    let attempt = |number, retry_since| {
        let once = Some(Once { session: 7, call: number, done_below: 1, retry_since });
        Call { once, ..call(Put::new(["a", "b", "a"][number as usize - 1], number.to_string())) }
    };
    let run = |cluster: &mut Cluster, place, calls| {
        let tickets = cluster.submit_together(ClientId::default(), place, calls);
        revisions(&tickets.into_iter().map(|ticket| cluster.wait(ticket)).collect::<Vec<_>>())
    };
    let seq = |cluster: &Cluster| cluster.node(primary).unwrap().served().unwrap().seq.0;
    cluster.settle();
    let before = seq(&cluster);
    assert_eq!(
        run(&mut cluster, primary, (1..=3).map(|number| attempt(number, None)).collect()),
        [Ok(2), Ok(3), Ok(4)]
    );
    assert_eq!(seq(&cluster), before + 1);

    cluster.crash(primary, Crash::Kill);
    let successor = cluster.wait_for_successor(primary);
    assert_eq!(run(&mut cluster, successor, vec![attempt(2, Some(Revision::FIRST))]), [Ok(3)]);
    assert_eq!(run(&mut cluster, successor, vec![attempt(1, None), attempt(3, None)]), [Ok(2), Ok(4)]);
    assert_eq!(cluster.read(successor, "a"), Ok(Some("3".into())));
}

#[test]
fn two_attempts_of_one_write_in_one_batch_apply_once() {
    let once = Some(Once { session: 7, call: 1, done_below: 1, retry_since: None });
    let attempt = || Call { once, ..call(Put::new("a", "1")) };
    let outcomes = run_together(1, vec![attempt(), attempt(), call(Put::new("b", "2"))]);
    assert_eq!(revisions(&outcomes), [Ok(2), Ok(2), Ok(3)]);
    assert_eq!(revisions(&run_together(1, vec![attempt(), attempt()])), [Ok(2), Ok(2)]);
}

#[test]
fn puts_for_several_shards_make_one_record_in_each() {
    let mut cluster = Cluster::new(Setup { shards: 2, ..Setup::new(1) });
    let primary = cluster.wait_for_primary();
    cluster.settle();
    let before = cluster.node(primary).unwrap().served().unwrap().seq.0;
    let keys = |shard| (0..).map(|key: u8| key.to_string()).filter(move |key| shard_of_key(key.as_bytes(), 2) == shard);
    let keys: Vec<_> = keys(0).zip(keys(1)).take(2).flat_map(<[_; 2]>::from).collect();
    let puts = keys.iter().map(|key| call(Put::new(key.clone(), ""))).collect();
    let tickets = cluster.submit_together(ClientId::default(), primary, puts);
    let outcomes: Vec<_> = tickets.into_iter().map(|ticket| cluster.wait(ticket)).collect();
    assert_eq!(cluster.node(primary).unwrap().served().unwrap().seq.0, before + 2);
    for (key, revision) in keys.into_iter().zip(revisions(&outcomes)) {
        let is_of_its_put = Compare::equal(key, CompareTarget::Mod(Revision(revision.unwrap())));
        let response = cluster.ask(&Request::Kv(Txn::when([is_of_its_put]).into())).unwrap().response;
        assert!(matches!(response, Response::Kv(OpResult::Txn(txn)) if txn.succeeded));
    }
}
