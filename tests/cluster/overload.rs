//! Clients that are too many, too slow or too greedy harm nobody else.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use flotilla::api::{Op, Put, Range, Request};
use flotilla::client::Wait;
use flotilla::native::{put_preface, put_request};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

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
    let requests = frame(Op::Range(Range::new(flotilla::api::Span::key("large")))).repeat(512);
    let deaf: Vec<_> = (0..4).map(|_| connect(node.client_address(), &requests)).collect();
    assert!(deaf.iter().all(is_served));
    (0..200).for_each(|_| _ = client.put("small", "").wait().unwrap());
    assert!(node.metric("process_resident_memory_bytes") < 500e6);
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
