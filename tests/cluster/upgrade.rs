//! The rolling upgrade from the first release. `tests/upgrade/run` builds that, and runs these.

use std::process::Command;
use std::time::Duration;

use flotilla::api::{
    AlarmRequest, AuthRequest, Error, KeyValue, LeaseId, MemberRequest, Op, Password, Put, Range, Request, Secret,
    Span, Txn,
};
use flotilla::client::{Client, Credentials, Error as ClientError, Wait};
use flotilla::engine::types::ShardId;
use futures::TryStreamExt;

use crate::support::snapshot::{fails, succeeds};
use crate::support::{Cluster, Load, Node, eventually, scratch, wait_until};

const STEP_LOGGED: &str = "the cluster takes it up";

fn old_flotilla(subcommand: &str) -> Command {
    let mut command = Command::new(std::env::var_os("FLOTILLA_OLD").expect("tests/upgrade/run names the old build"));
    command.env_clear().arg(subcommand);
    command
}

struct Upgrade {
    cluster: Cluster,
    is_new: [bool; 3],
    client: Client,
    load: Load,
    lease: LeaseId,
    /// What was written before the load began.
    held: Vec<KeyValue>,
}

/// For requests that the client doesn't repeat by itself: behind a stalled disk, their outcome is unknown.
fn insist(client: &Client, request: &Request) {
    eventually("the request is applied", || match client.call(request.clone()).wait() {
        // An earlier attempt got through.
        Err(ClientError::Refused(Error::Compacted | Error::UserExists | Error::UserNameEmpty)) => Ok(()),
        outcome => outcome.map(drop),
    });
}

/// Leaves a lease, a user and keys in every member's checkpoints.
fn fill(cluster: &Cluster) -> LeaseId {
    let client = cluster.client();
    let lease = eventually("a lease is granted", || client.grant(3600).wait()).id;
    let compact = |revision| insist(&client, &Request::Compact { revision, physical: false });
    client.execute(Put { lease, ..Put::new("held/leased", "value") }).wait().unwrap();
    for request in [
        AuthRequest::UserAdd { user: "root".into(), password: Password::Plain(Secret("root".into())) },
        AuthRequest::UserGrantRole { user: "root".into(), role: "root".into() },
    ] {
        insist(&client, &Request::Auth(request));
    }
    // One shard at a time, so that none is left with a long log to replay at every restart.
    for shard in [0, 1] {
        let mut keys = (0..).map(|number| format!("held/{number}"));
        let key = keys.find(|key| ShardId::of_key(key.as_bytes(), 2) == ShardId(shard)).unwrap();
        let checkpoints = format!("flotilla_shard_checkpoints_total{{shard=\"{shard}\"}}");
        while cluster.nodes.iter().any(|node| node.metric(&checkpoints) == 0.0) {
            let revision = client.put(key.clone(), vec![7; 1 << 20]).wait().unwrap();
            assert!(revision.0 < 1000, "no checkpoint is written");
            compact(revision);
        }
        compact(client.put(key, "small").wait().unwrap());
    }
    insist(&client, &Request::Auth(AuthRequest::Enable));
    lease
}

impl Upgrade {
    fn begin() -> Self {
        // The members compare their hashes all the while.
        let mut cluster = Cluster::plan(3, "http", &["--shards=2", "--bcrypt-cost=4", "--corrupt-check-time=1s"]);
        cluster.nodes.iter_mut().for_each(|node| node.start_with(old_flotilla("serve")));
        cluster.start_all();
        let lease = fill(&cluster);
        for node in &mut cluster.nodes {
            node.credentials = Some(Credentials { user: "root".into(), password: Secret("root".into()) });
        }
        let client = cluster.client();
        let (held, load) = (client.list(Span::prefix("held/")).wait().unwrap(), Load::start(&cluster.client_config()));
        Self { cluster, is_new: [false; 3], client, load, lease, held }
    }

    fn start(&mut self, index: usize) {
        let node = &mut self.cluster[index];
        if self.is_new[index] {
            node.start()
        } else {
            node.start_with(old_flotilla("serve"))
        }
        node.wait_until_serving();
        self.load.wait_for_progress();
        assert!(self.client.keep_alive(self.lease).wait().unwrap().ttl_seconds > 0);
    }

    fn replace(&mut self, index: usize, is_new: bool) {
        self.cluster[index].stop();
        self.is_new[index] = is_new;
        self.start(index);
    }

    /// The primary goes last.
    fn upgrade_next(&mut self) -> usize {
        let primary = self.cluster.primary();
        let next = (0..3).filter(|index| !self.is_new[*index]).min_by_key(|index| *index == primary).unwrap();
        self.replace(next, true);
        next
    }

    fn kill_primary(&mut self) {
        let primary = self.cluster.primary();
        self.cluster[primary].kill();
        self.load.wait_for_progress();
        self.start(primary);
    }

    fn move_primary(&self, index: usize) {
        let target = self.cluster[index].id();
        eventually("the primary has moved", || {
            let moved = self.client.call(Request::MovePrimary { target }).wait();
            if self.cluster.primary() == index { Ok(()) } else { Err(moved.err()) }
        });
        self.load.wait_for_progress();
    }

    fn backup(&self) -> Vec<u8> {
        self.client.backup().map_ok(Vec::from).try_concat().wait().unwrap()
    }

    fn format(&self) -> u8 {
        self.backup()[flotilla::backup::MAGIC.len()]
    }

