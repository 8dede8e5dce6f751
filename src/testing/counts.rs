//! Counts what a primary's cores share for each request, at any number of cores, on a machine of any size.
//!
//! Three nodes run on one thread in virtual time, each core as if it had a processor to itself. Every core of the
//! primary has the same load, whatever their number. The counts are exact, and the same on every run.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;

use super::sim::agenda::Agenda;
use super::sim::disk::FakeDisk;
use crate::api::{
    ClusterId, FirstAttempts, Member, MemberId, Op, Put, Puts, Range, Request, Span, Term, WatchCreate, WatchNotice,
    WatchRequest,
};
use crate::engine::account::Account;
use crate::engine::meta::Format;
use crate::engine::node::{
    self, Answer, Core, Host, Identity, Image, Node, Output, PeerMessage, PutBatch, RUN_KEYS_MAX, Settings, Shard,
    Ticket,
};
use crate::engine::storage::DiskRequest;
use crate::engine::sync::take_uses;
use crate::engine::types::{Caller, Moment, ShardId};
use crate::engine::watch::{Hub, StreamId, WatchLimits};

const NODES: usize = 3;
const IN_FLIGHT_PER_CORE: usize = 512;
const KEYS: usize = 4096;
/// Each watches its own part of the keys, so a put makes one event however many cores there are.
const WATCHERS: usize = 16;
/// A core that has anything to do is polled once in each.
const SLICE: Duration = Duration::from_micros(100);
const TICK: Duration = Duration::from_millis(5);
const DISK_MICROS: std::ops::Range<u64> = 250..750;
const NETWORK: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Batches of puts sent to their shard's owner, as by a native client.
    RoutedPuts,
    /// Puts of any key on any core, as through etcd's API.
    UnroutedPuts,
    /// Linearizable gets sent to their shard's owner.
    RoutedGets,
}

/// Totals on the primary.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub requests: u64,
    pub events: u64,
    pub locks: u64,
    pub atomic_writes: u64,
    pub atomic_reads: u64,
    pub wake_ups: u64,
    pub peer_messages: u64,
    pub disk_writes: u64,
}

#[derive(Default)]
struct Doorbells {
    /// One bit for each core.
    rung: AtomicU64,
    rings: AtomicU64,
}

impl Host for Doorbells {
    fn wake(&self, core: usize) {
        self.rung.fetch_or(1 << core, Relaxed);
        self.rings.fetch_add(1, Relaxed);
    }

    fn unix_seconds(&self) -> u64 {
        0
    }

    fn unix_micros(&self) -> u64 {
        0
    }

    fn entropy(&self) -> [u8; 32] {
        [1; 32]
    }
}

enum Input {
    Disk(DiskRequest),
    Message(MemberId, PeerMessage),
}

struct Executor {
    node: Arc<Node>,
    doorbells: Arc<Doorbells>,
    core: Core,
    hub: Hub,
    streams: Vec<StreamId>,
    inputs: Agenda<Input>,
    poll_at: Moment,
    /// What its clients use. It has none while this is empty.
    keys: Vec<Bytes>,
    in_flight: usize,
    last_call: u64,
    counts: Counts,
}

struct Cluster {
    /// Node by node.
    executors: Vec<Executor>,
    work: Work,
    now: Moment,
    rng: Rng,
}

