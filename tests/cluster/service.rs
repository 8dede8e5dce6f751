//! What the service adds to the engine for every protocol: passwords, streamed ranges and metrics.

use flotilla::api::{AuthRequest, Error, Password, Put, Range, Request, Revision, Secret, SortOrder, Span};
use flotilla::api::{Delete, Op, RangeResult};
use flotilla::client::{Client, Credentials, Wait};
use futures::StreamExt;

use crate::support::{Cluster, Node, wait_until};

#[test]
fn a_password_logs_in_on_every_member_and_never_reaches_the_log() {
    let cluster = Cluster::start(3, &["--bcrypt-cost=4", "--log-level=debug", "--warning-unary-request-duration=1ns"]);
    let secret = || Secret("open sesame".into());
    for request in [
        AuthRequest::UserAdd { user: "root".into(), password: Password::Plain(secret()) },
        AuthRequest::UserGrantRole { user: "root".into(), role: "root".into() },
        AuthRequest::Enable,
    ] {
        cluster.client().execute(request).wait().unwrap();
    }
    for node in &cluster.nodes {
        let as_root = |password| {
            let mut config = node.client_config();
            config.credentials = Some(Credentials { user: "root".into(), password });
            Client::blocking(config).unwrap()
        };
        as_root(secret()).put("key", "value").wait().unwrap();
        assert_eq!(
            as_root(Secret("guess".into())).get("key").wait().unwrap_err().server_error(),
            Some(Error::AuthFailed)
        );
        assert_eq!(node.client().watch(Span::all()).wait().err(), Some(Error::UserNameEmpty.into()));
        node.wait_for_log("\"request\":\"put key\"");
        assert!(!node.log().contains("sesame"));
    }
}

#[test]
fn a_stored_hash_is_no_password() {
    let node = Node::alone(&[]);
    let (client, user) = (node.client(), || "root".to_owned());
    let hash = || Password::Hashed(Secret("$2a$04$".to_owned() + &"a".repeat(53)));
    let root_role = AuthRequest::UserGrantRole { user: user(), role: user() };
    for request in [AuthRequest::UserAdd { user: user(), password: hash() }, root_role, AuthRequest::Enable] {
        client.execute(request).wait().unwrap();
    }
    let login = client.execute(AuthRequest::Authenticate { user: user(), password: hash() }).wait();
    assert_eq!(login.unwrap_err(), Error::AuthFailed.into());
}

#[test]
fn a_streamed_range_adds_up_to_the_plain_one() {
    let node = Node::alone(&["--shards=3"]);
    let client = node.client();
    let put = |index: usize| Put::new(format!("key/{index:05}"), vec![7; if index < 20 { 200_000 } else { 10 }]);
    let puts: Vec<_> = (0..9000).map(|index| client.call(Request::Kv(Op::Put(put(index))))).collect();
    puts.into_iter().for_each(|put| drop(put.wait().unwrap()));
    let all = Range { span: Span::prefix("key/"), ..Range::default() };
    for range in [
        all.clone(),
        Range { limit: 4096, keys_only: true, ..all.clone() },
        Range { limit: 5000, revision: Revision(7000), ..all.clone() },
        Range { count_only: true, ..all.clone() },
        Range { span: Span::key("missing"), ..all.clone() },
    ] {
        let mut sum = RangeResult::default();
        for chunk in client.range_stream(range.clone()).collect::<Vec<_>>().wait() {
            let RangeResult { kvs, more, count } = chunk.unwrap().result;
            assert!(kvs.iter().map(|kv| kv.value().len()).sum::<usize>() < 2 << 20);
            sum = RangeResult { kvs: [sum.kvs, kvs].concat(), more, count };
        }
        assert!(sum == client.execute(range.clone()).wait().unwrap().result, "{range:?}");
    }
    let descending = client.range_stream(Range { sort_order: SortOrder::Descend, ..all }).next().wait();
    assert_eq!(descending.unwrap().unwrap_err(), Error::Unsupported.into());
}

#[test]
fn metrics_count_what_the_cluster_does() {
    let cluster = Cluster::start(3, &[]);
    let client = cluster.client();
    (0..20).for_each(|index| _ = client.put(index.to_string(), "").wait().unwrap());
    let total = |name| cluster.nodes.iter().map(|node| node.metric(name)).sum::<f64>();
    for (name, exactly) in
        [("etcd_server_has_leader", 3.0), ("etcd_server_is_leader", 1.0), ("etcd_debugging_mvcc_keys_total", 60.0)]
    {
        wait_until(name, || total(name) == exactly);
    }
    for (name, at_least) in [
        ("flotilla_requests_total", 20.0),
        ("flotilla_shard_records_total", 20.0),
        ("flotilla_shard_wal_write_seconds_count", 40.0),
        ("etcd_disk_wal_fsync_duration_seconds_count", 40.0),
        ("etcd_server_proposals_committed_total", 60.0),
        ("etcd_server_leader_changes_seen_total", 3.0),
        ("etcd_network_peer_round_trip_time_seconds_count", 6.0),
        ("etcd_network_peer_sent_bytes_total", 1000.0),
        ("flotilla_executor_busy_seconds_total", 1e-6),
        ("process_resident_memory_bytes", 1e6),
    ] {
        wait_until(name, || total(name) >= at_least);
    }
}

#[test]
fn a_compaction_does_not_end_a_streamed_range() {
    const KEYS: usize = 12_000;
    let node = Node::alone(&["--shards=3"]);
    let client = node.client();
    let put = |index: usize| Put::new(format!("key/{index:05}"), vec![7; 2000]);
    let puts: Vec<_> = (0..KEYS).map(|index| client.call(Request::Kv(Op::Put(put(index))))).collect();
    puts.into_iter().for_each(|put| drop(put.wait().unwrap()));
    let mut stream = client.range_stream(Range::new(Span::prefix("key/")));
    let first = stream.next().wait().unwrap().unwrap().result.kvs.len();

    let deleted = client.execute(Delete { span: Span::all(), prev_kv: false }).wait().unwrap();
    client.call(Request::Compact { revision: deleted.header.revision, physical: false }).wait().unwrap();
    let rest = stream.collect::<Vec<_>>().wait().into_iter().map(|chunk| chunk.unwrap().result.kvs.len());
    assert_eq!(first + rest.sum::<usize>(), KEYS);
}