    fn finish(self) -> Cluster {
        wait_until("the cluster has taken up format 2", || self.format() == 2);
        self.load.wait_for_progress();
        self.load.finish_and_check_without_failure(&self.cluster);
        for node in &self.cluster.nodes {
            assert!(node.client().list(Span::prefix("held/")).wait().unwrap() == self.held);
        }
        assert_eq!(self.client.execute(AlarmRequest::List).wait().unwrap().result, []);
        self.client.revoke(self.lease).wait().unwrap();
        assert_eq!(self.client.get("held/leased").wait().unwrap(), None);
        self.cluster
    }
}

#[test]
#[ignore = "needs the first release"]
fn an_upgrade_loses_nothing_and_can_be_undone_until_its_last_member() {
    let mut upgrade = Upgrade::begin();
    let first = upgrade.upgrade_next();
    upgrade.replace(first, false);
    for _ in 0..2 {
        upgrade.upgrade_next();
        assert_eq!(upgrade.format(), 1);
    }
    upgrade.upgrade_next();
    wait_until("the step is logged", || upgrade.cluster.nodes.iter().any(|node| node.log().contains(STEP_LOGGED)));
    wait_until("the step is visible", || upgrade.format() == 2);

    let directory = scratch();
    let file = directory.path().join("backup");
    std::fs::write(&file, upgrade.backup()).unwrap();
    fails(old_flotilla("snapshot").arg("status").arg(&file), "format version 2 is newer than this build");
    let mut cluster = upgrade.finish();
    cluster[first].stop();
    cluster[first].start_with(old_flotilla("serve"));
    cluster[first].expect_failure(&["has format 2", "run the newer Flotilla"]);
    cluster.start_all();

    let mut joiner = Node::new("joiner", &["--initial-cluster-state=existing"]);
    let add = MemberRequest::Add { peer_urls: vec![joiner.peer_url()], is_learner: true };
    eventually("the member is added", || cluster.client().execute(add.clone()).wait());
    joiner.flags.push(format!("--initial-cluster=n0={},joiner={}", cluster[0].peer_url(), joiner.peer_url()));
    joiner.start_with(old_flotilla("serve"));
    // A joiner dials nobody until it has the member list, so only the others can say why.
    cluster[0].wait_for_log("upgrade that member");
    joiner.kill();
    joiner.start();
    joiner.wait_until_serving();
    succeeds(old_flotilla("get").args(["--user=root:root", "--endpoints", &joiner.client_url(), "end"]));
}

#[test]
#[ignore = "needs the first release"]
fn an_upgrade_loses_nothing_when_the_primary_is_killed_at_each_stage() {
    let mut upgrade = Upgrade::begin();
    upgrade.kill_primary();
    for _ in 0..3 {
        let upgraded = upgrade.upgrade_next();
        upgrade.kill_primary();
        upgrade.move_primary(upgraded);
        upgrade.kill_primary();
    }
    upgrade.finish();
}

#[test]
#[ignore = "needs the first release"]
fn a_cluster_that_holds_an_entry_too_large_for_the_first_release_gets_out() {
    const VALUE_BYTES: usize = 1_000_000;
    let keys = Vec::from_iter((0..280).map(|number| format!("large/{number}")));
    let keep = |key: &String| Op::Put(Put { ignore_value: true, ..Put::new(key.clone(), "") });
    let keep_all = Txn::default().then(keys.chunks(10).map(|keys| Txn::default().then(keys.iter().map(keep))));

    let mut cluster = Cluster::plan(3, "http", &["--shards=1"]);
    cluster.nodes.iter_mut().for_each(|node| node.start_with(old_flotilla("serve")));
    cluster.start_all();
    let client = cluster.client();
    keys.iter().for_each(|key| _ = client.put(key.clone(), vec![7; VALUE_BYTES]).wait().unwrap());
    let (primary, absent) = (cluster.primary(), cluster.follower());
    cluster[absent].kill();
    let impatient = client.with_timeout(Duration::from_secs(5));
    assert!(impatient.execute(keep_all.clone()).wait().unwrap_err().is_outcome_unknown());
    let entry_bytes = (keys.len() * VALUE_BYTES) as f64;
    wait_until("the entry is logged", || cluster[primary].metric("flotilla_shard_log_memory_bytes") > entry_bytes);
    impatient.put("small", "").wait().unwrap_err();
    // With no successor to hand over to, the primary stops at once, but only when its log is on disk.
    cluster[3 - primary - absent].kill();
    cluster[primary].stop();

    // With the third member still away, only the holder of the entry can become the primary. It has the default
    // timeouts, which are far shorter than the entry takes to send.
    cluster.nodes.iter_mut().for_each(|node| node.flags.push("--election-timeout=400".into()));
    (0..3).filter(|index| *index != absent).for_each(|index| cluster[index].start());
    let version_of_all = || {
        let listed = client.execute(Range { keys_only: true, ..Range::new(Span::prefix("large/")) }).wait().unwrap();
        assert!(listed.kvs.iter().all(|kv| kv.version() == listed.kvs[0].version()));
        assert!(client.get(keys[7].clone()).wait().unwrap().unwrap().value() == vec![7; VALUE_BYTES]);
        (listed.kvs.len(), listed.kvs[0].version())
    };
    client.put("small", "").wait().unwrap();
    assert_eq!(version_of_all(), (keys.len(), 2), "the entry was in the log, and is now applied");

    cluster.start_all();
    wait_until("the step is logged", || cluster.nodes.iter().any(|node| node.log().contains(STEP_LOGGED)));
    let revision = eventually("the same request succeeds", || client.execute(keep_all.clone()).wait()).header.revision;
    assert_eq!(version_of_all(), (keys.len(), 3));
    cluster.assert_replicas_agree(revision);
}
