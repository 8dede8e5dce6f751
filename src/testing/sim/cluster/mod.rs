//! Machines that run the production engine in virtual time. Stories and seeded runs use the same cluster.
//!
//! A machine is named by its place in the cluster. Whatever it exposes and answers is checked as it goes, or is kept
//! for [`Cluster::verify`].

mod driver;
mod faults;
mod lifecycle;
mod machine;
mod memory;
mod operator;
mod repair;
mod replicas;
mod replies;
mod safeguards;
mod salvage;
mod watches;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;

pub use self::lifecycle::Crash;
use self::machine::Machine;
pub use self::replies::SLOW_CLIENT;
use self::safeguards::Safeguards;
use self::watches::Watcher;
pub use self::watches::WatcherId;
use super::agenda::{Agenda, latency};
use super::check::{self, CallId, History, Journal, Mark};
use super::coverage::{Coverage, Path};
use super::disk::FakeDisk;
use super::network::Network;
use crate::api::{AuthRequest, Error, Member, MemberId, Outcome, Term};
use crate::engine::meta::Format;
use crate::engine::mvcc::meter;
use crate::engine::node::{self, Call, ClientId, Halt, Image, Node, NodeLimits, Settings, Ticket};
use crate::engine::types::Moment;

/// What a cluster is made of.
#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub nodes: usize,
    pub shards: usize,
    /// Each start of a process gives it from one core up to this many.
    pub cores_max: usize,
    pub settings: Settings,
    /// What no process may hold more than.
    pub memory_bytes: Option<u64>,
    /// What gives the founders their users and roles.
    pub users: Vec<AuthRequest>,
    /// What the founders say that they read, until [`Cluster::upgrade`].
    pub format: Format,
    /// The longest that a core goes without a poll.
    pub tick: Duration,
    /// How long a core takes to poll after an input. What arrives meanwhile joins the batch.
    pub poll_latency: Duration,
    pub network_latency: Duration,
    pub disk_latency: Duration,
}

impl Setup {
    /// Three nodes with the default timeouts and tiny limits.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            nodes: 3,
            shards: 4,
            cores_max: 3,
            settings: Settings { limits: NodeLimits::tiny(), ..Settings::default() },
            memory_bytes: None,
            format: Format::NEWEST,
            users: Vec::new(),
            tick: Duration::from_millis(10),
            poll_latency: Duration::from_micros(50),
            network_latency: Duration::from_micros(300),
            disk_latency: Duration::from_micros(500),
        }
    }
}

/// One core of one machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Address {
    place: usize,
    core: usize,
}

enum Input {
    Poll,
    Submit(Vec<(Ticket, Call)>),
    Message {
        from: MemberId,
        bytes: Bytes,
    },
    PeerLost(MemberId),
    LinkMoved(MemberId),
    /// The request with this key in the process's table completes.
    Disk(usize),
    Stop,
}

struct Delivery {
    to: Address,
    /// The start of the process that the input is for. A message has none: it can outlive its receiver.
    life: Option<u64>,
    input: Input,
}

pub struct Cluster {
    pub network: Network,
    pub coverage: Coverage,
    setup: Setup,
    rng: Rng,
    now: Moment,
    /// The sum of all clock jumps.
    jumped: Duration,
    agenda: Agenda<Delivery>,
    machines: Vec<Machine>,
    watchers: Vec<Watcher>,
    history: History,
    journal: Journal,
    safeguards: Safeguards,
    tickets_issued: u32,
    /// Each unanswered ticket's machine and call.
    unanswered: BTreeMap<u64, (usize, CallId)>,
    answers: Vec<(Ticket, Outcome)>,
    trace: u64,
    longest_step: u64,
}

/// The address at which the machine at `place` hears its peers.
pub fn peer_urls(place: usize) -> Vec<String> {
    vec![format!("http://node{place}:2380")]
}

