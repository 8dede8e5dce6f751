//! The clients of a seeded run.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::cluster::{Cluster, Crash, SLOW_CLIENT, peer_urls};
use super::coverage::Path;
use super::requests::{Requests, as_root, delete};
use super::session::Session;
use crate::api::{
    Access, AlarmRequest, AuthRequest, LeaseId, LeaseRequest, MemberRequest, Outcome, Password, Permission, Request,
    Response, Revision, Secret, Span, WatchCreate,
};
use crate::engine::meta::Format;
use crate::engine::node::{Call, ClientId, Ticket};
use crate::engine::types::Caller;

const WATCHERS_MAX: usize = 6;
const MACHINES_MAX: usize = 7;
const UNANSWERED_MAX: usize = 64;
/// The shortest that the store grants.
const LEASE_TTL_SECONDS: i64 = 2;

/// What the clients of one run do besides reading and writing. Each run leaves some out, so that no kind of work
/// always hides the faults of another.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub retries: bool,
    pub watches: bool,
    pub leases: bool,
    pub compaction: bool,
    pub membership: bool,
    pub handover: bool,
    /// The watchers' permissions change.
    pub permissions: bool,
    /// The quota is within reach.
    pub quota: bool,
    /// The machines have this little memory, and several times as much is written and compacted.
    pub memory_bytes: Option<usize>,
}

/// The user that most watchers are, and its role.
const READER: &str = "reader";

/// Auth can be enabled after these, and then the reader may read everything.
pub fn users() -> Vec<AuthRequest> {
    let add = |user: &str| AuthRequest::UserAdd { user: user.into(), password: Password::Hashed(Secret(user.into())) };
    let grant = |name: &str| AuthRequest::UserGrantRole { user: name.into(), role: name.into() };
    let role = AuthRequest::RoleAdd { role: READER.into() };
    vec![add("root"), grant("root"), add(READER), role, grant(READER), permit_reading(Span::all())]
}

fn permit_reading(span: Span) -> AuthRequest {
    AuthRequest::RoleGrantPermission { role: READER.into(), permission: Permission { access: Access::Read, span } }
}

pub struct Workload {
    mix: Mix,
    requests: Requests,
    sessions: Vec<Session>,
    /// Each unanswered call, with its session if it is retried.
    unanswered: BTreeMap<u64, (Call, Option<usize>)>,
    retries: Vec<(Call, usize)>,
    addresses_used: usize,
}

impl Workload {
    pub fn new(mut rng: Rng, mix: Mix) -> Self {
        let sessions = (0..rng.usize(1..6)).map(|_| Session::new(rng.u64(..))).collect();
        let (key_count, value_bytes_max) = (rng.usize(2..20), 1 << rng.u8(4..14));
        let mut requests = Requests::new(rng, key_count, value_bytes_max);
        if let Some(bytes) = mix.memory_bytes {
            (requests.value_bytes_max, requests.long_values_one_in) = (bytes / 32, 1);
        }
        Self { mix, requests, sessions, unanswered: BTreeMap::new(), retries: Vec::new(), addresses_used: MACHINES_MAX }
    }

    /// Mostly a machine that is up, and often the primary.
    fn place(&mut self, cluster: &Cluster) -> usize {
        let rng = &mut self.requests.rng;
        let running: Vec<_> = cluster.places().filter(|&place| cluster.node(place).is_some()).collect();
        cluster.primary().filter(|_| rng.u8(..3) == 0).or_else(|| rng.choice(running)).unwrap_or(0)
    }

