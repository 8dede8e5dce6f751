//! What the cores of one node say to one another, and where a core's outgoing work collects.

use super::message::{Note, SnapshotPart};
use super::{Answer, Halt, Output, PeerMessage};
use crate::api::{MemberId, Term};
use crate::engine::types::{Position, ShardId};

/// The core that runs the coordinator.
pub(super) const COORDINATOR_CORE: usize = 0;

#[derive(Clone, Debug)]
pub(super) enum Mail {
    /// A message that arrived on another core than the one it concerns.
    Peer(MemberId, PeerMessage),
    Groups(GroupOrder),
    Coordinator(CoordinatorEvent),
}

/// What the coordinator has every group do.
#[derive(Clone, Copy, Debug)]
pub(super) enum GroupOrder {
    PreCampaign,
    Campaign(Term),
    Begin { term: Term, cut: Position },
    Resign(Term),
}

#[derive(Clone, Debug)]
pub(super) enum CoordinatorEvent {
    PreVoteWon,
    PeerLost(MemberId),
    /// To this member, or to the best placed.
    HandOver(Option<MemberId>),
    Leave(Halt),
    Replace {
        former: MemberId,
        successor: MemberId,
    },
}

#[derive(Default)]
pub(super) struct Outbox {
    pub outputs: Vec<Output>,
    pub answers: Vec<Answer>,
    /// The cores to wake when this poll ends, one bit each: a whole batch of work costs one wake-up.
    pub wakes: u64,
    /// One of this core's shards has committed records, so the frontier may move.
    pub has_raised_bound: bool,
}

impl Outbox {
    pub fn send(&mut self, to: MemberId, note: Note) {
        self.outputs.push(Output::Send { to, message: note.into() });
    }

    pub fn send_snapshot(&mut self, to: MemberId, shard: ShardId, part: SnapshotPart) {
        self.send(to, Note::Snapshot { shard, part });
    }

    pub fn wake(&mut self, core: usize) {
        self.wakes |= 1 << core;
    }

    pub fn wake_all(&mut self) {
        self.wakes = u64::MAX;
    }
}
