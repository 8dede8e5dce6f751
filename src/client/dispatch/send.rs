//! Putting jobs on the current connection, taking them off again, and the login that must go first.

use std::time::{Duration, Instant};

use super::followers::Reader;
use super::job::{Work, owner_of};
use super::{Dispatcher, JobKey, backoff, sooner};
use crate::api::{self, AuthRequest, AuthResponse, Password, Reply, Request, Response, Secret};
use crate::client::{Cause, Error, Result};
use crate::wire::{self, HEADER_BYTES, Kind};

/// Past this many unwritten bytes, jobs stay queued, where a deadline still means "not applied".
const UNWRITTEN_BYTES_MAX: usize = 256 << 10;

pub(super) struct Login {
    /// While this is set, nothing but the login itself is sent.
    pub wanted: bool,
    pub job: Option<JobKey>,
    /// The login's attempt, if it is ready to be sent.
    ready: Option<u64>,
    token: Secret,
    /// Grows whenever `token` changes.
    pub number: u32,
    /// When to ask for the next token, and when this one may have expired.
    life: Option<(Instant, Instant)>,
}

impl Login {
    pub fn new(wanted: bool) -> Self {
        Self { wanted, job: None, ready: None, token: Secret::default(), number: 0, life: None }
    }

    fn set_token(&mut self, token: Secret) {
        (self.token, self.life) = (token, None);
        self.number = self.number.wrapping_add(1);
    }

    #[inline]
    fn is_aging(&self, now: Instant) -> bool {
        self.life.is_some_and(|(renew_at, _)| renew_at <= now)
    }

    /// True if the next job must bring a login about.
    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        self.wanted || self.is_aging(now)
    }

    /// True if `number` names the present token, and there is one.
    pub fn holds(&self, number: u32) -> bool {
        number == self.number && !self.token.0.is_empty()
    }

    /// A server turned down the token numbered `number`.
    pub fn reject(&mut self, number: u32) {
        if number == self.number {
            self.wanted = true;
            self.set_token(Secret::default());
        }
    }
}

impl Dispatcher {
    #[inline]
    pub(super) fn next_attempt(&mut self, key: JobKey) -> u64 {
        self.attempts = self.attempts.wrapping_add(1).max(1);
        let id = u64::from(self.attempts) << 32 | key.0 as u64;
        self.jobs[key.0].attempt = id;
        id
    }

    /// Sends what is queued, as far as the current connection has room.
    #[inline]
    pub(super) fn dispatch(&mut self) {
        if self.login.is_aging(self.now) && !self.queued.is_empty() {
            self.renew_login();
        }
        if self.login.wanted {
            return self.dispatch_login();
        }
        while let Some(id) = self.queued.pop_front() {
            if !self.send(id) {
                return self.queued.push_front(id);
            }
        }
    }

    /// Calls go on with the old token meanwhile, unless it may have expired already.
    fn renew_login(&mut self) {
        let (_, expiry) = self.login.life.expect("a renewal is due");
        if expiry <= self.now {
            return self.login.reject(self.login.number);
        }
        // If this login fails there is no other until the token expires.
        self.login.life = Some((expiry, expiry));
        self.begin_login();
        self.queued.extend(self.login.ready.take());
    }

    fn begin_login(&mut self) {
        if self.login.job.is_none() && !self.queued.is_empty() {
            let credentials = self.config.credentials.clone().expect("only a client with credentials logs in");
            let login =
                AuthRequest::Authenticate { user: credentials.user, password: Password::Plain(credentials.password) };
            // It serves every job, so it must outlast the most patient.
            let timeout = self.jobs.iter().map(|(_, job)| job.timeout).fold(self.config.timeout, Ord::max);
            let key = self.insert(self.now, Work::Call { request: Request::Auth(login), numbered: None }, timeout);
            self.login.job = Some(key);
            self.login.ready = Some(self.next_attempt(key));
        }
    }

    fn dispatch_login(&mut self) {
        self.begin_login();
        // A retry of the login comes back through the queue, like any other.
        if let Some(id) = self.login.job.map(|key| self.jobs[key.0].attempt)
            && let Some(position) = self.queued.iter().rposition(|&queued| queued == id)
        {
            self.login.ready = self.queued.remove(position);
        }
        if let Some(id) = self.login.ready.take()
            && !self.send(id)
        {
            self.login.ready = Some(id);
        }
    }

