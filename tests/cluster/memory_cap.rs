//! A node with little memory serves on, whatever its clients do. Input past a limit is refused before the rest of it
//! is sent.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use flotilla::api::{Error, Op, Put, Range, Request, Span, Txn, WatchCreate, WatchRequest};
use flotilla::client::Wait;
use flotilla::protocol::etcd::framing::{PREFIX_BYTES, put_prefix};
use flotilla::protocol::etcd::proto;
use flotilla::wire::{self, Deframer, Kind, REPLY_BYTES_MAX};
use prost::Message;
use rustix::process::{Pid, Resource, getrlimit, prlimit};
use serde_json::{Value, json};

use crate::support::grpc::{DATA, Grpc};
use crate::support::{CAP_MIB, Node, PATIENCE, eventually, under_limit, wait_until};

const MIB: usize = 1 << 20;
const DEPTH: usize = 100_000;

fn assert_serves(node: &Node) {
    let client = node.client();
    client.put("key", vec![7; MIB]).wait().unwrap();
    assert_eq!(client.get("key").wait().unwrap().unwrap().value().len(), MIB);
}

fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PATIENCE)).unwrap();
    // The node may refuse it, and close the connection, before the end.
    socket.write_all(bytes).ok();
    socket
}

#[test]
fn the_cap_ends_a_node_that_holds_more() {
    let mut node = Node::capped(&["--quota-backend-bytes=1000000000"]);
    let client = node.client().with_timeout(Duration::from_secs(1));
    let has_run_out = || node.log().contains("memory allocation of");
    let mut stored_mib = 0;
    wait_until("the node runs out of memory", || {
        while stored_mib <= CAP_MIB && client.put("key", vec![7; MIB]).wait().is_ok() {
            stored_mib += 1;
        }
        assert!(stored_mib <= CAP_MIB, "the cap doesn't bind");
        has_run_out()
    });
    assert!(!node.wait_for_exit().success());
}

#[test]
fn a_restart_fits_where_the_logs_and_their_history_would_not() {
    let mut node = Node::alone(&["--shards=4"]);
    let client = node.client();
    for round in 0..CAP_MIB * 3 / 4 {
        let revision = client.put(format!("key{}", round % 16), vec![7; MIB]).wait().unwrap();
        client.compact(revision).wait().unwrap();
    }
    node.kill();
    node.start_with(under_limit(&format!("-c 0 && ulimit -d {}", CAP_MIB << 10)));
    node.wait_until_serving();
    assert_eq!(node.client().get("key0").wait().unwrap().unwrap().value().len(), MIB);
}

#[test]
fn a_native_frame_of_gigabytes_is_refused_by_its_header() {
    let node = Node::capped(&[]);
    let mut start = Vec::new();
    wire::put_preface(&mut start);
    wire::put_frame(&mut start, Kind::REQUEST, 1, &[]);
    start[wire::PREFACE_BYTES..][..4].fill(0xff);
    let (mut socket, mut deframer) = (send(node.client_address(), &start), Deframer::new(REPLY_BYTES_MAX));
    socket.read_exact(&mut [0; wire::PREFACE_BYTES]).unwrap();
    let refusal = loop {
        match deframer.next_frame().map(Result::unwrap) {
            Some(frame) if frame.kind == Kind::FAILURE => break (frame.id, frame.decode()),
            Some(_) => {}
            None => {
                let mut byte = [0];
                socket.read_exact(&mut byte).unwrap();
                deframer.push(&byte);
            }
        }
    };
    assert_eq!(refusal, (1, Ok(Error::RequestTooLarge)));
    // A client that sends the body all the same.
    let body = vec![0; MIB];
    (0..2 * CAP_MIB).for_each(|_| socket.write_all(&body).unwrap());
    assert_serves(&node);
}

/// The `grpc-message` of a transaction whose stream carries `data` and stays open.
fn grpc_refusal(node: &Node, data: Vec<u8>) -> String {
    let call = async {
        let socket = tokio::net::TcpStream::connect(node.client_address()).await.unwrap();
        let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let request = http::Request::post(format!("{}/etcdserverpb.KV/Txn", node.client_url()));
        let request = request.header("content-type", "application/grpc").body(()).unwrap();
        let (response, mut stream) = client.send_request(request, false).unwrap();
        stream.send_data(Bytes::from(data), false).unwrap();
        let response = response.await.unwrap();
        percent_encoding::percent_decode(response.headers()["grpc-message"].as_bytes()).decode_utf8_lossy().into_owned()
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, call).await.unwrap() })
}

