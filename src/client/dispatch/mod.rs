//! The client's decisions, with no socket, clock or thread: what to send where, what to retry, and when to give up.
//!
//! A driver dials what [`Dispatcher::poll_dial`] names, moves bytes, and calls [`Dispatcher::handle_tick`] on time. Every call,
//! stream and timer is a job, which is queued, on one connection, waiting for its retry, or finished.

mod connection;
mod cores;
mod followers;
mod job;
mod receive;
mod route;
mod send;
mod stream;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use slab::Slab;

pub(super) use self::connection::ConnectionId;
use self::job::{Job, Session, Work};
use self::route::Router;
use self::send::Login;
pub(super) use self::stream::{Item, Source};
use super::{Cause, Config, Error, Result};
use crate::api::{Reply, Request, Revision};
use crate::prefetch::prefetch_bytes;

/// Deadlines that fall this close together are found in one pass over the jobs.
const DEADLINE_GRAIN: Duration = Duration::from_millis(5);
/// Stands in for a timeout that is too long to add to the time.
const TIMEOUT_MAX: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A waker usually points at its task, of which this much is loaded ahead of the wake.
const TASK_BYTES: usize = 192;

/// A job's place, which is its owner's until [`Dispatcher::release`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct JobKey(usize);

pub(super) struct Dispatcher {
    config: Config,
    now: Instant,
    /// The calls made since the last tick, and when they are taken to have started: a grain after the first.
    burst: Vec<JobKey>,
    burst_start: Instant,
    jobs: Slab<Job>,
    /// The attempts that are ready to be sent. One that its job no longer names is void, here and in `delayed`.
    queued: VecDeque<u64>,
    delayed: Vec<u64>,
    retry_at: Option<Instant>,
    /// At or before every job's deadline, but for [`DEADLINE_GRAIN`].
    deadline_at: Option<Instant>,
    attempts: u32,
    session: Session,
    login: Login,
    router: Router,
    /// The highest revision that any server has shown.
    revision: Revision,
    stopped: bool,
    /// The owners of jobs that have news. They are woken outside the lock that guards the dispatcher.
    pub(super) woken: VecDeque<Waker>,
}

fn sooner(at: Option<Instant>, other: Instant) -> Option<Instant> {
    Some(at.map_or(other, |at| at.min(other)))
}

/// A wait that grows with the time already spent: a failover is followed at once, and an outage is not hammered.
fn backoff(spent: Duration) -> Duration {
    (spent / 32).clamp(Duration::from_millis(2), Duration::from_millis(500))
}

