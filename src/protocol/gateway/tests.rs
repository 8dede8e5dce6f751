use fastrand::Rng;
use serde_json::{Value, json};

use super::splitter::ObjectSplitter;
use super::{ROUTES, json, watch};
use crate::api::{Event, KeyValue, LeaseId, Revision, Stamp};
use crate::protocol::etcd::fuzzing::split;
use crate::protocol::etcd::services::watch::encode_event;
use crate::protocol::etcd::status::Code;
use crate::testing::fuzzing::pieces;

fn awkward_text(rng: &mut Rng) -> String {
    (0..rng.usize(..6)).filter_map(|_| rng.choice(['{', '}', '"', '\\', 'a', 'é', '\n', ' '])).collect()
}

fn random_object(rng: &mut Rng, depth: usize) -> Value {
    let member = |rng: &mut Rng| match rng.usize(..4) {
        0 if depth > 0 => random_object(rng, depth - 1),
        1 if depth > 0 => json!([random_object(rng, depth - 1), rng.i64(..)]),
        _ => awkward_text(rng).into(),
    };
    Value::Object((0..rng.usize(..4)).map(|_| (awkward_text(rng), member(rng))).collect())
}

#[test]
fn objects_come_out_whole_however_the_body_is_cut() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let objects: Vec<_> = (0..rng.usize(..5)).map(|_| random_object(rng, 3).to_string()).collect();
        let body: String = objects.iter().flat_map(|object| [object, rng.choice(["", " ", "\r\n"]).unwrap()]).collect();
        let splitter = ObjectSplitter::new(objects.iter().map(String::len).max().unwrap_or(0), usize::MAX);
        let (found, left_bytes) = split(splitter, pieces(body.as_bytes()));
        assert_eq!(found, objects, "seed {seed}");
        assert_eq!(left_bytes, Ok(0), "seed {seed}");
    }
}

#[test]
fn an_object_past_the_limit_is_refused_before_its_end() {
    let (_, failure) = split(ObjectSplitter::new(100, usize::MAX), pieces(&[b'{'; 101]));
    assert_eq!(failure.unwrap_err().code, Code::ResourceExhausted);
}

#[test]
fn each_object_may_have_as_many_items_as_the_limit() {
    let body = br#"{"a":[{},"{,"]} {"a":[1,2,3]} {"a":[1,2,3,"#;
    let (objects, failure) = split(ObjectSplitter::new(100, 3), pieces(body));
    assert_eq!((objects.len(), failure), (2, Err(crate::api::Error::TooManyOps.into())));
}

#[test]
fn deep_nesting_never_overflows_the_stack() {
    let nested = |open: &str, close: &str, depth| format!("{}{{}}{}", open.repeat(depth), close.repeat(depth));
    let parse = |text: String| json::to_protobuf(&ROUTES["kv/txn"].input, text.as_bytes());
    assert!(parse(nested(r#"{"success":[{"request_txn":"#, "}]}", 40)).is_ok());
    assert!(parse(nested(r#"{"success":[{"request_txn":"#, "}]}", 100_000)).is_err());
    assert_eq!(parse(nested(r#"{"unknown":"#, "}", 100_000)).unwrap_or_default(), "");
}

#[test]
fn an_event_is_spelled_as_the_mapping_of_its_protobuf() {
    let stamp = Stamp { create_revision: Revision(2), mod_revision: Revision(9), version: 3, lease: LeaseId(-7) };
    let deletion = Stamp { mod_revision: Revision(9), ..Stamp::default() };
    let kvs = [(&b"\xff?"[..], stamp), (b"", Stamp { lease: LeaseId::NONE, ..stamp }), (b"", deletion)];
    for kv in kvs.map(|(value, stamp)| KeyValue::new(b"\"k", value, stamp)) {
        for prev_kv in [None, Some(KeyValue::new(b"\"k", b"old", stamp))] {
            let event = Event { kv: kv.clone(), prev_kv };
            let mapped = json::from_protobuf(&ROUTES["watch"].output, encode_event(&event).into(), "", "").unwrap();
            assert_eq!(mapped, [br#"{"events":["#, &watch::event(&event)[1..], b"]}"].concat());
        }
    }
}
