//! The steps that a primary logs before any client's write: a restored cluster's lineage, and a newer format.

use super::{Coordinator, Stage};
use crate::engine::meta::{Format, MetaChange};
use crate::engine::node::evaluate::Evaluator;
use crate::engine::node::mail::Outbox;
use crate::engine::node::shard_state::Policy;
use crate::engine::types::Moment;

impl Coordinator {
    /// A departing member counts, since it is still sent the log.
    fn due_format(&self, policy: &Policy) -> Option<Format> {
        let members = policy.members.iter().chain(policy.members.departing()).map(|member| member.id);
        let read_by_all = (policy.format < Format::NEWEST).then(|| self.node.format_read_by(members));
        read_by_all.filter(|format| *format > policy.format)
    }

    pub(super) fn has_due_step(&self, policy: &Policy) -> bool {
        policy.lineage.due.is_some() || self.due_format(policy).is_some()
    }

    /// An epoch that opened with a step due stays paused until the step is visible.
    pub(super) fn take_due_steps(&mut self, now: Moment, policy: &Policy, out: &mut Outbox) {
        let is_opening = matches!(&self.stage, Stage::Reigning(reign) if reign.is_opening);
        let is_due = if is_opening { self.has_due_step(&self.node.policy()) } else { self.has_due_step(policy) };
        let Stage::Reigning(reign) = &mut self.stage else { return };
        if reign.is_handing_over() {
            return;
        }
        if !is_due {
            if std::mem::take(&mut reign.is_opening) {
                reign.epoch.set_paused(false);
            }
            return;
        }
        let (epoch, effects) = (reign.epoch.clone(), &mut Vec::new());
        let evaluator = Evaluator::begin_even_if_paused(&self.node, &epoch, now, self.node.all_shards(), effects);
        let Some(mut evaluator) = evaluator else { return };
        evaluator.begin_lineage();
        evaluator.queue_records(None, out);
        if let Some(format) = self.due_format(evaluator.policy()) {
            tracing::info!(format = format.number(), "every member reads a newer format, so the cluster takes it up");
            evaluator.write_meta(MetaChange::RaiseFormat(format));
            evaluator.queue_records(None, out);
        }
    }
}
