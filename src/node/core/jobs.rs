//! Reads that may be long. They go in steps at one pinned revision, and give the shards back in between.

use std::sync::Arc;

use super::Core;
use super::calls::Pending;
use crate::api::{Error, OpResult, ReplicaHash, Response, Revision};
use crate::mvcc::{Hasher, Lent, Scan};
use crate::node::Node;
use crate::node::exposure::{Pin, Pinned};
use crate::types::ShardId;

/// Jobs take steps in turn, this many at a time. That bounds the memory held by unfinished results.
const ACTIVE_JOBS_MAX: usize = 4;

pub(super) struct Job {
    pending: Pending,
    present: Revision,
    work: Work,
}

pub(super) enum Work {
    /// Most scans end in their first step, and never need the pin.
    Scan(Box<Scan>, Option<Pin>),
    Hash(Box<Hashing>),
}

pub(super) struct Hashing {
    revision: Revision,
    pinned: Pinned,
    shard: ShardId,
    hasher: Hasher,
    sum: u64,
}

impl Work {
    pub fn scan(scan: Scan) -> Self {
        Self::Scan(Box::new(scan), None)
    }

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

    fn step(&mut self, node: &Arc<Node>) -> Result<Option<Response>, Error> {
        match self {
            Self::Scan(scan, pin) => {
                let (shard_count, shards) = (node.shards.len(), node.all_shards());
                let lent = Lent { shard_count, shards, partitions: &mut node.borrow(shards) };
                let result = scan.step(&lent, node.settings.limits.step_keys)?;
                if result.is_none() && pin.is_none() {
                    *pin = Some(node.pin_revision(scan.revision()));
                }
                Ok(result.map(|result| Response::Kv(OpResult::Range(result))))
            }
            Self::Hash(hashing) => Ok(hashing.step(node)?.map(Response::Hash)),
        }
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
    pub(super) fn start_job(&mut self, pending: Pending, present: Revision, work: Work) {
        match self.step_job(Job { pending, present, work }) {
            Some(job) if self.jobs.len() < self.node.settings.limits.jobs_per_core_max => self.jobs.push_back(job),
            Some(job) => self.respond(job.pending.origin, Err(Error::TooManyRequests)),
            None => {}
        }
    }

    /// Gives the job back unless it has ended.
    fn step_job(&mut self, mut job: Job) -> Option<Job> {
        let Some(result) = job.work.step(&self.node).transpose() else { return Some(job) };
        self.conclude_read(job.pending, job.present, result);
        None
    }

    /// True if any job is left.
    pub(super) fn step_jobs(&mut self) -> bool {
        if let Some(job) = self.jobs.pop_front().and_then(|job| self.step_job(job)) {
            self.jobs.insert(self.jobs.len().min(ACTIVE_JOBS_MAX - 1), job);
        }
        // One that has had no turn by its deadline is refused; one that is running may finish.
        if self.jobs.get(ACTIVE_JOBS_MAX).is_some_and(|job| self.now >= job.pending.deadline)
            && let Some(job) = self.jobs.remove(ACTIVE_JOBS_MAX)
        {
            self.respond(job.pending.origin, Err(Error::TooManyRequests));
        }
        !self.jobs.is_empty()
    }

    pub(super) fn abandon_jobs(&mut self) {
        std::mem::take(&mut self.jobs)
            .into_iter()
            .for_each(|job| self.respond(job.pending.origin, Err(Error::Stopped)));
    }
}
