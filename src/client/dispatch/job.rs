//! One call, stream or timer, across its attempts.

use std::collections::VecDeque;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use slab::Slab;

use super::stream::Stream;
use super::{ConnectionId, JobKey};
use crate::api::{self, LeaseRequest, Once, Reply, Request, Revision};
use crate::client::Result;
use crate::prefetch::prefetch;

pub(super) struct Job {
    pub work: Work,
    /// The frame id of the present attempt, whose low half is the job's key; 0 if there is none.
    pub attempt: u64,
    /// Where the present attempt was sent.
    pub connection: Option<ConnectionId>,
    pub started: Instant,
    pub timeout: Duration,
    pub deadline: Option<Instant>,
    /// An earlier attempt of this write may have been applied.
    pub in_doubt: bool,
    /// Why the last attempt was turned down.
    pub refusal: Option<api::Error>,
    /// Which token the present attempt went with.
    pub login_number: u32,
    pub waker: Option<Waker>,
}

pub(super) enum Work {
    Call { request: Request, numbered: Option<Numbered> },
    Stream(Box<Stream>),
    Timer,
    Done(Result<Reply>),
}

/// A write's place in the session.
#[derive(Clone, Copy)]
pub(super) struct Numbered {
    pub call: u64,
    /// Seen before the first attempt.
    pub revision: Revision,
}

impl Work {
    #[inline]
    pub fn call(request: Request, session: Option<&mut Session>, revision: Revision) -> Self {
        let numbered =
            session.filter(|_| request.is_deduplicated()).map(|session| Numbered { call: session.number(), revision });
        Self::Call { request, numbered }
    }
}

impl Job {
    #[inline]
    pub fn new(work: Work, now: Instant, timeout: Duration) -> Self {
        Self {
            work,
            attempt: 0,
            connection: None,
            started: now,
            timeout,
            deadline: Some(now + timeout),
            in_doubt: false,
            refusal: None,
            login_number: 0,
            waker: None,
        }
    }

    #[inline]
    pub fn listen(&mut self, context: &Context<'_>) {
        match &mut self.waker {
            Some(waker) => waker.clone_from(context.waker()),
            none => *none = Some(context.waker().clone()),
        }
    }

    pub fn is_finished(&self) -> bool {
        match &self.work {
            Work::Done(_) => true,
            Work::Stream(stream) => stream.end.is_some(),
            Work::Call { .. } | Work::Timer => false,
        }
    }

    pub fn is_watch(&self) -> bool {
        matches!(&self.work, Work::Stream(stream) if stream.is_watch())
    }

    /// True if a follower can answer it.
    pub fn is_read(&self) -> bool {
        match &self.work {
            Work::Call { request: Request::Kv(op), .. } => op.is_read_only(),
            Work::Stream(stream) => stream.reads_keys(),
            _ => false,
        }
    }

    /// True if it matters whether, and how often, the job was applied.
    pub fn is_write(&self) -> bool {
        match &self.work {
            Work::Call { request: Request::Lease(LeaseRequest::KeepAlive { .. }), .. } => false,
            Work::Call { request, .. } => !request.is_read_only(),
            _ => false,
        }
    }

    /// True if it may be sent again whatever became of the present attempt.
    pub fn is_repeatable(&self) -> bool {
        match &self.work {
            Work::Call { numbered: Some(_), .. } => true,
            Work::Stream(stream) => stream.is_resumable(),
            _ => !self.is_write(),
        }
    }
}

/// The job whose present attempt is `id`.
#[inline]
pub(super) fn owner_of(jobs: &Slab<Job>, id: u64) -> Option<JobKey> {
    let key = id as u32 as usize;
    jobs.get(key).is_some_and(|job| job.attempt == id && id != 0).then_some(JobKey(key))
}

#[inline]
pub(super) fn prefetch_owner(jobs: &Slab<Job>, id: u64) {
    jobs.get(id as u32 as usize).into_iter().for_each(prefetch);
}

/// Numbers writes, and knows below which number the server may forget their results.
pub(super) struct Session {
    id: u64,
    done_below: u64,
    /// Whether each call from `done_below` on is done.
    done: VecDeque<bool>,
}

impl Session {
    pub fn new(id: u64) -> Self {
        Self { id, done_below: 1, done: VecDeque::new() }
    }

    fn number(&mut self) -> u64 {
        self.done.push_back(false);
        self.done_below + self.done.len() as u64 - 1
    }

    #[inline]
    pub fn retire(&mut self, call: u64) {
        self.done[(call - self.done_below) as usize] = true;
        while self.done.pop_front_if(|done| *done).is_some() {
            self.done_below += 1;
        }
    }

    #[inline]
    pub fn once(&self, numbered: Numbered, in_doubt: bool) -> Once {
        let retry_since = in_doubt.then_some(numbered.revision);
        Once { session: self.id, call: numbered.call, done_below: self.done_below, retry_since }
    }
}
