//! A node with little memory serves on, whatever its clients do. Input past a limit is refused before the rest of it
//! is sent.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use bytes::Bytes;
use flotilla::api::Error;
use flotilla::client::Wait;
use flotilla::protocol::etcd::framing::put_prefix;
use flotilla::wire::{self, Deframer, Kind, REPLY_BYTES_MAX};
use serde_json::{Value, json};

use crate::support::{CAP_MIB, Node, PATIENCE, under_limit, wait_until};

const MIB: usize = 1 << 20;
const DEPTH: usize = 100_000;

pub fn assert_serves(node: &Node) {
    let client = node.client();
    client.put("key", vec![7; MIB]).wait().unwrap();
    assert_eq!(client.get("key").wait().unwrap().unwrap().value().len(), MIB);
}

pub fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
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
    for message in [deep, wide(MIB / 2), wide(1 << 15)] {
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
