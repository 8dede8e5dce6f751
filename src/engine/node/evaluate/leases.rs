//! Grants, renewals, revokes and expiry.

use smallvec::SmallVec;

use super::Evaluator;
use crate::api::{Access, Error, LEASE_TTL_SECONDS_MAX, LeaseId, LeaseInfo, LeaseRequest, Op, Request, Response};
use crate::engine::meta::Leases;
use crate::engine::mvcc::{Budget, Effect};
use crate::engine::node::Call;
use crate::engine::node::epoch::Newest;
use crate::engine::node::mail::Outbox;
use crate::engine::types::ShardSet;

/// A shorter TTL is raised to this, as in etcd at its default timing.
const TTL_SECONDS_MIN: i64 = 2;

type Guarded = SmallVec<[(LeaseId, Access); 1]>;

fn collect_put_leases(op: &Op, leases: &mut Guarded) {
    match op {
        Op::Put(put) if put.lease != LeaseId::NONE => leases.push((put.lease, Access::Write)),
        Op::Txn(txn) => txn.success.iter().chain(&txn.failure).for_each(|op| collect_put_leases(op, leases)),
        _ => {}
    }
}

impl Evaluator<'_> {
    /// The leases on whose keys the caller needs permission: using a lease is a way to reach them.
    pub(super) fn guarded_leases(&self, call: &Call) -> Guarded {
        let (auth, mut leases) = (&self.policy().auth, Guarded::new());
        if !auth.is_enabled() {
            return leases;
        }
        match &call.request {
            Request::Kv(op) => collect_put_leases(op, &mut leases),
            Request::Lease(LeaseRequest::Revoke { id } | LeaseRequest::KeepAlive { id }) => {
                leases.push((*id, Access::Write));
            }
            Request::Lease(LeaseRequest::TimeToLive { id, keys: true }) => leases.push((*id, Access::Read)),
            _ => {}
        }
        if !leases.is_empty() && auth.authorize_root(&call.caller, self.unix_seconds).is_ok() {
            leases.clear();
        }
        leases
    }

    pub(super) fn authorize_leased_keys(&self, call: &Call) -> Result<(), Error> {
        let auth = &self.policy().auth;
        for (lease, access) in self.guarded_leases(call) {
            assert_eq!(self.shards, self.node.all_shards(), "a lease's keys may be in any shard");
            for loan in &self.loans {
                auth.authorize_keys(
                    &call.caller,
                    access,
                    |from| loan.leased_keys(lease, from).next(),
                    self.unix_seconds,
                )?;
            }
        }
        Ok(())
    }

    pub(super) fn run_lease(&mut self, request: &LeaseRequest, out: &mut Outbox) -> Result<Response, Error> {
        let epoch = self.epoch;
        let newest = &mut *epoch.newest.write();
        match *request {
            LeaseRequest::Grant { id, ttl_seconds } => self.grant(newest, id, ttl_seconds).map(Response::Lease),
            LeaseRequest::Revoke { id } => {
                self.policy().check_sound()?;
                newest.meta.leases.get(id).ok_or(Error::LeaseNotFound)?;
                self.revoke(newest, id, &mut self.node.step_budget(), out);
                Ok(Response::Done)
            }
            LeaseRequest::KeepAlive { id } => Ok(Response::Lease(self.renew(newest, id))),
            LeaseRequest::TimeToLive { id, .. } => Ok(Response::Lease(self.describe(newest, id))),
            LeaseRequest::List => Err(Error::Unsupported),
        }
    }

    fn grant(&mut self, newest: &mut Newest, mut id: LeaseId, ttl_seconds: i64) -> Result<LeaseInfo, Error> {
        self.policy().check_sound()?;
        if self.room_bytes()? < Leases::BYTES_EACH {
            return Err(Error::NoSpace);
        }
        if ttl_seconds > LEASE_TTL_SECONDS_MAX {
            return Err(Error::LeaseTtlTooLarge);
        }
        if id == LeaseId::NONE {
            id = newest.lessor.fresh_id();
        } else if newest.meta.leases.get(id).is_some() {
            return Err(Error::LeaseExists);
        }
        let ttl_seconds = ttl_seconds.max(TTL_SECONDS_MIN);
        let change = newest.lessor.grant(self.now, id, ttl_seconds);
        self.change_meta(newest, change, ShardSet::EMPTY);
        Ok(LeaseInfo { id, ttl_seconds, granted_ttl_seconds: ttl_seconds, keys: Vec::new() })
    }

    fn renew(&mut self, newest: &mut Newest, id: LeaseId) -> LeaseInfo {
        let Some(lease) = newest.meta.leases.get(id) else { return LeaseInfo { id, ..LeaseInfo::default() } };
        if let Some(change) = newest.lessor.renew(self.now, id, lease) {
            self.change_meta(newest, change, ShardSet::EMPTY);
        }
        LeaseInfo { id, ttl_seconds: lease.ttl_seconds, granted_ttl_seconds: lease.ttl_seconds, keys: Vec::new() }
    }

    /// All but its keys, which are listed in steps.
    pub(super) fn describe(&self, newest: &Newest, id: LeaseId) -> LeaseInfo {
        let Some((lease, remaining)) = newest.meta.leases.get(id).zip(newest.lessor.remaining(self.now, id)) else {
            return LeaseInfo { id, ttl_seconds: -1, ..LeaseInfo::default() };
        };
        LeaseInfo {
            id,
            ttl_seconds: remaining.as_secs() as i64,
            granted_ttl_seconds: lease.ttl_seconds,
            keys: Vec::new(),
        }
    }

    fn revoke(&mut self, newest: &mut Newest, lease: LeaseId, budget: &mut Budget, out: &mut Outbox) {
        assert_eq!(self.shards, self.node.all_shards(), "a lease's keys may be in any shard");
        let mut keyed = ShardSet::EMPTY;
        self.shards
            .iter()
            .filter(|shard| self.loans[shard.index()].has_leased(lease))
            .for_each(|shard| keyed.insert(shard));
        let change = newest.lessor.revoke(lease);
        let revision = self.change_meta(newest, change, keyed).revision;
        self.effects.extend(keyed.iter().map(|shard| (shard, Effect::DeleteLeased { lease })));
        self.apply_effects(revision, budget, out);
    }

    /// Revokes up to `count_max` leases whose time is up, each in a revision of its own, or as many as fit in a step.
    pub fn expire_leases(&mut self, count_max: usize, out: &mut Outbox) {
        let (epoch, budget) = (self.epoch, &mut self.node.step_budget());
        let newest = &mut *epoch.newest.write();
        for _ in 0..count_max {
            let Some(id) = newest.lessor.expired(self.now) else { break };
            if budget.is_spent() || self.must_wait(&Request::Lease(LeaseRequest::Revoke { id })) {
                break;
            }
            self.revoke(newest, id, budget, out);
            self.queue_records(None, out);
            self.node.counters.leases_expired.add(1);
        }
    }

    pub fn log_lease_time(&mut self, out: &mut Outbox) {
        let epoch = self.epoch;
        let newest = &mut *epoch.newest.write();
        let change = newest.lessor.time_to_log(self.now);
        self.change_meta(newest, change, ShardSet::EMPTY);
        self.queue_records(None, out);
    }
}
