//! Replaces a member that has lost its data, or can't trust it, by a new member at the same address.
//!
//! The successor has an id of its own, so it never votes or counts as its former self. From the one record on, the
//! groups do what they do for any removal and any add: they drop the old voter, and give the new one its vote when it
//! has caught up.

use std::collections::BTreeMap;

use rkyv::{Archive, Deserialize, Serialize};

use super::Node;
use super::mail::{COORDINATOR_CORE, CoordinatorEvent, Outbox};
use super::report::Report;
use super::shard_state::Policy;
use crate::api::{CatchUp, Member, MemberId};
use crate::engine::meta::{Format, MetaChange};

/// Why a member whose files pass every checksum must be rebuilt all the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Archive, Serialize, Deserialize)]
pub enum Unsound {
    #[error("this member has lost writes that it acknowledged: its data was put back to an older copy")]
    RolledBack,
    #[error(
        "this member holds committed writes that the cluster has lost: other members' data was put back to an older copy"
    )]
    Contradicted,
    #[error("this member's hash has twice differed from the one that a majority agrees on")]
    Diverged,
}

/// Why a member is not replaced yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("the member that was asked is not the primary")]
    NotPrimary,
    #[error("the cluster is still on format 1, where a member is replaced by hand: see docs/recovery.md")]
    OldFormat,
    #[error("the member is not listed, or its successor's id is taken")]
    NotListed,
    #[error("another change of members is under way")]
    ChangeUnderWay,
    #[error("member {0} has yet to catch up, and one member is replaced at a time")]
    OtherCatchingUp(MemberId),
    #[error("the other members have no quorum without it")]
    NoQuorum,
}

impl Node {
    /// Asks for the change, which has happened once the member list shows it. The caller has reached `successor` at
    /// `former`'s listed URL. Any thread may call it, and again.
    pub fn replace_member(&self, former: MemberId, successor: MemberId) -> Result<(), Obstacle> {
        self.replacement(&self.policy(), former, successor)?;
        self.tell_coordinator(CoordinatorEvent::Replace { former, successor }, &mut Outbox::default());
        self.wake(COORDINATOR_CORE);
        Ok(())
    }

    pub(super) fn replacement(
        &self,
        policy: &Policy,
        former: MemberId,
        successor: MemberId,
    ) -> Result<MetaChange, Obstacle> {
        let (members, own) = (&policy.members, self.identity.member);
        let require = |holds: bool, obstacle| if holds { Ok(()) } else { Err(obstacle) };
        require(self.primary() == Some(own) && former != own, Obstacle::NotPrimary)?;
        require(policy.format >= Format::V2, Obstacle::OldFormat)?;
        let listed = members.get(former).filter(|_| members.is_unused(successor)).ok_or(Obstacle::NotListed)?;
        require(self.every_report(|report| report.seats_exactly(members)), Obstacle::ChangeUnderWay)?;
        for other in members.iter().filter(|other| other.id != former && !other.is_learner) {
            require(self.has_vote(other.id), Obstacle::OtherCatchingUp(other.id))?;
        }
        let has_quorum = |report: &Report| {
            2 * report.voters().filter(|seat| seat.is_active && seat.member != former).count() > report.voters().count()
        };
        require(self.every_report(has_quorum), Obstacle::NoQuorum)?;
        let member = Member { id: successor, client_urls: Vec::new(), ..listed.clone() };
        Ok(MetaChange::ReplaceMember(Box::new((former, member))))
    }

    /// True if the member votes in every group, by this node's logs.
    pub fn has_vote(&self, member: MemberId) -> bool {
        self.every_report(|report| report.has_voter(member))
    }

    /// On the primary: the members that have yet to get a snapshot of some shard.
    pub fn catch_ups(&self) -> Vec<CatchUp> {
        let mut lacking_percent = BTreeMap::<MemberId, usize>::new();
        for shard in &self.shards {
            for seat in &shard.report.lock().seats {
                if let Some(percent) = seat.snapshot_percent {
                    *lacking_percent.entry(seat.member).or_default() += usize::from(100 - percent);
                }
            }
        }
        let percent = |lacking: usize| (100 - lacking.div_ceil(self.shards.len()).max(1)) as u8;
        lacking_percent.into_iter().map(|(member, lacking)| CatchUp { member, percent: percent(lacking) }).collect()
    }

    /// The entries that are committed and durable here, over all shards. From now on [`Self::log_entries`] is never
    /// less, in this process or a later one, unless the disk loses what it had made durable.
    pub fn kept_entries(&self) -> u64 {
        self.shards.iter().map(|shard| shard.report.lock().kept.0).sum()
    }

    /// The logs' last indexes, summed.
    pub fn log_entries(&self) -> u64 {
        self.shards.iter().map(|shard| shard.report.lock().last.0).sum()
    }

    /// The node stops serving at once, and then halts so as to be rebuilt.
    pub(super) fn condemn(&self, why: Unsound) {
        self.withdraw();
        self.unsound.get_or_init(|| why);
    }

    /// How many former stores of this member wait for an operator to look at them.
    pub fn note_stores_set_aside(&self, count: usize) {
        self.counters.stores_set_aside.set(count as u64);
    }
}
