//! The words that stories are told in.

use std::time::Duration;

use bytes::Bytes;

use crate::api::{
    Error, LeaseId, LeaseRequest, MemberRequest, Op, OpResult, Outcome, Request, Response, Revision, Span, Txn,
    WatchCreate,
};
use crate::engine::node::{Call, Ticket};
use crate::engine::types::ShardId;
use crate::testing::sim::cluster::peer_urls;
use crate::testing::sim::requests::{get, put};
use crate::testing::sim::{Cluster, Crash, Path, Setup, WatcherId};

const SEEDS: u64 = 3;
const PATIENCE: Duration = Duration::from_secs(60);

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Tells the story of a cluster that has a primary. Afterwards it is healed, and must converge.
pub fn story(nodes: usize, tell: impl Fn(&mut Cluster)) {
    story_of(|seed| Setup { nodes, tick: millis(25), ..Setup::new(seed) }, tell);
}

pub fn story_of(setup: impl Fn(u64) -> Setup, tell: impl Fn(&mut Cluster)) {
    let _log = std::env::var_os("STORY_TRACE").map(|_| {
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_test_writer();
        tracing::subscriber::set_default(
            subscriber.with_ansi(false).without_time().with_level(false).with_target(false).finish(),
        )
    });
    for seed in 0..std::env::var("STORY_SEEDS").map_or(SEEDS, |count| count.parse().expect("a number of seeds")) {
        println!("seed {seed}");
        let mut cluster = Cluster::new(setup(seed));
        cluster.settle();
        tell(&mut cluster);
        cluster.heal();
        cluster.converge();
    }
}

impl Cluster {
    /// Stops at the very input after which `is_done` holds.
    #[track_caller]
    pub fn run_to(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now() + PATIENCE;
        while !is_done(self) {
            assert!(self.step(deadline), "it never happened\n{}", self.describe());
        }
    }

    /// Waits until there is a primary, and every running member has published its name and exposes everything.
    #[track_caller]
    pub fn settle(&mut self) {
        self.run_to(|cluster| {
            let history = cluster.history();
            let is_settled = |place| match (cluster.node(place), history.meta().members.get(cluster.member(place))) {
                (Some(node), Some(member)) => {
                    !member.name.is_empty()
                        && node.primary().is_some()
                        && cluster.exposed(place) == Some(history.position())
                }
                _ => true,
            };
            cluster.places().all(is_settled) && cluster.primary().is_some()
        });
    }

    #[track_caller]
    pub fn wait_for_primary(&mut self) -> usize {
        self.run_to(|cluster| cluster.primary().is_some());
        self.primary().expect("there is one")
    }

    #[track_caller]
    pub fn wait_for_successor(&mut self, old: usize) -> usize {
        self.run_to(|cluster| cluster.primary().is_some_and(|primary| primary != old));
        self.primary().expect("there is one")
    }

    /// The primary, and then the other machines.
    pub fn roles<const COUNT: usize>(&mut self) -> [usize; COUNT] {
        let primary = self.wait_for_primary();
        std::array::from_fn(|offset| (primary + offset) % COUNT)
    }

    /// A key of the shard, different for each name.
    pub fn key(&self, shard: u8, name: &str) -> Bytes {
        let is_in_shard = |key: &String| ShardId::of_key(key.as_bytes(), self.setup().shards) == ShardId(shard);
        (0..).map(|number| format!("{name}{number}")).find(is_in_shard).expect("some key is in the shard").into()
    }

    /// A transaction that writes one key in each shard.
    pub fn put_in_every_shard(&self, name: &str, value: impl Into<Bytes>) -> Op {
        let value = value.into();
        let success = (0..self.setup().shards).map(|shard| put(self.key(shard as u8, name), value.clone())).collect();
        Op::Txn(Txn { success, ..Txn::default() })
    }

    pub fn begin(&mut self, place: usize, op: Op) -> Ticket {
        self.submit(place, Call::internal(Request::Kv(op)))
    }

    #[track_caller]
    pub fn wait(&mut self, ticket: Ticket) -> Outcome {
        let mut outcome = None;
        self.run_to(|cluster| {
            outcome = cluster.take_answer(ticket);
            outcome.is_some()
        });
        outcome.expect("it has come")
    }

    #[track_caller]
    pub fn call(&mut self, place: usize, request: Request) -> Outcome {
        let ticket = self.submit(place, Call::internal(request));
        self.wait(ticket)
    }

