//! Attempts that come late, and numbers that are used twice.

use super::story::{found, story};
use crate::api::{Error, Once, Op, Outcome, Request, Revision};
use crate::engine::node::Call;
use crate::testing::sim::Cluster;
use crate::testing::sim::requests::{add, put};

fn attempt(cluster: &mut Cluster, op: Op, session: u64, retry_since: Option<Revision>) -> Outcome {
    let once = Some(Once { session, call: 1, done_below: 1, retry_since });
    let primary = cluster.wait_for_primary();
    let ticket = cluster.submit(primary, Call { once, ..Request::Kv(op).into() });
    cluster.wait(ticket)
}

#[test]
fn a_first_attempt_that_comes_after_its_session_is_forgotten_is_not_applied_by_any_primary() {
    story(3, |cluster| {
        let [_, successor, _] = cluster.roles();
        attempt(cluster, add("n", 1), 1, Some(Revision::FIRST)).unwrap();
        cluster.force_snapshot(successor, |cluster| {
            (2..300).for_each(|session| drop(attempt(cluster, add("n", 0), session, None).unwrap()));
        });
        assert_eq!(attempt(cluster, add("n", 1), 1, Some(Revision::FIRST)), Err(Error::ReceiptLapsed));
        for _ in 0..2 {
            assert_eq!(attempt(cluster, add("n", 1), 1, None), Err(Error::TimedOut));
            cluster.move_primary(successor);
        }
        assert_eq!(cluster.read(successor, "n"), found("1"));
    });
}

#[test]
fn another_request_under_a_used_number_is_not_acknowledged() {
    story(3, |cluster| {
        let [_, successor, _] = cluster.roles();
        let revision = attempt(cluster, put("k", "first"), 1, None).unwrap().header.revision;
        for _ in 0..2 {
            for other in [put("k", "second"), add("k", 1)] {
                assert_eq!(attempt(cluster, other, 1, None), Err(Error::CallReused));
            }
            assert_eq!(
                attempt(cluster, put("k", "first"), 1, Some(Revision::FIRST)).unwrap().header.revision,
                revision
            );
            cluster.move_primary(successor);
        }
    });
}
