use std::collections::BTreeMap;

use super::story::{found, millis, story};
use crate::api::{Error, OpResult, Request, Response, Revision, Span};
use crate::engine::node::Lane;
use crate::engine::types::{ShardId, ShardSet};
use crate::testing::sim::requests::{add, delete, if_unchanged, put};
use crate::testing::sim::session::Session;
use crate::testing::sim::{Cluster, Crash, Cut};

#[test]
fn sixty_four_clients_add_to_one_counter_through_primary_kills_and_see_no_error() {
    const CLIENTS: usize = 64;
    const CALLS_EACH: usize = 8;
    story(3, |cluster| {
        let mut sessions: Vec<_> = (0..CLIENTS as u64).map(Session::new).collect();
        let (mut calls_made, mut sums, mut retries, mut kills) = ([0; CLIENTS], Vec::new(), 0, 0);
        let mut unanswered = BTreeMap::new();
        let mut due: Vec<_> = (0..CLIENTS).map(|client| (client, None)).collect();
        cluster.insist("every add is answered", &[], |cluster| {
            for (client, retry) in due.drain(..) {
                let call = retry.unwrap_or_else(|| {
                    calls_made[client] += 1;
                    sessions[client].begin(Request::Kv(add("counter", 1)), cluster.history().revision())
                });
                unanswered.insert(cluster.submit(client % 3, call.clone()).0, (client, call));
            }
            if let Some(primary) = cluster.primary().filter(|_| kills < 6) {
                kills += 1;
                cluster.run_for(millis(kills) / 2);
                cluster.crash(primary, if kills % 2 == 0 { Crash::Kill } else { Crash::PowerLoss });
            }
            for (ticket, outcome) in cluster.take_answers() {
                let (client, call) = unanswered.remove(&ticket.0).expect("it is a client's");
                if let Some(retry) = sessions[client].settle(call, &outcome) {
                    retries += 1;
                    due.push((client, Some(retry)));
                    continue;
                }
                let Ok(Response::Kv(OpResult::Add(sum))) = outcome.map(|reply| reply.response) else {
                    panic!("an error")
                };
                sums.push(sum.value);
                due.extend((calls_made[client] < CALLS_EACH).then_some((client, None)));
            }
            due.is_empty() && unanswered.is_empty()
        });
        sums.sort_unstable();
        assert_eq!(sums, (1..=(CLIENTS * CALLS_EACH) as i64).collect::<Vec<_>>());
        assert!(kills == 6 && retries > 0);
        cluster.settle();
        assert_eq!(cluster.read(0, "counter"), found(&sums.len().to_string()));
    });
}

#[test]
fn a_first_attempt_that_arrives_after_its_retry_did_nothing_does_nothing() {
    story(3, |cluster| {
        let [primary, paused, _] = cluster.roles();
        let mut session = Session::new(1);
        let first = session.begin(Request::Kv(delete(Span::key("k"))), Revision::FIRST);
        cluster.pause(paused, millis(200));
        let late = cluster.submit(paused, first.clone());
        let retry = cluster.submit(primary, session.settle(first, &Err(Error::TimedOut)).expect("it is retried"));
        let answer = cluster.wait(retry).map(|reply| reply.response);
        cluster.write(put("k", "made since"));
        assert_eq!(cluster.wait(late).map(|reply| reply.response), answer);
        assert_eq!(cluster.read(primary, "k"), found("made since"));
    });
}

#[test]
fn a_write_whose_primary_is_deposed_is_reported_as_in_doubt() {
    story(3, |cluster| {
        let [primary, first, second] = cluster.roles();
        [first, second].into_iter().for_each(|follower| cluster.network.cut(Cut::between(follower, primary)));
        let write = cluster.begin(primary, put("k", "x"));
        assert!(cluster.wait(write).is_err_and(Error::is_outcome_unknown));
        cluster.wait_for_successor(primary);
        assert_eq!(cluster.read(first, "k"), found("x"), "it did apply");
    });
}

#[test]
fn a_transaction_that_reached_only_some_shards_logs_is_dropped_whole_with_all_that_follows() {
    story(3, |cluster| {
        let [primary, first, second] = cluster.roles();
        let before = cluster.write(put("k", "kept"));
        cluster.settle();
        let stalled = ShardSet::only(ShardId(1));
        cluster.places().for_each(|place| cluster.stall_disk(place, stalled, millis(100)));
        cluster.begin(primary, put(cluster.key(1, "blocker"), "x"));
        cluster.run_for(millis(5));
        cluster.begin(primary, cluster.put_in_every_shard("torn", "x"));
        cluster.run_for(millis(5));
        let later = cluster.begin(primary, put(cluster.key(2, "later"), "x"));
        cluster.run_for(millis(20));
        assert!(cluster.take_answer(later).is_none() && cluster.history().revision() == before);

        cluster.cut_power_and_restart_all();
        cluster.settle();
        assert_eq!(cluster.read(first, cluster.key(0, "torn")), Ok(None));
        assert_eq!(cluster.read(second, cluster.key(2, "later")), Ok(None));
    });
}

/// Writes and failing compares, of which the followers get only the first.
fn write_a_tail_that_is_cut_off(cluster: &mut Cluster, primary: usize) {
    for step in 0..12 {
        if step == 8 {
            cluster.run_for(millis(30));
            for to in cluster.places() {
                cluster.network.cut(Cut { lane: Some(Lane::Bulk), ..Cut::between(primary, to) });
            }
        }
        let key = cluster.key(step % 4, "k");
        cluster.begin(primary, put(key.clone(), cluster.now().0.to_string()));
        cluster.begin(primary, if_unchanged(key.clone(), Revision(-1), vec![put(key, "never")]));
        cluster.run_for(millis(1));
    }
}

#[test]
fn every_node_replays_the_same_gapless_revisions_after_primaries_die_with_uncommitted_tails() {
    story(3, |cluster| {
        for _ in 0..4 {
            let primary = cluster.wait_for_primary();
            write_a_tail_that_is_cut_off(cluster, primary);
            cluster.crash(primary, Crash::Kill);
            cluster.network.heal();
            cluster.wait_for_successor(primary);
            cluster.revive(primary);
            cluster.settle();
        }
        let last = cluster.write(put("k", "last"));
        assert_eq!(last, Revision(1 + 4 * 8 + 1));
        for place in cluster.places() {
            let watcher = cluster.watch_from(place, Span::all(), Revision::FIRST);
            assert_eq!(cluster.revisions_watched(watcher), (2..=last.0).map(Revision).collect::<Vec<_>>());
        }
    });
}
