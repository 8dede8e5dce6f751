//! Set-ups, probes and scripts that were made for etcd.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use flotilla::client::Wait;
use serde_json::Value;

use crate::support::{Cluster, Node, http, scratch};

#[test]
fn members_and_clients_may_use_unix_sockets() {
    // A socket's path must be short.
    let sockets = tempfile::tempdir().unwrap();
    let url = |scheme: &str, name: &str| format!("{scheme}://{}/{name}:1", sockets.path().display());
    let listed = format!("--initial-cluster=a={},b={}", url("unix", "a"), url("unixs", "b"));
    let mut nodes = [("a", "unix"), ("b", "unixs")].map(|(name, scheme)| {
        let mut node =
            Node::new(name, &[&listed, "--peer-auto-tls", &format!("--listen-peer-urls={}", url(scheme, name))]);
        node.flags.push(format!("--listen-client-http-urls={}", url("unix", &format!("client-{name}"))));
        node.start();
        node
    });
    nodes[0].client().put("key", "value").wait().unwrap();
    nodes[1].kill();
    nodes[1].start();
    nodes[1].wait_until_serving();
    let (mut socket, mut answer) = (UnixStream::connect(sockets.path().join("client-b:1")).unwrap(), String::new());
    socket.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.ends_with(r#"{"health":"true","reason":""}"#), "{answer}");
}

#[test]
fn the_store_moves_to_the_wal_directory_and_is_never_lost_sight_of() {
    let (disk, mut node) = (scratch(), Node::alone(&[]));
    let (wal, flag) = (disk.path().join("wal"), format!("--wal-dir={}/wal", disk.path().display()));
    for (round, flags) in [vec![], vec![flag.clone()], vec![flag.clone()], vec![]].into_iter().enumerate() {
        node.kill();
        node.flags = flags;
        node.start();
        assert_eq!(node.client().put("key", "value").wait().unwrap().0, round as i64 + 2);
    }
    assert!(node.data_dir().join("store").canonicalize().unwrap().starts_with(wal.canonicalize().unwrap()));
    let mut other = Node::new("other", &[&flag]);
    other.start();
    other.expect_failure(&["holds a member's data"]);
    node.kill();
    fs::rename(&wal, disk.path().join("unmounted")).unwrap();
    node.start();
    node.expect_failure(&["is missing", "--wal-dir"]);
}

#[test]
fn a_member_with_no_quorum_passes_the_probes_for_liveness() {
    let mut cluster = Cluster::start(2, &[]);
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster[0].start();
    let status = |request| http(cluster[0].client_address(), request, "", "").0;
    let probes = ["GET /health?exclude=NOSPACE&serializable=true", "OPTIONS /health", "HEAD /metrics", "HEAD /livez"];
    assert_eq!(probes.map(status), [200; 4]);
    assert_eq!(["GET /health", "GET /readyz", "PUT /health"].map(status), [503, 503, 405]);
}

#[test]
fn the_gateway_its_origins_and_its_hosts_are_as_the_flags_say() {
    let ask =
        |node: &Node, headers: &str| http(node.client_address(), "POST /v3/kv/range", headers, r#"{"key":"YQ=="}"#);
    let allows =
        |node, origin| ask(node, &format!("Origin: {origin}\r\n")).1.contains(&format!("allow-origin: {origin}"));
    let listing = Node::alone(&["--cors=http://app.test", "--host-whitelist=db.test"]);
    assert!(allows(&listing, "http://app.test") && !allows(&listing, "http://other.test"));
    assert_eq!(["Host: db.test:1\r\n", "Host: other.test\r\n"].map(|host| ask(&listing, host).0), [200, 421]);
    let closed = Node::alone(&["--enable-grpc-gateway=false"]);
    assert!(!allows(&closed, "http://app.test"));
    assert_eq!((ask(&closed, "").0, http(closed.client_address(), "GET /health", "", "").0), (404, 200));
}

#[test]
fn a_request_may_be_as_large_as_the_flag_says() {
    let cluster = Cluster::start(2, &["--max-request-bytes=100MiB", "--quota-backend-bytes=-1"]);
    let follower = cluster[cluster.follower()].client();
    follower.put("key", vec![7; 99 << 20]).wait().unwrap();
    assert_eq!(follower.get("key").wait().unwrap().unwrap().value().len(), 99 << 20);
}

#[test]
fn log_lines_have_etcds_fields() {
    let node = Node::alone(&["--log-level=DEBUG", "--snapshot-count=1"]);
    let lines: Vec<Value> = node
        .log()
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| line.parse().unwrap())
        .collect();
    assert!(lines.iter().all(|line| ["level", "ts", "caller", "msg"].iter().all(|name| line[name].is_string())));
    assert!(lines.iter().any(|line| line["level"] == "info" && line["msg"] == "ready to serve client requests"));
}
