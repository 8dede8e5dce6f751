//! Automatic compaction, and the alarm of a member whose own data is over its quota.

use std::collections::VecDeque;

use super::{Coordinator, Errand, Stage};
use crate::api::{Alarm, AlarmKind, AlarmRequest, Request, Revision};
use crate::engine::node::AutoCompaction;
use crate::engine::node::shard_state::Policy;
use crate::engine::types::Moment;

/// History outlives its retention by at most this fraction.
const SAMPLES_PER_RETENTION: u32 = 10;
/// Revisions are compacted early once no more than this fraction is left of the room that the last compaction made.
const SCARCE_ROOM_FRACTION: u64 = 4;

#[derive(Default)]
pub(super) struct Space {
    /// These three are kept on every node, so that a failover doesn't put compaction off.
    sampled: Option<Moment>,
    samples: VecDeque<(Moment, Revision)>,
    /// The most room that there has been since the last sample.
    room_bytes_max: u64,
    excess: Option<Excess>,
    next_alarm: Moment,
}

/// The data was over the quota, with the history below `compacted` gone and nothing above `applied` in it.
#[derive(Clone, Copy)]
struct Excess {
    compacted: Revision,
    applied: Revision,
}

impl Coordinator {
    /// `policy` was read after `present`.
    pub(super) fn tend_space(&mut self, now: Moment, present: Revision, policy: &Policy, errands: &mut Vec<Errand>) {
        let alarm = Alarm { member: self.own(), kind: AlarmKind::NoSpace };
        if !policy.alarms.contains(alarm) && self.has_outgrown_quota(present, policy) && now >= self.space.next_alarm {
            self.space.next_alarm = now + self.node.settings.heartbeat;
            tracing::warn!(quota_bytes = self.node.settings.quota_bytes, "the data has outgrown its quota");
            errands.push(Errand::Call(Box::new(Request::Alarm(AlarmRequest::Raise(alarm)))));
        }
        let due = self.due_compaction(now, present, policy).filter(|revision| *revision > policy.compacted);
        if let Some(revision) = due.filter(|_| matches!(self.stage, Stage::Reigning(_))) {
            errands.push(Errand::Call(Box::new(Request::Compact { revision, physical: false })));
        }
    }

    /// The alarm stops every member's writes, so history that is about to go must not raise it. A member that is
    /// catching up may hold such history, and learn of the compaction only once it exposes all that it has applied.
    fn has_outgrown_quota(&mut self, present: Revision, policy: &Policy) -> bool {
        let (node, compacted) = (&self.node, policy.compacted);
        let is_settled = node.has_discarded(compacted) && !self.reports.iter().any(|report| report.is_disk_stalled);
        if !is_settled || node.size_bytes() <= node.settings.quota_bytes {
            self.space.excess = None;
            return false;
        }
        let earlier = self.space.excess.filter(|excess| excess.compacted == compacted);
        self.space.excess = earlier.or_else(|| {
            let applied = node.all_shards().iter().map(|shard| node.slot(shard).partition.last_revision()).max()?;
            Some(Excess { compacted, applied })
        });
        earlier.is_some_and(|excess| excess.applied <= present)
    }

    fn due_compaction(&mut self, now: Moment, present: Revision, policy: &Policy) -> Option<Revision> {
        let (settings, space) = (&self.node.settings, &mut self.space);
        match settings.auto_compaction? {
            AutoCompaction::Revisions(count) => {
                let room_bytes = settings.quota_bytes.saturating_sub(self.node.size_bytes());
                space.room_bytes_max = space.room_bytes_max.max(room_bytes);
                let is_time = now - *space.sampled.get_or_insert(now) >= settings.limits.revision_compaction_interval;
                (is_time || room_bytes < space.room_bytes_max / SCARCE_ROOM_FRACTION).then(|| {
                    (space.sampled, space.room_bytes_max) = (Some(now), room_bytes);
                    policy.lineage.count_back(present, count)
                })
            }
            AutoCompaction::Periodic(retention) => {
                if space.sampled.is_some_and(|sampled| now - sampled < retention / SAMPLES_PER_RETENTION) {
                    return None;
                }
                space.sampled = Some(now);
                space.samples.push_back((now, present));
                let aged = std::iter::from_fn(|| space.samples.pop_front_if(|(taken, _)| now - *taken >= retention));
                aged.last().map(|(_, revision)| revision)
            }
        }
    }
}
