//! Taking the first key of a span.

use super::story::{story, story_of};
use crate::api::{Error, OpResult, Request, Response, Span};
use crate::engine::meta::Format;
use crate::testing::sim::Setup;
use crate::testing::sim::requests::put;

#[test]
fn takers_on_every_member_get_each_key_once_and_in_order() {
    story(3, |cluster| {
        let jobs = Vec::from_iter((0..10).map(|job| format!("jobs/{job}")));
        for key in jobs.iter().rev().map(String::as_str).chain(["jobs", "other"]) {
            cluster.write(put(key.to_owned(), ""));
        }
        let take = Request::Take(Span::prefix("jobs/"));
        let tickets = Vec::from_iter((0..12).map(|taker| cluster.submit(taker % 3, take.clone().into())));
        let mut taken = Vec::new();
        for ticket in tickets {
            let reply = cluster.wait(ticket).unwrap();
            let Response::Kv(OpResult::Delete(result)) = reply.response else { panic!("not a deletion") };
            taken.extend(result.prev_kvs.iter().map(|kv| (reply.header.revision, kv.key().to_vec())));
        }
        taken.sort();
        assert_eq!(Vec::from_iter(taken.into_iter().map(|(_, key)| String::from_utf8(key).unwrap())), jobs);
    });
}

#[test]
fn a_take_is_never_forwarded_in_format_1() {
    story_of(
        |seed| Setup { format: Format::V1, ..Setup::new(seed) },
        |cluster| {
            let [_, follower, _] = cluster.roles();
            cluster.write(put("key", ""));
            assert_eq!(cluster.call(follower, Request::Take(Span::all())), Err(Error::NotPrimary));
        },
    );
}