#[test]
fn grpc_messages_that_are_huge_deep_or_wide_are_refused() {
    let node = Node::capped(&[]);
    let framed = |length, message: &[u8]| {
        let mut data = Vec::new();
        put_prefix(length, &mut data);
        [&data, message].concat()
    };
    let refusal = grpc_refusal(&node, framed(u32::MAX as usize, &[]));
    assert!(refusal.contains("larger than max"), "{refusal}");

    // Written backwards: a transaction's `success` holds an operation, whose `request_txn` holds a transaction.
    let mut deep = Vec::new();
    for tag in [0x22, 0x12].repeat(DEPTH) {
        let mut field = vec![tag];
        prost::encode_length_delimiter(deep.len(), &mut field).unwrap();
        deep.extend(field.iter().rev());
    }
    deep.reverse();
    // Each operation is an empty transaction. The narrower is the widest that is decoded whole.
    let wide = |op_count| [0x12, 2, 0x22, 0].repeat(op_count);
    for message in [deep, wide(MIB / 2), wide(1 << 18)] {
        let refusal = grpc_refusal(&node, framed(message.len(), &message));
        assert!(refusal.contains("too many operations"), "{refusal}");
    }
    assert_serves(&node);
}

fn http_status(node: &Node, headers: &str, body: &str) -> String {
    let request = format!("POST /v3/kv/txn HTTP/1.1\r\nHost: node\r\n{headers}\r\n\r\n{body}");
    let mut start = [0; "HTTP/1.1 200".len()];
    send(node.client_address(), request.as_bytes()).read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start["HTTP/1.1 ".len()..]).into_owned()
}

