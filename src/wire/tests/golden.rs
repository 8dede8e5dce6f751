//! The frames in `schema/golden_frames.txt`, which the Go and Python clients check too.

use super::*;

const GOLDEN: &str = include_str!("../../../schema/golden_frames.txt");

fn golden(name: &str) -> Vec<u8> {
    let hex = GOLDEN.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).unwrap_or_default();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn assert_golden<T: Decode + PartialEq + Debug>(name: &str, bytes: &[u8], value: &T) {
    let hex = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    assert!(golden(name) == bytes, "the frame is now:\n{name} {hex}");
    assert_eq!(decode(bytes).as_ref(), Ok(value));
}

/// Builders may lay a table out differently, so each language has its own line, and all must mean the same.
fn assert_sent_by_all<T: Decode + PartialEq + Debug>(name: &str, bytes: &[u8], value: &T) {
    assert_golden(&format!("rust.{name}"), bytes, value);
    let theirs = golden(&format!("go.{name}"));
    assert_eq!(theirs[4..HEADER_BYTES], bytes[4..HEADER_BYTES], "the kind and id of go.{name}");
    assert_eq!(decode(&theirs).as_ref(), Ok(value), "go.{name}");
}

#[test]
fn every_client_sends_the_same_requests() {
    let once = |call| Some(Once { session: 7, call, done_below: call, retry_since: None });
    let swap = Txn::when([Compare::equal("greeting", CompareTarget::Value("hello".into()))]);
    for (id, name, op, once) in [
        (1, "put", Op::from(Put::new("greeting", "hello")), once(1)),
        (2, "get", Range::new(Span::key("greeting")).into(), None),
        (3, "txn", swap.then([Put::new("greeting", "bye")]).into(), once(3)),
    ] {
        let request = Request::Kv(op);
        assert_sent_by_all(name, &framed(|out| put_request(out, id, &request, once)), &Invocation { request, once });
    }
    let watch = WatchRequest::Create(WatchCreate {
        span: Span::key("greeting"),
        start_revision: Revision(2),
        fragment: true,
        ..WatchCreate::default()
    });
    assert_sent_by_all("watch", &framed(|out| put_message(out, Kind::WATCH, 4, &watch)), &watch);
}

#[test]
fn the_server_sends_the_golden_answers() {
    let header =
        |revision| Header { cluster: ClusterId(10), member: MemberId(11), revision: Revision(revision), term: Term(2) };
    let kv = |value: &[u8], version| {
        let stamp =
            Stamp { create_revision: Revision(2), mod_revision: Revision(version + 1), version, lease: LeaseId::NONE };
        KeyValue::new(b"greeting", value, stamp)
    };
    let info = Info {
        header: header(1),
        primary: Some(MemberId(11)),
        shard_count: 4,
        request_bytes_max: 1536 << 10,
        ..Info::default()
    };
    assert_golden("server.info", &framed(|out| put_message(out, Kind::INFO, 0, &info)), &info);

    let put = || OpResult::Put(PutResult::default());
    for (id, name, revision, result) in [
        (1, "server.put", 2, put()),
        (2, "server.get", 2, OpResult::Range(RangeResult { kvs: vec![kv(b"hello", 1)], more: false, count: 1 })),
        (
            3,
            "server.txn",
            3,
            OpResult::Txn(TxnResult { succeeded: true, steps: vec![TxnStep { after_change: true, result: put() }] }),
        ),
    ] {
        let reply = Reply { header: header(revision), response: Response::Kv(result) };
        assert_golden(name, &framed(|out| put_message(out, Kind::REPLY, id, &reply)), &reply);
    }

    let events = [kv(b"hello", 1), kv(b"bye", 2)].map(|kv| Event { kv, prev_kv: None }).into();
    for (name, revision, notice) in [
        ("server.created", 3, WatchNotice::Created),
        ("server.events", 3, WatchNotice::Events { events, fragment: false }),
    ] {
        let response = WatchResponse { id: WatchId(0), revision: Revision(revision), notice };
        assert_golden(name, &framed_watch_response(4, &response), &response);
    }
    assert_golden("server.failure", &framed(|out| put_error(out, 5, Error::EmptyKey)), &Error::EmptyKey);
}
