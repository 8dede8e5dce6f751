//! The primary compares the members' hashes now and then, and raises an alarm on a difference.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Coordinator, Errand, Stage};
use crate::api::{Alarm, AlarmKind, AlarmRequest, MemberId, ReplicaHash, Request, Revision};

use crate::engine::node::mail::Outbox;
use crate::engine::node::message::Note;
use crate::engine::node::shard_state::Policy;
use crate::engine::types::Moment;

/// After this the members that have answered are compared without the rest.
const ANSWER_WAIT: Duration = Duration::from_secs(60);

pub(super) struct Audit {
    next: Moment,
    /// The revision being compared, and until when answers are awaited.
    open: Option<(Revision, Moment)>,
    hashes: BTreeMap<MemberId, ReplicaHash>,
}

impl Audit {
    pub fn new(first: Moment) -> Self {
        Self { next: first, open: None, hashes: BTreeMap::new() }
    }

    pub fn note(&mut self, member: MemberId, hash: ReplicaHash) {
        if self.open.is_some_and(|(revision, _)| revision == hash.revision) {
            self.hashes.insert(member, hash);
        }
    }
}

/// The members that at least as many others contradict as agree with them, themselves included. Hashes that were
/// taken with different history kept say nothing about one another.
fn suspects(hashes: &BTreeMap<MemberId, ReplicaHash>) -> impl Iterator<Item = MemberId> {
    let is_suspect = |own: &ReplicaHash| {
        let comparable = hashes.values().filter(|other| other.compact_revision == own.compact_revision);
        comparable.map(|other| if other.hash == own.hash { 1 } else { -1 }).sum::<i32>() <= 0
    };
    hashes.iter().filter(move |(_, hash)| is_suspect(hash)).map(|(member, _)| *member)
}

impl Coordinator {
    pub(super) fn poll_audit(&mut self, now: Moment, policy: &Policy, out: &mut Outbox, errands: &mut Vec<Errand>) {
        let (own, interval) = (self.own(), self.node.settings.hash_check_interval);
        let audit = &mut self.audit;
        if audit
            .open
            .take_if(|(_, until)| now >= *until || audit.hashes.len() == policy.members.iter().count())
            .is_some()
        {
            for member in suspects(&std::mem::take(&mut audit.hashes)) {
                tracing::error!(%member, "the member's data differs from its peers'");
                let alarm = Alarm { member, kind: AlarmKind::Corrupt };
                errands.push(Errand::Call(Box::new(Request::Alarm(AlarmRequest::Raise(alarm)))));
            }
        }
        if let Stage::Reigning(reign) = &self.stage
            && now >= audit.next
            && audit.open.is_none()
            && policy.members.iter().count() > 1
        {
            let revision = reign.epoch.frontier().revision;
            (audit.next, audit.open) = (now + interval, Some((revision, now + ANSWER_WAIT.min(interval))));
            let others = policy.members.iter().filter(|member| member.id != own);
            others.for_each(|member| out.send(member.id, Note::AskHash(revision)));
            errands.push(Errand::Hash(revision));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suspects_among(hashes: &[(u32, i64)]) -> Vec<u64> {
        let hash = |(hash, compacted): &(u32, i64)| ReplicaHash {
            hash: *hash,
            revision: Revision(9),
            compact_revision: Revision(*compacted),
        };
        suspects(&(1..).map(MemberId).zip(hashes.iter().map(hash)).collect()).map(|member| member.0).collect()
    }

    #[test]
    fn the_minority_is_suspect_and_a_tie_clears_no_one() {
        assert!(suspects_among(&[(7, 0), (7, 0), (7, 0)]).is_empty());
        assert_eq!(suspects_among(&[(8, 0), (7, 0), (7, 0)]), [1]);
        assert_eq!(suspects_among(&[(8, 0), (7, 0)]), [1, 2]);
        assert!(suspects_among(&[(8, 5), (7, 0), (7, 0)]).is_empty());
    }
}
