//! Lists a lease's keys in steps, as they were at one revision.
//!
//! The lease index knows only the newest state. A key that had the lease at the revision is either still there,
//! unchanged, or is the version that one of the later changes replaced.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::Partitions;
use crate::api::{Error, KeyValue, LeaseId, Revision};
use crate::engine::mvcc::allowance::{Allowance, FRAMING_BYTES};
use crate::engine::mvcc::budget::meter;
use crate::engine::mvcc::{Budget, Garbage, Partition};
use crate::engine::types::{ShardId, key_after};

enum Stage {
    Index {
        from: Bytes,
    },
    /// The changes through this revision may have taken keys out of the index before the walk came to them.
    History {
        through: Revision,
        read: u64,
    },
}

/// The history after its revision must be kept, and none of it undone, until it is complete.
pub struct LeasedKeys {
    lease: LeaseId,
    revision: Revision,
    shard: usize,
    stage: Stage,
    allowance: Allowance,
    found: BTreeSet<Bytes>,
    listed: Vec<Bytes>,
}

impl LeasedKeys {
    pub fn new(lease: LeaseId, revision: Revision) -> Self {
        let (stage, found, listed) = (Stage::Index { from: Bytes::new() }, BTreeSet::new(), Vec::new());
        Self { lease, revision, shard: 0, stage, allowance: Allowance::WRITE, found, listed }
    }

    /// Returns the keys, in order, once it has them all.
    pub fn step(&mut self, partitions: &impl Partitions, budget: &mut Budget) -> Result<Option<Vec<Bytes>>, Error> {
        while !budget.is_spent() {
            if self.shard < partitions.count() {
                partitions.with(ShardId(self.shard as u8), |partition| self.search(partition, budget))?;
                budget.spend_seek();
            } else if let Some(key) = self.found.pop_first() {
                self.listed.push(key);
                budget.spend(1, 0);
            } else {
                return Ok(Some(std::mem::take(&mut self.listed)));
            }
        }
        Ok(None)
    }

    pub fn discard(self, garbage: &mut Garbage) {
        garbage.add(self.found.into_iter().chain(self.listed));
    }

    fn search(&mut self, partition: &Partition, budget: &mut Budget) -> Result<(), Error> {
        self.stage = match self.stage {
            Stage::Index { ref from } => {
                for kv in partition.ledger.leases.of(self.lease, from) {
                    self.note(Some(kv), budget)?;
                    if budget.is_spent() {
                        self.stage = Stage::Index { from: key_after(kv.key()) };
                        return Ok(());
                    }
                }
                Stage::History { through: partition.last_revision(), read: 0 }
            }
            Stage::History { through, read } => {
                let changes = partition.changes(self.revision.next(), read);
                for (changed, read) in changes.take_while(|later| later.kv().mod_revision() <= through).zip(read + 1..)
                {
                    self.note(changed.replaced(), budget)?;
                    if budget.is_spent() {
                        self.stage = Stage::History { through, read };
                        return Ok(());
                    }
                }
                self.shard += 1;
                Stage::Index { from: Bytes::new() }
            }
        };
        Ok(())
    }

    fn note(&mut self, kv: Option<&KeyValue>, budget: &mut Budget) -> Result<(), Error> {
        meter::touch();
        budget.spend(1, kv.map_or(0, |kv| kv.key().len()));
        match kv.filter(|kv| kv.lease() == self.lease && kv.mod_revision() <= self.revision) {
            Some(kv) if self.found.insert(Bytes::copy_from_slice(kv.key())) => {
                self.allowance.spend(kv.key().len() as u64 + FRAMING_BYTES)
            }
            _ => Ok(()),
        }
    }
}
