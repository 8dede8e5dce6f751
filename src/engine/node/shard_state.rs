//! The part of a shard that other cores may borrow.
//!
//! The core that holds a request borrows the slots it needs, in ascending order, and evaluates it on the spot. An
//! uncontended loan costs a few nanoseconds; a hop to the owning core and back costs tens of microseconds.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

use parking_lot::MutexGuard;

use super::NodeLimits;
use crate::api::{AlarmKind, Error, Revision, Term};
use crate::engine::auth::AuthState;
use crate::engine::meta::{Alarms, Format, Members, Meta};
use crate::engine::mvcc::Partition;
use crate::engine::order::{Receipts, Record};
use crate::engine::types::Position;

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
}

impl Policy {
    pub fn of(meta: &Meta) -> Self {
        Self {
            auth: meta.auth.clone(),
            members: meta.members.clone(),
            alarms: meta.alarms.clone(),
            compacted: meta.compacted,
            format: meta.format,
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
    /// Present while the shard takes part in this node's epoch. Only its owner opens and closes it.
    pub intake: Option<Intake>,
}

impl ShardState {
    pub fn undo_above(&mut self, kept: Position) {
        self.partition.undo_above(kept.revision);
        self.receipts.undo_above(kept);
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
}

pub(super) struct Queued {
    pub records: Vec<Record>,
    pub size_bytes: usize,
}

impl Intake {
    pub fn new(term: Term, policy: Policy) -> Self {
        Self { term, policy, queued: VecDeque::new(), bounds: VecDeque::new(), backlog_bytes: 0 }
    }

    /// Queues the record that follows position `before`. True if the owner has something new to propose.
    pub fn queue(&mut self, before: Position, record: Record, limits: &NodeLimits) -> bool {
        let was_idle = self.bounds.is_empty();
        if self.queued.back().is_none_or(|batch| batch.size_bytes >= limits.batch_bytes_max) {
            self.queued.push_back(Queued { records: Vec::with_capacity(BATCH_RECORDS_EXPECTED), size_bytes: 0 });
            self.bounds.push_back(before);
        }
        let (open, size_bytes) = (self.queued.back_mut().expect("a batch is open"), record.size_bytes());
        let was_small = open.size_bytes < limits.pipelined_batch_bytes_min;
        open.records.push(record);
        open.size_bytes += size_bytes;
        self.backlog_bytes += size_bytes;
        was_idle || (was_small && open.size_bytes >= limits.pipelined_batch_bytes_min)
    }
}

pub(super) type Loans<'a> = smallvec::SmallVec<[Loan<'a>; 4]>;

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
