//! Applies a write that is too large for one step, on the primary and its followers side by side.
//!
//! A follower's linearizable read needs the primary's frontier. If that passed a write which the follower was still
//! applying, the read would wait. So the primary keeps holding the shard until its followers have applied the write
//! too. Safety doesn't rest on this: it only delays the frontier, and by a tick more than the primary took at most.

use super::Shard;
use crate::api::MemberId;
use crate::engine::meta::Format;
use crate::engine::node::mail::Outbox;
use crate::engine::node::message::Note;
use crate::engine::types::{EntryId, LogIndex, Moment, ShardSet};

pub(super) struct LargeWrite {
    began: Moment,
    /// An entry at or after the one that holds it.
    index: LogIndex,
    /// The followers that have yet to say that they have applied it.
    awaited: Vec<MemberId>,
    has_asked: bool,
    /// Set once this node has applied it.
    awaited_until: Option<Moment>,
}

pub(super) enum Hold {
    Applying,
    AwaitingFollowers,
    Free,
}

impl Shard {
    /// On the primary: the next step of a large write, if there is one.
    pub(super) fn step_large_write(&mut self, now: Moment, out: &mut Outbox) -> Hold {
        if !self.node.is_applying(ShardSet::only(self.id)) {
            return Hold::Free;
        }
        let mut write = self.large_write.take().unwrap_or_else(|| self.note_large_write(now));
        if !write.has_asked
            && write.index <= self.raft.commit()
            && let Some(entry) = self.raft.id_at(write.index)
        {
            write.has_asked = true;
            write.awaited.iter().for_each(|member| out.send(*member, Note::AskApplied { shard: self.id, entry }));
        }
        if write.awaited_until.is_none() && self.node.go_on_applying(self.id) {
            write.awaited_until = Some(now + (now - write.began));
        }
        // One that lacks an entry which is committed is behind in any case.
        let keeps_up = |member: &MemberId| {
            self.raft.is_active(*member) && (!write.has_asked || self.raft.matched(*member) >= Some(write.index))
        };
        let hold = match write.awaited_until {
            None => Hold::Applying,
            Some(until) if now < until && write.awaited.iter().any(keeps_up) => Hold::AwaitingFollowers,
            Some(_) => {
                self.end_large_write(out);
                return Hold::Free;
            }
        };
        self.large_write = Some(write);
        hold
    }

    pub(super) fn end_large_write(&mut self, out: &mut Outbox) {
        self.large_write = None;
        self.node.end_applying(self.id, out);
    }

    fn note_large_write(&self, now: Moment) -> LargeWrite {
        let queued = self.node.slot(self.id).intake.as_ref().map_or(0, |intake| intake.queued.len());
        let can_be_asked = self.node.policy().format >= Format::V2;
        let members = self.seats().into_iter().map(|seat| seat.member);
        LargeWrite {
            began: now,
            index: LogIndex(self.raft.last().index.0 + queued as u64),
            awaited: members.filter(|member| can_be_asked && *member != self.node.identity.member).collect(),
            has_asked: false,
            awaited_until: None,
        }
    }

    pub(in crate::engine::node) fn handle_applied(&mut self, from: MemberId, index: LogIndex) {
        if let Some(write) = self.large_write.as_mut().filter(|write| write.index == index) {
            write.awaited.retain(|member| *member != from);
        }
    }

    /// On a follower. No notice tells it of this commit, since the frontier is below the write.
    pub(in crate::engine::node) fn handle_ask_applied(&mut self, from: MemberId, entry: EntryId) {
        self.learn_commit(entry);
        self.asked_applied = Some((from, entry.index));
    }

    pub(super) fn report_applied(&mut self, out: &mut Outbox) {
        if let Some((primary, index)) = self.asked_applied.take_if(|(_, index)| *index <= self.applier.applied()) {
            out.send(primary, Note::Applied { shard: self.id, index });
        }
    }
}
