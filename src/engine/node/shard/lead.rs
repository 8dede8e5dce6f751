//! A shard's part in this node's epoch: from `Begin`, through batches and their commits, to the undo at the end.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Shard;
use crate::api::{MemberId, Term};
use crate::engine::meta::Members;
use crate::engine::node::epoch::Epoch;
use crate::engine::node::mail::Outbox;
use crate::engine::node::shard_state::{Intake, Policy, Queued};
use crate::engine::order::{Command, Ledger};
use crate::engine::types::{Configuration, Encode, LogIndex, Moment, Position, Seq};

/// How far this node has got toward leading in one term.
#[derive(Default)]
pub(super) struct Bid {
    term: Term,
    pub refused_by: Option<MemberId>,
    pub ledger: Option<Arc<Ledger>>,
    pub begin: Option<LogIndex>,
}

impl Bid {
    pub fn of(&mut self, term: Term) -> &mut Self {
        if self.term != term {
            *self = Self { term, ..Self::default() };
        }
        self
    }
}

struct Proposed {
    index: LogIndex,
    last: Seq,
    write_count: usize,
    size_bytes: usize,
}

pub(super) struct Lead {
    epoch: Arc<Epoch>,
    uncommitted: VecDeque<Proposed>,
    /// Committed by the followers alone, so far.
    unwritten: VecDeque<Proposed>,
    /// Committed batches that the frontier has not passed, with the moment of their commit.
    behind_frontier: VecDeque<(Seq, Moment)>,
}

impl Shard {
    pub(super) fn propose_begin(&mut self, term: Term, cut: Position) {
        if self.leads_in(term) && self.bid.of(term).begin.is_none() {
            self.bid.begin = self.raft.propose(Command::Begin { cut }.encode().into()).map(|id| id.index);
        }
    }

    /// Opens the shard to evaluation, unless it has already left the epoch's term.
    pub(in crate::engine::node) fn join(&mut self, epoch: &Arc<Epoch>, out: &mut Outbox) {
        self.leave_ended_epoch(out);
        if self.lead.is_some() || epoch.is_ended() {
            return;
        }
        if !self.leads_in(epoch.term) {
            return self.node.end_epoch(epoch, out);
        }
        let policy = Policy::of(&epoch.newest.read().meta);
        self.node.slot(self.id).intake = Some(Intake::new(epoch.term, policy));
        self.bid.ledger = None;
        let (uncommitted, unwritten, behind_frontier) = Default::default();
        self.lead = Some(Lead { epoch: epoch.clone(), uncommitted, unwritten, behind_frontier });
        // Calls that found this shard closed are parked until the standing next changes.
        self.node.change_standing(out, |_| {});
    }

    /// Must run before any entry or snapshot is applied.
    pub(super) fn leave_ended_epoch(&mut self, out: &mut Outbox) {
        let Some(Lead { epoch, .. }) = &self.lead else { return };
        if !epoch.is_ended() && self.leads_in(epoch.term) {
            return;
        }
        let epoch = epoch.clone();
        self.lead = None;
        self.node.end_epoch(&epoch, out);
        self.resign(epoch.term);
        self.node.slot(self.id).intake = None;
        // What was left of a large write went with the intake, so this only frees the shard.
        self.end_large_write(out);
        let counters = self.node.shard_counters(self.id);
        counters.undos.add(u64::from(epoch.sequencer.newest() > epoch.frontier()));
        counters.records_uncommitted.set(0);
        self.rewind(epoch.frontier());
    }

    pub(super) fn propose_queued(&mut self) {
        // A record is appended only in the term that it was evaluated in. Otherwise it goes with the intake.
        if !self.lead.as_ref().is_some_and(|lead| self.leads_in(lead.epoch.term)) {
            return;
        }
        while let Some(Queued { records, write_count, size_bytes }) = self.take_queued() {
            let lead = self.lead.as_mut().expect("checked above");
            let last = records.last().expect("a batch has a record").position.seq;
            let batch = Command::Batch { frontier: lead.epoch.frontier(), records };
            let data = batch.encode_onto(Vec::with_capacity(size_bytes + size_of::<rkyv::Archived<Command>>()));
            let index = self.raft.propose(data.into()).expect("checked above").index;
            lead.uncommitted.push_back(Proposed { index, last, write_count, size_bytes });
        }
    }

