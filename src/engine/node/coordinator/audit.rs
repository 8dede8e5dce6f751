//! The primary compares the members' hashes now and then. A member that an agreeing majority contradicts twice is
//! rebuilt. Any other difference raises an alarm, since nothing says who is right.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Coordinator, Errand, Stage};
use crate::api::{Alarm, AlarmKind, AlarmRequest, MemberId, ReplicaHash, Request, Revision};
use crate::engine::meta::Format;
use crate::engine::node::Unsound;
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
    /// The members that a majority has contradicted once.
    outvoted: BTreeSet<MemberId>,
}

impl Audit {
    pub fn new(first: Moment) -> Self {
        Self { next: first, open: None, hashes: BTreeMap::new(), outvoted: BTreeSet::new() }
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

/// True if a majority of `voters` agree on another hash than `own`, with the same history kept.
fn is_outvoted(own: &ReplicaHash, hashes: &BTreeMap<MemberId, ReplicaHash>, voters: &[MemberId]) -> bool {
    let votes = voters.iter().filter_map(|voter| hashes.get(voter));
    let mut rivals = votes.clone().filter(|other| other.compact_revision == own.compact_revision && *other != own);
    rivals.any(|rival| 2 * votes.clone().filter(|vote| *vote == rival).count() > voters.len())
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
            let hashes = std::mem::take(&mut audit.hashes);
            let voters: Vec<_> = policy.members.iter().filter(|it| !it.is_learner).map(|it| it.id).collect();
            audit.outvoted.retain(|member| policy.members.get(*member).is_some());
            for member in suspects(&hashes) {
                tracing::error!(%member, "the member's data differs from its peers'");
                // In format 1 the members may run different builds, and can't be replaced.
                if policy.format == Format::V1 || !is_outvoted(&hashes[&member], &hashes, &voters) {
                    let alarm = Alarm { member, kind: AlarmKind::Corrupt };
                    errands.push(Errand::Call(Box::new(Request::Alarm(AlarmRequest::Raise(alarm)))));
                } else if audit.outvoted.insert(member) {
                    audit.next = now;
                } else if member == own {
                    self.node.condemn(Unsound::Diverged);
                } else {
                    out.send(member, Note::Condemned(Unsound::Diverged));
                }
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

    fn answers(hashes: &[(u32, i64)]) -> BTreeMap<MemberId, ReplicaHash> {
        let hash = |(hash, compacted): &(u32, i64)| ReplicaHash {
            hash: *hash,
            revision: Revision(9),
            compact_revision: Revision(*compacted),
        };
        (1..).map(MemberId).zip(hashes.iter().map(hash)).collect()
    }

    fn suspects_among(hashes: &[(u32, i64)]) -> Vec<u64> {
        suspects(&answers(hashes)).map(|member| member.0).collect()
    }

    #[test]
    fn only_a_majority_of_all_voters_with_the_same_compaction_outvotes() {
        let is_first_outvoted = |voter_count, hashes| {
            let (hashes, voters) = (answers(hashes), Vec::from_iter((1..=voter_count).map(MemberId)));
            is_outvoted(&hashes[&MemberId(1)], &hashes, &voters)
        };
        assert!(is_first_outvoted(3, &[(8, 0), (7, 0), (7, 0)]));
        assert!(!is_first_outvoted(5, &[(8, 0), (7, 0), (7, 0)]), "two of five have not answered");
        assert!(!is_first_outvoted(2, &[(8, 0), (7, 0), (7, 0)]), "the third is a learner");
        assert!(!is_first_outvoted(3, &[(8, 0), (7, 0), (6, 0)]));
        assert!(!is_first_outvoted(3, &[(8, 5), (7, 0), (7, 0)]));
    }

    #[test]
    fn the_minority_is_suspect_and_a_tie_clears_no_one() {
        assert!(suspects_among(&[(7, 0), (7, 0), (7, 0)]).is_empty());
        assert_eq!(suspects_among(&[(8, 0), (7, 0), (7, 0)]), [1]);
        assert_eq!(suspects_among(&[(8, 0), (7, 0)]), [1, 2]);
        assert!(suspects_among(&[(8, 5), (7, 0), (7, 0)]).is_empty());
    }
}
