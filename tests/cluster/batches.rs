//! Many calls at once, which the client puts in batches and routes by shard.

use std::collections::BTreeSet;

use flotilla::api::{Error, Revision};
use flotilla::client::{Client, Wait};
use futures::future::{join_all, try_join_all};

use crate::support::pki::Authority;
use crate::support::{Cluster, Node, wait_until};

const KEYS: usize = 1000;

/// Some values are too large for a batch.
fn value(round: i64, key: usize) -> Vec<u8> {
    format!("{round}/{key} ").repeat(if key.is_multiple_of(100) { 2000 } else { key % 5 }).into_bytes()
}

fn write_and_read_back(client: &Client, round: i64) {
    let puts = (0..KEYS).map(|key| client.put(format!("key-{key}"), value(round, key)));
    let revisions = try_join_all(puts).wait().unwrap();
    let first = 2 + round * KEYS as i64;
    assert_eq!(BTreeSet::from_iter(revisions.iter().copied()), (first..).take(KEYS).map(Revision).collect());

    let mut found = try_join_all((0..=KEYS).map(|key| client.get(format!("key-{key}")))).wait().unwrap();
    assert_eq!(found.pop(), Some(None));
    for (key, kv) in found.into_iter().map(Option::unwrap).enumerate() {
        assert_eq!((kv.key(), kv.value()), (format!("key-{key}").as_bytes(), &value(round, key)[..]));
        assert_eq!((kv.mod_revision(), kv.version()), (revisions[key], round + 1));
    }
}

#[test]
fn a_busy_client_reaches_every_core_and_each_call_keeps_its_own_result() {
    let node = Node::alone(&["--shards=2"]);
    let client = node.client();
    let cores: BTreeSet<_> = client.status().wait().unwrap().shards.iter().map(|shard| shard.core).collect();
    (0..2).for_each(|round| write_and_read_back(&client, round));

    // The connection that asks for the page counts too.
    wait_until("each core has a connection", || node.metric("flotilla_client_connections") as usize > cores.len());
    write_and_read_back(&client, 2);

    let outcomes = join_all(["a", "", "b"].map(|key| client.put(key, "value"))).wait();
    assert!(outcomes[0].is_ok() && outcomes[2].is_ok());
    assert_eq!(outcomes[1], Err(Error::EmptyKey.into()));
}

#[test]
fn batches_go_through_tls_and_through_followers() {
    let authority = Authority::new("cluster");
    let mut cluster = Cluster::plan(3, "https", &["--shards=2"]);
    cluster.nodes.iter_mut().for_each(|node| authority.secure(node, &authority.issue_for(node)));
    cluster.start_all();
    for (round, node) in (0..).zip(&cluster.nodes) {
        let mut config = node.client_config();
        config.tls = Some(authority.client_tls(Some(&authority.issue("client", &[]))));
        write_and_read_back(&Client::blocking(config).unwrap(), round);
    }
}
