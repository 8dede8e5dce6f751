//! Notices a stalled disk or a stuck commit, and reports the group's state to the coordinator.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Shard;
use crate::api::Term;
use crate::engine::node::mail::{COORDINATOR_CORE, Outbox};
use crate::engine::node::report::{Report, Seat};
use crate::engine::order::PositionCell;
use crate::engine::raft::{Raft, Role};
use crate::engine::storage::{Fault, StorageError, shard_directory};
use crate::engine::types::{LogIndex, Moment, WriteId};

#[derive(Default)]
pub(super) struct Health {
    /// The newest write that is not durable, and since when no write has completed.
    writing: Option<(WriteId, Moment)>,
    /// A measure of the way to the next commit, and since when it has stood still.
    committing: Option<(u64, Moment)>,
    /// Counts the signs that followers are getting what a commit waits for, short of a whole entry.
    pub link_progress: u64,
    reported_role: Option<(Term, Role)>,
}

impl Health {
    pub fn write_issued(&mut self, now: Moment, write: WriteId) {
        self.writing = Some((write, self.writing.map_or(now, |(_, since)| since)));
    }

    pub fn write_completed(&mut self, now: Moment, write: WriteId) {
        self.writing = self.writing.filter(|(newest, _)| *newest > write).map(|(newest, _)| (newest, now));
    }

    pub fn is_reported_role_stale(&self, raft: &Raft) -> bool {
        self.reported_role != Some((raft.term(), raft.role()))
    }
}

impl Shard {
    pub(super) fn seats(&self) -> SmallVec<[Seat; 5]> {
        let configuration = self.raft.configuration();
        let voters = configuration.voters.iter().map(|member| (*member, true));
        let seat = |(member, votes): (_, bool)| {
            let matched = self.raft.matched(member).unwrap_or_default();
            let has_nothing = !votes && self.raft.matched(member) == Some(LogIndex(0));
            let snapshot_percent = self.snapshot_percent(member).or(has_nothing.then_some(0));
            Seat { member, votes, matched, is_active: self.raft.is_active(member), snapshot_percent }
        };
        voters.chain(configuration.learners.iter().map(|member| (*member, false))).map(seat).collect()
    }

    pub(super) fn publish_report(&mut self, now: Moment, out: &mut Outbox) {
        let report = self.report(now);
        self.health.reported_role = Some((self.raft.term(), self.raft.role()));
        if report.is_disk_stalled && report.seats.len() > 1 && self.is_out_of_memory() {
            let message = "writes have stalled for so long that the node is out of memory".to_owned();
            let fault = Fault::Io { kind: std::io::ErrorKind::TimedOut, message };
            self.failure = Some(StorageError { path: shard_directory(self.id), offset: None, fault });
        }
        let mut published = self.node.shards[self.id.index()].report.lock();
        if *published == report {
            return;
        }
        if report.is_disk_stalled && !published.is_disk_stalled {
            tracing::warn!(shard = self.id.0, "a write to the log has stalled");
        }
        // The coordinator reads reports at every tick. Only an election can't wait that long.
        let is_opposed = report.refused_by.or(report.contender).is_some();
        if self.lead.is_none() && (report.leads || report.term != published.term || is_opposed) {
            out.wake(COORDINATOR_CORE);
        }
        *published = report;
        self.node.reports_version.bump();
    }

    fn report(&mut self, now: Moment) -> Report {
        let (term, commit, last) = (self.raft.term(), self.raft.commit(), self.raft.last().index);
        let leads = self.raft.role() == Role::Leader;
        let applied = self.applier.applied();
        let seats = self.seats();
        let stall_timeout = self.node.settings.stall_timeout();

        let bid = self.bid.of(term);
        // A leader's log ends in its own term, so once it is all applied nothing is left for the cut to miss.
        if leads && applied == last && bid.begin.is_none() && bid.ledger.is_none() {
            self.applier.ledger.state(self.node.exposed.load());
            bid.ledger = Some(Arc::new(self.applier.ledger.clone()));
        }

        let matched = |cap| seats.iter().map(|seat| seat.matched.0.min(cap)).sum::<u64>();
        let toward_commit = commit.0 + matched(commit.next().0) + self.health.link_progress;
        let standing_still = self.health.committing.filter(|(measure, _)| *measure == toward_commit);
        self.health.committing = (leads && commit < last).then(|| standing_still.unwrap_or((toward_commit, now)));

        Report {
            term,
            leads,
            has_rival: !leads && self.raft.leader().is_some(),
            refused_by: bid.refused_by,
            contender: self.raft.contender(),
            ledger: bid.ledger.clone(),
            begun: bid.begin.filter(|begin| *begin <= applied),
            last,
            commit,
            kept: commit.min(self.raft.durable()),
            is_configuration_committed: self.raft.is_configuration_committed(),
            progress: applied.0 + matched(u64::MAX) + self.health.link_progress,
            is_stuck: self.health.committing.is_some_and(|(_, since)| now - since >= stall_timeout),
            is_disk_stalled: self.health.writing.is_some_and(|(_, since)| now - since >= stall_timeout),
            seats,
        }
    }

    /// Behind one stalled shard the others can free nothing, and grow with every write that the cluster makes.
    fn is_out_of_memory(&self) -> bool {
        let held =
            self.node.shards.iter().map(|shard| shard.gauges.size_bytes.get() + shard.gauges.counters.log_bytes.get());
        let settings = &self.node.settings;
        held.sum::<u64>() > settings.quota_bytes.saturating_mul(2).max(settings.limits.backlog_bytes_max as u64)
    }

    pub(super) fn publish_sizes(&self) {
        let gauges = self.node.gauges(self.id);
        gauges.disk_bytes.set(self.storage.disk_bytes());
        gauges.counters.log_bytes.set(self.raft.log_bytes() as u64);
        gauges.counters.incoming_bytes.set(self.incoming.as_ref().map_or(0, |incoming| incoming.taken_bytes));
        let mut slot = self.node.slot(self.id);
        self.node.count_shard(&mut slot);
        gauges.keys.set(slot.partition.key_count());
        gauges.size_bytes.set(slot.partition.size_bytes());
    }
}
