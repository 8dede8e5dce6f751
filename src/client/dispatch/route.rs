//! Which server to use. Normally there is one current connection. While it is unfit, others are opened and asked what they
//! know, and the best takes over; the old one stays until its last answer, unless it is silent or has no primary.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::{Connection, ConnectionId, SILENCE};
use super::cores::Cores;
use super::followers::Followers;
use super::job::{Job, Work};
use super::{Dispatcher, backoff, sooner};
use crate::api::ClusterId;
use crate::client::{Cause, Endpoint};
use crate::wire::{Info, WriteBuffer};

/// How often connections are looked at while calls wait, and how long one may be quiet before it is pinged.
const CALL_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// The same while only watches wait.
const WATCH_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A ping unanswered for this long closes the connection.
const SILENCE_MAX: Duration = Duration::from_secs(2);
/// For the name lookup, TCP, TLS and the handshake together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// How many of the primary's advertised URLs are tried.
const ADVERTISED_MAX: usize = 4;

#[derive(Default)]
pub(super) struct Router {
    pub connections: Vec<Connection>,
    pub cores: Cores,
    pub followers: Followers,
    /// Takes new jobs. It is past its handshake.
    pub current: Option<ConnectionId>,
    opened: u32,
    /// The first cluster that was reached. No other is ever used.
    cluster: Option<ClusterId>,
    advertised: Vec<Endpoint>,
    /// The last failure of each configured endpoint that has not worked since.
    failures: Vec<(Endpoint, String)>,
    /// The endpoint to try next, when they are tried one at a time.
    turn: usize,
    search: Option<Search>,
    check_at: Option<Instant>,
}

struct Search {
    since: Instant,
    next_round: Instant,
}

impl Router {
    pub fn new(random: u64) -> Self {
        Self { followers: Followers::new(random), ..Self::default() }
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.connections.iter_mut().find(|connection| connection.id == id)
    }

    #[inline]
    pub fn current(&self) -> Option<&Connection> {
        self.connections.iter().find(|connection| Some(connection.id) == self.current)
    }

    #[inline]
    pub fn expect_answer(&mut self, now: Instant) {
        self.check_at = sooner(self.check_at, now + CALL_CHECK_INTERVAL);
    }

    pub fn next_tick(&self) -> Option<Instant> {
        self.search.as_ref().map_or(self.check_at, |search| sooner(self.check_at, search.next_round))
    }

    pub fn failures(&self) -> Option<Arc<str>> {
        let failures: Vec<_> = self.failures.iter().map(|(endpoint, reason)| format!("{endpoint}: {reason}")).collect();
        (!failures.is_empty()).then(|| format!("cannot reach {}", failures.join("; ")).into())
    }

    /// False if the endpoint has a connection already.
    pub fn open(&mut self, endpoint: &Endpoint, now: Instant) -> bool {
        let is_same = |other: &Endpoint| (&other.host, other.port) == (&endpoint.host, endpoint.port);
        if self.connections.iter().any(|connection| is_same(&connection.endpoint)) {
            return false;
        }
        self.dial(endpoint.clone(), None, now);
        true
    }

    pub fn dial(&mut self, endpoint: Endpoint, shard: Option<u32>, now: Instant) -> ConnectionId {
        self.opened = self.opened.wrapping_add(1);
        self.connections.push(Connection::new(ConnectionId(self.opened), endpoint, shard, now));
        ConnectionId(self.opened)
    }
}

impl Dispatcher {
    /// A connection for the driver to make. Its bytes may be taken before it is made.
    pub fn poll_dial(&mut self) -> Option<(ConnectionId, Endpoint)> {
        let connection = self.router.connections.iter_mut().find(|connection| !connection.is_dialled)?;
        connection.is_dialled = true;
        Some((connection.id, connection.endpoint.clone()))
    }

    /// If this is false, the driver drops the connection.
    pub fn is_open(&self, id: ConnectionId) -> bool {
        self.router.connections.iter().any(|connection| connection.id == id)
    }

    /// Before the first call, names the one cluster that may be used.
    pub fn keep_to(&mut self, cluster: ClusterId) {
        self.router.cluster = Some(cluster);
    }

    pub fn awaits_preface(&self, id: ConnectionId) -> bool {
        self.router.connections.iter().any(|connection| connection.id == id && !connection.has_preface)
    }

