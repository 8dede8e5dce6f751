//! Reads that may be long. They go in steps at one pinned revision, and give the shards back in between.
//!
//! Most end in their first step, which is taken as they arrive. Once a poll has had its share of those, the rest wait
//! in line, as do those that turn out long. Clients take turns in both lines.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Core;
use super::calls::{OpenCall, Origin};
use super::line::Line;
use crate::api::{Error, Op, OpResult, ReplicaHash, Response, Revision};
use crate::engine::mvcc::{self, Hasher, Lent, Scan};
use crate::engine::node::visibility::{Pin, Pinned};
use crate::engine::node::{ClientId, Node};
use crate::engine::types::{Moment, ShardId};

/// Long jobs take steps in turn, this many at a time. That bounds the memory held by unfinished results.
const ACTIVE_JOBS_MAX: usize = 4;
/// First steps may visit as many keys as this many full steps, in a poll and again before the next.
const FIRST_STEPS_MAX: usize = 8;
/// Finding where this many ranges start takes about as long as a full step.
const STARTS_PER_STEP: usize = 64;
/// A job that waits pins history, so even one whose client keeps reading waits only this many timeouts longer.
const REPRIEVE_TIMEOUTS_MAX: u32 = 8;

#[derive(Default)]
pub(super) struct Jobs {
    untried: Line<Job>,
    long: Line<Job>,
    active: VecDeque<Job>,
    first_step_keys: usize,
    /// The clients whose jobs may not begin, and whether nobody's long ones may.
    held: BTreeSet<ClientId>,
    are_long_held: bool,
    /// The clients that have lately taken their results, each with the earliest that a job of theirs is refused.
    reprieves: BTreeMap<ClientId, Moment>,
    next_sweep: Moment,
}

struct Job {
    pending: OpenCall,
    present: Revision,
    work: Work,
    /// Only a job that has to wait needs it.
    pin: Option<Pin>,
}

pub(super) enum Work {
    Scan(Box<Scan>),
    /// A read-only transaction over ranges. It is one step, however long.
    Txn {
        op: Box<Op>,
        compacted: Revision,
    },
    Hash(Box<Hashing>),
}

pub(super) struct Hashing {
    revision: Revision,
    pinned: Pinned,
    shard: ShardId,
    hasher: Hasher,
    sum: u64,
}

fn spans_in(op: &Op) -> usize {
    let Op::Txn(txn) = op else { return 1 };
    txn.compare.len() + txn.success.iter().chain(&txn.failure).map(spans_in).sum::<usize>()
}

impl Work {
    pub fn hash(node: &Arc<Node>, asked: Revision) -> Result<Self, Error> {
        let pinned = node.pin().ok_or(Error::NoPrimary)?;
        let revision = if asked >= Revision::FIRST { asked } else { pinned.position.revision };
        if revision > pinned.position.revision {
            return Err(Error::FutureRevision);
        }
        if revision < pinned.meta.compacted {
            return Err(Error::Compacted);
        }
        let hasher = Hasher::new(revision, pinned.meta.compacted);
        Ok(Self::Hash(Box::new(Hashing { revision, pinned, shard: ShardId(0), hasher, sum: 0 })))
    }
}

impl Job {
    fn client(&self) -> ClientId {
        if let Origin::Client(ticket) = self.pending.origin { ticket.client() } else { ClientId::default() }
    }

    fn pinned(mut self, node: &Arc<Node>) -> Self {
        let revision = if let Work::Scan(scan) = &self.work { scan.revision() } else { self.present };
        self.pin.get_or_insert_with(|| node.pin_revision(revision));
        self
    }

    /// Adds to `visits` how many keys it looked at.
    fn step(&mut self, node: &Node, visits: &mut usize) -> Result<Option<Response>, Error> {
        let (shard_count, shards) = (node.shards.len(), node.all_shards());
        let result = match &mut self.work {
            Work::Scan(scan) => {
                let lent = Lent { shard_count, shards, partitions: &mut node.borrow(shards) };
                let result = scan.step(&lent, node.settings.limits.step_keys);
                *visits += scan.last_visits();
                result?.map(OpResult::Range)
            }
            Work::Txn { op, compacted } => {
                let lent = Lent { shard_count, shards, partitions: &mut node.borrow(shards) };
                Some(mvcc::read_counting(op, &lent, self.present, *compacted, visits)?)
            }
            Work::Hash(hashing) => {
                *visits += node.settings.limits.step_keys;
                return Ok(hashing.step(node)?.map(Response::Hash));
            }
        };
        Ok(result.map(Response::Kv))
    }
}

impl Hashing {
    fn step(&mut self, node: &Node) -> Result<Option<ReplicaHash>, Error> {
        let compacted = self.pinned.meta.compacted;
        let partition = &node.slot(self.shard).partition;
        if partition.discarded() > compacted {
            return Err(Error::Compacted);
        }
        let Some(sum) = self.hasher.step(partition, node.settings.limits.step_keys) else { return Ok(None) };
        self.sum = self.sum.wrapping_add(sum);
        self.shard.0 += 1;
        self.hasher = Hasher::new(self.revision, compacted);
        let hash = (self.sum ^ (self.sum >> 32)) as u32;
        let is_complete = self.shard.index() == node.shards.len();
        Ok(is_complete.then_some(ReplicaHash { hash, revision: self.revision, compact_revision: compacted }))
    }
}

