//! Takes each peer message to the core, shard or coordinator that it concerns.

use std::sync::atomic::Ordering::Acquire;

use super::Core;
use super::barrier::Reader;
use super::forward::Addressed;
use crate::api::{MemberId, Term};
use crate::engine::node::PeerMessage;
use crate::engine::node::mail::{COORDINATOR_CORE, CoordinatorEvent, Mail};
use crate::engine::node::message::{Body, Note};
use crate::engine::types::{Moment, ShardId};

impl Core {
    /// Any core may be given any message. It saves a hop to give it those from the peer's core of the same number.
    pub fn handle_peer(&mut self, now: Moment, from: MemberId, message: PeerMessage) {
        self.set_time(now);
        if self.drain.is_past_serving() {
            return;
        }
        if self.seen.policy.members.is_gone(from) {
            return self.out.send(from, Note::Removed);
        }
        match self.core_for(&message.0) {
            Some(core) if core == self.index => {
                self.dispatch(from, message.0);
                self.run_gathered();
            }
            Some(core) => self.node.post(core, Mail::Peer(from, message), &mut self.out),
            None => {}
        }
    }

    /// A connection to or from the peer has closed.
    pub fn handle_peer_lost(&mut self, now: Moment, peer: MemberId) {
        self.set_time(now);
        self.shards.iter_mut().for_each(|shard| shard.handle_unreachable(self.timers.group_time, peer));
        self.forwarder.doubt(self.now, |member| member == peer);
        self.node.tell_coordinator(CoordinatorEvent::PeerLost(peer), &mut self.out);
    }

    /// The peer has just read part of a message from this core's connection for data, and is waiting for the rest.
    pub fn handle_link_moved(&mut self, now: Moment, peer: MemberId) {
        self.set_time(now);
        self.shards.iter_mut().for_each(|shard| shard.handle_link_moved(self.timers.group_time, peer));
    }

    pub(super) fn send_or_handle(&mut self, to: MemberId, note: Note) {
        if to == self.node.identity.member {
            self.node.post(COORDINATOR_CORE, Mail::Peer(to, note.into()), &mut self.out);
        } else {
            self.out.send(to, note);
        }
    }

    /// `None` for a shard that this cluster doesn't have.
    fn core_for(&self, body: &Body) -> Option<usize> {
        let owner =
            |shard: ShardId| (shard.index() < self.node.shards.len()).then(|| self.node.identity.owner_of(shard));
        let note = match body {
            Body::Raft(shard, _)
            | Body::Note(Note::Snapshot { shard, .. } | Note::AskApplied { shard, .. } | Note::Applied { shard, .. }) =>
            {
                return owner(*shard);
            }
            Body::Note(note) => note,
        };
        Some(match note {
            // A sender's forwards must all meet the one record of what has been taken from it.
            Note::Forward { sender, .. } | Note::Answers { sender, .. } | Note::ConfirmedFrontier { sender, .. } => {
                usize::from(sender.core) % self.node.cores.len()
            }
            Note::Frontier(_) | Note::AskFrontier { .. } | Note::AskHash(_) => self.index,
            _ => COORDINATOR_CORE,
        })
    }

    fn part_in(&self, term: Term) -> Addressed {
        let first_term_led = self.node.first_term_led.load(Acquire);
        match &self.seen.standing.epoch {
            _ if first_term_led == 0 || term.0 < first_term_led => Addressed::Forgotten,
            Some(epoch) if epoch.term == term => Addressed::Leading,
            _ => Addressed::Ended,
        }
    }

    fn dispatch(&mut self, from: MemberId, body: Body) {
        let core_count = self.node.cores.len();
        let note = match body {
            Body::Raft(shard, message) => {
                return self.shards[shard.index() / core_count].handle_raft(self.timers.group_time, from, message);
            }
            Body::Note(note) => note,
        };
        match note {
            Note::Snapshot { shard, part } => {
                self.shards[shard.index() / core_count].handle_snapshot(
                    self.timers.group_time,
                    from,
                    part,
                    &mut self.out,
                );
            }
            Note::AskApplied { shard, entry } => {
                self.shards[shard.index() / core_count].handle_ask_applied(from, entry)
            }
            Note::Applied { shard, index } => self.shards[shard.index() / core_count].handle_applied(from, index),
            Note::Frontier(notice) => self.node.take_notice(notice, &mut self.out),
            Note::AskFrontier { sender, number } => {
                self.refresh_standing();
                if self.seen.standing.epoch.is_some() {
                    self.barrier.wait(Reader::Peer { member: from, sender, number });
                }
            }
            Note::Forward { sender, term, calls } => {
                self.refresh_standing();
                let admitted = self.answering.admit((from, sender), self.part_in(term), calls);
                self.take_calls(admitted);
            }
            Note::ConfirmedFrontier { sender, .. } | Note::Answers { sender, .. } if sender != self.sender => {}
            Note::ConfirmedFrontier { number, notice, .. } => {
                // On the primary the barrier's numbers are rounds, which no peer's answer may release.
                if self.seen.standing.epoch.is_none() {
                    self.barrier.handle_answer(number, notice.frontier);
                }
                self.node.take_notice(notice, &mut self.out);
            }
            Note::Answers { answers, notice, .. } => {
                let frontier = notice.as_ref().map(|notice| notice.frontier).unwrap_or_default();
                notice.into_iter().for_each(|notice| self.node.take_notice(notice, &mut self.out));
                let until = self.now + self.node.settings.election_timeout;
                self.release(|core| core.forwarder.handle_answers(answers, frontier, until));
            }
            Note::AskHash(revision) => self.hash_for(from, revision),
            note => {
                let coordinator = self.coordinator.as_mut().expect("the other notes go to the coordinator's core");
                coordinator.handle_note(self.now, from, note, &mut self.out);
            }
        }
    }
}
