//! The reads that go in steps, each at one revision.

use std::sync::Arc;

use crate::api::{Access, Error, LeaseId, ReplicaHash, Request, Response, Revision};
use crate::engine::meta::Meta;
use crate::engine::mvcc::{self, Budget, Evaluation, Garbage, Hasher};
use crate::engine::node::visibility::Pinned;
use crate::engine::node::{Call, Node};
use crate::engine::types::{Caller, ShardId};

pub(super) enum LongRead {
    Keys(Evaluation),
    Hash(Hashing),
    Leases(LeaseListing),
}

pub(super) struct Hashing {
    revision: Revision,
    pinned: Pinned,
    shard: ShardId,
    hasher: Hasher,
    sum: u64,
}

pub(super) struct LeaseListing {
    meta: Meta,
    /// Read once, so that a token can't expire in between.
    unix_seconds: u64,
    ids: Vec<LeaseId>,
}

impl LongRead {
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
        Ok(Self::Hash(Hashing { revision, pinned, shard: ShardId(0), hasher, sum: 0 }))
    }

    pub fn leases(node: &Node) -> Self {
        Self::Leases(LeaseListing { meta: node.meta(), unix_seconds: node.host.unix_seconds(), ids: Vec::new() })
    }

    /// The history that must be kept between its steps, unless it has seen to that itself.
    pub fn oldest_read(call: &Call, present: Revision) -> Option<Revision> {
        if let Request::Kv(op) = &call.request { Some(mvcc::oldest_read(op, present)) } else { None }
    }

    pub fn step(&mut self, node: &Node, call: &Call, budget: &mut Budget) -> Result<Option<Response>, Error> {
        Ok(match (self, &call.request) {
            (Self::Keys(evaluation), Request::Kv(op)) => {
                evaluation.step(op, node, &|_| false, budget)?.map(Response::Kv)
            }
            (Self::Keys(_), _) => unreachable!("an evaluation is of an operation on keys"),
            (Self::Hash(hashing), _) => hashing.step(node, budget)?.map(Response::Hash),
            (Self::Leases(listing), _) => listing.step(node, &call.caller, budget)?.map(Response::Leases),
        })
    }

    /// Frees what a first step has gathered.
    pub fn rewind(&mut self) {
        match self {
            Self::Keys(evaluation) => evaluation.rewind(),
            Self::Leases(listing) => listing.ids = Vec::new(),
            Self::Hash(_) => {}
        }
    }

    pub fn discard(self, garbage: &mut Garbage) {
        if let Self::Keys(evaluation) = self {
            evaluation.discard(garbage);
        }
    }
}

impl Hashing {
    fn step(&mut self, node: &Node, budget: &mut Budget) -> Result<Option<ReplicaHash>, Error> {
        let compacted = self.pinned.meta.compacted;
        let partition = &node.slot(self.shard).partition;
        if partition.discarded() > compacted {
            return Err(Error::Compacted);
        }
        let Some(sum) = self.hasher.step(partition, budget) else { return Ok(None) };
        self.sum = self.sum.wrapping_add(sum);
        self.shard.0 += 1;
        self.hasher = Hasher::new(self.revision, compacted);
        let hash = (self.sum ^ (self.sum >> 32)) as u32;
        let is_complete = self.shard.index() == node.shards.len();
        Ok(is_complete.then_some(ReplicaHash { hash, revision: self.revision, compact_revision: compacted }))
    }
}

impl LeaseListing {
    fn step(&mut self, node: &Node, caller: &Caller, budget: &mut Budget) -> Result<Option<Vec<LeaseId>>, Error> {
        let Self { meta: Meta { auth, leases, .. }, unix_seconds, ids } = self;
        let is_restricted = auth.is_enabled() && auth.authorize_root(caller, *unix_seconds).is_err();
        for id in leases.ids_after(ids.last().copied()) {
            if budget.is_spent() {
                return Ok(None);
            }
            for shard in node.all_shards().iter().filter(|_| is_restricted) {
                let partition = &node.slot(shard).partition;
                auth.authorize_keys(
                    caller,
                    Access::Read,
                    |from| partition.leased_keys(id, from).next(),
                    *unix_seconds,
                )?;
                budget.spend_seek();
            }
            budget.spend(1, 0);
            ids.push(id);
        }
        Ok(Some(std::mem::take(ids)))
    }
}
