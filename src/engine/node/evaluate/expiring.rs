//! A put or an add with a time to live: one record grants a lease and ties the key to it.

use super::Evaluator;
use crate::api::{AddResult, Error, Expiring, LeaseId, Op, OpResult, Put, Span};
use crate::engine::meta::Leases;
use crate::engine::mvcc;

impl Evaluator<'_> {
    pub(super) fn run_expiring(&mut self, expiring: &Expiring) -> Result<OpResult, Error> {
        let add = match &expiring.write {
            Op::Put(put) => return self.put_with_new_lease(put.clone(), expiring),
            Op::Add(add) => add,
            _ => unreachable!("validation lets only a put or an add expire"),
        };
        self.policy().check_sound()?;
        let stored = self.lent().first_live(&Span::key(add.key.clone())).cloned();
        if stored.as_ref().is_some_and(|kv| kv.lease() != LeaseId::NONE) {
            return self.run_op(&expiring.write);
        }
        let value = mvcc::sum(add, stored.as_ref())?;
        self.put_with_new_lease(Put::new(add.key.clone(), value.to_string()), expiring)?;
        Ok(OpResult::Add(AddResult { value }))
    }

    /// The put is planned with no lease, so that none is granted for one that fails.
    fn put_with_new_lease(&mut self, put: Put, expiring: &Expiring) -> Result<OpResult, Error> {
        let epoch = self.epoch;
        let plan = self.plan_op(&Op::Put(put.clone()), epoch.sequencer.newest().revision)?;
        if self.offered_bytes < plan.memory_bytes + Leases::BYTES_EACH {
            self.planned_bytes -= plan.memory_bytes;
            return Err(Error::NoSpace);
        }
        let newest = &mut *epoch.newest.write();
        let lease = newest.lessor.fresh_id();
        let grant = newest.lessor.grant_for(self.now, lease, expiring.ttl());
        let revision = self.change_meta(newest, grant, plan.written).revision;
        Ok(self.apply_op(&Op::Put(Put { lease, ..put }), plan, revision))
    }
}
