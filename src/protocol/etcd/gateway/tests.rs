use fastrand::Rng;
use prost::Message;
use serde_json::{Value, json};

use super::splitter::ObjectSplitter;
use super::{ROUTES, json};
use crate::protocol::etcd::inbound::Splitter;
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::Code;
use crate::protocol::etcd::tests::{damaged, split};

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
        let mut splitter = ObjectSplitter::new(objects.iter().map(String::len).max().unwrap_or(0), usize::MAX);
        let (found, failure) = split(rng, &mut splitter, body.into());
        assert_eq!(found, objects, "seed {seed}");
        assert_eq!((failure, splitter.held_bytes()), (None, 0), "seed {seed}");
    }
}

#[test]
fn a_damaged_body_is_read_as_a_json_parser_reads_it_or_refused() {
    let valid =
        br#"{"compare":[{"key":"YQ==","target":"MOD","mod_revision":"7"}],"success":[{"request_put":{"key":"YQ"}}]}"#;
    let mut accepted = 0;
    for seed in 0..5000 {
        let rng = &mut Rng::with_seed(seed);
        let body = damaged(rng, valid);
        let (objects, _) = split(rng, &mut ObjectSplitter::new(1000, usize::MAX), body.clone());
        let first = serde_json::Deserializer::from_slice(&body).into_iter::<Value>().next().unwrap();
        if let Ok(object @ Value::Object(_)) = first {
            assert_eq!(serde_json::from_slice::<Value>(&objects[0]).unwrap(), object, "seed {seed}");
        }
        match objects.first().map(|object| json::to_protobuf(&ROUTES["kv/txn"].input, object)) {
            Some(Ok(message)) => accepted += proto::TxnRequest::decode(message).map(|_| 1).unwrap(),
            Some(Err(status)) => assert_eq!(status.code, Code::InvalidArgument, "seed {seed}"),
            None => {}
        }
    }
    assert!(accepted > 100, "some damage is harmless");
}

#[test]
fn an_object_past_the_limit_is_refused_before_its_end() {
    let (_, failure) = split(&mut Rng::with_seed(0), &mut ObjectSplitter::new(100, usize::MAX), "{".repeat(101).into());
    assert_eq!(failure.unwrap().code, Code::ResourceExhausted);
}

#[test]
fn deep_nesting_never_overflows_the_stack() {
    let nested = |open: &str, close: &str, depth| format!("{}{{}}{}", open.repeat(depth), close.repeat(depth));
    let parse = |text: String| json::to_protobuf(&ROUTES["kv/txn"].input, text.as_bytes());
    assert!(parse(nested(r#"{"success":[{"request_txn":"#, "}]}", 40)).is_ok());
    assert!(parse(nested(r#"{"success":[{"request_txn":"#, "}]}", 100_000)).is_err());
    assert_eq!(parse(nested(r#"{"unknown":"#, "}", 100_000)).unwrap_or_default(), "");
}
