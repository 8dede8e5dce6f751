//! Many clients that ask for much and take little can't make a node outgrow its memory.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use flotilla::api::{LeaseId, LeaseRequest, Op, Put, Range, Request, Span, Txn, WatchCreate, WatchRequest};
use flotilla::client::Wait;
use flotilla::protocol::etcd::framing::PREFIX_BYTES;
use flotilla::protocol::etcd::proto;
use flotilla::wire::{self, Kind};
use prost::Message;
use rustix::process::{Pid, Resource, getrlimit, prlimit};
use serde_json::Value;

use crate::cgroups::Limit;
use crate::memory_cap::{assert_serves, send};
use crate::support::grpc::{DATA, Grpc};
use crate::support::{CAP_MIB, Node, eventually, wait_until};

const MIB: usize = 1 << 20;
const WIDE_TRANSACTIONS: &str = "--max-txn-ops=1000";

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
    let node = Node::capped(&[WIDE_TRANSACTIONS]);
    // The node has divided its cap. A control group counts only the pages in use, so this test goes by those too.
    prlimit(Pid::from_raw(node.pid().cast_signed()), Resource::Data, getrlimit(Resource::Data)).unwrap();
    serve_every_kind_of_client(&node);
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    assert!(peak.trim().parse::<usize>().unwrap() < CAP_MIB << 10, "{peak} KiB");
}

#[test]
#[ignore = "it needs a control group"]
fn nor_can_they_under_cgroups_which_count_the_kernel_s_memory_too() {
    for shards in ["--shards=1", "--shards=4"] {
        let (limit, mut node) = (Limit::new(CAP_MIB as u64), Node::new("limited", &[shards, WIDE_TRANSACTIONS]));
        limit.start(&mut node);
        node.wait_until_serving();
        serve_every_kind_of_client(&node);
        node.stop();
    }
}

fn serve_every_kind_of_client(node: &Node) {
    const WATCHES: usize = 40_000;
    const LEASES: u64 = 2000;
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
    let grant = Request::Lease(LeaseRequest::Grant { id: LeaseId::default(), ttl_seconds: 600 });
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
        (5, post("maintenance/snapshot", "{}")),
        (5, native(|out| (0..LEASES).for_each(|id| wire::put_request(out, id, &grant, None)))),
        (5, post("lease/leases", "{}")),
        (5, requests(Put::new("busy/native", "v").into(), 1000)),
        (100, native(|_| {})),
    ];
    let mut crowd: Vec<_> =
        stalled.iter().flat_map(|(count, bytes)| (0..*count).map(|_| send_and_stall(node, bytes))).collect();
    type Start = fn(&mut Grpc);
    let calls: [(usize, Start); 8] = [
        (40, |deaf| deaf.watch(b"a", b"z")),
        (10, |deaf| deaf.ask(b"large/0", b"", 100)),
        (10, |deaf| deaf.ask(b"small/0/0", b"", 1000)),
        (5, |deaf| deaf.ask(b"small/", b"small0", 20)),
        (1, |deaf| deaf.lock(50)),
        (5, |deaf| deaf.put(b"busy/grpc", 500)),
        (5, |deaf| deaf.grant(500)),
        (5, |deaf| deaf.snapshot()),
    ];
    let mut grpc_crowd: Vec<_> =
        calls.iter().flat_map(|(count, start)| (0..*count).map(|_| grpc(node, 1 << 16, *start))).collect();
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
    // Buffers of many sizes come and go, which leaves an allocator with the most memory that it isn't using.
    std::thread::scope(|scope| {
        for seed in 0..16 {
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(seed);
                for _ in 0..4 {
                    // A put that names no key is refused only once it has been parsed.
                    let body = format!(r#"{{"value":"{}"}}"#, "AAAA".repeat(rng.usize(MIB / 32..MIB / 3)));
                    send(node.client_address(), &post("kv/put", &body)).read_to_end(&mut Vec::new()).ok();
                }
            });
        }
    });
    let large_put = requests(Put::new("half", vec![7; MIB]).into(), 1);
    let large_post = post("kv/put", &format!(r#"{{"key":"YQ==","value":"{}"}}"#, "A".repeat(MIB)));
    for whole in [large_put, large_post] {
        crowd.extend((0..40).map(|_| send_and_stall(node, &whole[..MIB])));
    }
    grpc_crowd.extend((0..200).map(|_| grpc(node, 0, |_| {})));
    assert_eq!(client.delete(Span::prefix("large/")).wait(), Ok(44));
    client.compact(client.put("polite", "served").wait().unwrap()).wait().unwrap();
    assert_eq!(client.get("polite").wait().unwrap().unwrap().value(), b"served");
    assert!(node.metric("etcd_debugging_mvcc_watcher_total") < WATCHES as f64);
    assert!(node.metric(r#"flotilla_client_memory_bytes{class="connections"}"#) > MIB as f64);

    watcher.shutdown(Shutdown::Both).ok();
    drop((crowd, grpc_crowd, reading.join()));
    wait_until("the watches are freed", || node.metric("etcd_debugging_mvcc_watcher_total") == 0.0);
    let held = |class| node.metric(&format!(r#"flotilla_client_memory_bytes{{class="{class}"}}"#));
    wait_until("the account is given back", || {
        ["requests", "replies", "bulky_replies", "events"].map(held) == [0.0; 4]
    });
    assert_serves(node);
}
