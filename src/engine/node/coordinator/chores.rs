//! The writes that a node makes of its own accord.

use super::{Coordinator, Errand, Stage};
use crate::api::{AuthRequest, Member, MemberId};
use crate::engine::meta::MetaChange;
use crate::engine::node::epoch::Epoch;
use crate::engine::node::evaluate::Evaluator;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::Note;
use crate::engine::node::shard_state::Policy;
use crate::engine::types::{Moment, ShardId, ShardSet};

/// At one step a tick, 400,000 leases a second.
const EXPIRIES_PER_STEP_MAX: usize = 2048;
/// How many heartbeats a removed member is told so, before the others stop talking to it.
const FAREWELLS: u32 = 4;

#[derive(Default)]
pub(super) struct Chores {
    next_round: Moment,
    farewells: u32,
}

impl Coordinator {
    pub(super) fn do_chores(&mut self, now: Moment, out: &mut Outbox, errands: &mut Vec<Errand>) {
        self.node.count_leases();
        let Some(primary) = self.primary else { return };
        let Some(present) = self.node.served() else { return errands.push(Errand::Confirm) };
        // Read only now. The core's copy is from before this poll, in which the epoch may have opened.
        let policy = &self.node.policy();
        if let Stage::Reigning(reign) = &self.stage {
            self.tend_leases(now, &reign.epoch, out);
        }
        self.tend_tokens(now, policy, primary.member, out);
        self.tend_space(now, present.revision, policy, errands);
        self.poll_audit(now, policy, out, errands);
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
        self.see_off_departed(now, policy, out);
    }

    fn tend_leases(&self, now: Moment, epoch: &Epoch, out: &mut Outbox) {
        let (has_expired, has_time_to_log) = {
            let newest = &mut *epoch.newest.write();
            newest.lessor.adopt_some(self.node.settings.limits.step_keys);
            newest.lessor.note_delay(now, self.node.is_applying(self.node.all_shards()));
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
