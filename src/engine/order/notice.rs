//! How a follower learns the frontier.

use std::collections::VecDeque;

use rkyv::{Archive, Deserialize, Serialize};
use smallvec::SmallVec;

use crate::api::Term;
use crate::engine::types::{EntryId, LogIndex, Position, ShardId};

const WAITING_MAX: usize = 32;

/// A frontier, with a committed index for each shard that covers the shard's records up to it and is not before
/// the epoch's `Begin`.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Notice {
    pub term: Term,
    pub frontier: Position,
    pub indexes: SmallVec<[LogIndex; 4]>,
}

impl Notice {
    /// An index at or after `Begin` holds an entry of the epoch's own term.
    pub fn committed_entry(&self, shard: ShardId) -> EntryId {
        EntryId { term: self.term, index: self.indexes[shard.index()] }
    }
}

/// The notices that this node's shards have yet to reach, oldest first.
#[derive(Default)]
pub struct Notices(VecDeque<Notice>);

impl Notices {
    pub fn push(&mut self, notice: Notice) {
        if self.0.back().is_some_and(|last| (last.frontier, last.term) >= (notice.frontier, notice.term)) {
            return;
        }
        // The oldest stay, so that a follower that always lags still reaches some.
        self.0.truncate(WAITING_MAX - 1);
        self.0.push_back(notice);
    }

    pub fn newest(&self) -> Option<&Notice> {
        self.0.back()
    }

    /// Takes the highest frontier whose indexes every shard has applied.
    pub fn take_reached(&mut self, applied: impl Fn(usize) -> LogIndex) -> Option<Position> {
        let is_reached = |notice: &Notice| notice.indexes.iter().enumerate().all(|(at, index)| applied(at) >= *index);
        let reached = self.0.iter().rposition(is_reached)?;
        self.0.drain(..=reached).next_back().map(|notice| notice.frontier)
    }
}