impl Cluster {
    /// Founds a cluster and starts its nodes.
    pub fn new(setup: Setup) -> Self {
        let mut rng = Rng::with_seed(setup.seed);
        let member =
            |place| Member { id: MemberId(place as u64 + 1), peer_urls: peer_urls(place), ..Member::default() };
        let members: Vec<_> = (0..setup.nodes).map(member).collect();
        let mut image = Image::empty(setup.shards, members.clone());
        for request in &setup.users {
            let change = image.meta.auth.evaluate(request, [1; 32]).expect("the users can be set up");
            image.meta.auth.apply(&change);
        }
        let founder = |member: &Member| {
            let mut disk = FakeDisk::new(rng.u64(..));
            node::found(&mut disk, &image, Term(1)).expect("a new disk works");
            Machine { format: setup.format, ..Machine::new(member.id, disk, setup.shards) }
        };
        let mut cluster = Self {
            machines: members.iter().map(founder).collect(),
            network: Network::new(setup.network_latency),
            coverage: Coverage::default(),
            setup,
            rng,
            now: Moment(0),
            jumped: Duration::ZERO,
            agenda: Agenda::default(),
            watchers: Vec::new(),
            history: History::new(image.meta),
            journal: Journal::default(),
            safeguards: Safeguards::default(),
            tickets_issued: 0,
            unanswered: BTreeMap::new(),
            answers: Vec::new(),
            trace: 0,
            longest_step: 0,
        };
        for place in cluster.places() {
            cluster.start(place).expect("a founder starts");
        }
        cluster
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    pub fn now(&self) -> Moment {
        self.now
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// The most keys that a core has touched for one input, since this was last asked.
    pub fn take_longest_step(&mut self) -> u64 {
        std::mem::take(&mut self.longest_step)
    }

    /// A digest of every input and its time. Equal seeds give equal digests.
    pub fn trace(&self) -> u64 {
        self.trace
    }

    /// Every machine there has been, whether or not it is still a member.
    pub fn places(&self) -> std::ops::Range<usize> {
        0..self.machines.len()
    }

    pub fn member(&self, place: usize) -> MemberId {
        self.machines[place].member
    }

    pub fn place_of(&self, member: MemberId) -> Option<usize> {
        self.machines.iter().position(|machine| machine.member == member)
    }

    /// `None` while the machine's process is down.
    pub fn node(&self, place: usize) -> Option<&Arc<Node>> {
        self.machines[place].process.as_ref().map(|process| &process.node)
    }

    /// Why the machine's last process ended by itself, if it did.
    pub fn halt(&self, place: usize) -> Option<&Halt> {
        self.machines[place].halt.as_ref()
    }

    /// The machine that takes itself for the primary, in the highest term if several do.
    pub fn primary(&self) -> Option<usize> {
        let running = self.places().filter_map(|place| Some((place, self.node(place)?)));
        let primaries = running.filter(|(place, node)| node.primary() == Some(self.member(*place)));
        primaries.max_by_key(|(_, node)| node.header().term).map(|(place, _)| place)
    }

    /// Sends a call to some core of a machine. The ticket gets exactly one answer.
    pub fn submit(&mut self, place: usize, call: Call) -> Ticket {
        self.submit_as(ClientId::default(), place, call)
    }

    pub fn submit_as(&mut self, client: ClientId, place: usize, call: Call) -> Ticket {
        self.submit_together(client, place, vec![call])[0]
    }

    /// Sends calls that reach one core as a batch.
    pub fn submit_together(&mut self, client: ClientId, place: usize, calls: Vec<Call>) -> Vec<Ticket> {
        let tickets: Vec<_> = calls.iter().map(|call| self.issue_ticket(client, place, call)).collect();
        match self.some_core(place) {
            Some(to) => {
                let at = self.now + latency(&mut self.rng, self.setup.network_latency);
                self.schedule(at, to, Input::Submit(tickets.iter().copied().zip(calls).collect()));
            }
            None => tickets.iter().for_each(|ticket| self.answer(*ticket, Err(Error::Stopped))),
        }
        tickets
    }

    fn issue_ticket(&mut self, client: ClientId, place: usize, call: &Call) -> Ticket {
        self.tickets_issued += 1;
        let ticket = Ticket::new(client, self.tickets_issued);
        tracing::debug!(time = self.now.0, place, ticket = ticket.0, request = ?call.request, once = ?call.once, "submit");
        let mark = self.mark();
        self.safeguards.note_request(self.now, ticket, &call.request);
        self.unanswered.insert(ticket.0, (place, self.journal.begin(&call.request, call.once, mark)));
        ticket
    }

    pub fn run_until(&mut self, deadline: Moment) {
        while self.step(deadline) {}
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(self.now + duration);
    }

    /// Delivers the next input if it is due by `deadline`, and otherwise moves time on to that.
    pub fn step(&mut self, deadline: Moment) -> bool {
        let Some((at, delivery)) = self.agenda.take_due(deadline) else {
            self.now = self.now.max(deadline);
            return false;
        };
        self.now = at;
        let touched = meter::keys_touched();
        self.deliver(delivery);
        self.longest_step = self.longest_step.max(meter::keys_touched() - touched);
        true
    }

    /// The answers that have come and have not been taken, oldest first.
    pub fn take_answers(&mut self) -> Vec<(Ticket, Outcome)> {
        std::mem::take(&mut self.answers)
    }

    pub fn take_answer(&mut self, ticket: Ticket) -> Option<Outcome> {
        let at = self.answers.iter().position(|(answered, _)| *answered == ticket)?;
        Some(self.answers.remove(at).1)
    }

    pub fn has_unanswered(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Checks every call so far against the history.
    pub fn verify(&self) {
        check::verify(&self.journal, &self.history);
    }

    fn mark(&self) -> Mark {
        self.history.mark(self.now + self.jumped)
    }

    fn answer(&mut self, ticket: Ticket, outcome: Outcome) {
        tracing::debug!(time = self.now.0, ticket = ticket.0, ?outcome, "answer");
        let (_, call) = self.unanswered.remove(&ticket.0).expect("a call is answered once");
        self.journal.end(call, &outcome, self.mark());
        self.safeguards.note_answer(ticket, &outcome);
        self.coverage.note_if(outcome == Err(Error::ReceiptLapsed), Path::ReceiptLapsed);
        self.coverage.note_if(outcome == Err(Error::Compacted), Path::ReadCompacted);
        self.answers.push((ticket, outcome));
    }

    fn some_core(&mut self, place: usize) -> Option<Address> {
        let core_count = self.machines[place].process.as_ref()?.cores.len();
        Some(Address { place, core: self.rng.usize(..core_count) })
    }

    fn cores(&self, place: usize) -> impl Iterator<Item = Address> + use<> {
        let core_count = self.machines[place].process.as_ref().map_or(0, |process| process.cores.len());
        (0..core_count).map(move |core| Address { place, core })
    }

    /// Schedules an input for the process that is running now.
    fn schedule(&mut self, at: Moment, to: Address, input: Input) {
        self.agenda.schedule(at, Delivery { to, life: Some(self.machines[to.place].life), input });
    }
}