/// Each node has `cores` cores, with one shard on each.
pub fn count(work: Work, cores: usize, is_watched: bool, duration: Duration) -> Counts {
    let executors = (0..NODES).flat_map(|place| start_node(place, cores)).collect();
    let mut cluster = Cluster { executors, work, now: Moment(0), rng: Rng::with_seed(0) };
    let is_primary = |Executor { node, .. }: &Executor| {
        node.primary() == Some(node.identity().member) && node.meta().format == Format::NEWEST
    };
    let primary = loop {
        cluster.run_for(TICK * 20);
        if let Some(first) = cluster.executors.iter().position(is_primary) {
            break first..first + cores;
        }
    };
    let part = |number: usize| format!("{:02}/", number % WATCHERS);
    for (core, executor) in cluster.executors[primary.clone()].iter_mut().enumerate() {
        let keys = (0..KEYS).map(|number| Bytes::from(format!("{}{number}", part(number))));
        executor.keys =
            keys.filter(|key| work == Work::UnroutedPuts || ShardId::of_key(key, cores).index() == core).collect();
        for watcher in (core..WATCHERS).step_by(cores).filter(|_| is_watched) {
            let (stream, span) = (executor.hub.open(), Span::prefix(part(watcher)));
            let create = WatchRequest::Create(WatchCreate { span, ..WatchCreate::default() });
            executor.hub.handle(&*executor.node, cluster.now, stream, create, &Caller::Anonymous);
            executor.streams.push(stream);
        }
    }
    cluster.run_for(duration / 5);
    cluster.executors.iter_mut().for_each(|executor| executor.counts = Counts::default());
    cluster.run_for(duration);
    let sum = |of: fn(&Counts) -> u64| cluster.executors[primary.clone()].iter().map(|each| of(&each.counts)).sum();
    Counts {
        requests: sum(|counts| counts.requests),
        events: sum(|counts| counts.events),
        locks: sum(|counts| counts.locks),
        atomic_writes: sum(|counts| counts.atomic_writes),
        atomic_reads: sum(|counts| counts.atomic_reads),
        wake_ups: sum(|counts| counts.wake_ups),
        peer_messages: sum(|counts| counts.peer_messages),
        disk_writes: sum(|counts| counts.disk_writes),
    }
}

fn start_node(place: usize, cores: usize) -> Vec<Executor> {
    let members: Vec<_> = (1..=NODES as u64).map(|id| Member { id: MemberId(id), ..Member::default() }).collect();
    let (member, (name, client_urls)) = (members[place].id, Default::default());
    let identity = Identity { cluster: ClusterId(1), member, name, client_urls, shard_count: cores, core_count: cores };
    let doorbells = Arc::new(Doorbells::default());
    let node = Node::new(identity, Settings::default(), doorbells.clone());
    members.iter().for_each(|member| node.note_format_of(member.id, Format::NEWEST));
    let (mut disk, account) = (FakeDisk::new(0), Account::new(1 << 30));
    node::found(&mut disk, &Image::empty(cores, members), Term(1)).expect("the fake disk works");
    let open = |shard| Shard::open(&node, ShardId(shard as u8), &mut disk, Moment(0)).expect("the fake disk works");
    let shards: Vec<_> = (0..cores).map(open).collect();
    let executor = |(index, shard)| Executor {
        core: Core::new(node.clone(), index, vec![shard], Moment(0), (place * cores + index) as u64),
        hub: Hub::new(WatchLimits::default(), node.matcher(), index, account.clone(), 0),
        node: node.clone(),
        doorbells: doorbells.clone(),
        streams: Vec::new(),
        inputs: Agenda::default(),
        poll_at: Moment(0),
        keys: Vec::new(),
        in_flight: 0,
        last_call: 0,
        counts: Counts::default(),
    };
    shards.into_iter().enumerate().map(executor).collect()
}

impl Cluster {
    fn run_for(&mut self, duration: Duration) {
        let (end, cores) = (self.now + duration, self.executors.len() / NODES);
        let mut order: Vec<_> = (0..self.executors.len()).collect();
        while self.now < end {
            self.now = self.now + SLICE;
            self.rng.shuffle(&mut order);
            for &at in &order {
                let from = self.executors[at].node.identity().member;
                for (to, message) in self.executors[at].take_turn(self.now, self.work, &mut self.rng) {
                    let peer = &mut self.executors[(to.0 as usize - 1) * cores + at % cores];
                    peer.inputs.schedule(self.now + NETWORK, Input::Message(from, message));
                }
            }
        }
    }
}

