//! Clients that are too many, too slow or too greedy harm nobody else.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use flotilla::api::{Op, OpResult, Put, Range, Reply, Request, Response, Span, Txn};
use flotilla::client::Wait;
use flotilla::wire::{Deframer, Kind, REPLY_BYTES_MAX, put_preface, put_request};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::grpc::{DATA, Grpc, HEADERS};
use crate::support::{Node, PATIENCE, eventually, under_limit, wait_until};

/// A connection that has sent the native preface and then `bytes`.
fn connect(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut preface = Vec::new();
    put_preface(&mut preface);
    // The server may have closed it already.
    socket.write_all(&[&preface, bytes].concat()).ok();
    socket
}

fn is_served(mut socket: &TcpStream) -> bool {
    socket.read_exact(&mut [0; 4]).is_ok()
}

fn frame(request: Op) -> Vec<u8> {
    let mut frame = Vec::new();
    put_request(&mut frame, 1, &Request::Kv(request), None);
    frame
}

/// Enough to fill several log segments, each of which is a file to open.
fn write_a_lot(client: &flotilla::client::Client) {
    (0..12).for_each(|_| _ = client.put("large", vec![7; 1 << 20]).wait().unwrap());
}

#[test]
fn connections_past_the_limit_are_closed_and_leave_descriptors_for_the_log() {
    let mut node = Node::new("crowded", &["--shards=1"]);
    node.start_with(under_limit("-n 200"));
    node.wait_until_serving();
    let client = node.client();
    client.put("key", "").wait().unwrap();
    let crowd: Vec<_> = (0..300).map(|_| connect(node.client_address(), &[])).collect();
    let served = crowd.iter().filter(|socket| is_served(socket)).count();
    assert!((50..200).contains(&served), "{served}");
    node.wait_for_log("too many are open");
    write_a_lot(&client);
    assert_eq!(node.metric("flotilla_client_connections"), served as f64 + 2.0);
    drop(crowd);
    wait_until("there is room again", || is_served(&connect(node.client_address(), &[])));
}

#[test]
fn running_out_of_descriptors_only_delays_connections_and_writes() {
    let node = Node::alone(&["--shards=1"]);
    let client = node.client();
    client.put("key", "before").wait().unwrap();
    let pid = Pid::from_raw(node.pid().cast_signed());
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let ample = prlimit(pid, Resource::Nofile, Rlimit { current: Some(0), maximum }).unwrap();
    let crowd: Vec<_> = (0..20).map(|_| connect(node.client_address(), &[])).collect();
    node.wait_for_log("can't accept a connection");
    let writer = std::thread::spawn(move || write_a_lot(&client));
    node.wait_for_log("storage waits for a file descriptor");
    prlimit(pid, Resource::Nofile, ample).unwrap();
    writer.join().unwrap();
    assert!(crowd.iter().all(is_served));
}

#[test]
fn clients_that_never_read_cost_bounded_memory() {
    let node = Node::alone(&[]);
    let client = node.client();
    client.put("large", vec![7; 1 << 20]).wait().unwrap();
    // Together they ask for 2 GiB.
    let requests = frame(Op::Range(Range::new(Span::key("large")))).repeat(512);
    let deaf: Vec<_> = (0..4).map(|_| connect(node.client_address(), &requests)).collect();
    assert!(deaf.iter().all(is_served));
    (0..200).for_each(|_| _ = client.put("small", "").wait().unwrap());
    assert!(node.metric("process_resident_memory_bytes") < 500e6);
}

/// Enough for a range of them all to take several steps, and to be encoded off the core.
const STORE_KEYS: usize = 9000;
const VALUE_BYTES: usize = 400;
const GREEDY_RANGES: usize = 30;