impl Dispatcher {
    /// `session` must be random.
    pub fn new(config: Config, session: u64, now: Instant) -> Self {
        Self {
            login: Login::new(config.credentials.is_some()),
            config,
            now,
            burst: Vec::new(),
            burst_start: now,
            jobs: Slab::new(),
            queued: VecDeque::new(),
            delayed: Vec::new(),
            retry_at: None,
            deadline_at: None,
            attempts: 0,
            session: Session::new(session),
            router: Router::new(session),
            revision: Revision::default(),
            stopped: false,
            woken: VecDeque::new(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// Reading the `clock` takes a tenth of a call's time, so only the first call after a tick does.
    #[inline]
    pub fn call(&mut self, clock: impl FnOnce() -> Instant, request: Request, timeout: Duration) -> JobKey {
        if self.burst.is_empty() {
            self.now = clock();
            self.burst_start = self.now + DEADLINE_GRAIN;
        }
        let work = Work::call(request, self.config.exactly_once.then_some(&mut self.session), self.revision);
        let key = self.start(self.burst_start, work, timeout);
        if !self.stopped {
            self.burst.push(key);
        }
        key
    }

    /// `timeout` bounds the wait for the first item, and for a range or a backup each wait for a connection.
    pub fn open(&mut self, now: Instant, source: Source, timeout: Duration) -> JobKey {
        self.now = now;
        self.start(now, Work::Stream(Box::new(stream::Stream::new(source))), timeout)
    }

    /// A call that is never sent, and so fails when `duration` is over.
    pub fn sleep(&mut self, now: Instant, duration: Duration) -> JobKey {
        self.now = now;
        self.start(now, Work::Timer, duration)
    }

    #[inline]
    fn start(&mut self, started: Instant, work: Work, timeout: Duration) -> JobKey {
        let is_sent = !matches!(work, Work::Timer);
        let key = self.insert(started, work, timeout);
        if self.stopped {
            self.give_up(key, Cause::Stopped);
        } else if is_sent {
            let id = self.next_attempt(key);
            if !self.queued.is_empty() || self.login.is_due(self.now) || !self.send(id) {
                self.queued.push_back(id);
                self.dispatch();
            }
        }
        key
    }

    #[inline]
    fn insert(&mut self, started: Instant, work: Work, timeout: Duration) -> JobKey {
        let job = Job::new(work, started, timeout.min(TIMEOUT_MAX));
        self.deadline_at = job.deadline.and_then(|deadline| sooner(self.deadline_at, deadline));
        JobKey(self.jobs.insert(job))
    }

    /// Once this is ready, the key is released.
    #[inline]
    pub fn poll_call(&mut self, key: JobKey, context: &mut Context<'_>) -> Poll<Result<Reply>> {
        let job = &mut self.jobs[key.0];
        if !matches!(job.work, Work::Done(_)) {
            job.listen(context);
            return Poll::Pending;
        }
        let Work::Done(outcome) = self.jobs.remove(key.0).work else { unreachable!("the job is done") };
        Poll::Ready(outcome)
    }

    /// Forgets a job. A write that has been sent may still be applied.
    pub fn release(&mut self, key: JobKey) {
        self.give_up(key, Cause::Stopped);
        self.jobs.remove(key.0);
    }

    /// Fails every job, and those that come later.
    pub fn stop(&mut self) {
        self.stopped = true;
        for key in self.keys_where(|_| true) {
            self.give_up(key, Cause::Stopped);
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    pub fn next_tick(&self) -> Option<Instant> {
        let routing = self.router.next_tick().filter(|_| !self.jobs.is_empty());
        [self.deadline_at, self.retry_at, routing].into_iter().flatten().min()
    }

    pub fn handle_tick(&mut self, now: Instant) {
        self.now = now;
        self.end_burst();
        if self.deadline_at.take_if(|at| *at <= now).is_some() {
            self.expire();
        }
        if self.retry_at.take_if(|at| *at <= now).is_some() {
            self.queued.extend(self.delayed.drain(..));
        }
        self.check_connections();
        self.dispatch();
    }

    /// If it has lasted longer than was assumed, its calls start now: none may have less than its timeout.
    fn end_burst(&mut self) {
        for key in self.burst.drain(..).take_while(|_| self.burst_start < self.now) {
            if let Some(job) = self.jobs.get_mut(key.0).filter(|job| job.started == self.burst_start) {
                (job.started, job.deadline) = (self.now, job.deadline.map(|_| self.now + job.timeout));
            }
        }
    }

    fn expire(&mut self) {
        let now = self.now;
        for key in self.keys_where(|job| job.deadline.is_some_and(|deadline| deadline <= now)) {
            let job = &self.jobs[key.0];
            let cause = match (job.connection, job.refusal, self.router.failures()) {
                (None, _, Some(failures)) if self.router.current().is_none() => Cause::Connection(failures),
                (_, Some(refusal), _) => Cause::Server(refusal),
                _ => Cause::Deadline,
            };
            self.give_up(key, cause);
        }
        let earliest = self.jobs.iter().filter_map(|(_, job)| job.deadline).min();
        self.deadline_at = earliest.map(|at| at.max(now + DEADLINE_GRAIN));
        self.queued.retain(|&id| job::owner_of(&self.jobs, id).is_some());
    }

    fn keys_where(&self, chosen: impl Fn(&Job) -> bool) -> Vec<JobKey> {
        self.jobs.iter().filter(|(_, job)| chosen(job)).map(|(key, _)| JobKey(key)).collect()
    }

    /// Ends a job that has no definite answer, unless it has ended already.
    fn give_up(&mut self, key: JobKey, cause: Cause) {
        if self.jobs.get(key.0).is_none_or(Job::is_finished) {
            return;
        }
        self.abandon_attempt(key);
        let in_doubt = self.jobs[key.0].in_doubt;
        self.finish(key, Err(if in_doubt { Error::OutcomeUnknown(cause) } else { Error::NotApplied(cause) }));
    }

    /// Ends a call with its outcome, or a stream with an error. The job is on no connection.
    #[inline]
    fn finish(&mut self, key: JobKey, outcome: Result<Reply>) {
        if self.login.job == Some(key) {
            let asked = self.jobs.remove(key.0).started;
            return self.finish_login(asked, outcome);
        }
        let job = &mut self.jobs[key.0];
        (job.attempt, job.deadline) = (0, None);
        self.woken.extend(job.waker.take().inspect(|waker| prefetch_bytes(waker.data(), TASK_BYTES)));
        match &mut job.work {
            Work::Stream(stream) => stream.end = Some(outcome.map(drop)),
            work => {
                if let Work::Call { numbered: Some(numbered), .. } = work {
                    self.session.retire(numbered.call);
                }
                *work = Work::Done(outcome);
            }
        }
    }
}