    pub(super) fn finish_login(&mut self, asked: Instant, outcome: Result<Reply>) {
        self.login.job = None;
        let error = match outcome.map(|reply| reply.response) {
            Ok(Response::Auth(AuthResponse::Token(token))) => {
                self.login.wanted = false;
                self.login.set_token(token);
                let info = self.router.current().and_then(|connection| connection.info.as_ref());
                let ttl = Duration::from_secs(info.map_or(0, |info| info.token_ttl_seconds).into());
                // A login that took long may have brought a token that is younger than it seems.
                let born = asked.max(self.now.checked_sub(ttl / 8).unwrap_or(asked));
                return self.login.life = (!ttl.is_zero()).then(|| (born + ttl * 2 / 3, born + ttl));
            }
            Err(Error::Refused(api::Error::AuthNotEnabled)) => return self.login.wanted = false,
            // It was a renewal, and the old token may still do.
            _ if !self.login.wanted => return,
            Err(Error::Refused(error)) => error,
            Ok(_) => api::Error::AuthFailed,
            // The jobs that wait have deadlines of their own, and start another login.
            Err(_) => return,
        };
        while let Some(id) = self.queued.pop_front() {
            if let Some(key) = owner_of(&self.jobs, id) {
                self.refuse(key, error);
            }
        }
    }

    /// False if the attempt has to wait for a connection, or for room on it.
    #[inline]
    pub(super) fn send(&mut self, id: u64) -> bool {
        let Some(key) = owner_of(&self.jobs, id) else { return true };
        let (calls, job) = (self.jobs.len(), &mut self.jobs[key.0]);
        let request = if let Work::Call { request, .. } = &job.work { Some(request) } else { None };
        let is_spread = self.config.read_from_followers && job.is_read();
        let connection = match is_spread.then(|| self.router.reader(&self.config.endpoints, self.now)) {
            Some(Reader::Follower(place)) => Some(&mut self.router.connections[place]),
            Some(Reader::Awaited) => None,
            Some(Reader::Current) | None => self.router.connection_for(request, calls, self.now),
        };
        let Some(connection) = connection.filter(|connection| connection.unwritten_bytes() < UNWRITTEN_BYTES_MAX)
        else {
            return false;
        };
        if connection.login_number != self.login.number {
            connection.login_number = self.login.number;
            wire::put_frame(connection.output(), Kind::TOKEN, 0, self.login.token.0.as_bytes());
        }
        match &mut job.work {
            Work::Call { request, numbered } => {
                // The call may have been made before any server had told the client a revision.
                numbered.iter_mut().filter(|_| !job.in_doubt).for_each(|numbered| numbered.revision = self.revision);
                let once = numbered.map(|numbered| self.session.once(numbered, job.in_doubt));
                if !connection.add_to_batch(id, request, once) {
                    let (bytes_max, out) = (connection.request_bytes_max(), connection.output());
                    let start = out.len();
                    wire::put_request(out, id, request, once);
                    if out.len() - start - HEADER_BYTES > bytes_max {
                        out.truncate(start);
                        self.refuse(key, api::Error::RequestTooLarge);
                        return true;
                    }
                }
            }
            Work::Stream(stream) => {
                if stream.is_watch() {
                    connection.prepare_for_watch();
                }
                stream.put_opening(connection.output(), id);
            }
            Work::Timer | Work::Done(_) => unreachable!("neither has an attempt"),
        }
        (job.connection, job.login_number) = (Some(connection.id), self.login.number);
        *connection.count_of(job) += 1;
        self.router.expect_answer(self.now);
        true
    }

    /// Takes a job off its connection, which has said all it will about the attempt.
    #[inline]
    pub(super) fn detach(&mut self, key: JobKey) {
        let job = &mut self.jobs[key.0];
        if let Some(connection) = job.connection.take().and_then(|id| self.router.get_mut(id)) {
            *connection.count_of(job) -= 1;
        }
    }

    /// Stops waiting for the attempt that is under way, if one is.
    pub(super) fn abandon_attempt(&mut self, key: JobKey) {
        let job = &mut self.jobs[key.0];
        let Some(id) = job.connection else { return };
        job.in_doubt |= job.is_write();
        if let (Work::Stream(_), Some(connection)) = (&job.work, self.router.get_mut(id)) {
            wire::put_frame(connection.output(), Kind::CLOSE, job.attempt, &[]);
        }
        self.detach(key);
    }

    /// Ends a job with a server's error. That settles a write only if no earlier attempt is in doubt.
    pub(super) fn refuse(&mut self, key: JobKey, error: api::Error) {
        if self.jobs[key.0].in_doubt || error.is_outcome_unknown() {
            self.give_up(key, Cause::Server(error));
        } else {
            self.finish(key, Err(Error::Refused(error)));
        }
    }

    /// Queues a new attempt of a job that is on no connection.
    pub(super) fn retry(&mut self, key: JobKey, after_a_wait: bool) {
        let job = &mut self.jobs[key.0];
        if let Work::Stream(stream) = &mut job.work {
            stream.rewind();
            self.woken.extend(job.waker.take_if(|_| stream.set_stale(true)));
            if job.deadline.is_none() && !stream.is_watch() {
                job.deadline = Some(self.now + job.timeout);
                self.deadline_at = sooner(self.deadline_at, self.now + job.timeout);
            }
        }
        let spent = self.now.saturating_duration_since(job.started);
        let id = self.next_attempt(key);
        if after_a_wait {
            self.delayed.push(id);
            self.retry_at = sooner(self.retry_at, self.now + backoff(spent));
        } else {
            self.queued.push_back(id);
        }
    }
}