    /// Sends the request to the primary until it isn't refused for a passing reason.
    #[track_caller]
    pub fn ask(&mut self, request: &Request) -> Outcome {
        let deadline = self.now() + PATIENCE;
        loop {
            let primary = self.wait_for_primary();
            match self.call(primary, request.clone()) {
                Err(Error::NoPrimary | Error::Unhealthy | Error::LearnerNotReady) if self.now() < deadline => {
                    self.run_for(millis(20));
                }
                outcome => return outcome,
            }
        }
    }

    #[track_caller]
    pub fn write(&mut self, op: Op) -> Revision {
        self.ask(&Request::Kv(op)).expect("the write succeeds").header.revision
    }

    #[track_caller]
    pub fn compact(&mut self, revision: Revision) {
        self.ask(&Request::Compact { revision, physical: true }).expect("the compaction succeeds");
    }

    /// A linearizable read of one key's value.
    #[track_caller]
    pub fn read(&mut self, place: usize, key: impl Into<Bytes>) -> Result<Option<String>, Error> {
        let ticket = self.begin(place, get(Span::key(key)));
        self.wait(ticket).map(|reply| value_in(&reply.response))
    }

    #[track_caller]
    pub fn grant(&mut self, ttl_seconds: i64) -> LeaseId {
        match self
            .ask(&Request::Lease(LeaseRequest::Grant { id: LeaseId::NONE, ttl_seconds }))
            .map(|reply| reply.response)
        {
            Ok(Response::Lease(info)) => info.id,
            other => panic!("the grant failed: {other:?}"),
        }
    }

    pub fn holds_lease(&self, id: LeaseId) -> bool {
        self.history().meta().leases.get(id).is_some()
    }

    #[track_caller]
    pub fn change_members(&mut self, request: MemberRequest) {
        self.ask(&Request::Member(request)).expect("the change succeeds");
    }

    /// Adds a member at the address of machine number `address`, starts it, and returns its place.
    #[track_caller]
    pub fn join(&mut self, address: usize, is_learner: bool) -> usize {
        self.change_members(MemberRequest::Add { peer_urls: peer_urls(address), is_learner });
        self.member_places();
        let place = self.places().len() - 1;
        self.revive(place);
        place
    }

    #[track_caller]
    pub fn move_primary(&mut self, place: usize) {
        self.ask(&Request::MovePrimary { target: self.member(place) }).expect("the handover succeeds");
        self.run_to(|cluster| cluster.primary() == Some(place));
    }

    pub fn watch_from(&mut self, place: usize, span: Span, start_revision: Revision) -> WatcherId {
        self.watch(place, WatchCreate { span, start_revision, prev_kv: true, ..WatchCreate::default() })
    }

    /// The revisions of the events that the watcher has, once it has all that there are.
    #[track_caller]
    pub fn revisions_watched(&mut self, watcher: WatcherId) -> Vec<Revision> {
        self.run_to(|cluster| cluster.watched(watcher).is_complete(cluster.history()));
        self.watched(watcher).events.iter().map(|event| event.kv.mod_revision()).collect()
    }

    /// How often the machine's present process has taken a path.
    pub fn count(&self, place: usize, path: Path) -> u64 {
        self.node(place).map_or(0, |node| path.counted_by(node))
    }

    /// Writes so much that the primary's logs no longer hold what an absent follower lacks.
    #[track_caller]
    pub fn outrun_logs(&mut self) {
        self.run_for(2 * self.setup().settings.election_timeout);
        for _ in 0..12 {
            self.write(self.put_in_every_shard("filler", vec![b'.'; 3000]));
        }
        self.run_for(millis(100));
    }

    /// Makes a running follower miss `missed` and then catch up by snapshot.
    #[track_caller]
    pub fn force_snapshot(&mut self, place: usize, missed: impl FnOnce(&mut Self)) {
        let installed = self.count(place, Path::SnapshotInstalled);
        self.isolate(place);
        missed(self);
        self.outrun_logs();
        self.network.heal();
        self.settle();
        assert!(self.count(place, Path::SnapshotInstalled) > installed, "the follower needed no snapshot");
    }

    pub fn restart(&mut self, place: usize, crash: Crash) {
        self.crash(place, crash);
        self.revive(place);
    }

    pub fn cut_power_and_restart_all(&mut self) {
        let places = self.member_places();
        places.iter().for_each(|&place| self.crash(place, Crash::PowerLoss));
        places.iter().for_each(|&place| self.revive(place));
    }
}

/// The first value that a range returned.
pub fn value_in(response: &Response) -> Option<String> {
    let Response::Kv(OpResult::Range(range)) = response else { panic!("not a range's answer: {response:?}") };
    range.kvs.first().map(|kv| String::from_utf8_lossy(kv.value()).into_owned())
}

pub fn found(value: &str) -> Result<Option<String>, Error> {
    Ok(Some(value.to_owned()))
}
