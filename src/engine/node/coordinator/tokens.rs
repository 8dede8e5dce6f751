//! Logs the clock by which tokens age, and brings their uses to the primary.

use std::time::Duration;

use super::Coordinator;
use crate::api::MemberId;
use crate::engine::auth::DEADLINES_PER_CHANGE_MAX;
use crate::engine::meta::{Format, MetaChange};
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::Note;
use crate::engine::node::shard_state::Policy;
use crate::engine::types::Moment;

#[derive(Default)]
pub(super) struct TokenTimers {
    /// When this node last moved the clock, or became the one to move it.
    stepped: Option<Moment>,
    next_report: Moment,
}

impl Coordinator {
    pub(super) fn tend_tokens(&mut self, now: Moment, policy: &Policy, primary: MemberId, out: &mut Outbox) {
        let (uses, is_aging) = (&self.node.token_uses, policy.auth.is_enabled() && policy.format >= Format::V2);
        if !is_aging || primary != self.own() {
            self.tokens.stepped = None;
            if is_aging && now >= self.tokens.next_report {
                self.tokens.next_report = now + uses.step() / 2;
                for run in uses.unlogged(&policy.auth).chunks(DEADLINES_PER_CHANGE_MAX) {
                    out.send(primary, Note::TokensUsed(run.to_vec()));
                }
            }
            return;
        }
        let elapsed = now - *self.tokens.stepped.get_or_insert(now);
        if elapsed < uses.step() {
            return;
        }
        self.tokens.stepped = Some(now);
        let age = |elapsed, used: &[_], out: &mut Outbox| {
            self.write(now, out, |newest| Some(MetaChange::Auth(newest.auth.age_tokens(elapsed, used.to_vec()))));
        };
        let unlogged = uses.unlogged(&policy.auth);
        let mut runs = unlogged.chunks(DEADLINES_PER_CHANGE_MAX);
        let last = runs.next_back().unwrap_or_default();
        runs.for_each(|run| age(Duration::ZERO, run, out));
        // No client can use its token while the primary is held up, so that time doesn't count.
        age(elapsed.min(uses.step() * 2), last, out);
    }
}