fn filled_node() -> Node {
    let node = Node::alone(&["--shards=1", "--max-txn-ops=10000", "--max-request-bytes=8000000"]);
    let puts = (0..STORE_KEYS).map(|number| Put::new(format!("k{number}"), vec![7; VALUE_BYTES]).into());
    node.client().execute(Txn { success: puts.collect(), ..Txn::default() }).wait().unwrap();
    node
}

/// A polite client's ranges take turns with a greedy one's, so those would be done too, were they not held back.
fn overtake_the_greedy_ranges(node: &Node) {
    let client = node.client();
    // It walks every key and returns none, so that all are done long before the node gives up on the greedy ones.
    let filtered = Range { max_mod_revision: flotilla::api::Revision::FIRST, ..Range::new(Span::prefix("k")) };
    for _ in 0..GREEDY_RANGES {
        let found = client.execute(filtered.clone()).wait().unwrap().result;
        assert_eq!((found.kvs.len(), found.count), (0, STORE_KEYS as i64));
    }
    wait_until("half of them still wait", || node.metric("flotilla_requests_in_flight") >= GREEDY_RANGES as f64 / 2.0);
}

#[test]
fn the_ranges_of_a_native_client_that_is_not_reading_wait_and_hold_no_other_back() {
    let node = filled_node();
    let ranges = frame(Op::Range(Range::new(Span::prefix("k")))).repeat(GREEDY_RANGES);
    let mut greedy = connect(node.client_address(), &ranges);
    overtake_the_greedy_ranges(&node);

    let (mut deframer, mut buffer, mut served) = (Deframer::new(REPLY_BYTES_MAX), vec![0; 1 << 16], 0);
    greedy.read_exact(&mut [0; flotilla::wire::PREFACE_BYTES]).unwrap();
    while served < GREEDY_RANGES {
        match deframer.next_frame().map(Result::unwrap) {
            Some(frame) if frame.kind == Kind::REPLY => {
                let response = frame.decode::<Reply>().unwrap().response;
                assert!(matches!(response, Response::Kv(OpResult::Range(range)) if range.kvs.len() == STORE_KEYS));
                served += 1;
            }
            Some(frame) => assert_eq!(frame.kind, Kind::INFO),
            None => {
                let length = greedy.read(&mut buffer).unwrap();
                assert!(length > 0);
                deframer.push(&buffer[..length]);
            }
        }
    }
}

#[test]
fn the_ranges_of_a_grpc_client_that_is_not_reading_wait_and_hold_no_other_back() {
    let node = filled_node();
    let mut greedy = Grpc::connect(node.client_address(), 1 << 30);
    greedy.ask(b"k", b"l", GREEDY_RANGES as u32);
    overtake_the_greedy_ranges(&node);

    let (mut reply_bytes, mut ended) = (BTreeMap::<u32, usize>::new(), 0);
    while ended < GREEDY_RANGES {
        let frame = eventually("a frame comes", || greedy.receive().ok_or(()));
        if frame.kind == DATA {
            *reply_bytes.entry(frame.stream).or_default() += frame.payload.len();
        }
        ended += usize::from(frame.is_last);
    }
    assert!(reply_bytes.values().all(|&bytes| bytes > STORE_KEYS * VALUE_BYTES));
    assert_eq!(reply_bytes.len(), GREEDY_RANGES);
}