    /// Does one thing.
    pub fn act(&mut self, cluster: &mut Cluster) {
        self.attend(cluster);
        if self.unanswered.len() >= UNANSWERED_MAX {
            return;
        }
        let has_format_2 = cluster.history().meta().format >= Format::V2;
        let request = match self.requests.rng.u8(..100) {
            0..8 if self.mix.watches || self.mix.permissions => return self.act_as_watcher(cluster),
            8..16 if self.mix.leases => Request::Lease(self.lease_request()),
            16..19 if self.mix.compaction => self.compaction(),
            19..23 if self.mix.membership => Request::Member(self.member_request(cluster)),
            23 if self.mix.handover => Request::MovePrimary { target: cluster.member(self.place(cluster)) },
            24..28 => return self.submit_batch(cluster),
            28..33 if self.mix.permissions => Request::Auth(self.auth_request()),
            33..39 if self.mix.quota => self.make_room(cluster),
            39..48 if self.mix.memory_bytes.is_some() => {
                Request::Compact { revision: self.requests.seen, physical: false }
            }
            28..52 => Request::Kv(self.requests.read()),
            52..54 if has_format_2 => Request::Take(self.requests.span()),
            54..56 if has_format_2 && self.mix.leases => self.requests.expiring().into(),
            _ => Request::Kv(self.requests.write()),
        };
        let (call, session) = self.begin(request, None);
        self.submit(cluster, call, session);
    }

    /// A write that is to be retried goes in `session`, or in any.
    fn begin(&mut self, request: Request, session: Option<usize>) -> (Call, Option<usize>) {
        let is_retried = self.mix.retries && request.is_deduplicated() && !matches!(request, Request::Lease(_));
        match is_retried.then(|| session.unwrap_or_else(|| self.requests.rng.usize(..self.sessions.len()))) {
            Some(session) => (self.sessions[session].begin(request, self.requests.seen), Some(session)),
            None => (as_root(request), None),
        }
    }

    fn submit_batch(&mut self, cluster: &mut Cluster) {
        let requests = &mut self.requests;
        let (ops, session) = if requests.rng.bool() {
            (requests.plain_puts(cluster.setup().shards), Some(requests.rng.usize(..self.sessions.len())))
        } else {
            let ops = (0..requests.rng.usize(2..8))
                .map(|_| if requests.one_in(4) { requests.read() } else { requests.write() });
            (ops.collect(), None)
        };
        let begun: Vec<_> = ops.into_iter().map(|op| self.begin(Request::Kv(op), session)).collect();
        let (place, calls) = (self.place(cluster), begun.iter().map(|(call, _)| call.clone()).collect());
        let client = if self.requests.rng.bool() { SLOW_CLIENT } else { ClientId::default() };
        let tickets = cluster.submit_together(client, place, calls);
        self.unanswered.extend(tickets.into_iter().map(|ticket| ticket.0).zip(begun));
    }

    /// Takes the answers that have come, and sends again the calls whose outcome is still open.
    pub fn attend(&mut self, cluster: &mut Cluster) {
        cluster.take_answers().into_iter().for_each(|(ticket, outcome)| self.receive(ticket, &outcome));
        for (call, session) in std::mem::take(&mut self.retries) {
            self.submit(cluster, call, Some(session));
        }
    }

    pub fn is_done(&self) -> bool {
        self.unanswered.is_empty()
    }

    fn submit(&mut self, cluster: &mut Cluster, call: Call, session: Option<usize>) {
        let place = self.place(cluster);
        self.unanswered.insert(cluster.submit(place, call.clone()).0, (call, session));
    }

    fn receive(&mut self, ticket: Ticket, outcome: &Outcome) {
        let Some((call, session)) = self.unanswered.remove(&ticket.0) else { return };
        if let Ok(reply) = outcome {
            self.requests.seen = self.requests.seen.max(reply.header.revision);
            if let (Request::Lease(LeaseRequest::Grant { .. }), Response::Lease(info)) =
                (&call.request, &reply.response)
            {
                self.requests.leases.push(info.id);
            }
        }
        if let Some(session) = session {
            self.retries.extend(self.sessions[session].settle(call, outcome).map(|retry| (retry, session)));
        }
    }

    fn auth_request(&mut self) -> AuthRequest {
        let (user, role) = (READER.to_owned(), READER.to_owned());
        match self.requests.rng.u8(..16) {
            0..5 => AuthRequest::Enable,
            5 => AuthRequest::Disable,
            6 => AuthRequest::UserDelete { user },
            7 => AuthRequest::UserAdd { user, password: Password::None },
            8 => AuthRequest::UserRevokeRole { user, role },
            9..11 => AuthRequest::UserGrantRole { user, role },
            11..13 => AuthRequest::RoleRevokePermission { role, span: self.requests.span() },
            _ => permit_reading(self.requests.span()),
        }
    }

