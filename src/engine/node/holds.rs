//! The two ways in which a write that goes in steps can make other writes wait. Neither keeps a lock between steps, and
//! neither concerns a read.
//!
//! A write that is too large to apply at once holds each shard that it writes, until the members have applied it.
//! A transaction that keeps meeting conflicts holds the spans that it depends on, until it is numbered.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::Node;
use super::mail::Outbox;
use super::shard_state::ShardState;
use crate::api::Revision;
use crate::engine::mvcc::{Budget, Effect, SpanSet};
use crate::engine::types::{ShardId, ShardSet};

/// What a shard has yet to apply of a write that is numbered and queued for the log.
///
/// Invariant: while there is any, nothing is evaluated against the shard's keys, and the shard's bound stays below the
/// write. So the frontier does too, and every read is of a revision before it.
#[derive(Default)]
pub(super) struct Unapplied {
    pub revision: Revision,
    pub effects: VecDeque<Effect>,
}

/// The shards refer to it weakly, so the spans are free as soon as their holder ends, however it does.
pub(super) struct HeldSpans(pub Arc<SpanSet>);

impl ShardState {
    /// True once nothing is left to apply.
    fn apply_step(&mut self, budget: &mut Budget) -> bool {
        let Some(Unapplied { revision, effects }) = self.intake.as_mut().map(|intake| &mut intake.unapplied) else {
            return true;
        };
        while effects.pop_front_if(|effect| self.partition.apply_step(*revision, effect, budget)).is_some() {}
        effects.is_empty()
    }
}

impl Node {
    /// Whether a large write holds any of `shards`. The answer lasts for as long as they are borrowed.
    #[inline]
    pub(super) fn is_applying(&self, shards: ShardSet) -> bool {
        self.applying_shards.load(Acquire) & shards.bits() != 0
    }

    /// Applies as much of the shard's write as the budget allows, and leaves the rest to the shard's owner.
    pub(super) fn begin_applying(&self, shard: ShardId, state: &mut ShardState, budget: &mut Budget, out: &mut Outbox) {
        let is_applied = state.apply_step(budget);
        self.count_growth(state);
        if !is_applied {
            self.applying_shards.fetch_or(ShardSet::only(shard).bits(), AcqRel);
            self.counters.writes_applied_in_steps.add(1);
            out.wake(self.identity.owner_of(shard));
        }
    }

    /// The owner's next step of a large write. True once nothing is left to apply.
    pub(super) fn go_on_applying(&self, shard: ShardId) -> bool {
        let mut state = self.slot(shard);
        let is_applied = state.apply_step(&mut self.step_budget());
        self.count_growth(&mut state);
        is_applied
    }

    /// Frees the shard of its large write, if it has one.
    pub(super) fn end_applying(&self, shard: ShardId, out: &mut Outbox) {
        let own = ShardSet::only(shard).bits();
        let held = {
            let _borrowed = self.slot(shard);
            self.applying_shards.fetch_and(!own, AcqRel)
        };
        if held == own {
            // The writes that waited are parked until the standing next changes.
            self.change_standing(out, |_| {});
        }
    }

    pub(super) fn step_budget(&self) -> Budget {
        Budget::of_keys(self.settings.limits.step_keys)
    }
}
