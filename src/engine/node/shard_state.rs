//! The part of a shard that other cores may borrow.
//!
//! A core borrows the shards that a run of calls needs, in ascending order. Clients that route by shard send each call
//! to the core that owns it, so under load a loan is seldom contended.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::NodeLimits;
use super::holds::{HeldSpans, Unapplied};
use crate::api::{AlarmKind, Error, Op, Revision, Term};
use crate::engine::auth::AuthState;
use crate::engine::meta::{Alarms, Format, Lineage, Members, Meta};
use crate::engine::mvcc::{Budget, Partition, WARMED_KEYS};
use crate::engine::order::{Receipts, Record};
use crate::engine::types::{Position, ShardId, ShardSet};

/// Room for this many costs nothing until it is used, and saves moving the records as a batch grows.
const BATCH_RECORDS_EXPECTED: usize = 256;

/// The state that every request is checked against. Copies save a shared lock on the hot path.
#[derive(Clone, Default)]
pub(super) struct Policy {
    pub auth: AuthState,
    pub members: Members,
    pub alarms: Alarms,
    pub compacted: Revision,
    /// Nothing of a later format may be logged or sent.
    pub format: Format,
    pub lineage: Arc<Lineage>,
}

impl Policy {
    pub fn of(meta: &Meta) -> Self {
        Self {
            auth: meta.auth.clone(),
            members: meta.members.clone(),
            alarms: meta.alarms.clone(),
            compacted: meta.compacted,
            format: meta.format,
            lineage: meta.lineage.clone(),
        }
    }

    pub fn check_sound(&self) -> Result<(), Error> {
        if self.alarms.is_raised(AlarmKind::Corrupt) { Err(Error::Corrupt) } else { Ok(()) }
    }
}

#[derive(Default)]
pub(super) struct ShardState {
    pub partition: Partition,
    pub receipts: Receipts,
    /// What the node's total holds for the partition.
    pub counted_bytes: u64,
    /// Present while the shard takes part in this node's epoch. Only its owner opens and closes it.
    pub intake: Option<Intake>,
}

impl ShardState {
    /// True once nothing above `kept` is left.
    pub fn undo_step(&mut self, kept: Position, budget: &mut Budget) -> bool {
        let is_done = self.partition.undo_step(kept.revision, budget);
        if is_done {
            self.receipts.undo_above(kept);
        }
        is_done
    }
}

/// Records on their way from evaluation to commit.
pub(super) struct Intake {
    pub term: Term,
    /// As of the newest state: whatever changes it has borrowed every slot.
    pub policy: Policy,
    /// Not yet proposed.
    pub queued: VecDeque<Queued>,
    /// For each uncommitted batch, proposed or not: the position before its first record.
    pub bounds: VecDeque<Position>,
    /// Evaluated, and not yet both committed and on this node's disk.
    pub backlog_bytes: usize,
    pub unapplied: Unapplied,
    /// The same in every shard.
    pub held_spans: Weak<HeldSpans>,
}

pub(super) struct Queued {
    pub records: Vec<Record>,
    pub write_count: usize,
    pub size_bytes: usize,
}

impl Intake {
    pub fn new(term: Term, policy: Policy) -> Self {
        let (queued, bounds, unapplied, held_spans) = Default::default();
        Self { term, policy, queued, bounds, backlog_bytes: 0, unapplied, held_spans }
    }

    /// Queues the record that follows position `before`. True if the owner has something new to propose.
    pub fn queue(&mut self, before: Position, record: Record, limits: &NodeLimits) -> bool {
        let was_idle = self.queued.is_empty();
        if self.queued.back().is_none_or(|batch| batch.size_bytes >= limits.batch_bytes_max) {
            self.queued.push_back(Queued {
                records: Vec::with_capacity(BATCH_RECORDS_EXPECTED),
                write_count: 0,
                size_bytes: 0,
            });
            self.bounds.push_back(before);
        }
        let (open, size_bytes) = (self.queued.back_mut().expect("a batch is open"), record.size_bytes());
        let was_small = open.size_bytes < limits.pipelined_batch_bytes_min;
        open.write_count += record.write_count();
        open.records.push(record);
        open.size_bytes += size_bytes;
        self.backlog_bytes += size_bytes;
        was_idle || (was_small && open.size_bytes >= limits.pipelined_batch_bytes_min)
    }
}

pub(super) type Loans<'a> = SmallVec<[Loan<'a>; 4]>;

/// Starts loading what `ops` will touch in the borrowed `shards`. Run one by one, each would wait for its own misses.
pub(super) fn warm<'a>(
    loans: &Loans<'_>,
    shards: ShardSet,
    shard_count: usize,
    ops: impl Iterator<Item = &'a Op>,
    for_writing: bool,
) {
    /// With fewer keys there is little waiting to overlap, and locating them costs more than it saves.
    const KEYS_MIN: usize = 3;
    let mut groups = SmallVec::<[SmallVec<[&[u8]; WARMED_KEYS]>; 1]>::new();
    groups.resize_with(loans.len(), SmallVec::new);
    for op in ops {
        op.for_each_key(&mut |key| {
            let rank = if loans.len() == 1 { 0 } else { shards.rank(ShardId::of_key(key, shard_count)) };
            let group = &mut groups[rank];
            // A compare-and-swap names its key three times.
            if group.last().is_none_or(|last| last.last() != key.last() || *last != key) {
                group.push(key);
            }
            if group.len() == WARMED_KEYS {
                loans[rank].warm(group, for_writing);
                group.clear();
            }
        });
    }
    for (loan, group) in loans.iter().zip(&groups).filter(|(_, group)| group.len() >= KEYS_MIN) {
        loan.warm(group, for_writing);
    }
}

/// A borrowed slot, which the store's operations see as its partition.
pub(super) struct Loan<'a>(pub MutexGuard<'a, ShardState>);

impl Deref for Loan<'_> {
    type Target = Partition;

    fn deref(&self) -> &Partition {
        &self.0.partition
    }
}

impl DerefMut for Loan<'_> {
    fn deref_mut(&mut self) -> &mut Partition {
        &mut self.0.partition
    }
}
