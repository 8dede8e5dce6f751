//! The logged step that raises the cluster's format. If it is due when an epoch opens, it precedes every client's write.

use super::{Coordinator, Stage};
use crate::engine::meta::{Format, Members, MetaChange};
use crate::engine::node::mail::Outbox;
use crate::engine::node::shard_state::Policy;
use crate::engine::types::Moment;

impl Coordinator {
    /// A departing member counts, since it is still sent the log.
    pub(super) fn due_format(&self, present: Format, members: &Members) -> Option<Format> {
        let members = members.iter().chain(members.departing()).map(|member| member.id);
        (present < Format::NEWEST).then(|| self.node.format_read_by(members)).filter(|format| *format > present)
    }

    pub(super) fn take_due_steps(&mut self, now: Moment, policy: &Policy, out: &mut Outbox) {
        let Stage::Reigning(reign) = &mut self.stage else { return };
        if reign.is_opening && !reign.is_handing_over() {
            let loans = self.node.borrow(self.node.all_shards());
            if !loans.iter().all(|loan| loan.0.intake.as_ref().is_some_and(|intake| intake.term == reign.epoch.term)) {
                return;
            }
            reign.is_opening = false;
            reign.epoch.set_paused(false);
        }
        if self.due_format(policy.format, &policy.members).is_some() {
            self.write(now, out, |newest| {
                let format = self.due_format(newest.format, &newest.members)?;
                tracing::info!(
                    format = format.number(),
                    "every member reads a newer format, so the cluster takes it up"
                );
                Some(MetaChange::RaiseFormat(format))
            });
        }
    }
}
