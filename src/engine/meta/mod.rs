//! The ordered state that is not keys: users, members, leases, alarms and the compaction mark.
//!
//! A [`Meta`] clones in constant time. A node keeps one as of its exposed frontier, and the primary evaluates against
//! a clone that it drops with its epoch, so none of this state is ever undone.

mod alarms;
mod leases;
mod lessor;
mod lineage;
mod members;

use std::sync::Arc;

pub use alarms::Alarms;
pub use leases::{Lease, LeaseTime, Leases};
pub use lessor::Lessor;
pub use lineage::{Gap, Lineage, Numbering};
pub use members::Members;
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{Alarm, ClusterId, LeaseId, Member, MemberId, Revision};
use crate::engine::auth::{AuthChange, AuthState};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    pub auth: AuthState,
    pub members: Members,
    pub leases: Leases,
    pub alarms: Alarms,
    /// The oldest readable revision; 0 if nothing has been compacted.
    pub compacted: Revision,
    pub format: Format,
    pub lineage: Arc<Lineage>,
}

/// What the cluster's logs and peer messages may hold. It rises by a logged step, once every member can read the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub enum Format {
    #[default]
    V1,
    V2,
}

impl Format {
    /// The newest that this build reads.
    pub const NEWEST: Self = Self::V2;

    /// As files and handshakes state it.
    pub const fn number(self) -> u32 {
        self as u32 + 1
    }

    /// The newest that this build shares with one that reads up to `number`.
    pub fn shared_with(number: u32) -> Self {
        if number >= Self::V2.number() { Self::V2 } else { Self::V1 }
    }
}

#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub enum MetaChange {
    Auth(AuthChange),
    PutMember(Member),
    /// The member is no longer listed, but may still count in a group's quorum.
    MemberDeparts(MemberId),
    /// No group counts the member any more.
    MemberGone(MemberId),
    RaiseAlarm(Alarm),
    DisarmAlarm(Alarm),
    Compact(Revision),
    PutLease(LeaseId, Lease),
    RevokeLease(LeaseId),
    /// The lease's logged deadline no longer holds.
    RenewLease(LeaseId),
    /// The lease clock has reached `now`, and these leases have gone unrenewed.
    LeaseClock {
        now: LeaseTime,
        deadlines: Vec<(LeaseId, LeaseTime)>,
    },
    RaiseFormat(Format),
    SetLineage(Box<Lineage>),
    /// The first departs and the second is listed in its place, in one step: a member that found itself unlisted in
    /// between would take itself for removed.
    ReplaceMember(Box<(MemberId, Member)>),
}

impl MetaChange {
    /// The member that it lists, anew or with other details.
    pub fn listed_member(&self) -> Option<&Member> {
        match self {
            Self::PutMember(member) => Some(member),
            Self::ReplaceMember(change) => Some(&change.1),
            _ => None,
        }
    }

    /// True if it touches only leases, of which no shard or core keeps a copy.
    pub fn is_about_leases(&self) -> bool {
        matches!(self, Self::PutLease(..) | Self::RevokeLease(_) | Self::RenewLease(_) | Self::LeaseClock { .. })
    }

    /// About how much it adds to a log entry or a chunk of an image.
    pub fn size_bytes(&self) -> usize {
        size_of::<ArchivedMetaChange>()
            + match self {
                Self::Auth(change) => change.size_bytes(),
                Self::PutMember(member) => member.size_bytes(),
                Self::LeaseClock { deadlines, .. } => size_of_val(deadlines.as_slice()),
                _ => 0,
            }
    }
}

impl Meta {
    pub fn apply(&mut self, change: &MetaChange) {
        match change {
            MetaChange::Auth(change) => self.auth.apply(change),
            MetaChange::PutMember(member) => self.members.put(member.clone()),
            MetaChange::MemberDeparts(id) => self.members.depart(*id),
            MetaChange::ReplaceMember(change) => {
                let (former, successor) = &**change;
                self.members.depart(*former);
                self.members.put(successor.clone());
            }
            MetaChange::MemberGone(id) => {
                self.members.forget(*id);
                self.alarms.disarm_all_of(*id);
            }
            MetaChange::RaiseAlarm(alarm) => self.alarms.raise(*alarm),
            MetaChange::DisarmAlarm(alarm) => self.alarms.disarm(*alarm),
            MetaChange::Compact(revision) => self.compacted = *revision,
            MetaChange::RaiseFormat(format) => self.format = self.format.max(*format),
            MetaChange::SetLineage(lineage) => self.lineage = Arc::new(Lineage::clone(lineage)),
            MetaChange::PutLease(id, lease) => self.leases.put(*id, *lease),
            MetaChange::RevokeLease(id) => self.leases.remove(*id),
            MetaChange::RenewLease(id) => self.leases.set_deadline(*id, None),
            MetaChange::LeaseClock { now, deadlines } => {
                self.leases.set_clock(*now);
                for (id, deadline) in deadlines {
                    self.leases.set_deadline(*id, Some(*deadline));
                }
            }
        }
    }

    /// Makes this the state that a cluster is founded on. Its founders all run this build, or could not have read it.
    pub fn descend(&mut self, lineage: Lineage) {
        (self.format, self.lineage) = (Format::NEWEST, Arc::new(lineage));
    }

    /// The same for the state of the cluster that was founded as `founded`, of which writes may be lost.
    pub fn leave_cluster(&mut self, founded: ClusterId) {
        let Lineage { cluster, origin, gaps, due, .. } = Lineage::clone(&self.lineage);
        // No client has seen a cluster that never began.
        let origin = if due.is_some() { origin } else { cluster.or(Some(founded)) };
        self.descend(Lineage::descending_from(origin, gaps, Numbering::Jump));
    }

    /// Changes that rebuild this state from the default: the form that checkpoints and backups store. Leases are
    /// visited lazily, so a million of them can be written in small steps.
    pub fn into_changes(self) -> impl Iterator<Item = MetaChange> + Send {
        let mut changes = self.members.to_changes();
        changes.extend(self.auth.to_changes().into_iter().chain(self.auth.token_changes()).map(MetaChange::Auth));
        changes.extend(self.alarms.iter().map(MetaChange::RaiseAlarm));
        changes.push(MetaChange::Compact(self.compacted));
        changes.extend((self.format > Format::V1).then_some(MetaChange::RaiseFormat(self.format)));
        if *self.lineage != Lineage::default() {
            changes.push(MetaChange::SetLineage(Box::new(Lineage::clone(&self.lineage))));
        }
        changes.push(MetaChange::LeaseClock { now: self.leases.clock(), deadlines: Vec::new() });
        changes.into_iter().chain(self.leases.into_entries().map(|(id, lease)| MetaChange::PutLease(id, lease)))
    }
}

#[cfg(test)]
mod tests;
