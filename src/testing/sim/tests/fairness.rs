use super::story::{millis, seconds, story_of};
use crate::api::{Error, Op, Outcome, Request, Span, Txn};
use crate::engine::node::{Call, ClientId};
use crate::testing::sim::cluster::SLOW_CLIENT;
use crate::testing::sim::requests::get;
use crate::testing::sim::{Cluster, Setup};

const GREEDY: ClientId = ClientId(1);
const POLITE: ClientId = ClientId(2);

/// One client sends 100 of `op` over 40 keys, and then another sends one. Gives the answers in their order.
fn with_answers(op: &Op, jobs_max: usize, check: impl Fn(Vec<(ClientId, Outcome)>)) {
    let setup = |seed| {
        let mut setup = Setup { nodes: 1, cores_max: 1, poll_latency: millis(5), ..Setup::new(seed) };
        setup.settings.limits.jobs_per_core_max = jobs_max;
        setup.settings.request_timeout = seconds(50);
        setup
    };
    story_of(setup, |cluster: &mut Cluster| {
        (0..10).for_each(|name| _ = cluster.write(cluster.put_in_every_shard(&format!("{name}/"), "x")));
        let call = || Call::internal(Request::Kv(op.clone()));
        (0..100).for_each(|_| _ = cluster.submit_as(GREEDY, 0, call()));
        cluster.run_for(millis(2));
        cluster.submit_as(POLITE, 0, call());
        cluster.run_to(|cluster| !cluster.has_unanswered());
        check(cluster.take_answers().into_iter().map(|(ticket, outcome)| (ticket.client(), outcome)).collect());
    });
}

fn served_before_polite(answers: &[(ClientId, Outcome)]) -> usize {
    let mut served = answers.iter().filter(|(_, outcome)| outcome.is_ok());
    served.position(|(client, _)| *client == POLITE).expect("the polite client is served")
}

#[test]
fn a_long_range_overtakes_those_of_a_greedy_client_whose_excess_is_refused() {
    with_answers(&get(Span::all()), 16, |answers| {
        let errors: Vec<_> = answers.iter().filter_map(|(_, outcome)| outcome.as_ref().err()).collect();
        assert!(!errors.is_empty() && errors.iter().all(|error| **error == Error::TooManyRequests));
        assert!(served_before_polite(&answers) <= 8);
    });
}

#[test]
fn clients_take_turns_at_transactions_over_ranges() {
    for success in [vec![get(Span::all())], vec![get(Span::prefix("absent")); 128]] {
        with_answers(&Op::Txn(Txn { success, ..Txn::default() }), 100, |answers| {
            assert!(answers.iter().all(|(_, outcome)| outcome.is_ok()));
            assert!(served_before_polite(&answers) <= 8);
        });
    }
}

#[test]
fn a_slow_client_has_all_its_ranges_served_because_they_wait_outside_the_engine() {
    let setup = |seed| Setup { nodes: 1, cores_max: 1, ..Setup::new(seed) };
    story_of(setup, |cluster: &mut Cluster| {
        (0..4).for_each(|name| _ = cluster.write(cluster.put_in_every_shard(&format!("{name}/"), "x")));
        // Far more than the engine's line holds.
        let (calls, began) = (vec![Call::internal(Request::Kv(get(Span::all()))); 200], cluster.now());
        cluster.submit_together(SLOW_CLIENT, 0, calls);
        while cluster.has_unanswered() {
            assert!(cluster.now() - began < millis(100_000));
            cluster.run_for(millis(100));
        }
        assert!(cluster.take_answers().iter().all(|(_, outcome)| outcome.is_ok()));
    });
}