impl Executor {
    /// Returns the messages that it sends.
    fn take_turn(&mut self, now: Moment, work: Work, rng: &mut Rng) -> Vec<(MemberId, PeerMessage)> {
        take_uses();
        let (own, mut sent) = (1 << self.core.index(), Vec::new());
        let mut is_due = self.doorbells.rung.fetch_and(!own, Relaxed) & own != 0 || now >= self.poll_at;
        while let Some((_, input)) = self.inputs.take_due(now) {
            is_due = true;
            match input {
                Input::Disk(request) => self.core.handle_disk(request.shard, request.complete(Ok(()))),
                Input::Message(from, message) => self.core.handle_peer(now, from, message),
            }
        }
        while !self.keys.is_empty() && self.in_flight < IN_FLIGHT_PER_CORE {
            is_due = true;
            self.submit(now, work, rng);
        }
        if !is_due {
            return sent;
        }
        let mut outputs = Vec::new();
        let has_more = self.core.poll(now, &mut outputs) | self.hub.pump(&*self.node, now, &mut Vec::new());
        self.poll_at = if has_more { now } else { now + TICK };
        for output in outputs {
            match output {
                Output::Replies(answers) => self.take_answers(answers.into_iter()),
                Output::PutReplies(answers) => self.take_answers(answers.iter()),
                Output::Send { to, message } => sent.push((to, message)),
                Output::Disk { request, .. } => {
                    self.counts.disk_writes += 1;
                    self.inputs.schedule(now + Duration::from_micros(rng.u64(DISK_MICROS)), Input::Disk(request));
                }
                Output::Members(_) => {}
                Output::Halt(halt) => panic!("a core has halted: {halt:?}"),
            }
        }
        for &stream in &self.streams {
            while let Some(response) = self.hub.next(stream) {
                if let WatchNotice::Events { events, .. } = response.notice {
                    self.counts.events += events.len() as u64;
                }
            }
        }
        let ([locks, atomic_writes, atomic_reads], counts) = (take_uses(), &mut self.counts);
        counts.locks += locks;
        counts.atomic_writes += atomic_writes;
        counts.atomic_reads += atomic_reads;
        counts.wake_ups += self.doorbells.rings.swap(0, Relaxed);
        counts.peer_messages += sent.len() as u64;
        sent
    }

    /// One batch, in place of requests that have been answered.
    fn submit(&mut self, now: Moment, work: Work, rng: &mut Rng) {
        let count = (IN_FLIGHT_PER_CORE - self.in_flight).min(RUN_KEYS_MAX);
        let keys: Vec<_> = (0..count).map(|_| self.keys[rng.usize(..self.keys.len())].clone()).collect();
        let done_below = self.last_call + 1 - self.in_flight as u64;
        let calls = (self.last_call + 1..).take(count).collect();
        self.last_call += count as u64;
        self.in_flight += count;
        let op = match work {
            Work::RoutedPuts => {
                let lengths = keys.iter().map(|key| [key.len() as u32, 0]).collect();
                let attempts = Some(FirstAttempts { session: self.core.index() as u64 + 1, done_below, calls });
                let puts = Puts { lengths, data: keys.concat().into() };
                let batch = PutBatch { caller: Caller::Anonymous, puts, attempts };
                return assert!(self.core.submit_puts(now, Ticket(0), batch), "the batch is taken whole");
            }
            Work::UnroutedPuts => |key| Op::Put(Put::new(key, "")),
            Work::RoutedGets => |key| Op::Range(Range::new(Span::key(key))),
        };
        let answers =
            self.core.submit(now, keys.into_iter().map(|key: Bytes| (Ticket(0), Request::Kv(op(key)).into())));
        self.take_answers(answers.into_iter());
    }

    fn take_answers(&mut self, answers: impl Iterator<Item = Answer>) {
        for (_, outcome) in answers {
            outcome.expect("every request succeeds");
            self.in_flight -= 1;
            self.counts.requests += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counted(work: Work, cores: usize, is_watched: bool) -> Counts {
        let counts = count(work, cores, is_watched, Duration::from_millis(5));
        assert!(counts.requests >= (cores * IN_FLIGHT_PER_CORE) as u64, "{counts:?}");
        counts
    }

    #[test]
    fn routed_requests_share_nothing_one_by_one_however_many_cores_there_are() {
        for (work, cores) in itertools::iproduct!([Work::RoutedPuts, Work::RoutedGets], [1, 4]) {
            let counts = counted(work, cores, false);
            let uses = counts.locks + counts.atomic_writes;
            assert!(uses > 0 && uses < counts.requests / 8, "{work:?} on {cores}: {counts:?}");
            assert!(counts.wake_ups < counts.requests / 256, "{work:?} on {cores}: {counts:?}");
        }
    }

    #[test]
    fn watched_puts_that_are_not_routed_still_go_in_batches() {
        let counts = counted(Work::UnroutedPuts, 4, true);
        assert!(counts.events > counts.requests / 2 && counts.locks < counts.requests / 3, "{counts:?}");
    }
}