#[test]
fn whole_store_ranges_through_the_gateway_all_arrive_whole_or_are_refused() {
    let node = filled_node();
    let body = r#"{"key":"aw==","range_end":"bA=="}"#;
    let request = format!("POST /v3/kv/range HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let ask = |_| {
        let mut socket = TcpStream::connect(node.client_address()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(request.as_bytes()).unwrap();
        std::thread::spawn(move || std::io::read_to_string(socket).unwrap())
    };
    let readers: Vec<_> = (0..10).map(ask).collect();
    node.client().put("polite", "").wait().unwrap();
    let texts: Vec<_> = readers.into_iter().map(|reader| reader.join().unwrap()).collect();
    let is_whole = |text: &String| text.matches("mod_revision").count() == STORE_KEYS;
    assert!(texts.iter().any(is_whole));
    assert!(texts.iter().all(|text| is_whole(text) || text.contains("too many requests")));
}

/// Asks for as many small replies as one connection may leave unread. True if a call is refused instead.
fn is_refused(deaf: &mut Grpc) -> bool {
    const CALLS: u32 = 250;
    deaf.ask(b"small", b"", CALLS);
    let mut begun = 0;
    while begun < CALLS {
        match deaf.receive() {
            // A reply's trailers wait behind its data, so only a refusal ends a call.
            Some(frame) if frame.is_last => return true,
            Some(frame) => begun += u32::from(frame.kind == HEADERS),
            // The calls may all have been taken just before memory ran short.
            None => deaf.ask(b"small", b"", 1),
        }
    }
    false
}

#[test]
fn small_unread_grpc_replies_are_bounded_over_all_connections() {
    const LOCKERS: u32 = 20;
    let node = Node::capped(&[]);
    let client = node.client();
    client.put("small", vec![7; 16_000]).wait().unwrap();
    let mut polite = Grpc::connect(node.client_address(), 1 << 20);
    polite.lock(LOCKERS);
    wait_until("all wait for the lock", || {
        client.execute(Range::new(Span::prefix("lock/"))).wait().unwrap().result.count == i64::from(LOCKERS)
    });
    let mut crowd: Vec<Grpc> = Vec::new();
    loop {
        crowd.iter_mut().for_each(Grpc::take_a_byte);
        crowd.push(Grpc::connect(node.client_address(), 0));
        if is_refused(crowd.last_mut().unwrap()) {
            break;
        }
        assert!(crowd.len() < 16, "each holds 4 MB, and the account has under 64 MB");
    }
    client.put("large", vec![7; 1 << 20]).wait().unwrap();
    assert_eq!(client.get("large").wait().unwrap().unwrap().value().len(), 1 << 20);
    polite.ask(b"small", b"", 1);
    let reply =
        eventually("the reply begins", || polite.receive().filter(|frame| frame.stream > 2 * LOCKERS).ok_or(()));
    assert!(!reply.is_last, "waiting for locks doesn't use up a connection's share");
    drop(crowd);
    wait_until("there is room again", || !is_refused(&mut Grpc::connect(node.client_address(), 0)));
}

#[test]
fn half_frames_and_noise_harm_no_other_client() {
    let node = Node::alone(&[]);
    let whole = frame(Op::Put(Put::new("half", vec![7; 100_000])));
    let halves: Vec<_> = (0..200).map(|index| connect(node.client_address(), &whole[..index * 250])).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for address in [node.client_address(), node.peer_address()] {
        for start in [&b""[..], b"FLPR\x01\0\0\0", b"FLPR\x01\0\0\0\x08\0\0\0", b"FLPR\x02\0\0\0", b"PRI "] {
            let mut noise = vec![0; 1000];
            random.fill(&mut noise);
            let mut socket = TcpStream::connect(address).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.write_all(&[start, &noise].concat()).unwrap();
            socket.shutdown(Shutdown::Write).ok();
            socket.read_to_end(&mut Vec::new()).ok();
        }
    }
    node.wait_for_log("speaks peer protocol 2");
    let client = node.client();
    client.put("whole", vec![7; 1 << 20]).wait().unwrap();
    assert_eq!(client.get("half").wait().unwrap(), None);
    drop((halves, client));
    eventually("the connections are gone", || {
        Some(node.metric("flotilla_client_connections")).filter(|open| *open == 1.0).ok_or(())
    });
}

#[test]
fn a_connection_that_says_nothing_is_closed() {
    let node = Node::alone(&[]);
    for mut socket in [node.peer_address(), node.client_address()].map(|address| TcpStream::connect(address).unwrap()) {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.read_to_end(&mut Vec::new()).unwrap();
    }
}
