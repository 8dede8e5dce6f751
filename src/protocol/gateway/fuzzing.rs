//! A body is split as a JSON parser splits it, however it is cut, and each request survives a trip back through JSON.

use std::sync::LazyLock;

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;
use serde_json::Value;

use super::splitter::ObjectSplitter;
use super::{ROUTES, Route, json};
use crate::protocol::etcd::fuzzing::{check_translations, example_message, split};
use crate::protocol::etcd::status::Code;
use crate::testing::fuzzing::{Target, pieces};

const OBJECT_BYTES_MAX: usize = 16 << 10;
/// Only an object that is no JSON has more, and is within the limit on bytes.
const ITEMS_MAX: usize = OBJECT_BYTES_MAX / 2;

/// The first byte picks the path, and the rest is the body.
pub const GATEWAY: Target = Target {
    example: |rng| {
        let mut input = vec![rng.u8(..)];
        let descriptor = &route(input[0]).input;
        for _ in 0..rng.usize(1..3) {
            let message = example_message(rng, descriptor, 4).encode_to_vec();
            input.extend(json::from_protobuf(descriptor, message.into(), "", "\n").unwrap());
        }
        input
    },
    check: |input| {
        let Some((&path, body)) = input.split_first() else { return false };
        let found = split(ObjectSplitter::new(OBJECT_BYTES_MAX, ITEMS_MAX), [body]);
        assert_eq!(split(ObjectSplitter::new(OBJECT_BYTES_MAX, ITEMS_MAX), pieces(body)), found);
        let (objects, left_bytes) = found;
        let values = serde_json::Deserializer::from_slice(&body[..body.len().min(OBJECT_BYTES_MAX)]).into_iter();
        for (at, value) in values.map_while(Result::ok).take_while(Value::is_object).enumerate() {
            assert_eq!(serde_json::from_slice::<Value>(&objects[at]).unwrap(), value);
        }
        objects.iter().all(|object| check_object(route(path), object)) && left_bytes == Ok(0)
    },
};

/// Transactions, which alone nest, get every number that no path takes.
fn route(number: u8) -> &'static Route {
    static PATHS: LazyLock<Vec<&str>> = LazyLock::new(|| ROUTES.keys().copied().sorted().collect());
    &ROUTES[PATHS.get(usize::from(number / 2)).copied().unwrap_or("kv/txn")]
}

fn check_object(route: &Route, object: &Bytes) -> bool {
    let refusal = json::to_protobuf(&route.input, object).map(|message| {
        check_translations(&message);
        let text = json::from_protobuf(&route.input, message.clone(), "", "").expect("our own protobuf decodes");
        assert_eq!(json::to_protobuf(&route.input, &text), Ok(message));
    });
    refusal.inspect_err(|status| assert_eq!(status.code, Code::InvalidArgument)).is_ok()
}

#[test]
fn a_damaged_body_is_read_as_a_json_parser_reads_it_or_refused() {
    GATEWAY.check_seeded(300);
}
