//! Keeps an epoch going, and ends it when this node can't or shouldn't lead.

use std::sync::Arc;

use super::{Coordinator, Stage};
use crate::api::MemberId;
use crate::engine::node::epoch::Epoch;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::Note;
use crate::engine::node::shard_state::Policy;
use crate::engine::types::Moment;

pub(super) struct Reign {
    pub epoch: Arc<Epoch>,
    /// The epoch is paused until the steps that were due when it opened are visible.
    pub is_opening: bool,
    /// The successor, and when to give up on it and evaluate again.
    handover: Option<(MemberId, Moment)>,
    /// Writes get at least as long between two failed handovers as each took from them.
    next_handover: Moment,
}

impl Reign {
    pub fn new(epoch: Arc<Epoch>) -> Self {
        Self { is_opening: !epoch.is_evaluating(), epoch, handover: None, next_handover: Moment::default() }
    }

    pub fn is_handing_over(&self) -> bool {
        self.handover.is_some()
    }
}

impl Coordinator {
    /// The live, listed voter that is least behind.
    fn best_successor(&self) -> Option<MemberId> {
        let members = self.node.policy().members;
        let held = |member| {
            let seats =
                self.reports.iter().map(|report| report.seat(member).filter(|seat| seat.votes && seat.is_active));
            seats.map(|seat| Some(seat?.matched.0)).sum::<Option<u64>>().map(|held| (held, member))
        };
        members.iter().map(|member| member.id).filter(|id| *id != self.own()).filter_map(held).max().map(|(_, id)| id)
    }

    pub(super) fn begin_handover(&mut self, now: Moment, successor: Option<MemberId>) {
        if !matches!(&self.stage, Stage::Reigning(reign) if reign.handover.is_none() && now >= reign.next_handover) {
            return;
        }
        let successor = successor.or_else(|| self.best_successor()).filter(|successor| *successor != self.own());
        let (Stage::Reigning(reign), Some(successor)) = (&mut self.stage, successor) else { return };
        reign.epoch.set_paused(true);
        // An evaluation that began before the pause has ended once its shards can be borrowed.
        drop(self.node.borrow(self.node.all_shards()));
        reign.handover = Some((successor, now + self.node.settings.election_timeout * 2));
    }

    pub(super) fn poll_reign(&mut self, now: Moment, policy: &Policy, out: &mut Outbox) {
        let Stage::Reigning(reign) = &mut self.stage else { return };
        let epoch = reign.epoch.clone();
        let (heartbeat, election_timeout) = (self.node.settings.heartbeat, self.node.settings.election_timeout);
        self.primary_heard = Some(now);
        if epoch.is_ended() {
            let wait = heartbeat + self.jitter(heartbeat);
            return self.step_down(now, wait, out);
        }
        if let Some((successor, deadline)) = reign.handover {
            let holds_all = self.reports.iter().enumerate().all(|(shard, report)| {
                report.seat(successor).is_some_and(|seat| seat.matched >= report.last.max(epoch.commit(shard)))
            });
            if epoch.frontier() == epoch.sequencer.newest() && holds_all {
                self.node.counters.handovers.add(1);
                out.send(successor, Note::CampaignNow(epoch.term.next()));
                return self.step_down(now, election_timeout, out);
            }
            if now >= deadline {
                tracing::warn!(%successor, "the successor has not caught up, so this node stays the primary");
                (reign.handover, reign.next_handover) = (None, now + election_timeout * 2);
                epoch.set_paused(reign.is_opening);
            }
        }
        let is_failing = self.reports.iter().any(|report| report.is_stuck || report.is_disk_stalled);
        let has_other_voters = self.reports.iter().any(|report| report.voters().count() > 1);
        if is_failing && has_other_voters {
            tracing::warn!(term = %epoch.term, "resigning: writes are not reaching this node's disk or a quorum");
            self.node.counters.resignations.add(1);
            self.best_successor()
                .into_iter()
                .for_each(|successor| out.send(successor, Note::CampaignNow(epoch.term.next())));
            return self.step_down(now, election_timeout * 3, out);
        }
        if policy.members.departing().any(|member| member.id == self.own()) {
            self.begin_handover(now, None);
        }
    }
}