    /// The steps of the cure for a full store, in no order.
    fn make_room(&mut self, cluster: &Cluster) -> Request {
        match (cluster.history().meta().alarms.iter().next(), self.requests.rng.u8(..4)) {
            (Some(alarm), 0..2) => Request::Alarm(AlarmRequest::Disarm(alarm)),
            (_, 2) => Request::Kv(delete(Span::all())),
            _ => Request::Compact { revision: self.requests.seen, physical: false },
        }
    }

    /// Never above a revision that has been seen, so that the history holds every revision before it is discarded.
    fn compaction(&mut self) -> Request {
        Request::Compact {
            revision: self.requests.revision().min(self.requests.seen),
            physical: self.requests.one_in(4),
        }
    }

    fn lease_request(&mut self) -> LeaseRequest {
        match (self.requests.lease(), self.requests.rng.u8(..10)) {
            (Some(id), 0..4) => LeaseRequest::KeepAlive { id },
            (Some(id), 4..6) => LeaseRequest::TimeToLive { id, keys: true },
            (Some(id), 6) => LeaseRequest::Revoke { id },
            _ => LeaseRequest::Grant { id: LeaseId::NONE, ttl_seconds: LEASE_TTL_SECONDS },
        }
    }

    fn member_request(&mut self, cluster: &mut Cluster) -> MemberRequest {
        let followers: Vec<_> = cluster.places().filter(|place| Some(*place) != cluster.primary()).collect();
        if self.requests.one_in(6)
            && let [dying, removed] = self.requests.rng.choose_multiple(followers, 2)[..]
        {
            cluster.crash(dying, if self.requests.rng.bool() { Crash::Kill } else { Crash::PowerLoss });
            cluster.coverage.note_if(true, Path::RemovalAfterDeath);
            return MemberRequest::Remove { id: cluster.member(removed) };
        }
        let members = &cluster.history().meta().members;
        let learner = members.iter().find(|member| member.is_learner);
        let id = cluster.member(self.place(cluster));
        self.addresses_used += 1;
        let peer_urls = peer_urls(self.addresses_used);
        match (self.requests.rng.u8(..8), learner) {
            (0..3, Some(learner)) => MemberRequest::Promote { id: learner.id },
            (0..5, _) if cluster.places().len() < MACHINES_MAX => {
                MemberRequest::Add { peer_urls, is_learner: self.requests.rng.bool() }
            }
            (5, _) => MemberRequest::Update { id, peer_urls },
            _ => MemberRequest::Remove { id },
        }
    }

    fn act_as_watcher(&mut self, cluster: &mut Cluster) {
        let (place, requests) = (self.place(cluster), &mut self.requests);
        let Some(watcher) = cluster.watchers().nth(requests.rng.usize(..WATCHERS_MAX)) else {
            let create = WatchCreate {
                span: requests.span(),
                start_revision: match requests.rng.u8(..4) {
                    0 => Revision(0),
                    1 => Revision(requests.seen.0 + requests.rng.i64(0..20)),
                    _ => requests.revision(),
                },
                prev_kv: requests.rng.bool(),
                no_puts: requests.one_in(10),
                no_deletes: requests.one_in(10),
                progress_notify: requests.rng.bool(),
                fragment: requests.rng.bool(),
                ..WatchCreate::default()
            };
            let reader = if requests.one_in(4) { Caller::Anonymous } else { Caller::Certificate(READER.into()) };
            cluster.watch_as(reader, place, create);
            return;
        };
        match requests.rng.u8(..8) {
            _ if cluster.watcher_place(watcher).is_none() || cluster.watched(watcher).denial.is_some() => {
                cluster.move_watcher(watcher, place)
            }
            0 => cluster.move_watcher(watcher, place),
            1..4 => cluster.set_reading(watcher, requests.rng.bool()),
            _ => cluster.request_progress(watcher),
        }
    }
}
