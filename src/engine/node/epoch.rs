//! What the primary's cores share for one term.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::api::{MemberId, Term};
use crate::engine::meta::{Lessor, Meta};
use crate::engine::order::{AtomicPosition, Notice, PositionCell, Sequencer};
use crate::engine::sync::{AtomicBool, AtomicU64, RwLock};
use crate::engine::types::{LogIndex, Moment, Position, ShardId};

pub(super) struct Epoch {
    pub term: Term,
    pub sequencer: Sequencer,
    /// Locked after any slots, and before the node's visibility.
    pub newest: RwLock<Newest>,
    /// This and `is_ended` are written only under the lock of the node's visibility, so an ended epoch is frozen.
    frontier: AtomicPosition,
    is_ended: AtomicBool,
    is_paused: AtomicBool,
    /// Each is stored before the shard's bound is raised, so it covers any frontier read earlier.
    commits: Box<[AtomicU64]>,
}

/// The state other than keys, with every evaluated change applied.
pub(super) struct Newest {
    pub meta: Meta,
    pub lessor: Lessor,
    /// A promotion that holds off further member changes, until it is complete or this moment.
    pub promoting: Option<(MemberId, Moment)>,
}

impl Epoch {
    pub fn new(term: Term, cut: Position, begins: &[LogIndex], newest: Newest) -> Self {
        Self {
            term,
            sequencer: Sequencer::new(cut, begins.len()),
            newest: RwLock::new(newest),
            frontier: AtomicPosition::new(cut),
            is_ended: AtomicBool::new(false),
            is_paused: AtomicBool::new(false),
            commits: begins.iter().map(|index| AtomicU64::new(index.0)).collect(),
        }
    }

    pub fn frontier(&self) -> Position {
        self.frontier.load()
    }

    pub fn set_frontier(&self, frontier: Position) {
        self.frontier.store(frontier);
    }

    pub fn is_ended(&self) -> bool {
        self.is_ended.load(Acquire)
    }

    pub fn mark_ended(&self) {
        self.is_ended.store(true, Release);
    }

    pub fn is_evaluating(&self) -> bool {
        !self.is_ended() && !self.is_paused.load(Acquire)
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Release);
    }

    pub fn commit(&self, shard: usize) -> LogIndex {
        LogIndex(self.commits[shard].load(Acquire))
    }

    pub fn set_commit(&self, shard: ShardId, index: LogIndex) {
        self.commits[shard.index()].store(index.0, Release);
    }

    pub fn notice(&self) -> Notice {
        let frontier = self.frontier();
        Notice { term: self.term, frontier, indexes: (0..self.commits.len()).map(|shard| self.commit(shard)).collect() }
    }
}