impl Core {
    /// While a client is held, none of its ranges begins. They are refused once it has been held for a whole timeout.
    pub fn hold_ranges_of(&mut self, client: ClientId, is_held: bool) {
        if is_held {
            self.jobs.held.insert(client);
        } else {
            self.jobs.held.remove(&client);
            if self.jobs.untried.has_any_of(client) || self.jobs.long.has_any_of(client) {
                self.jobs.reprieves.insert(client, self.now + self.node.settings.request_timeout);
            }
            self.jobs.untried.let_back_in(client);
            self.jobs.long.let_back_in(client);
        }
    }

    /// Likewise, for every range that takes more than one step.
    pub fn hold_long_ranges(&mut self, are_held: bool) {
        self.jobs.are_long_held = are_held;
    }

    pub(super) fn start_job(&mut self, pending: OpenCall, present: Revision, work: Work) {
        let job = Job { pending, present, work, pin: None };
        if self.may_take_first_step() && !self.jobs.held.contains(&job.client()) {
            self.take_first_step(job);
        } else {
            self.jobs.untried.push(job.client(), job.pinned(&self.node));
        }
    }

    fn may_take_first_step(&self) -> bool {
        self.jobs.first_step_keys < FIRST_STEPS_MAX * self.node.settings.limits.step_keys
    }

    fn take_first_step(&mut self, mut job: Job) {
        let (jobs, limits) = (&mut self.jobs, &self.node.settings.limits);
        let starts = if let Work::Txn { op, .. } = &job.work { spans_in(op) } else { 1 };
        jobs.first_step_keys += starts * limits.step_keys.div_ceil(STARTS_PER_STEP);
        let result = job.step(&self.node, &mut jobs.first_step_keys).transpose();
        if let Some(result) = result {
            self.conclude_read(job.pending, job.present, result);
        } else if jobs.active.len() < ACTIVE_JOBS_MAX && !jobs.long.has_turns() && !jobs.are_long_held {
            jobs.active.push_back(job.pinned(&self.node));
        } else if jobs.long.length() < limits.jobs_per_core_max || !jobs.long.has_any_of(job.client()) {
            if let Work::Scan(scan) = &mut job.work {
                scan.rewind();
            }
            jobs.long.push(job.client(), job.pinned(&self.node));
        } else {
            self.respond(job.pending.origin, Err(Error::TooManyRequests));
        }
    }

    pub(super) fn step_jobs(&mut self) {
        self.jobs.first_step_keys = 0;
        if self.jobs.active.is_empty() && self.jobs.untried.length() + self.jobs.long.length() == 0 {
            return;
        }
        // One that has had no turn by its deadline is refused; one that is running may finish.
        if self.now >= self.jobs.next_sweep {
            self.jobs.next_sweep = self.now + self.node.settings.heartbeat;
            self.fail_waiting_jobs(self.now, Error::TooManyRequests);
        }
        while self.may_take_first_step()
            && let Some(job) = self.jobs.untried.pop(&self.jobs.held)
        {
            self.take_first_step(job);
        }
        let jobs = &mut self.jobs;
        jobs.first_step_keys = 0;
        if jobs.active.len() < ACTIVE_JOBS_MAX && !jobs.are_long_held {
            jobs.active.extend(jobs.long.pop(&jobs.held));
        }
        if let Some(mut job) = jobs.active.pop_front() {
            match job.step(&self.node, &mut 0).transpose() {
                Some(result) => self.conclude_read(job.pending, job.present, result),
                None => jobs.active.push_back(job),
            }
        }
    }

    pub(super) fn has_ready_jobs(&self) -> bool {
        let Jobs { untried, long, active, are_long_held, .. } = &self.jobs;
        !active.is_empty() || untried.has_turns() || long.has_turns() && !are_long_held
    }

    /// Fails the jobs in line whose deadline is at or before `moment`.
    fn fail_waiting_jobs(&mut self, moment: Moment, error: Error) {
        let Jobs { untried, long, reprieves, .. } = &mut self.jobs;
        reprieves.retain(|_, until| *until > moment);
        let reprieve_max = self.node.settings.request_timeout * REPRIEVE_TIMEOUTS_MAX;
        let is_late = |job: &Job| {
            let reprieve = if reprieves.contains_key(&job.client()) { reprieve_max } else { Duration::ZERO };
            job.pending.deadline + reprieve <= moment
        };
        let late = [untried, long].map(|line| line.take_due(is_late));
        late.into_iter().flatten().for_each(|job| self.respond(job.pending.origin, Err(error)));
    }

    pub(super) fn abandon_jobs(&mut self) {
        self.fail_waiting_jobs(Moment(u64::MAX), Error::Stopped);
        let active = std::mem::take(&mut self.jobs.active);
        active.into_iter().for_each(|job| self.respond(job.pending.origin, Err(Error::Stopped)));
    }
}