    pub fn unwritten_bytes(&self) -> usize {
        self.router.connections.iter().map(Connection::unwritten_bytes).sum()
    }

    /// Moves the bytes to be written into the `empty` outbox. False if there are none.
    pub fn take_output(&mut self, id: ConnectionId, empty: &mut WriteBuffer) -> bool {
        let Some(connection) = self.router.get_mut(id).filter(|connection| connection.unwritten_bytes() > 0) else {
            return false;
        };
        std::mem::swap(connection.output(), empty.buffer());
        self.dispatch();
        true
    }

    pub fn handle_closed(&mut self, now: Instant, id: ConnectionId, reason: &str) {
        self.now = now;
        let Some(position) = self.router.connections.iter().position(|connection| connection.id == id) else { return };
        let Connection { endpoint, calls, watches, .. } = self.router.connections.remove(position);
        if self.router.current.take_if(|current| *current == id).is_some() {
            self.router.search = None;
        }
        if calls + watches > 0 {
            let cause = Cause::Connection(format!("lost the connection to {endpoint}: {reason}").into());
            self.move_jobs(id, Job::is_repeatable);
            for key in self.keys_where(|job| job.connection == Some(id)) {
                self.give_up(key, cause.clone());
            }
        }
        if self.config.endpoints.contains(&endpoint) {
            self.router.failures.retain(|(failed, _)| *failed != endpoint);
            self.router.failures.push((endpoint, reason.into()));
        }
        self.choose();
        self.dispatch();
    }

    pub(super) fn handle_info(&mut self, id: ConnectionId, frame_id: u64, info: Info) -> Result<(), String> {
        let router = &mut self.router;
        let cluster = *router.cluster.get_or_insert(info.header.cluster);
        if cluster != info.header.cluster {
            self.give_up_if_replaced(id, cluster, &info);
            return Err(format!("it is in cluster {}, not {cluster}", info.header.cluster));
        }
        if self.config.follow_primary && !info.primary_urls.is_empty() {
            router.advertised =
                info.primary_urls.iter().filter_map(|url| url.parse().ok()).take(ADVERTISED_MAX).collect();
        }
        let Some(connection) = router.connections.iter_mut().find(|connection| connection.id == id) else {
            return Ok(());
        };
        router.failures.retain(|(failed, _)| *failed != connection.endpoint);
        let has_new_primary =
            info.primary.is_some() && connection.info.as_ref().is_some_and(|old| old.primary != info.primary);
        if !connection.take_info(frame_id, info) {
            return Ok(());
        }
        if has_new_primary {
            router.search = None;
            self.retry_at = self.retry_at.map(|_| self.now);
        }
        self.choose();
        Ok(())
    }

    /// Another cluster has answered on `id`. One stray endpoint ends nothing, while the client's own cluster may be alive.
    fn give_up_if_replaced(&mut self, id: ConnectionId, cluster: ClusterId, info: &Info) {
        let Router { connections, failures, .. } = &self.router;
        let is_origin = info.origin == Some(cluster);
        let is_out = |endpoint: &Endpoint| {
            let is_open = |connection: &&Connection| connection.endpoint == *endpoint;
            match connections.iter().find(is_open) {
                Some(connection) if connection.id == id => true,
                Some(connection) if connection.info.is_some() => is_origin && !connection.has_primary(),
                _ => failures.iter().any(|(failed, _)| failed == endpoint),
            }
        };
        if !connections.iter().any(|connection| connection.is_working(self.now))
            && self.config.endpoints.iter().all(is_out)
        {
            for key in self.keys_where(|job| !matches!(job.work, Work::Timer)) {
                self.give_up(key, Cause::Replaced { cluster, by: info.header.cluster, is_origin });
            }
        }
    }

    fn move_jobs(&mut self, from: ConnectionId, chosen: impl Fn(&Job) -> bool) {
        let mut keys = self.keys_where(|job| job.connection == Some(from) && chosen(job));
        keys.sort_unstable_by_key(|key| self.jobs[key.0].attempt);
        for key in keys {
            self.abandon_attempt(key);
            self.retry(key, false);
        }
    }

    fn is_current_fit(&self) -> bool {
        self.router.current().is_some_and(|current| {
            current.is_working(self.now) && (current.is_primary() || !self.config.follow_primary)
        })
    }

