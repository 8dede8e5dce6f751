//! What etcd's tools and dashboards expect of maintenance calls, learners and metrics.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use flotilla::api::{Error, LeaseId, Put, Revision};
use flotilla::backup::{etcd, verify};
use flotilla::client::Wait;
use serde_json::{Value, json};

use crate::support::{Cluster, Node, http, wait_until};

fn call(node: &Node, path: &str, request: Value) -> Value {
    http(node.client_address(), &format!("POST /v3/{path}"), "", &request.to_string()).2.parse().unwrap()
}

#[test]
fn an_empty_store_has_a_size_and_a_hash_and_compaction_changes_no_hash() {
    let node = Node::alone(&["--shards=2"]);
    for (path, field) in [("status", "dbSize"), ("status", "dbSizeInUse"), ("hash", "hash"), ("hashkv", "hash")] {
        assert_ne!(call(&node, &format!("maintenance/{path}"), json!({}))[field], Value::Null, "{path}");
    }
    let client = node.client();
    let revisions = ["a", "b", "a", "c"].map(|key| client.put(key, "value").wait().unwrap().0);
    let hash = |revision| call(&node, "maintenance/hashkv", json!({ "revision": revision }));
    let before = revisions.map(|revision| hash(revision)["hash"].clone());
    assert!(before.windows(2).all(|pair| pair[0] != pair[1]), "{before:?}");
    call(&node, "kv/compaction", json!({ "revision": revisions[2], "physical": true }));
    assert_eq!([&hash(revisions[2])["hash"], &hash(revisions[3])["hash"]], [&before[2], &before[3]]);
    assert_eq!(hash(revisions[1])["message"], Error::Compacted.to_string());
    assert_eq!(hash(revisions[3] + 1)["message"], Error::FutureRevision.to_string());
}

#[test]
fn etcds_snapshot_call_gives_a_file_in_etcds_format() {
    let node = Node::alone(&["--shards=3"]);
    let client = node.client();
    let revisions: Vec<_> =
        (0..40).map(|number| client.put(format!("{}", number % 30), vec![7; 20_000]).wait().unwrap()).collect();
    call(&node, "kv/compaction", json!({ "revision": revisions[35].0 }));
    call(&node, "lease/grant", json!({ "TTL": 1000 }));
    let (_, _, lines) = http(node.client_address(), "POST /v3/maintenance/snapshot", "", "{}");
    let blob = |line: &str| BASE64_STANDARD.decode(line.parse::<Value>().unwrap()["result"]["blob"].as_str().unwrap());
    let path = node.data_dir().with_file_name("snapshot");
    fs::write(&path, lines.lines().flat_map(|line| blob(line).unwrap()).collect::<Vec<_>>()).unwrap();
    let mut file = fs::File::open(path).unwrap();
    verify(&mut file).unwrap();
    let contents = etcd::import(file).unwrap();
    assert_eq!((contents.revision, contents.compacted), (Revision(41), revisions[35]));
    assert_eq!((contents.key_count(), contents.version_count(), contents.leases.len()), (30, 34, 1));
}

#[test]
fn only_root_gets_a_snapshot_or_a_hash() {
    let node = Node::alone(&["--bcrypt-cost=4"]);
    for user in ["root", "other"] {
        call(&node, "auth/user/add", json!({ "name": user, "password": "secret" }));
    }
    call(&node, "auth/role/add", json!({ "name": "root" }));
    call(&node, "auth/user/grant", json!({ "user": "root", "role": "root" }));
    call(&node, "auth/enable", json!({}));
    let [root, other] = ["root", "other"].map(|user| {
        let login = call(&node, "auth/authenticate", json!({ "name": user, "password": "secret" }));
        format!("Authorization: {}\r\n", login["token"].as_str().unwrap())
    });
    for (path, field) in [("snapshot", r#""blob""#), ("hashkv", r#""hash""#)] {
        let ask = |headers: &str| http(node.client_address(), &format!("POST /v3/maintenance/{path}"), headers, "{}").2;
        assert_eq!([ask(&root), ask(&other), ask("")].map(|answer| answer.contains(field)), [true, false, false]);
        assert!(ask(&other).contains("permission denied"), "{path}");
    }
}

#[test]
fn a_learner_sends_etcds_clients_on_to_other_members() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.add("learner", true);
    let learner = &cluster[1];
    let refusal = |path, request| call(learner, path, request)["message"].as_str().map(str::to_owned);
    for path in ["kv/put", "kv/range", "kv/txn", "lock/lock"] {
        assert_eq!(refusal(path, json!({ "key": "YQ==" })), Some(Error::NotForLearner.to_string()), "{path}");
    }
    assert_eq!(refusal("kv/range", json!({ "key": "YQ==", "serializable": true })), None);
    assert_eq!(refusal("maintenance/status", json!({})), None);
    learner.client().put("key", "by the native protocol").wait().unwrap();
}

#[test]
fn a_scrape_counts_all_that_was_answered_before_it() {
    let mut cluster = Cluster::start(2, &["--shards=2"]);
    let (node, never) = (&cluster[0], r#"grpc_server_handled_total{grpc_code="Unavailable",grpc_method="Txn""#);
    let page = node.page("/metrics").1;
    for series in [never, "etcd_cluster_version{cluster_version=\"3.7\"} 1", "\nos_fd_used ", "\nos_fd_limit "] {
        assert!(page.contains(series), "{series}");
    }
    let client = node.client();
    for round in (1..=5).map(f64::from) {
        client.put("key", "value").wait().unwrap();
        let leased = Put { key: "key".into(), lease: LeaseId(7), ..Put::default() };
        client.execute(leased).wait().unwrap_err();
        call(
            node,
            "kv/txn",
            json!({ "success": [{ "request_put": { "key": "YQ==" } }, { "request_range": { "key": "YQ==" } }] }),
        );
        for (series, each_round) in [
            (r#"flotilla_native_requests_total{error="none",operation="put"}"#, 1.0),
            (r#"flotilla_native_requests_total{error="LeaseNotFound",operation="put"}"#, 1.0),
            (r#"flotilla_native_request_seconds_bucket{operation="put",le="+Inf"}"#, 2.0),
            (r#"flotilla_native_request_seconds_count{operation="txn"}"#, 0.0),
            (r#"grpc_server_handled_total{grpc_code="OK",grpc_method="Txn""#, 1.0),
            ("etcd_server_client_requests_total", 1.0),
            ("etcd_mvcc_put_total", 2.0),
            ("etcd_mvcc_range_total", 1.0),
            ("etcd_mvcc_txn_total", 1.0),
            ("etcd_mvcc_delete_total", 0.0),
        ] {
            assert_eq!(node.metric(series), round * each_round, "{series}");
        }
    }
    call(node, "lock/lock", json!({ "name": "YQ==" }));
    assert_eq!(node.metric(r#"grpc_server_started_total{grpc_method="Lock""#), 1.0);
    assert_eq!(node.metric(r#"grpc_server_handling_seconds_count{grpc_method="Lock""#), 0.0);
    wait_until("the other is active", || cluster[0].metric("etcd_network_active_peers") == 1.0);
    cluster[1].kill();
    wait_until("the other is inactive", || cluster[0].metric("etcd_network_active_peers") == 0.0);
}
