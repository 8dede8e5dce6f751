//! Takes the [holds](crate::engine::node::holds) of a long write, and has other writes respect them.

use std::sync::Arc;

use super::Evaluator;
use crate::api::{Delete, LeaseRequest, Request, Revision};
use crate::engine::mvcc::{Budget, SpanSet};
use crate::engine::node::holds::HeldSpans;
use crate::engine::node::mail::Outbox;
use crate::engine::types::ShardSet;

impl Evaluator<'_> {
    /// Has other writes to `spans` wait for as long as the result lives. `None` if another call holds any spans.
    pub(super) fn hold_spans(&mut self, spans: Arc<SpanSet>) -> Option<Arc<HeldSpans>> {
        if self.held_spans().is_some() {
            return None;
        }
        let held = Arc::new(HeldSpans(spans));
        for intake in self.loans.iter_mut().filter_map(|loan| loan.0.intake.as_mut()) {
            intake.held_spans = Arc::downgrade(&held);
        }
        self.node.counters.spans_held.add(1);
        Some(held)
    }

    #[inline]
    pub(super) fn held_spans(&self) -> Option<Arc<HeldSpans>> {
        self.intakes().next()?.held_spans.upgrade()
    }

    /// True if another write holds keys that the request may need. Nothing else has to wait, so a lease is renewed
    /// even while a large write is being applied.
    pub fn must_wait(&self, request: &Request) -> bool {
        let is_held = |is_needed: &dyn Fn(&SpanSet) -> bool| {
            self.node.is_applying(self.shards) || self.held_spans().is_some_and(|held| is_needed(&held.0))
        };
        match request {
            Request::Kv(op) => is_held(&|spans| spans.is_written_by(op)),
            Request::Take(span) => is_held(&|spans| spans.is_written_by(&Delete::new(span.clone()).into())),
            Request::Expiring(expiring) => is_held(&|spans| spans.is_written_by(&expiring.write)),
            Request::Lease(LeaseRequest::Revoke { id }) => {
                is_held(&|spans| self.loans.iter().any(|loan| spans.has_key_of(*id, loan)))
            }
            _ => false,
        }
    }

    /// Applies the effects of the write that has just been numbered, or as many as the budget allows.
    pub(super) fn apply_effects(&mut self, revision: Revision, budget: &mut Budget, out: &mut Outbox) {
        let mut written = ShardSet::EMPTY;
        for (shard, effect) in self.effects.iter() {
            let intake =
                self.loans[self.shards.rank(*shard)].0.intake.as_mut().expect("an evaluator's shards are open");
            intake.unapplied.revision = revision;
            intake.unapplied.effects.push_back(effect.clone());
            written.insert(*shard);
        }
        for shard in written.iter() {
            self.node.begin_applying(shard, &mut self.loans[self.shards.rank(shard)].0, budget, out);
        }
    }
}