    /// Makes the best connection current, takes jobs off those that are left, and starts or ends the search.
    fn choose(&mut self) {
        let now = self.now;
        if !self.is_current_fit() {
            let answering = self.router.connections.iter().filter(|connection| !connection.is_silent_for(SILENCE, now));
            let best = answering.max_by_key(|connection| connection.rank(now));
            let to_beat = self.router.current().and_then(|current| current.rank(now));
            if let Some(best) = best.filter(|best| best.rank(now) > to_beat) {
                self.router.current = Some(best.id);
                self.retry_at = self.retry_at.map(|_| now);
            }
        }
        let (current, reads_from_followers) = (self.router.current, self.config.read_from_followers);
        let is_in_use = |cores: &Cores, connection: &Connection| {
            cores.is_in_use(current, connection.id) || reads_from_followers && connection.may_serve_reads(now)
        };
        if self.router.current().is_some_and(|current| current.is_working(now)) {
            let left = self.router.connections.iter().filter(|connection| !is_in_use(&self.router.cores, connection));
            let stranded: Vec<_> = left
                .map(|connection| {
                    (connection.id, connection.watches > 0, connection.calls > 0 && !connection.is_working(now))
                })
                .filter(|&(_, has_watches, has_stuck_calls)| has_watches || has_stuck_calls)
                .collect();
            for (id, _, has_stuck_calls) in stranded {
                self.move_jobs(id, |job| job.is_watch() || has_stuck_calls && job.is_repeatable());
            }
        }
        if self.is_current_fit() {
            self.router.search = None;
            let Router { connections, cores, .. } = &mut self.router;
            connections.retain(|connection| is_in_use(cores, connection) || connection.calls > 0);
        } else {
            self.router.search.get_or_insert(Search { since: now, next_round: now });
        }
    }

    pub(super) fn check_connections(&mut self) {
        let now = self.now;
        if self.jobs.is_empty() {
            if self.router.current.is_none() {
                // The next job starts a search of its own, at full pace.
                (self.router.search, self.router.check_at) = (None, None);
            }
            return;
        }
        if self.router.check_at.is_none_or(|at| at <= now) {
            self.check_silence();
            self.choose();
        }
        let Some(search) = self.router.search.as_mut().filter(|search| search.next_round <= now) else { return };
        search.next_round = now + backoff(now - search.since);
        let router = &mut self.router;
        router.expect_answer(now);
        let is_greeting =
            |connection: &Connection| connection.info.is_none() && !connection.is_silent_for(SILENCE, now);
        router.connections.iter_mut().for_each(|connection| connection.ping(now));
        if self.config.follow_primary {
            for endpoint in self.config.endpoints.iter().chain(&router.advertised.clone()) {
                router.open(endpoint, now);
            }
        } else if !router.connections.iter().any(is_greeting) {
            let endpoints = &self.config.endpoints;
            for endpoint in endpoints.iter().cycle().skip(router.turn).take(endpoints.len()) {
                router.turn = (router.turn + 1) % endpoints.len();
                if router.open(endpoint, now) {
                    break;
                }
            }
        }
    }

    fn check_silence(&mut self) {
        let now = self.now;
        let has_calls =
            !self.queued.is_empty() || self.router.connections.iter().any(|connection| connection.calls > 0);
        let interval = if has_calls { CALL_CHECK_INTERVAL } else { WATCH_CHECK_INTERVAL };
        self.router.check_at = Some(now + interval);
        let (mut dead, mut changed) = (Vec::new(), Vec::new());
        for connection in &mut self.router.connections {
            if connection.check_touch(now) {
                changed.push((connection.id, connection.is_out_of_touch));
            }
            if connection.is_silent_for(if connection.info.is_some() { SILENCE_MAX } else { CONNECT_TIMEOUT }, now) {
                dead.push(connection.id);
            } else if connection.heard + interval <= now {
                connection.ping(now);
            }
        }
        for (id, is_out_of_touch) in changed {
            for key in self.keys_where(|job| job.connection == Some(id) && job.is_watch()) {
                self.tell_touch(key, is_out_of_touch);
            }
        }
        for id in dead {
            self.handle_closed(now, id, "it does not answer");
        }
    }
}
