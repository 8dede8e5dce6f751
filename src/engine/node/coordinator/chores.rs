//! The writes that a node makes of its own accord.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Coordinator, Errand, Stage};
use crate::api::{Alarm, AlarmKind, AlarmRequest, AuthRequest, Member, MemberId, Request, Revision};
use crate::engine::meta::MetaChange;
use crate::engine::node::AutoCompaction;
use crate::engine::node::epoch::Epoch;
use crate::engine::node::evaluate::Evaluator;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::Note;
use crate::engine::node::shard_state::Policy;
use crate::engine::node::shared::SharedShard;
use crate::engine::types::{Moment, ShardId, ShardSet};

/// At one step a tick, 400,000 leases a second.
const EXPIRIES_PER_STEP_MAX: usize = 2048;
const COMPACTION_INTERVAL: Duration = Duration::from_secs(1);
/// History outlives its retention by at most this fraction.
const SAMPLES_PER_RETENTION: u32 = 10;
/// How many heartbeats a removed member is told so, before the others stop talking to it.
const FAREWELLS: u32 = 4;

#[derive(Default)]
pub(super) struct Chores {
    next_round: Moment,
    next_sample: Moment,
    /// Kept on every node, so that a failover doesn't put compaction off.
    samples: VecDeque<(Moment, Revision)>,
    farewells: u32,
}

impl Coordinator {
    pub(super) fn do_chores(&mut self, now: Moment, policy: &Policy, out: &mut Outbox, errands: &mut Vec<Errand>) {
        self.node.measure();
        let Some(primary) = self.primary else { return };
        let Some(present) = self.node.served() else { return errands.push(Errand::Confirm) };
        if let Stage::Reigning(reign) = &self.stage {
            self.tend_leases(now, &reign.epoch, out);
        }
        if now < self.chores.next_round {
            return;
        }
        self.chores.next_round = now + self.node.settings.heartbeat;

        if policy.auth.needs_signing_key() {
            self.write(now, out, |policy| {
                let auth = Some(&policy.auth).filter(|auth| auth.needs_signing_key())?;
                auth.evaluate(&AuthRequest::Enable, self.node.host.entropy()).ok().map(MetaChange::Auth)
            });
        }
        let identity = &self.node.identity;
        let is_outdated = |member: &Member| member.name != identity.name || member.client_urls != identity.client_urls;
        if policy.members.get(self.own()).is_some_and(is_outdated) {
            let (name, client_urls) = (identity.name.clone(), identity.client_urls.clone());
            if primary.member == self.own() {
                self.publish_member(now, self.own(), name, client_urls, out);
            } else {
                out.send(primary.member, Note::Publish { name, client_urls });
            }
        }
        let alarm = Alarm { member: self.own(), kind: AlarmKind::NoSpace };
        // A node that is about to free history, or that a stalled disk keeps from it, must not stop the others' writes.
        let has_discarded =
            |shard: &SharedShard| shard.gauges.discarded_revision.get() >= policy.compacted.0.unsigned_abs();
        let is_settled =
            self.node.shards.iter().all(has_discarded) && !self.reports.iter().any(|report| report.is_disk_stalled);
        if self.node.is_over_quota() && is_settled && !policy.alarms.contains(alarm) {
            tracing::warn!(quota_bytes = self.node.settings.quota_bytes, "the data has outgrown its quota");
            errands.push(Errand::Call(Box::new(Request::Alarm(AlarmRequest::Raise(alarm)))));
        }
        let due = self.due_compaction(now, present.revision).filter(|revision| *revision > policy.compacted);
        if let Some(revision) = due.filter(|_| primary.member == self.own()) {
            errands.push(Errand::Call(Box::new(Request::Compact { revision, physical: false })));
        }
        self.see_off_departed(now, policy, out);
    }

    fn tend_leases(&self, now: Moment, epoch: &Epoch, out: &mut Outbox) {
        let (has_expired, has_time_to_log) = {
            let newest = &mut *epoch.newest.write();
            (newest.lessor.expired(now).is_some(), newest.lessor.has_time_to_log(now, &newest.meta.leases))
        };
        let effects = &mut Vec::new();
        if has_expired
            && let Some(mut evaluator) = Evaluator::begin(&self.node, epoch, now, self.node.all_shards(), effects)
        {
            evaluator.expire_leases(EXPIRIES_PER_STEP_MAX, out);
        }
        let meta_shard = ShardSet::only(ShardId::META);
        if has_time_to_log && let Some(mut evaluator) = Evaluator::begin(&self.node, epoch, now, meta_shard, effects) {
            evaluator.log_lease_time(out);
        }
    }

    /// Makes a change that needs no answer, if this node is an evaluating primary and `decide` finds one to make.
    pub(super) fn write(&self, now: Moment, out: &mut Outbox, decide: impl FnOnce(&Policy) -> Option<MetaChange>) {
        let Stage::Reigning(reign) = &self.stage else { return };
        let effects = &mut Vec::new();
        if let Some(mut evaluator) = Evaluator::begin(&self.node, &reign.epoch, now, self.node.all_shards(), effects)
            && let Some(change) = decide(evaluator.policy())
        {
            evaluator.write_meta(change);
            evaluator.queue_records(None, out);
        }
    }

    pub(super) fn publish_member(
        &self,
        now: Moment,
        id: MemberId,
        name: String,
        client_urls: Vec<String>,
        out: &mut Outbox,
    ) {
        self.write(now, out, |policy| {
            let listed = policy.members.get(id)?;
            let published = Member { name, client_urls, ..listed.clone() };
            (published != *listed).then_some(MetaChange::PutMember(published))
        });
    }

    fn due_compaction(&mut self, now: Moment, present: Revision) -> Option<Revision> {
        let (policy, chores) = (self.node.settings.auto_compaction?, &mut self.chores);
        if now < chores.next_sample {
            return None;
        }
        match policy {
            AutoCompaction::Revisions(count) => {
                chores.next_sample = now + COMPACTION_INTERVAL;
                Some(Revision(present.0.saturating_sub(count)))
            }
            AutoCompaction::Periodic(retention) => {
                chores.next_sample = now + retention / SAMPLES_PER_RETENTION;
                chores.samples.push_back((now, present));
                let aged = std::iter::from_fn(|| chores.samples.pop_front_if(|(taken, _)| now - *taken >= retention));
                aged.last().map(|(_, revision)| revision)
            }
        }
    }

    /// Tells members that no group counts any more to stop, and then records that they are gone.
    fn see_off_departed(&mut self, now: Moment, policy: &Policy, out: &mut Outbox) {
        let is_complete = matches!(self.stage, Stage::Reigning(_))
            && self.reports.iter().all(|report| report.seats_exactly(&policy.members));
        let Some(departed) = policy.members.departing().next().filter(|_| is_complete) else {
            self.chores.farewells = 0;
            return;
        };
        out.send(departed.id, Note::Removed);
        self.chores.farewells = (self.chores.farewells + 1) % FAREWELLS;
        if self.chores.farewells == 0 {
            self.write(now, out, |_| Some(MetaChange::MemberGone(departed.id)));
        }
    }
}
