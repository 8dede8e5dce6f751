//! What a shard tells the other cores about its Raft group.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::api::{MemberId, Term};
use crate::engine::meta::Members;
use crate::engine::order::Ledger;
use crate::engine::types::LogIndex;

/// A follower this close to the commit index is as good as caught up, under any load.
const CAUGHT_UP_LAG_ENTRIES_MAX: u64 = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Report {
    pub term: Term,
    pub leads: bool,
    /// Another node leads the group in this term.
    pub has_rival: bool,
    /// A voter whose longer log made it refuse this node in this term.
    pub refused_by: Option<MemberId>,
    /// Another candidate in this term, while this node is one too.
    pub contender: Option<MemberId>,
    /// Present once this node leads and has applied its whole log, until the epoch opens.
    pub ledger: Option<Arc<Ledger>>,
    /// Where this term's `Begin` is, once it is applied.
    pub begun: Option<LogIndex>,
    pub last: LogIndex,
    pub commit: LogIndex,
    /// Committed, and durable here.
    pub kept: LogIndex,
    /// The group's configuration, this node included.
    pub seats: SmallVec<[Seat; 5]>,
    pub is_configuration_committed: bool,
    /// Changes whenever entries are applied or replicated, or a snapshot or a slow link moves.
    pub progress: u64,
    /// Entries have waited for the stall timeout with no progress toward a commit.
    pub is_stuck: bool,
    /// A write to this node's own log has waited for the stall timeout.
    pub is_disk_stalled: bool,
}

/// `matched` and `is_active` mean something only where this node leads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Seat {
    pub member: MemberId,
    pub votes: bool,
    pub matched: LogIndex,
    pub is_active: bool,
    /// How much of its snapshot it has, while it needs one.
    pub snapshot_percent: Option<u8>,
}

impl Seat {
    pub fn is_caught_up(&self, commit: LogIndex) -> bool {
        self.is_active && self.matched.0 > 0 && self.matched.0 + CAUGHT_UP_LAG_ENTRIES_MAX >= commit.0
    }
}

impl Report {
    pub fn seat(&self, member: MemberId) -> Option<&Seat> {
        self.seats.iter().find(|seat| seat.member == member)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Seat> {
        self.seats.iter().filter(|seat| seat.votes)
    }

    pub fn has_voter(&self, member: MemberId) -> bool {
        self.seat(member).is_some_and(|seat| seat.votes)
    }

    pub fn leads_in(&self, term: Term) -> bool {
        self.leads && self.term == term
    }

    /// True if the group has committed a configuration with exactly the listed members, in whatever role.
    pub fn seats_exactly(&self, members: &Members) -> bool {
        self.is_configuration_committed
            && self.seats.len() == members.iter().count()
            && self.seats.iter().all(|seat| members.get(seat.member).is_some())
    }
}
