//! Calls that arrive together are numbered together, and each still sees those before it.

use crate::api::{Compare, Error, Once, Op, OpResult, Outcome, Put, Request, Response, Txn};
use crate::engine::node::{Call, ClientId};
use crate::testing::sim::{Cluster, Setup};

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
fn two_attempts_of_one_write_in_one_batch_apply_once() {
    let once = Some(Once { session: 7, call: 1, done_below: 1, retry_since: None });
    let attempt = || Call { once, ..call(Put::new("a", "1")) };
    let outcomes = run_together(1, vec![attempt(), attempt(), call(Put::new("b", "2"))]);
    assert_eq!(revisions(&outcomes), [Ok(2), Ok(2), Ok(3)]);
}