    fn take_queued(&self) -> Option<Queued> {
        // A small batch grows while the disk is busy, which costs it nothing. It never waits for a round trip.
        let is_idle = self.lead.as_ref()?.uncommitted.is_empty() || self.raft.durable() >= self.raft.last().index;
        let bytes_min = self.node.settings.limits.pipelined_batch_bytes_min;
        let mut slot = self.node.slot(self.id);
        slot.intake.as_mut()?.queued.pop_front_if(|batch| is_idle || batch.size_bytes >= bytes_min)
    }

    pub(super) fn settle_commits(&mut self, now: Moment, out: &mut Outbox) {
        let (commit, durable) = (self.raft.commit(), self.raft.durable());
        if commit != self.applier.applied() {
            self.set_applied(commit);
        }
        let Some(lead) = &mut self.lead else { return };
        let counters = self.node.shard_counters(self.id);
        let (mut committed, mut released_bytes) = (0, 0);
        while let Some(batch) = lead.uncommitted.pop_front_if(|batch| batch.index <= commit) {
            committed += 1;
            counters.records.add(batch.write_count as u64);
            counters.batches.add(1);
            self.applier.note_committed(batch.index, batch.last);
            lead.behind_frontier.push_back((batch.last, now));
            lead.unwritten.push_back(batch);
        }
        while let Some(batch) = lead.unwritten.pop_front_if(|batch| batch.index <= durable) {
            released_bytes += batch.size_bytes;
        }
        if committed > 0 || released_bytes > 0 {
            lead.epoch.set_commit(self.id, commit);
            let mut slot = self.node.slot(self.id);
            let intake = slot.intake.as_mut().expect("a leading shard is open");
            intake.backlog_bytes -= released_bytes;
            if committed > 0 {
                intake.bounds.drain(..committed);
                lead.epoch.sequencer.raise_bound(self.id, intake.bounds.front().copied());
                out.has_raised_bound = true;
            }
            let queued = intake.queued.iter().map(|batch| batch.write_count);
            let uncommitted: usize = queued.chain(lead.uncommitted.iter().map(|batch| batch.write_count)).sum();
            counters.records_uncommitted.set(uncommitted as u64);
        }
    }

    /// Accounts for the time that committed batches waited for other shards.
    pub(in crate::engine::node) fn note_frontier(&mut self, now: Moment) {
        let Some(lead) = &mut self.lead else { return };
        while let Some((_, since)) = lead.behind_frontier.pop_front_if(|(last, _)| *last <= lead.epoch.frontier().seq) {
            let counters = self.node.shard_counters(self.id);
            counters.frontier_wait_micros.add((now - since).as_micros() as u64);
            counters.frontier_waits.add(1);
        }
    }

    /// Proposes the next step from the group's configuration toward the exposed member list.
    pub(in crate::engine::node) fn follow_members(&mut self, members: &Members) {
        if self.lead.is_none() || !self.raft.is_configuration_committed() {
            return;
        }
        let seats = self.seats();
        let is_own = |member| member == self.node.identity.member;
        let is_owed_vote = |member| members.get(member).is_some_and(|listed| !listed.is_learner);
        // A primary never removes itself: it hands over, and its successor does.
        let unlisted = seats.iter().find(|seat| members.get(seat.member).is_none() && !is_own(seat.member));
        let unseated = members.iter().find(|member| seats.iter().all(|seat| seat.member != member.id));
        let ripe =
            seats.iter().find(|seat| !seat.votes && is_owed_vote(seat.member) && seat.is_caught_up(self.raft.commit()));
        let (member, votes) = match (unlisted, unseated, ripe) {
            (Some(seat), ..) => (seat.member, None),
            (_, Some(member), _) => (member.id, Some(false)),
            (_, _, Some(seat)) => (seat.member, Some(true)),
            _ => return,
        };
        let others = seats.iter().filter(|seat| seat.member != member).map(|seat| (seat.member, seat.votes));
        let mut next = Configuration::default();
        for (member, votes) in itertools::sorted(others.chain(votes.map(|votes| (member, votes)))) {
            if votes { &mut next.voters } else { &mut next.learners }.push(member);
        }
        self.raft.propose_configuration(next);
    }
}