#[test]
fn http_requests_that_are_huge_deep_or_wide_are_refused() {
    let node = Node::capped(&[]);
    let endless_text = format!(r#"{{"compare":[{{"key":"{}"#, "A".repeat(5 * MIB));
    assert_eq!(http_status(&node, "Content-Length: 8000000000", &endless_text), "429");
    assert_eq!(http_status(&node, "Transfer-Encoding: chunked", &format!("200000000\r\n{endless_text}")), "429");
    assert_eq!(http_status(&node, &format!("Long: {}", "a".repeat(MIB)), ""), "431");

    let deep = format!("{}{{}}{}", r#"{"success":[{"request_txn":"#.repeat(DEPTH), "}]}".repeat(DEPTH));
    let wide = |part: &str, count| format!(r#"{{"compare":[{}{{}}]}}"#, part.repeat(count));
    // The last is just within the limit on items, and so is parsed whole.
    for body in [deep, wide(r#"{"key":"YQ"},"#, 4 * MIB / 14), wide(r#"{"key":"YQ"},"#, 87_000)] {
        assert_eq!(http_status(&node, &format!("Content-Length: {}", body.len()), &body), "400");
    }
    assert_serves(&node);
}

/// Sends a handshake that states this length, and gives the answer.
fn greet(node: &Node, length: usize, hello: &str) -> (TcpStream, Value) {
    let word = [b"FLPR\x01\0\0\0", &(length as u32).to_le_bytes()[..], hello.as_bytes()].concat();
    let (mut socket, mut head) = (send(node.peer_address(), &word), [0; 12]);
    socket.read_exact(&mut head).unwrap();
    let mut answer = vec![0; u32::from_le_bytes(*head.last_chunk().unwrap()) as usize];
    socket.read_exact(&mut answer).unwrap();
    (socket, serde_json::from_slice(&answer).unwrap())
}

#[test]
fn a_peer_gets_no_memory_for_a_length_that_it_only_states() {
    let node = Node::capped(&[]);
    let refusal = |length, hello| greet(&node, length, hello).1["Refused"]["Unreadable"].to_string();
    assert!(refusal(u32::MAX as usize, "").contains("too large"));
    let deep = format!(r#"{{"Link":{{"unknown":{}"#, "[".repeat(DEPTH));
    assert!(refusal(deep.len(), &deep).contains("malformed"));

    let header = node.client().status().wait().unwrap().header;
    let identity = std::fs::read_to_string(node.data_dir().join("store/identity")).unwrap();
    let identity: Value = serde_json::from_str(identity.split_once('\n').unwrap().1).unwrap();
    let from = json!({ "cluster": identity["cluster"], "member": 1, "shard_count": 1, "directory": 1 });
    let hello =
        json!({ "Link": { "from": from, "urls": [], "to": header.member.0, "core": 0, "reads": 2 } }).to_string();
    // Past the limit the node hangs up. At the limit it waits for the frame, until we do.
    for (frame_bytes, is_allowed) in [(u32::MAX, false), (256 << 20, true)] {
        let (mut socket, answer) = greet(&node, hello.len(), &hello);
        assert!(answer.get("Admitted").is_some(), "{answer}");
        socket.write_all(&frame_bytes.to_le_bytes()).unwrap();
        if is_allowed {
            socket.write_all(&vec![0; 8 * MIB]).unwrap();
            socket.shutdown(Shutdown::Write).unwrap();
        }
        socket.read_to_end(&mut Vec::new()).expect("the node hangs up, after any signs that it was reading");
    }
    assert_serves(&node);
}

/// Sends what fits at once, and never reads.
fn send_and_stall(node: &Node, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(node.client_address()).unwrap();
    socket.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
    socket.write_all(bytes).ok();
    socket
}

fn native(put: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::put_preface(&mut bytes);
    put(&mut bytes);
    bytes
}

fn post(path: &str, body: &str) -> Vec<u8> {
    format!("POST /v3/{path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into_bytes()
}

/// From `a` up to `z`.
const JSON_SPAN: &str = r#""key":"YQ==","range_end":"eg==""#;

fn json_watch() -> Vec<u8> {
    post("watch", &format!(r#"{{"create_request":{{{JSON_SPAN},"prev_kv":true}}}}"#))
}

fn grpc(node: &Node, window_bytes: u32, start: impl Fn(&mut Grpc)) -> Grpc {
    let mut connection = Grpc::connect(node.client_address(), window_bytes);
    start(&mut connection);
    connection
}

fn put_large_values(client: &flotilla::client::Client, count: usize) {
    (0..count).for_each(|number| _ = client.put(format!("large/{number}"), vec![7; MIB]).wait().unwrap());
}

#[test]
fn a_large_delete_reaches_its_readers_whole_and_is_not_copied_for_each_idle_watcher() {
    const VALUES: usize = 16;
    let node = Node::alone(&["--shards=2"]);
    let client = node.client();
    put_large_values(&client, VALUES);
    let _idle_grpc: Vec<_> = (0..80).map(|_| grpc(&node, 1 << 16, |idle| idle.watch(b"a", b"z"))).collect();
    let _idle_json: Vec<_> = (0..20).map(|_| send(node.client_address(), &json_watch())).collect();
    let mut reader = grpc(&node, 1 << 30, |reader| reader.watch(b"a", b"z"));
    let json_reader = BufReader::new(send(node.client_address(), &json_watch()));
    wait_until("all watch", || node.metric("etcd_debugging_mvcc_watcher_total") == 102.0);
    client.delete(Span::prefix("large/")).wait().unwrap();

    let mut data = Vec::new();
    let events = loop {
        let length = data.get(1..PREFIX_BYTES).map(|length| u32::from_be_bytes(length.try_into().unwrap()) as usize);
        if let Some(end) = length.map(|length| PREFIX_BYTES + length).filter(|&end| end <= data.len()) {
            let response = proto::WatchResponse::decode(&data[PREFIX_BYTES..end]).unwrap();
            data.drain(..end);
            if !response.created {
                break response.events;
            }
        } else {
            let frame = eventually("a frame comes", || reader.receive().ok_or(()));
            data.extend(if frame.kind == DATA { frame.payload } else { Vec::new() });
        }
    };
    assert_eq!(events.len(), VALUES);
    assert!(events.iter().all(|event| event.prev_kv.as_ref().unwrap().value == vec![7; MIB]));
    let line = json_reader.lines().map(Result::unwrap).find(|line| line.contains("events")).unwrap();
    let line: Value = serde_json::from_str(&line).unwrap();
    let lengths = line["result"]["events"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["prev_kv"]["value"].as_str().unwrap().len());
    assert_eq!(Vec::from_iter(lengths), [MIB.div_ceil(3) * 4; VALUES]);
    // A copy for each would take over 1,600 MiB.
    assert!(node.metric("process_resident_memory_bytes") < 400e6);
}

#[test]
fn every_kind_of_client_at_once_cannot_get_the_node_killed() {
    const WATCHES: usize = 40_000;
    let node = Node::capped(&["--max-txn-ops=1000"]);
    // The node has divided its cap. A control group counts only the pages in use, so this test goes by those too.
    prlimit(Pid::from_raw(node.pid().cast_signed()), Resource::Data, getrlimit(Resource::Data)).unwrap();
    let client = node.client();
    // Nine tenths of the quota, with the history that the writes below keep.
    put_large_values(&client, 44);
    for batch in 0..10 {
        let puts = (0..1000).map(|number| Put::new(format!("small/{batch}/{number}"), vec![7; 800]).into());
        client.execute(Txn { success: puts.collect(), ..Txn::default() }).wait().unwrap();
    }

    let create = |span| WatchRequest::Create(WatchCreate { span, prev_kv: true, ..WatchCreate::default() });
    let requests = |op: Op, count| {
        native(|out| (0..count).for_each(|id| wire::put_request(out, id, &Request::Kv(op.clone()), None)))
    };
    // Between them they ask for over 10 GiB.
    let stalled = [
        (20, native(|out| wire::put_message(out, Kind::WATCH, 1, &create(Span::all())))),
        (20, json_watch()),
        (20, requests(Range::new(Span::key("large/0")).into(), 200)),
        (10, requests(Range::new(Span::prefix("small/")).into(), 20)),
        (5, requests(Range::new(Span::prefix("large/")).into(), 20)),
        (10, post("kv/range", r#"{"key":"bGFyZ2UvMA=="}"#)),
        (5, post("kv/range", &format!("{{{JSON_SPAN}}}"))),
        (5, native(|out| (0..8).for_each(|id| wire::put_message(out, Kind::RANGE, id, &Range::new(Span::all()))))),
        (5, native(|out| (0..8).for_each(|id| wire::put_frame(out, Kind::BACKUP, id, &[])))),
    ];
    let mut crowd: Vec<_> =
        stalled.iter().flat_map(|(count, bytes)| (0..*count).map(|_| send_and_stall(&node, bytes))).collect();
    type Start = fn(&mut Grpc);
    let calls: [(usize, Start); 5] = [
        (40, |deaf| deaf.watch(b"a", b"z")),
        (10, |deaf| deaf.ask(b"large/0", b"", 100)),
        (10, |deaf| deaf.ask(b"small/0/0", b"", 1000)),
        (5, |deaf| deaf.ask(b"small/", b"small0", 20)),
        (1, |deaf| deaf.lock(50)),
    ];
    let mut grpc_crowd: Vec<_> =
        calls.iter().flat_map(|(count, start)| (0..*count).map(|_| grpc(&node, 1 << 16, *start))).collect();
    // More watches than the account holds, from a client that reads every answer.
    let mut watcher = send(node.client_address(), &native(|_| {}));
    let mut answers = watcher.try_clone().unwrap();
    let reading = std::thread::spawn(move || std::io::copy(&mut answers, &mut std::io::sink()));
    let mut creates = Vec::new();
    for number in 0..WATCHES {
        wire::put_message(&mut creates, Kind::WATCH, 1, &create(Span::key(format!("quiet/{number}"))));
        wire::put_frame(&mut creates, Kind::CREDIT, 1, &100u32.to_le_bytes());
    }
    watcher.write_all(&creates).ok();

    // The stalled clients keep alive what these writes replace and compaction discards.
    for number in 0..20 {
        let revision = client.put(format!("large/{number}"), vec![8; MIB]).wait().unwrap();
        if number % 4 == 3 {
            client.compact(revision).wait().unwrap();
        }
    }
    let large_put = requests(Put::new("half", vec![7; MIB]).into(), 1);
    let large_post = post("kv/put", &format!(r#"{{"key":"YQ==","value":"{}"}}"#, "A".repeat(MIB)));
    for whole in [large_put, large_post] {
        crowd.extend((0..40).map(|_| send_and_stall(&node, &whole[..MIB])));
    }
    grpc_crowd.extend((0..200).map(|_| grpc(&node, 0, |_| {})));
    assert_eq!(client.delete(Span::prefix("large/")).wait(), Ok(44));
    client.compact(client.put("polite", "served").wait().unwrap()).wait().unwrap();
    assert_eq!(client.get("polite").wait().unwrap().unwrap().value(), b"served");
    assert!(node.metric("etcd_debugging_mvcc_watcher_total") < WATCHES as f64);

    watcher.shutdown(Shutdown::Both).ok();
    drop((crowd, grpc_crowd, reading.join()));
    wait_until("the watches are freed", || node.metric("etcd_debugging_mvcc_watcher_total") == 0.0);
    assert_serves(&node);
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    assert!(peak.trim().parse::<usize>().unwrap() < CAP_MIB << 10, "{peak} KiB");
}
